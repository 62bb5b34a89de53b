"""Cutting a quantisation's nest into tiles. All have one shape: the last along a loop moves back and overlaps."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from restride.backends.cpu.tuning import LINE
from restride.layout.rounding import ceil_div
from restride.plan.conversion import FLOATS
from restride.plan.nest import Loop, Nest
from restride.plan.quantization import DATA, VALUES, Quantization, measured_dtype, stays_in_block

# A tile of one contiguous run is read the second time from L1.
RUN_TILE_BYTES = 16 << 10
# Any other tile stays in L2, beside the next tile, which is prefetched. Larger tiles have longer runs.
TILE_BYTES = 256 << 10
STAGED_TILE_BYTES = 512 << 10
# Blocks that need a larger tile than this are measured in a pass of their own, and so are read twice.
MAX_TILE_BYTES = 1 << 20
# How far a tile follows a side that passes through scratch.
STAGED_RUN_BYTES = 512
# Bounds the tables of offsets, and the scales that are worked out at once.
MAX_ROWS, MAX_BLOCKS = 8192, 4096
# The kernel runs along a loop only if it is this long, or the longest.
SHORT_RUN = 16

_ONCE = Loop(1, (0, 0, 0, 0))


class Tiling(NamedTuple):
    """`loops[0]` is the one that the kernel's vectors lie along. `extents` are a tile's."""

    loops: tuple[Loop, ...]
    extents: tuple[int, ...]
    # The type of the values that the kernel sees, and the bytes of them that go with a byte of the data.
    dtype: np.dtype
    width: int
    # For the values and for the data, whether they pass through scratch.
    staged: tuple[bool, bool]

    @property
    def splits_blocks(self) -> bool:
        return any(stays_in_block(loop) and extent < loop.extent for loop, extent in zip(self.loops, self.extents))

    @property
    def across(self) -> int | None:
        """The loop between the blocks whose scales are worked out together."""
        return _first_between_blocks(self.loops)

    def scratch(self, operand: int) -> tuple[list[int], int]:
        """The strides of a tile in scratch, and its size."""
        strides, size = [], self.width if operand == VALUES else 1
        for extent in self.extents:
            # Rows at such a pitch would share a few sets of L1.
            size += LINE if extent > 1 and size % (16 * LINE) == 0 else 0
            strides.append(size)
            size *= extent
        return strides, size

    def as_the_kernel_sees(self) -> list[Loop]:
        """One tile's loops."""
        columns = [list(column) for column in zip(*(loop.strides for loop in self.loops))]
        for operand in (VALUES, DATA):
            columns[operand] = self.scratch(operand)[0] if self.staged[operand] else columns[operand]
        return list(map(Loop, self.extents, zip(*columns)))

    def run_bytes(self, operand: int) -> int:
        """How much of an array, which is not staged, a tile covers in one stretch."""
        run = self.width if operand == VALUES else 1
        for loop, extent in zip(self.loops, self.extents):
            run *= extent if loop.strides[operand] == run else 1
        return run


def cut(job: Quantization, nest: Nest) -> Tiling:
    loops, per_byte = list(nest.loops or (_ONCE,)), job.format.per_byte
    if per_byte == 1:
        lengths = [min(loop.extent, SHORT_RUN) for loop in loops]
        loops.insert(0, loops.pop(lengths.index(max(lengths))))
    dtype = job.dtype if job.dtype in FLOATS and not job.encodes else measured_dtype(job.dtype)
    width = dtype.itemsize * per_byte
    staged = dtype != job.dtype or loops[0].strides[VALUES] != width, loops[0].strides[DATA] != 1
    tile = _Tile(loops, width)
    tile.grow([0], LINE * width)
    if job.encodes:
        least = tile.extents.copy()
        tile.grow([at for at, loop in enumerate(loops) if stays_in_block(loop)], MAX_TILE_BYTES)
        if Tiling(tuple(loops), tuple(tile.extents), dtype, width, staged).splits_blocks:
            tile.extents = least
    for operand, size in ((DATA, 1), (VALUES, job.dtype.itemsize * per_byte)):
        if staged[operand]:
            # Less than a line is so slow that it is worth a larger tile.
            tile.follow(operand, min(LINE, STAGED_RUN_BYTES) // size, MAX_TILE_BYTES)
            tile.follow(operand, STAGED_RUN_BYTES // size, STAGED_TILE_BYTES)
    in_order = sorted(range(len(loops)), key=lambda at: abs(loops[at].strides[VALUES]) or math.inf)
    tile.grow(in_order, RUN_TILE_BYTES)
    tiling = Tiling(tuple(loops), tuple(tile.extents), dtype, width, staged)
    if any(staged) or tiling.run_bytes(VALUES) < tile.nbytes:
        tile.grow(in_order, STAGED_TILE_BYTES if any(staged) else TILE_BYTES)
    return tiling._replace(extents=tuple(tile.extents))


def _first_between_blocks(loops: Iterable[Loop]) -> int | None:
    return next((at for at, loop in enumerate(loops) if not stays_in_block(loop)), None)


class _Tile:
    def __init__(self, loops: list[Loop], width: int) -> None:
        self._loops, self._width, self._across = loops, width, _first_between_blocks(loops)
        self.extents = [1] * len(loops)

    @property
    def nbytes(self) -> int:
        return self._width * math.prod(self.extents)

    def grow(self, positions: Iterable[int], nbytes: int) -> None:
        """Lengthen the loops at `positions` in turn, for as long as the tile stays within `nbytes`."""
        for at in positions:
            self._lengthen(at, nbytes * self.extents[at] // self.nbytes)

    def follow(self, operand: int, elements: int, nbytes: int) -> None:
        """Take in `elements` in the order in which they lie in one array, as far as `nbytes` allow."""
        for at in sorted(range(len(self._loops)), key=lambda at: abs(self._loops[at].strides[operand]) or math.inf):
            self._lengthen(at, min(elements, nbytes * self.extents[at] // self.nbytes))
            elements = ceil_div(elements, self.extents[at])

    def _lengthen(self, at: int, wanted: int) -> None:
        loop = self._loops[at]
        if at == self._across:
            wanted = min(wanted, MAX_BLOCKS)
        elif at:
            # The loops within a block share one table, and so do those between blocks.
            others = (other for other in range(1, len(self._loops)) if other not in (at, self._across))
            sharing = (other for other in others if stays_in_block(self._loops[other]) == stays_in_block(loop))
            wanted = min(wanted, MAX_ROWS // math.prod(self.extents[other] for other in sharing))
        # Even tiles overlap least. Where they cut a contiguous run, they do so between lines.
        even = ceil_div(loop.extent, ceil_div(loop.extent, max(wanted, 1)))
        if wanted >= LINE and 1 in (abs(loop.strides[DATA]), abs(loop.strides[VALUES]) // self._width):
            even = min(ceil_div(even, LINE) * LINE, wanted // LINE * LINE) if even < loop.extent else even
        self.extents[at] = max(self.extents[at], even)
