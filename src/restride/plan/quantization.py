"""Quantising and dequantising as loop nests. Each loop either stays within a block or steps between blocks."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from restride.layout.rounding import ceil_div
from restride.plan.conversion import FLOATS
from restride.plan.formats import FLOAT32, Format
from restride.plan.nest import Loop, Nest

# The operands: the floats, their quantised form, the scales, and a C-ordered float32 temporary with each block's amax
# (largest magnitude). A backend allocates the temporary only for blocks that are too large to measure and encode in one
# visit.
VALUES, DATA, SCALE, AMAX = range(4)
AMAX_BYTES = 4
# Each dim that ends in a partial block doubles the number of nests.
MAX_RAGGED_DIMS = 8

Shape = tuple[int, ...]
# What a kernel does. "measure" writes each block's amax to the temporary, and "encode" reads it from there. "quantize"
# does both in one visit, without the temporary.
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
        return (-1,) * rank
    if len(block) > rank:
        raise ValueError(f"block={tuple(block)} has {len(block)} extents: expected at most the array's rank, {rank}")
    if any(extent < 1 and extent != -1 for extent in block):
        raise ValueError(f"block={tuple(block)} has an extent below 1: expected positive ones, or -1 for a whole dim")
    return (*[1] * (rank - len(block)), *block)


def scale_shape(shape: Sequence[int], block: Shape) -> Shape:
    """A dim of extent 0 has no blocks."""
    return tuple([int(bool(extent)) if step == -1 else ceil_div(extent, step) for extent, step in zip(shape, block)])


def data_shape(format: Format, shape: Sequence[int]) -> Shape:
    if format.per_byte == 1:
        return tuple(shape)
    if shape[-1] % format.per_byte:
        raise ValueError(
            f"input has shape {tuple(shape)}, and {format.per_byte} values of the last dim share a byte: "
            f"expected a multiple of {format.per_byte} there"
        )
    return (*shape[:-1], shape[-1] // format.per_byte)


def values_shape(format: Format, shape: Sequence[int]) -> Shape:
    return (*shape[:-1], shape[-1] * format.per_byte) if shape else ()


def measured_dtype(dtype: np.dtype) -> np.dtype:
    """All but float16 and bfloat16 in native byte order are measured as float32."""
    return dtype if dtype in FLOATS and dtype.itemsize <= 4 else FLOAT32


def stays_in_block(loop: Loop) -> bool:
    return bool(loop.strides[AMAX] == 0)


class Quantization(NamedTuple):
    """What a backend is handed: a checked call on values that are not empty. `strides` are in bytes."""

    format: Format
    # False to dequantise.
    encodes: bool
    # The dtype and shape of the floats, not of their quantised form.
    dtype: np.dtype
    shape: Shape
    block: Shape
    strides: tuple[Shape, Shape, Shape]

    @property
    def block_count(self) -> int:
        return math.prod(scale_shape(self.shape, self.block))

    @property
    def packed_stride(self) -> int:
        """The distance in bytes between two floats that are packed into one byte of the data, or 0 if none are."""
        return self.strides[VALUES][-1] if self.format.per_byte > 1 else 0

    def nests(self) -> list[Nest]:
        """A nest for each shape of block, whole or partial, with its loops in the order of the floats in memory.

        An element is a byte of the data. If several floats are packed into one, the first loop is the one along the
        last dim, even if it runs once.
        """
        counts = scale_shape(self.shape, self.block)
        choices = [self._along(dim, AMAX_BYTES * math.prod(counts[dim + 1 :])) for dim in range(len(self.shape))]
        if sum(len(choice) > 1 for choice in choices) > MAX_RAGGED_DIMS:
            raise ValueError(
                f"block={self.block} leaves partial blocks along too many dims of shape {self.shape}: "
                f"expected at most {MAX_RAGGED_DIMS}"
            )
        nests = []
        for parts in itertools.product(*choices):
            loops = [loop for part in reversed(parts) for loop in part.loops]
            first = [loops.pop(0)] if self.format.per_byte > 1 else []
            loops.sort(key=lambda loop: abs(loop.strides[VALUES]) or math.inf)
            offsets = tuple(sum(part.offsets[operand] for part in parts) for operand in range(4))
            nests.append(Nest((*first, *Nest(tuple(loops), offsets).merged().loops), offsets))
        return nests

    def _along(self, dim: int, amax_stride: int) -> list[Nest]:
        """One dim's whole blocks, and its partial one."""
        per_byte = self.format.per_byte if dim == len(self.shape) - 1 else 1
        extent = self.shape[dim] // per_byte
        step = extent if self.block[dim] == -1 else min(self.block[dim] // per_byte, extent)
        values, data, scale = (strides[dim] for strides in self.strides)
        within, between = (values * per_byte, data, 0, 0), (values * per_byte * step, data * step, scale, amax_stride)
        parts = [Nest((Loop(step, within), Loop(extent // step, between)), (0, 0, 0, 0))]
        if extent % step:
            last = ceil_div(extent, step) - 1
            parts.append(Nest((Loop(extent % step, within),), tuple(last * stride for stride in between)))
        return parts
