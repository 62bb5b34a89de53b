"""Filling arrays with lazy tensors, a tile on each thread."""

import ctypes
import math
import sys
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from restride.arrays import operand
from restride.arrays.dtypes import from_torch
from restride.arrays.operand import Description, Operand, require_distinct_elements
from restride.arrays.torch import TORCH, plain_address
from restride.backends.cpu.threads import get_num_threads
from restride.files import tiles
from restride.files.blocks import Encoded
from restride.files.lazy import Cast, Constant, Joined, Lazy, MappedFiles, Narrowed, Permuted, Reshaped, Stored
from restride.files.lost_values import cast_into, is_widening, narrows_in_one_pass
from restride.files.tiles import Box, within
from restride.ops.assembly import copyto, copyto_many

# A tile that is computed, or checked after a cast, is read again while it is still in the cache.
COMPUTED_TILE_BYTES = 2 << 20
# A tile that is only a view of a mapped file takes no memory of its own, and a large one saves page faults.
MAPPED_TILE_BYTES = 16 << 20
# The least that a tile covers of the array's innermost dim, so that a transposition writes whole cache lines.
LEAST_RUN_BYTES = 512
# With smaller jobs than this on average, threads would spend their time passing the GIL to one another.
LEAST_THREADED_BYTES = 256 << 10
# More threads than this add no bandwidth, and each holds a tile.
MAX_THREADS = 16


class Target(NamedTuple):
    """`array` is a NumPy view if the memory is the host's. Tied weights have one `identity`."""

    array: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    identity: Hashable
    # Whose library is to be told of the writing: a plain torch tensor, or any other array's operand.
    owner: Any = None


def plain_target(tensor: Any) -> Target | None:
    """For a C-ordered torch tensor on the host. A model has thousands, and `target_of` takes five times as long."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    if not tensor.is_contiguous() or not (address := plain_address(tensor, nbytes := tensor.nbytes)) or not nbytes:
        return None
    view = np.ndarray(tensor.shape, dtype := from_torch(tensor.dtype), (ctypes.c_char * nbytes).from_address(address))
    return Target(view, view.shape, dtype, (address, view.shape, view.strides, dtype), tensor)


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
    identity = (described.address, shape, strides, dtype) if all(shape) else name
    return Target(described.to_numpy(write=True), shape, dtype, identity, described)


class _Job(NamedTuple):
    """Copying a box of `tensor` to the same box of `array`. Without a box, it is a small `Stored` in C order."""

    nbytes: int
    tensor: Lazy
    box: Box | None
    array: Any


def fill(pairs: Sequence[tuple[Lazy, Target]]) -> None:
    """Each tensor has the shape and the dtype of its target."""
    threads, running = min(get_num_threads(), MAX_THREADS), deque[Future[list[Any]]]()
    jobs = (
        job
        for tensor, target in pairs
        if all(tensor.shape) and tensor.dtype.itemsize
        for job in _jobs(tensor, target.array)
    )
    pool = ThreadPoolExecutor(threads, "restride-load")

    def finish(unsent: list[tuple[_Job, np.ndarray]]) -> None:
        # A device is written on the caller's thread, whose stream it uses.
        for job, values in unsent:
            _send(values, job)

    try:
        for batch in _batches(jobs):
            if sum(job.nbytes for job in batch) < len(batch) * LEAST_THREADED_BYTES:
                finish(_run(batch))
                continue
            running.append(pool.submit(_run, batch))
            if len(running) > 2 * threads:
                finish(running.popleft().result())
        while running:
            finish(running.popleft().result())
    finally:
        pool.shutdown(cancel_futures=True)
    _report_written([target.owner for _, target in pairs if target.owner is not None])


def _report_written(owners: Sequence[Any]) -> None:
    for owner in owners:
        if isinstance(owner, Operand):
            owner.adapter.written(owner)
    if plain := [owner for owner in owners if not isinstance(owner, Operand)]:
        sys.modules["torch"].autograd.graph.increment_version(plain)


def _batches(jobs: Iterator[_Job]) -> Iterator[list[_Job]]:
    """Handing a small job to a thread would take longer than the job."""
    batch, nbytes = [], 0
    for job in jobs:
        batch.append(job)
        if (nbytes := nbytes + job.nbytes) >= MAPPED_TILE_BYTES // 2:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _run(batch: Sequence[_Job]) -> list[tuple[_Job, np.ndarray]]:
    """Gives the values that are still to be sent to a device."""
    unsent, arrays, sources = [], [], []
    with MappedFiles() as files:
        for job in batch:
            _, tensor, box, array = job
            if box is None:
                assert isinstance(tensor, Stored)
                if (pages := files.pages_of(tensor.file)) is None:
                    tensor.read_into(array, tiles.whole(tensor.shape))
                else:
                    arrays.append(array)
                    sources.append(np.ndarray(tensor.shape, tensor.dtype, pages, tensor.offset))
            elif isinstance(array, np.ndarray):
                _copy(tensor, box, array)
            else:
                # torch takes only writable arrays, and a mapped file is not one.
                unsent.append((job, np.require(tiles.dense(tensor.read(box)), requirements=["WRITEABLE", "ALIGNED"])))
        # One call, since each gives up the GIL and then waits for it.
        copyto_many(arrays, sources)
    return unsent


def _jobs(tensor: Lazy, array: Any) -> Iterator[_Job]:
    if not isinstance(array, np.ndarray):
        boxes = (
            _tiles(tensor, None, COMPUTED_TILE_BYTES) if hasattr(array, "__getitem__") else [tiles.whole(tensor.shape)]
        )
        for box in boxes:
            yield _Job(_bytes_in(box, tensor), tensor, box, array)
        return
    if type(tensor) is Stored and array.flags.c_contiguous and array.nbytes <= MAPPED_TILE_BYTES:
        yield _Job(array.nbytes, tensor, None, array)
    # Whatever only moves elements is undone on the array, so that each element is copied once.
    elif isinstance(tensor, Permuted):
        yield from _jobs(tensor.input, array.transpose(np.argsort(tensor.dims)))
    elif isinstance(tensor, Reshaped) and (view := _reshaped_view(array, tensor.input.shape)) is not None:
        yield from _jobs(tensor.input, view)
    elif isinstance(tensor, Joined):
        edges = np.cumsum([input.shape[tensor.dim] for input in tensor.inputs[:-1]], dtype=np.int64)
        for input, part in zip(tensor.inputs, np.split(array, edges, tensor.dim)):
            yield from _jobs(input, part) if part.size else ()
    else:
        is_mapped = _is_view(tensor.input if isinstance(tensor, Cast) else tensor)
        for box in _tiles(tensor, array, MAPPED_TILE_BYTES if is_mapped else COMPUTED_TILE_BYTES):
            yield _Job(_bytes_in(box, tensor), tensor, box, array)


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
    if math.prod(shape) <= most:
        return iter([tiles.whole(shape)])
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


def _copy(tensor: Lazy, box: Box, array: np.ndarray) -> None:
    part = array[within(box, tiles.whole(array.shape))]
    if isinstance(tensor, Cast):
        values = tensor.input.read(box)
        if is_widening(values.dtype, part.dtype) or narrows_in_one_pass(part, values):
            cast_into(part, values, tensor.name, tensor.allows_truncation)
            return
        for piece in _tiles(Constant(values), part, COMPUTED_TILE_BYTES * values.itemsize // part.itemsize):
            at = within(piece, tiles.whole(part.shape))
            cast_into(part[at], values[at], tensor.name, tensor.allows_truncation)
    elif array.dtype.hasobject:
        part[...] = tensor.read(box)
    else:
        copyto(part, tensor.read(box))


def _send(values: np.ndarray, job: _Job) -> None:
    _, tensor, box, array = job
    part = array if values.shape == tensor.shape else array[within(cast(Box, box), tiles.whole(tensor.shape))]
    if TORCH.accepts(part):
        part.copy_(sys.modules["torch"].from_numpy(tiles.bytes_of(values)).view(part.dtype).view(values.shape))
    else:
        copyto(part, values)
