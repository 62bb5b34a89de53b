"""Filling arrays with lazy tensors, a tile on each thread."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import operand
from restride.arrays.dtypes import from_torch
from restride.arrays.operand import Description, Operand, require_distinct_elements
from restride.arrays.torch import TORCH
from restride.backends.cpu.threads import get_num_threads
from restride.files import lazy, tiles
from restride.files.blocks import Encoded
from restride.files.lazy import Cast, Constant, Joined, Lazy, Narrowed, Permuted, Reshaped, Stored
from restride.files.lost_values import require_cast_kept
from restride.files.tiles import Box, within
from restride.ops.assembly import copyto

# A tile that is computed, or checked after a cast, is read again while it is still in the cache.
COMPUTED_TILE_BYTES = 2 << 20
# A tile that is only a view of a mapped file takes no memory of its own, and a large one saves page faults.
MAPPED_TILE_BYTES = 16 << 20
# The least that a tile covers of the array's innermost dim, so that a transposition writes whole cache lines.
LEAST_RUN_BYTES = 512
# More threads than this add no bandwidth, and each holds a tile.
MAX_THREADS = 16


class Target(NamedTuple):
    """`array` is a NumPy view if the memory is the host's. Tied weights have one `identity`."""

    array: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    identity: Hashable
    operand: Operand | None = None


def target_of(array: Any, name: str) -> Target:
    if type(array) is np.ndarray and array.dtype.hasobject and array.flags.writeable:
        return Target(array, array.shape, array.dtype, id(array))
    if TORCH.accepts(array):
        if array.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no memory: call the model's to_empty() first")
        array = array.detach()
        # torch's own copy reaches every kind of device.
        if not array.is_cpu and type(array) is sys.modules["torch"].Tensor:
            shape, dtype = tuple(array.shape), from_torch(array.dtype)
            description = Description(shape, tuple(step * dtype.itemsize for step in array.stride()), dtype)
            require_distinct_elements(description, name)
            return Target(array, shape, dtype, (array.device, array.data_ptr(), description))
    described = operand(array, name, write=True)
    shape, strides, dtype, device = description = described.description
    if not description.is_compact:
        require_distinct_elements(description, name)
    if device != "cpu" or not isinstance(strides, tuple):
        return Target(array, shape, dtype, id(array))
    identity = (described.address, description) if all(shape) else name
    return Target(described.to_numpy(write=True), shape, dtype, identity, described)


class _Job(NamedTuple):
    """A thread does `work`. If that returns a function, the caller's thread, whose stream a device uses, calls it."""

    nbytes: int
    work: Callable[[], Callable[[], object] | None]


def fill(pairs: Sequence[tuple[Lazy, Target]]) -> None:
    """Each tensor has the shape and the dtype of its target."""
    threads, running = min(get_num_threads(), MAX_THREADS), deque[Future[list[Any]]]()
    jobs = (job for tensor, target in pairs if tensor.nbytes for job in _jobs(tensor, target.array))
    pool = ThreadPoolExecutor(threads, "restride-load", initializer=lazy.maps_files.set, initargs=(True,))

    def finish_oldest() -> None:
        for rest in filter(None, running.popleft().result()):
            rest()

    try:
        for batch in _batches(jobs):
            running.append(pool.submit(_run, batch))
            if len(running) > 2 * threads:
                finish_oldest()
        while running:
            finish_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
    for _, target in pairs:
        if target.operand is not None:
            target.operand.adapter.written(target.operand)


def _batches(jobs: Iterator[_Job]) -> Iterator[list[_Job]]:
    """Handing a small job to a thread would take longer than the job."""
    batch, nbytes = [], 0
    for job in jobs:
        batch.append(job)
        if (nbytes := nbytes + job.nbytes) >= MAPPED_TILE_BYTES // 2:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _run(batch: Sequence[_Job]) -> list[Any]:
    return [job.work() for job in batch]


def _jobs(tensor: Lazy, array: Any) -> Iterator[_Job]:
    if not isinstance(array, np.ndarray):
        boxes = (
            _tiles(tensor, None, COMPUTED_TILE_BYTES) if hasattr(array, "__getitem__") else [tiles.whole(tensor.shape)]
        )
        for box in boxes:
            yield _Job(_bytes_in(box, tensor), partial(_read_for_device, tensor, box, array))
        return
    # Whatever only moves elements is undone on the array, so that each element is copied once.
    if isinstance(tensor, Permuted):
        yield from _jobs(tensor.input, array.transpose(np.argsort(tensor.dims)))
    elif isinstance(tensor, Reshaped) and (view := _reshaped_view(array, tensor.input.shape)) is not None:
        yield from _jobs(tensor.input, view)
    elif isinstance(tensor, Joined):
        edges = np.cumsum([input.shape[tensor.dim] for input in tensor.inputs[:-1]], dtype=np.int64)
        for input, part in zip(tensor.inputs, np.split(array, edges, tensor.dim)):
            yield from _jobs(input, part) if part.size else ()
    elif isinstance(tensor, Stored) and array.flags.c_contiguous and array.nbytes < MAPPED_TILE_BYTES // 2:
        yield _Job(array.nbytes, partial(_read_whole, tensor, array))
    else:
        is_mapped = _is_view(tensor.input if isinstance(tensor, Cast) else tensor)
        for box in _tiles(tensor, array, MAPPED_TILE_BYTES if is_mapped else COMPUTED_TILE_BYTES):
            yield _Job(_bytes_in(box, tensor), partial(_copy, tensor, box, array))


def _bytes_in(box: Box, tensor: Lazy) -> int:
    return math.prod(tiles.extents_of(box)) * tensor.element_bytes


def _reshaped_view(array: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    with suppress(ValueError):
        return array.reshape(shape, copy=False)
    return None


def _is_view(tensor: Lazy) -> bool:
    return isinstance(tensor, Stored) or (isinstance(tensor, Narrowed | Permuted) and _is_view(tensor.input))


def _tiles(tensor: Lazy, array: np.ndarray | None, nbytes: int) -> Iterator[Box]:
    """Tiles that follow the file, since an array in memory does not mind short runs."""
    shape, most = tensor.shape, nbytes // tensor.element_bytes
    steps = tensor.block if isinstance(tensor, Encoded) else tensor.chunks or [1] * len(shape)
    tile = list(map(min, steps, shape))
    dims = [dim for dim in reversed(tensor.order) if shape[dim] > 1]
    innermost = sorted(dims, key=lambda dim: -dim if array is None else abs(array.strides[dim]))[:1]
    for growing, wanted in ((innermost, LEAST_RUN_BYTES // tensor.dtype.itemsize), (dims, most)):
        for dim in growing:
            # Powers of two fit the blocks of quantised tensors.
            while tile[dim] < min(shape[dim], wanted) and 2 * math.prod(tile) <= most:
                tile[dim] = min(2 * tile[dim], shape[dim])
    return tiles.grid(shape, tile)


def _read_whole(tensor: Stored, array: np.ndarray) -> None:
    with open(tensor.file.path, "rb", buffering=0) as file:
        tiles.read_at(file, tiles.bytes_of(array).data, tensor.offset)
        tensor.file.require_unchanged(os.fstat(file.fileno()))


def _copy(tensor: Lazy, box: Box, array: np.ndarray) -> None:
    part = array[within(box, tiles.whole(array.shape))]
    if isinstance(tensor, Cast):
        values = tensor.input.read(box)
        # A cast that widens to float32 or float64 loses nothing.
        if part.dtype.kind == "f" and part.itemsize >= max(4, 2 * values.itemsize):
            copyto(part, values)
            return
        for piece in _tiles(Constant(values), part, COMPUTED_TILE_BYTES):
            at = within(piece, tiles.whole(part.shape))
            copyto(part[at], values[at])
            require_cast_kept(values[at], part[at], tensor.name, tensor.allows_truncation)
    elif array.dtype.hasobject:
        part[...] = tensor.read(box)
    else:
        copyto(part, tensor.read(box))


def _read_for_device(tensor: Lazy, box: Box, array: Any) -> Callable[[], object]:
    # torch takes only writable arrays, and a mapped file is not one.
    values = np.require(tiles.dense(tensor.read(box)), requirements=["WRITEABLE", "ALIGNED"])

    def send() -> None:
        part = array if values.shape == tensor.shape else array[within(box, tiles.whole(tensor.shape))]
        if TORCH.accepts(part):
            part.copy_(sys.modules["torch"].from_numpy(tiles.bytes_of(values)).view(part.dtype).view(values.shape))
        else:
            copyto(part, values)

    return send
