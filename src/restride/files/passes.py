"""Tiles that follow the chunks of both an array's source and its result, in one pass or two.

A tile holds whole chunks of the result, so none is written twice. Along each dim it is at least as long as a chunk of
the source, so none of those lies under more than two tiles along a dim. From planes to columns, such a tile would be
the whole array. Then a first pass copies tiles that suit the source to a temporary file, and a second reads tiles that
suit the result from there.
"""

import copy
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from restride.files import tiles
from restride.files.chunked import Chunked, Index, box_of, overlap
from restride.files.lazy import Cast, InputFile, Lazy, Narrowed, Permuted, Reshaped, Stored
from restride.files.tiles import Box, dense, extents_of
from restride.files.workers import Task, Workers
from restride.layout.rounding import ceil_div

# How often the average chunk may be decoded. Beyond this a second pass is cheaper.
MAX_DECODES = 3
# In a file without chunks, runs shorter than this cost more in system calls than a second pass does.
SHORT_RUN_BYTES = 4 << 10
# Longer runs would save little, and their tiles would leave the caches.
WANTED_RUN_BYTES = 128 << 10

Extents = Sequence[int]


@contextmanager
def tiled(tensor: Lazy, chunks: Extents | None, workers: Workers, beside: Path) -> Iterator[tuple[Lazy, Iterator[Box]]]:
    """What to read in place of `tensor`, and the boxes to read, for a result with these `chunks` or with none."""
    with ExitStack() as stack:

        def spill(array: Lazy, tile: Extents, order: Sequence[int]) -> Lazy:
            return stack.enter_context(_spilled(array, tile, order, workers, beside))

        if tensor.chunks is None and has_chunks(tensor):
            # After a reshape, the source's chunks are not boxes.
            if math.prod(tensor.shape) * tensor.element_bytes <= tiles.TILE_BYTES:
                yield tensor, iter([tiles.whole(tensor.shape)])
                return
            tensor = _unpacked(tensor, spill)
        tile = _one_pass(tensor, chunks)
        if tile is None:
            first, tile = _two_passes(tensor, chunks)
            # The dims that the second pass cuts finest go outermost, which makes its runs longest.
            tensor = spill(tensor, first, sorted(range(len(tile)), key=lambda dim: min(tile[dim] / first[dim], 1)))
        yield tensor, tiles.grid(tensor.shape, tile)


def batched(boxes: Iterable[Box], element_bytes: int, nbytes: int) -> Iterator[tuple[list[Box], int]]:
    """Tiles that together take about `nbytes`, and their number of elements."""
    batch, count = [], 0
    for box in boxes:
        batch.append(box)
        count += math.prod(extents_of(box))
        if count * element_bytes >= nbytes:
            yield batch, count
            batch, count = [], 0
    if batch:
        yield batch, count


def has_chunks(tensor: object) -> bool:
    if isinstance(tensor, Cast | Narrowed | Permuted | Reshaped):
        return has_chunks(tensor.input)
    return isinstance(tensor, Lazy) and tensor.chunks is not None


def _unpacked(tensor: Lazy, spill: Callable[[Lazy, Extents, Sequence[int]], Lazy]) -> Lazy:
    """The same computation, on a copy of its source of which any box is cheap to read."""
    if tensor.chunks is not None:
        tile = _toward(_clipped(tensor.chunks, tensor.shape), tensor.shape, tensor, tiles.TILE_BYTES // 8)
        return spill(tensor, tile, range(len(tile)))
    assert isinstance(tensor, Cast | Narrowed | Permuted | Reshaped)
    tensor = copy.copy(tensor)
    tensor.input = _unpacked(tensor.input, spill)
    return tensor


def _one_pass(tensor: Lazy, chunks: Extents | None) -> Extents | None:
    shape, ones = tensor.shape, [1] * len(tensor.shape)
    if tensor.chunks is None and chunks is None:
        return tiles.choose_tile(shape, tensor.order, tensor.element_bytes)
    reads, writes = list(tensor.chunks or ones), list(chunks or ones)
    tile = _clipped([ceil_div(read, write) * write for read, write in zip(reads, writes)], shape)
    # A chunk of either side has to be in memory whatever its size.
    limit = max(tiles.TILE_BYTES, *(_bytes(_clipped(side, shape), tensor) for side in (reads, writes)))

    def decodes(dim: int) -> float:
        edges = (tile[dim], reads[dim], math.lcm(tile[dim], reads[dim]))
        of_tiles, of_chunks, shared = (ceil_div(shape[dim], step) for step in edges)
        return (of_tiles + of_chunks - shared) / of_chunks

    while shape and decodes(dim := max(range(len(shape)), key=decodes)) > 1:
        longer = min(2 * tile[dim], math.lcm(reads[dim], writes[dim]), shape[dim])
        if longer <= tile[dim] or _bytes(tile, tensor) // tile[dim] * longer > limit // 2:
            break
        tile[dim] = longer
    orders = [tensor.order] * (tensor.chunks is None) + [tuple(range(len(shape)))] * (chunks is None)
    # A tile that is one chunk of each side needs no copy to put it together.
    if orders or reads != writes or 64 * _bytes(tile, tensor) < tiles.LONG_RUN_BYTES:
        tile = _with_long_runs(tile, orders, tensor, limit)
    runs = [tiles.run_of(tile, shape, order)[0] * tensor.element_bytes for order in orders]
    is_cheap = (
        _bytes(tile, tensor) <= limit
        and math.prod(map(decodes, range(len(shape)))) <= MAX_DECODES
        and (tile == list(shape) or all(run >= SHORT_RUN_BYTES for run in runs))
    )
    if tensor.dtype.hasobject and not is_cheap:
        # Strings of any length have no bytes to put in a temporary file.
        return _toward(_clipped(writes, shape), reads, tensor, limit)
    return tile if is_cheap else None


def _two_passes(tensor: Lazy, chunks: Extents | None) -> tuple[Extents, Extents]:
    """Each side's tile, grown toward the other's, so that what two tiles share is large."""
    shape, limit = tensor.shape, tiles.TILE_BYTES // 4
    first, second = (
        _clipped(side, shape) if side else _with_long_runs([1] * len(shape), [order], tensor, limit)
        for side, order in ((tensor.chunks, tensor.order), (chunks, tuple(range(len(shape)))))
    )
    first, second = _toward(first, second, tensor, limit), _toward(second, first, tensor, limit)
    return _with_long_runs(first, [], tensor, limit), _with_long_runs(second, [], tensor, limit)


def _with_long_runs(tile: list[int], orders: Sequence[Sequence[int]], tensor: Lazy, limit: int) -> list[int]:
    """Double `tile` until it is worth a task, and has long runs in files whose dims are in `orders`."""
    while tile != list(tensor.shape):
        length, dim = min(tiles.run_of(tile, tensor.shape, order) for order in orders or [tuple(range(len(tile)))])
        is_long = not orders or length * tensor.element_bytes >= WANTED_RUN_BYTES
        if is_long and 4 * _bytes(tile, tensor) >= tiles.LONG_RUN_BYTES:
            break
        if _bytes(grown := _doubled(tile, dim, tensor), tensor) > limit:
            break
        tile = grown
    return tile


def _toward(tile: list[int], other: Extents, tensor: Lazy, limit: int) -> list[int]:
    """Double `tile` along the dims in which `other` is longer."""
    while shorter := [dim for dim, extent in enumerate(tile) if extent < min(other[dim], tensor.shape[dim])]:
        grown = _doubled(tile, max(shorter, key=lambda dim: other[dim] / tile[dim]), tensor)
        if _bytes(grown, tensor) > limit:
            break
        tile = grown
    return tile


def _doubled(tile: Extents, dim: int, tensor: Lazy) -> list[int]:
    return [*tile[:dim], min(2 * tile[dim], tensor.shape[dim]), *tile[dim + 1 :]]


def _clipped(tile: Extents, shape: Extents) -> list[int]:
    return list(map(min, tile, shape))


def _bytes(tile: Extents, tensor: Lazy) -> int:
    return math.prod(tile) * tensor.element_bytes


class _Spilled(Chunked):
    """Tiles, one after another in a file, each with its dims in the order `stored_order`."""

    def __init__(self, path: Path, like: Lazy, tile: Extents, stored_order: Sequence[int]) -> None:
        super().__init__(like.shape, tile, np.zeros((), like.dtype), False)
        self.file, self.stored_order = InputFile.of(str(path), os.stat(path)), tuple(stored_order)

    def read_chunk(self, index: Index, part: Box) -> np.ndarray:
        box = overlap(box_of(index, self.chunk_shape), tiles.whole(self.shape))
        shape = [len(box[dim]) for dim in self.stored_order]
        stored = Stored(self.file, _position(box, self), shape, self.dtype)
        return Permuted(stored, [self.stored_order.index(dim) for dim in range(len(box))]).read(part)


def _position(tile: Box, tensor: Lazy) -> int:
    """The bytes of the tiles that come before this one."""
    extents = extents_of(tile)
    before = (math.prod([*extents[:dim], at.start, *tensor.shape[dim + 1 :]]) for dim, at in enumerate(tile))
    return sum(before) * tensor.dtype.itemsize


@contextmanager
def _spilled(tensor: Lazy, tile: Extents, order: Sequence[int], workers: Workers, beside: Path) -> Iterator[Lazy]:
    (path := workers.scratch(beside) / secrets.token_hex(8)).touch()
    workers.total += tensor.nbytes
    for box in tiles.grid(tensor.shape, tile):
        count, store = math.prod(extents_of(box)), partial(_write_tile, path, _position(box, tensor))
        compute = partial(_read_tile, tensor, box, order)
        workers.submit(Task(compute, store, count * tensor.dtype.itemsize, count * tensor.element_bytes))
    workers.drain()
    yield _Spilled(path, tensor, tile, order)
    workers.drain()
    path.unlink()


def _read_tile(tensor: Lazy, box: Box, order: Sequence[int]) -> np.ndarray:
    return tiles.bytes_of(dense(tensor.read(box).transpose(order)))


def _write_tile(path: Path, position: int, tile: np.ndarray) -> None:
    with open(path, "r+b", buffering=0) as file:
        tiles.write_at(file, tile.data, position)
