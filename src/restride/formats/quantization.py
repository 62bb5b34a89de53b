"""Quantising and dequantising as loop nests. Each loop either stays within a block or steps between blocks."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from restride.formats.format import FLOAT32, Format
from restride.layout.rounding import ceil_div
from restride.plan.conversion import FLOATS
from restride.plan.nest import Loop, Nest

# The operands are the floats, their quantised form, each plane, and last a C-ordered temporary with the int32 key of
# each statistic of each block. A backend allocates that only for blocks too large to measure and encode in one visit.
VALUES, DATA, FIRST_PLANE, KEYS = 0, 1, 2, -1
KEY_BYTES = 4
# Each dim that ends in a partial block doubles the number of nests.
MAX_RAGGED_DIMS = 8

Shape = tuple[int, ...]
# What a kernel does. "measure" writes each block's statistics to the temporary, and "encode" reads them from there.
# "quantize" does both in one visit, without the temporary.
Stage = Literal["quantize", "measure", "encode", "dequantize"]


def block_extents(format: Format, block: Sequence[int] | None, rank: int) -> Shape:
    """The block's extent along every dim, in which -1 is the whole dim."""
    if format.block:
        if rank == 0:
            raise ValueError(f"this format has blocks of {format.block} along the last dim: expected at least one dim")
        if block is not None and tuple(block) != (*[1] * (len(block) - 1), format.block):
            raise ValueError(f"block={tuple(block)} is not this format's: expected None or ({format.block},)")
        block = block or (format.block,)
    if block is None:
        return (*[1] * (rank - 1), format.usual_block) if format.usual_block else (-1,) * rank
    if len(block) > rank:
        raise ValueError(f"block={tuple(block)} has {len(block)} extents: expected at most the array's rank, {rank}")
    if any(extent < 1 and extent != -1 for extent in block):
        raise ValueError(f"block={tuple(block)} has an extent below 1: expected positive ones, or -1 for a whole dim")
    if (last := block[-1] if block else 1) != -1 and last % format.packing.codes:
        raise ValueError(f"block={tuple(block)} would split a pack: expected a multiple of {format.packing.codes} last")
    return (*[1] * (rank - len(block)), *block)


def scale_shape(shape: Sequence[int], block: Shape) -> Shape:
    """A dim of extent 0 has no blocks."""
    return tuple([int(bool(extent)) if step == -1 else ceil_div(extent, step) for extent, step in zip(shape, block)])


def data_shape(format: Format, shape: Sequence[int]) -> Shape:
    packing = format.packing
    if packing.codes == 1:
        return tuple(shape)
    if not shape or shape[-1] % packing.codes:
        pack = "a byte" if packing.nbytes == 1 else f"{packing.nbytes} bytes"
        raise ValueError(
            f"input has shape {tuple(shape)}, and {packing.codes} values of the last dim share {pack}: "
            f"expected a multiple of {packing.codes} there"
        )
    return (*shape[:-1], format.data_extent(shape[-1]))


def values_shape(format: Format, shape: Sequence[int]) -> Shape:
    if format.packing.codes == 1:
        return tuple(shape)
    items = format.data_extent(format.packing.codes)
    if not shape or shape[-1] % items:
        raise ValueError(f"data has shape {tuple(shape)}: expected whole packs of {items} along the last dim")
    return (*shape[:-1], format.values_extent(shape[-1]))


def measured_dtype(dtype: np.dtype) -> np.dtype:
    """All but float16 and bfloat16 in native byte order are measured as float32."""
    return dtype if dtype in FLOATS and dtype.itemsize <= 4 else FLOAT32


def stays_in_block(loop: Loop) -> bool:
    return bool(loop.strides[KEYS] == 0)


class Quantization(NamedTuple):
    """What a backend is handed: a checked call on values that are not empty. `strides` are in bytes."""

    format: Format
    # False to dequantise.
    encodes: bool
    # The dtype and shape of the floats, not of their quantised form.
    dtype: np.dtype
    shape: Shape
    block: Shape
    # Of every operand but the temporary. A plane that is per tensor has strides of 0.
    strides: tuple[Shape, ...]

    @property
    def block_count(self) -> int:
        return math.prod(scale_shape(self.shape, self.block))

    def within_pack(self, side: int) -> tuple[int, int]:
        """How many items of the values or of the data make a pack, and the distance between them."""
        codes = self.format.packing.codes
        items = codes if side == VALUES else self.format.data_extent(codes)
        return items, self.strides[side][-1] if items > 1 else 0

    def nests(self) -> list[Nest]:
        """A nest for each shape of block, whole or partial, with its loops in the order of the floats in memory.

        An element is a pack. If that has several codes, the first loop is the one along the last dim, even if it
        runs once.
        """
        counts, key_bytes = scale_shape(self.shape, self.block), KEY_BYTES * len(self.format.statistics)
        choices = [self._along(dim, key_bytes * math.prod(counts[dim + 1 :])) for dim in range(len(self.shape))]
        if sum(len(choice) > 1 for choice in choices) > MAX_RAGGED_DIMS:
            raise ValueError(
                f"block={self.block} leaves partial blocks along too many dims of shape {self.shape}: "
                f"expected at most {MAX_RAGGED_DIMS}"
            )
        nests = []
        for parts in itertools.product(*choices):
            loops = [loop for part in reversed(parts) for loop in part.loops]
            first = [loops.pop(0)] if self.format.packing.codes > 1 else []
            loops.sort(key=lambda loop: abs(loop.strides[VALUES]) or math.inf)
            offsets = tuple(sum(part.offsets[operand] for part in parts) for operand in range(len(self.strides) + 1))
            nests.append(Nest((*first, *Nest(tuple(loops), offsets).merged().loops), offsets))
        return nests

    def _along(self, dim: int, key_stride: int) -> list[Nest]:
        """One dim's whole blocks, and its partial one."""
        is_last = dim == len(self.shape) - 1
        codes, items = (self.within_pack(side)[0] if is_last else 1 for side in (VALUES, DATA))
        extent = self.shape[dim] // codes
        step = extent if self.block[dim] == -1 else min(self.block[dim] // codes, extent)
        values, data, *planes = (strides[dim] for strides in self.strides)
        within = (values * codes, data * items, *[0] * len(planes), 0)
        between = (values * codes * step, data * items * step, *planes, key_stride)
        parts = [Nest((Loop(step, within), Loop(extent // step, between)), (0,) * len(within))]
        if extent % step:
            last = ceil_div(extent, step) - 1
            parts.append(Nest((Loop(extent % step, within),), tuple(last * stride for stride in between)))
        return parts
