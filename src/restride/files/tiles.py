"""Cutting an array in a file into tiles, and reading and writing those.

A tile is a box of the array's dims, shaped so that its contiguous runs are about equally long in the input and in the
result. So even a full transposition of bytes moves kilobytes with each call. Nothing is mapped: mapped pages count as
resident, and turn a full disk into SIGBUS.
"""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from restride import system
from restride.ops.views import contiguous

# The largest tile. Four times as much would halve the system calls of a full transposition.
TILE_BYTES = 128 << 20
# A tile stops growing once its runs are this long. Smaller tiles stay in the cache, and each costs some 100 us.
LONG_RUN_BYTES = 4 << 20

# The indices along each dim.
Box = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def extents_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def with_dim(box: Box, dim: int, indices: range) -> Box:
    return (*box[:dim], indices, *box[dim + 1 :])


def within(box: Box, outer: Box) -> tuple[slice | EllipsisType, ...]:
    """Where `box` lies in an array that holds `outer`. The ellipsis keeps an array of no dims an array."""
    return (*(slice(inner.start - around.start, inner.stop - around.start) for inner, around in zip(box, outer)), ...)


def dense(array: np.ndarray) -> np.ndarray:
    """The array in C order. Whole elements are moved, so that the gaps between fields travel too."""
    if array.flags.c_contiguous or array.dtype.hasobject:
        return np.asarray(array, order="C")
    return contiguous(array.view(f"V{array.itemsize}")).view(array.dtype)


def bytes_of(buffer: Any) -> np.ndarray:
    return buffer.reshape(-1).view(np.uint8) if isinstance(buffer, np.ndarray) else np.frombuffer(buffer, np.uint8)


def tiles_of(
    shape: Sequence[int], order: Sequence[int], element_bytes: int, chunks: Sequence[int] | None = None
) -> Iterator[Box]:
    """Cover an array whose dims lie in the input in `order`, outermost first. Each of its `chunks` is in one tile."""
    return grid(shape, choose_tile(shape, order, element_bytes, chunks))


def grid(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Box]:
    for corner in itertools.product(*(range(0, extent, step) for extent, step in zip(shape, tile))):
        yield tuple(range(start, min(start + step, extent)) for start, step, extent in zip(corner, tile, shape))


def choose_tile(
    shape: Sequence[int], order: Sequence[int], element_bytes: int, chunks: Sequence[int] | None = None
) -> list[int]:
    """Keep doubling whichever file's runs are shorter."""
    steps, most_elements = chunks or [1] * len(shape), TILE_BYTES // element_bytes
    tile = list(map(min, steps, shape))
    while tile != list(shape):
        length, dim = min(run_of(tile, shape, side) for side in (order, range(len(shape))))
        long_enough = LONG_RUN_BYTES * tile[dim] // (length * element_bytes)
        grown = min(2 * tile[dim], shape[dim], long_enough, most_elements // (math.prod(tile) // tile[dim]))
        grown -= grown % steps[dim] if grown < shape[dim] else 0
        if grown <= tile[dim]:
            break
        tile[dim] = grown
    return tile


def run_of(extents: Sequence[int], shape: Sequence[int], order: Sequence[int]) -> tuple[int, int]:
    """The elements in each of a box's runs in a file whose dims are in `order`, and the dim that ends them."""
    length, dim = 1, 0
    for dim in reversed(order):
        length *= extents[dim]
        if extents[dim] < shape[dim]:
            break
    return length, dim


def runs(array: np.ndarray, box: Box, shape: Sequence[int]) -> Iterator[tuple[int, memoryview]]:
    """Each run's position in a C-ordered file of `shape`, and its bytes in a C-ordered `array` of `box`."""
    length = array.size if array.shape == shape else run_of(array.shape, shape, range(len(shape)))[0]
    data, size = bytes_of(array).data, length * array.itemsize
    if length == array.size:
        first = 0
        for indices, extent in zip(box, shape):
            first = first * extent + indices.start
        yield first * array.itemsize, data
        return
    starts, stride, inside = np.zeros(1, np.int64), array.itemsize, 1
    for indices, extent in zip(reversed(box), reversed(shape)):
        count = len(indices) if inside >= length else 1
        starts = np.add.outer((indices.start + np.arange(count)) * stride, starts).ravel()
        stride, inside = stride * extent, inside * len(indices)
    for index, start in enumerate(starts.tolist()):
        yield start, data[index * size : (index + 1) * size]


def read_at(file: io.FileIO, run: memoryview, position: int) -> None:
    while run:
        count = system.read_some(file, run, position)
        if count == 0:
            raise ValueError(f"the input ends at byte {position}: it was truncated while it was being read")
        run, position = run[count:], position + count


def write_at(file: io.FileIO, run: memoryview, position: int) -> None:
    while run:
        count = system.write_some(file, run, position)
        run, position = run[count:], position + count
