"""A tensor whose elements lie in a file with any strides, as a view of a torch storage does."""

import math
from collections.abc import Sequence

import numpy as np

from restride.arrays.operand import dense_strides
from restride.files import tiles
from restride.files.lazy import InputFile, Lazy, Permuted, Stored
from restride.files.tiles import Box, extents_of, with_dim
from restride.ops.assembly import cat


class Strided(Lazy):
    """`strides` count elements, and are not negative. They may leave gaps, or repeat elements."""

    def __init__(self, file: InputFile, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype):
        super().__init__(shape, dtype, _outermost_first(strides), 2 * dtype.itemsize)
        self.file, self.offset, self.strides = file, offset, tuple(strides)

    def read(self, box: Box) -> np.ndarray:
        extents, itemsize = extents_of(box), self.dtype.itemsize
        span = span_of(extents, self.strides)
        # Gaps are read along with the elements, so the box is halved until they take little memory.
        if span > max(2 * math.prod(extents), tiles.LONG_RUN_BYTES // itemsize):
            dim = next(dim for dim in self.order if extents[dim] > 1)
            halves = box[dim][: extents[dim] // 2], box[dim][extents[dim] // 2 :]
            return cat([tiles.dense(self.read(with_dim(box, dim, half))) for half in halves], dim)
        first = sum(indices.start * stride for indices, stride in zip(box, self.strides))
        run = Stored(self.file, self.offset + first * itemsize, [span], self.dtype).read((range(span),))
        steps = [stride * itemsize for stride in self.strides]
        return np.ndarray(extents, self.dtype, run.view(np.uint8), 0, steps)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a view's first to its last."""
    return all(shape) and 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))


def strided(file: InputFile, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype) -> Lazy:
    """The simplest lazy tensor for such a view."""
    strides = [stride * (extent > 1) for extent, stride in zip(shape, strides)]
    for order in (list(range(len(shape))), _outermost_first(strides)):
        stored = Stored(file, offset, [shape[dim] for dim in order], dtype)
        pairs = zip(order, dense_strides(stored.shape, 1))
        if not all(shape) or all(strides[dim] == stride or shape[dim] == 1 for dim, stride in pairs):
            return stored if order == sorted(order) else Permuted(stored, list(map(order.index, sorted(order))))
    return Strided(file, offset, shape, strides, dtype)


def _outermost_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])
