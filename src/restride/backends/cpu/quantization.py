"""Quantising on the CPU. A tile of whole blocks is measured, and encoded while it is still in the cache.

The body needs one loop that is contiguous in both the values and the data, and a side that lacks it is staged. The body
follows the values, so a transposition moves the narrow side.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu.launch import _address, default_toolbox
from restride.backends.cpu.quantization_body import QuantizeArguments, QuantizeBody
from restride.backends.cpu.tile_driver import (
    STREAMED_RUN_BYTES,
    ScratchCopy,
    TiledPass,
    Tiling,
    offsets_of,
    plan_tiles,
    run_tiles,
)
from restride.backends.cpu.tuning import LANE, LINE, Tuning
from restride.backends.cpu.vectors import previous_power_of_two
from restride.formats.quantization import DATA, VALUES, Quantization, Stage, measured_dtype, stays_in_block
from restride.jit.target import Target
from restride.layout.rounding import ceil_div, round_up
from restride.plan.conversion import FLOATS
from restride.plan.nest import Loop, Nest

# The values in one vector of the body. With 16-byte registers, more than half of this would spill.
STEP_VALUES = 32
# A tile of one contiguous run is read the second time from L1.
RUN_TILE_BYTES = 16 << 10
# Any other tile stays in L2, beside the next tile, which is prefetched. Larger tiles have longer runs.
TILE_BYTES = 256 << 10
STAGED_TILE_BYTES = 512 << 10
# Blocks that need a larger tile than this are measured in a pass of their own, and so are read twice.
MAX_TILE_BYTES = 1 << 20
# How many contiguous bytes of a staged array a tile should cover.
STAGED_RUN_BYTES = 512
# Bounds the tables of offsets, and the blocks whose factors are worked out at once.
MAX_ROWS, MAX_BLOCKS = 8192, 4096
# Vectors lie along a loop only if it is this long, or the longest.
SHORT_RUN = 16
_LEAST_KEY = -(1 << 31)


def run(job: Quantization, handles: Sequence[Any], device: str, allocate: Callable[[int], Any]) -> None:
    tools, addresses = default_toolbox(), list(map(_address, handles))
    plan = plan_tiles(plan_passes, job, addresses[DATA if job.encodes else VALUES] % LINE, tools)
    keys = np.full((job.block_count, len(job.format.statistics)), _LEAST_KEY, np.int32) if plan.launches[1:] else None
    run_tiles(plan, [*addresses, 0 if keys is None else numpy_address(keys)], tools)


def plan_passes(job: Quantization, phase: int, target: Target, tuning: Tuning) -> list[list[TiledPass]]:
    """One launch, or two if some blocks are larger than a tile. `phase` is where in a line the result begins."""
    measuring, last = [], []
    for nest in job.nests():
        planner = _QuantizePlanner(job, nest, phase, target, tuning)
        if job.encodes and planner.splits_blocks:
            measuring.append(planner.tiled("measure"))
            last.append(planner.tiled("encode"))
        else:
            last.append(planner.tiled("quantize" if job.encodes else "dequantize"))
    return [measuring, last] if measuring else [last]


class _QuantizePlanner:
    """The tiles of one nest. The body's vectors lie along `_loops[0]`."""

    def __init__(self, job: Quantization, nest: Nest, phase: int, target: Target, tuning: Tuning) -> None:
        self._job, self._offsets, self._phase, self._target = job, nest.offsets, phase, target
        self._once, self._packing = Loop(1, (0,) * len(nest.offsets)), job.format.packing
        self._loops = loops = list(nest.loops or [self._once])
        if self._packing.codes == 1:
            lengths = [min(loop.extent, SHORT_RUN) for loop in loops]
            loops.insert(0, loops.pop(lengths.index(max(lengths))))
        # The loop between the blocks whose factors are worked out together.
        self._across = next((at for at, loop in enumerate(loops) if not stays_in_block(loop)), None)
        # The type of the values that the body sees, and the bytes of a pack there and in the data.
        self._dtype = job.dtype if job.dtype in FLOATS and not job.encodes else measured_dtype(job.dtype)
        self._sizes = self._dtype.itemsize * self._packing.codes, self._packing.nbytes
        self._staged = [loops[0].strides[side] != self._sizes[side] for side in (VALUES, DATA)]
        self._staged[VALUES] |= self._dtype != job.dtype
        self._staged[DATA] &= job.format.has_codes
        # Whether results should go past the caches, because the values push all else out of them.
        self._is_large = math.prod(job.shape) * job.dtype.itemsize >= tuning.stream_bytes
        self._extents = [1] * len(loops)
        self._choose_extents()

    @property
    def splits_blocks(self) -> bool:
        return any(stays_in_block(loop) and extent < loop.extent for loop, extent in zip(self._loops, self._extents))

    def tiled(self, stage: Stage) -> TiledPass:
        loops, operands = self._as_the_body_sees(), len(self._offsets)
        values = STEP_VALUES if self._target.vector_bytes > LANE else STEP_VALUES // 2
        most = max(values // self._packing.codes, 1)
        step = min(previous_power_of_two(most), previous_power_of_two(loops[0].extent))
        has_codes = self._job.format.has_codes

        across = self._once if self._across is None else loops[self._across]
        others = [loop for at, loop in enumerate(loops) if at not in (0, self._across)]
        rows = offsets_of([loop for loop in others if stays_in_block(loop)], 2)
        groups = offsets_of([loop for loop in others if not stays_in_block(loop)], operands)
        is_short = self._across != 0 and loops[0].extent == step and len(rows) == 1
        adjoin = is_short and all(across.strides[side] == step * self._sizes[side] for side in (VALUES, DATA))
        blocks = math.gcd(previous_power_of_two(most) // step, across.extent) if adjoin else 1
        streams = self._stream_bytes(step, blocks) if has_codes and stage != "measure" else 0
        body = QuantizeBody(self._job.format, stage, self._dtype, step, self._across == 0, streams, is_short, blocks)
        fields = {"run": loops[0].extent, "count": across.extent, "steps": np.array(across.strides, np.int64)}
        fields |= {"rows": rows, "row_count": len(rows), "groups": groups, "group_count": len(groups)}
        return TiledPass(
            body,
            Tiling(Nest(tuple(self._loops), self._offsets), self._extents),
            (QuantizeArguments, fields),
            stage_in=self._staging(body.sides[0]) if has_codes or stage != "encode" else None,
            stage_out=None if stage == "measure" else self._staging(body.sides[1]),
            element_bytes=self._sizes[VALUES],
            scratch_bytes=body.scratch_bytes(across.extent),
            streams=bool(streams),
        )

    def _choose_extents(self) -> None:
        """Take in a line of the data, then whole blocks, then runs of each staged array, and then the values' order."""
        self._grow([0], ceil_div(LINE, self._sizes[DATA]) * self._sizes[VALUES])
        if self._job.encodes:
            least = self._extents.copy()
            self._grow([at for at, loop in enumerate(self._loops) if stays_in_block(loop)], MAX_TILE_BYTES)
            self._extents = least if self.splits_blocks else self._extents
        for side, size in ((DATA, self._sizes[DATA]), (VALUES, self._job.dtype.itemsize * self._packing.codes)):
            if self._staged[side]:
                # Less than a line is so slow that it is worth a larger tile.
                self._follow(side, min(LINE, STAGED_RUN_BYTES) // size, MAX_TILE_BYTES)
                self._follow(side, STAGED_RUN_BYTES // size, STAGED_TILE_BYTES)
        self._grow(self._in_order(VALUES), RUN_TILE_BYTES)
        if any(self._staged) or self._run_bytes(VALUES) < self._nbytes():
            self._grow(self._in_order(VALUES), STAGED_TILE_BYTES if any(self._staged) else TILE_BYTES)

    def _nbytes(self) -> int:
        return self._sizes[VALUES] * math.prod(self._extents)

    def _in_order(self, side: int) -> list[int]:
        return sorted(range(len(self._loops)), key=lambda at: abs(self._loops[at].strides[side]) or math.inf)

    def _grow(self, positions: Iterable[int], nbytes: int) -> None:
        """Lengthen the loops at `positions` in turn, for as long as the tile stays within `nbytes`."""
        for at in positions:
            self._lengthen(at, nbytes * self._extents[at] // self._nbytes())

    def _follow(self, side: int, packs: int, nbytes: int) -> None:
        """Take in `packs` in the order in which they lie in one array, as far as `nbytes` allow."""
        for at in self._in_order(side):
            self._lengthen(at, min(packs, nbytes * self._extents[at] // self._nbytes()))
            packs = ceil_div(packs, self._extents[at])

    def _lengthen(self, at: int, wanted: int) -> None:
        loop = self._loops[at]
        if at == self._across:
            wanted = min(wanted, MAX_BLOCKS)
        elif at:
            # The loops within a block share one table, and so do those between blocks.
            others = (other for other in range(1, len(self._loops)) if other not in (at, self._across))
            sharing = (other for other in others if stays_in_block(self._loops[other]) == stays_in_block(loop))
            wanted = min(wanted, MAX_ROWS // math.prod(self._extents[other] for other in sharing))
        # Make the tiles equal, so that the last one, which is moved back to fit, repeats little work.
        equal = ceil_div(loop.extent, ceil_div(loop.extent, max(wanted, 1)))
        is_contiguous = any(abs(loop.strides[side]) // self._sizes[side] == 1 for side in (VALUES, DATA))
        if is_contiguous and wanted >= LINE and equal < loop.extent:
            # Cut between cache lines, so that two tiles do not share one.
            equal = min(round_up(equal, LINE), wanted // LINE * LINE)
        self._extents[at] = max(self._extents[at], equal)

    def _run_bytes(self, side: int) -> int:
        """How much of an array, which is not staged, a tile covers in one stretch."""
        run = self._sizes[side]
        for loop, extent in zip(self._loops, self._extents):
            run *= extent if loop.strides[side] == run else 1
        return run

    def _scratch_strides(self, side: int) -> list[int]:
        strides, size = [], self._sizes[side]
        for at, extent in enumerate(self._extents):
            # Pad a pitch that is a multiple of 1 KB, at which the rows would share a few sets of L1.
            size += LINE if at and extent > 1 and size % (16 * LINE) == 0 else 0
            strides.append(size)
            size *= extent
        return strides

    def _as_the_body_sees(self) -> list[Loop]:
        """One tile's loops, with scratch's strides for a side that is staged."""
        columns = [list(column) for column in zip(*(loop.strides for loop in self._loops))]
        for side in (VALUES, DATA):
            columns[side] = self._scratch_strides(side) if self._staged[side] else columns[side]
        return list(map(Loop, self._extents, zip(*columns)))

    def _staging(self, side: int) -> ScratchCopy | None:
        if not self._staged[side]:
            return None
        data_dtype, (items, strides) = self._job.format.data_dtype, self._job.within_pack(side)
        dtypes = (self._job.dtype, self._dtype) if side == VALUES else (data_dtype, data_dtype)
        pairs = zip((loop.strides[side] for loop in self._loops), self._scratch_strides(side))
        loops = [Loop(items, (strides, dtypes[1].itemsize)), *map(Loop, self._extents, pairs)]
        return ScratchCopy(loops, dtypes, self._is_large)

    def _stream_bytes(self, step: int, blocks: int) -> int:
        """The widest streaming store that is aligned everywhere in the result, or 0 for ordinary stores."""
        side = DATA if self._job.encodes else VALUES
        if self._staged[side] or not self._is_large:
            return 0
        (first, *outer), size, run = self._loops, self._sizes[side], self._run_bytes(side)
        packs = [step, first.extent, self._extents[0]]
        if blocks > 1 and self._across:
            # The stores then lie along the loop between blocks.
            packs = [
                step * count for count in (blocks, outer.pop(self._across - 1).extent, self._extents[self._across])
            ]
        starts = (self._phase + self._offsets[side], *(loop.strides[side] for loop in outer))
        unit = math.gcd(self._target.vector_bytes, *(count * size for count in packs), *starts)
        is_whole = math.gcd(run, *starts) % LINE == 0 and blocks == 1
        return unit if unit >= LANE and (is_whole or run >= STREAMED_RUN_BYTES) else 0
