"""Sending a builtin's copies to the CPU or to a GPU, according to where their arrays are.

All arrays on a GPU must share one device and one stream. Host arrays must be pinned, which the launch checks.
"""

from typing import Annotated, cast

from restride.backends.cpu.batch import Batch, open_batch
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.pool import run_batch
from restride.backends.cuda.work import FILL, Driver, Work, add_job, start_work
from restride.backends.nest import Nest
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address, call, python_object
from restride.jit.structs import WORD, Array, Inline
from restride.runtime.native.arrays import (
    Strided,
    allocate,
    allocate_cupy,
    is_cupy,
    read_cupy,
    read_numpy_or_torch,
    stream_of_cupy,
    torch_stream,
)

_TOOLBOX, _LAUNCHERS, _WAITS, _DRIVER = (
    python_object(name, name) for name in ("toolbox", "launchers", "waits", "driver")
)


class DeviceBatch(Batch):
    """Once an array on a GPU has been read, `gpu` is its ordinal plus 1, and the copies go to `work_on_gpu`."""

    context: Object
    gpu: int
    # A bit for each library whose stream has been asked for.
    libraries: int
    work_on_gpu: Annotated[Work, Inline()]


def open_for(batch: DeviceBatch, context: Object) -> bool:
    toolbox = c.PyObject_GetAttr(context, _TOOLBOX)
    opened = open_batch(batch, toolbox)
    c.Py_DecRef(toolbox)
    batch.context, batch.gpu, batch.libraries = context, 0, 0
    return opened


def read_anywhere(batch: DeviceBatch, item: Object, write: bool) -> Strided:
    array = read_cupy(batch, item) if is_cupy(item) else read_numpy_or_torch(batch, item, write)
    if not array or not array.gpu:
        return array
    work, library = batch.work_on_gpu, 1 << array.is_tensor
    if not batch.gpu:
        batch.gpu = array.gpu
        start_work(work)
    if array.gpu != batch.gpu:
        return NULL
    if not batch.libraries & library:
        stream = torch_stream(batch, array) if array.is_tensor else stream_of_cupy(batch, array)
        if not stream or (batch.libraries and c.PyLong_AsSsize_t(stream) != work.stream):
            return NULL
        work.stream, batch.libraries = c.PyLong_AsSsize_t(stream), batch.libraries | library
    return array


def read_all(batch: DeviceBatch, items: Object) -> Array[int]:
    """A `Strided` for each input in a tuple that is not empty, if they are all in one place."""
    found = cast(Array[int], reserve(batch, c.PyTuple_Size(items) * WORD))
    for position in range(c.PyTuple_Size(items) if found else 0):
        array = read_anywhere(batch, c.PyTuple_GetItem(items, position), False)
        found[position] = address(array)
        if not array or array.gpu != cast(Strided, found[0]).gpu:
            return NULL
    return found


def allocate_beside(
    batch: Batch, like: Strided, allocator: Object, rank: int, shape: Array[int], dtype: Object, nbytes: int
) -> Strided:
    if like.gpu and not like.is_tensor:
        return allocate_cupy(batch, like, rank, shape, dtype)
    return allocate(batch, like, allocator, rank, shape, dtype, nbytes)


def add_between(batch: DeviceBatch, nest: Nest, source: Strided, destination: Strided, kind: int) -> bool:
    """Add a normalised nest that is not empty. `kind` is that of a GPU's job, and a `FILL` has no `source`."""
    source_gpu = source.gpu if kind != FILL else 0
    if not source_gpu | destination.gpu:
        return add_copy(batch, nest)
    job = add_job(batch, batch.work_on_gpu, kind, nest)
    if job:
        job.host_source = 0 if source_gpu or kind == FILL else source.object
        job.host_destination = 0 if destination.gpu else destination.object
    return address(job) != 0


def run_anywhere(batch: DeviceBatch, most_threads: int, known_apart: bool) -> bool:
    """As `run_batch`. It declines a batch that has copies for both the CPU and a GPU."""
    work = batch.work_on_gpu
    if not batch.gpu or not work.count:
        return run_batch(batch, most_threads, known_apart)
    if batch.count:
        return False
    work.waits = keep(batch, c.PyObject_GetAttr(batch.context, _WAITS)) == c.TRUE
    launchers = keep(batch, c.PyObject_GetAttr(batch.context, _LAUNCHERS))
    ordinal = keep(batch, c.PyLong_FromSsize_t(batch.gpu - 1)) if launchers else 0
    launcher = keep(batch, c.PyObject_GetItem(launchers, ordinal)) if ordinal else 0
    packed = keep(batch, c.PyObject_GetAttr(launcher, _DRIVER)) if launcher else 0
    return packed != 0 and call(cast(Driver, c.PyBytes_AsString(packed)).queue, batch, work, launcher, known_apart) != 0
