"""The arguments and the state of one call of `run_parts`, and sending its copies to the CPU or to a GPU.

All arrays on a GPU must share one device and one stream. Host arrays must be pinned, which the launch checks.
"""

from typing import Annotated, cast

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.batch import Batch, clear_batch, take_toolbox
from restride.backends.cpu.indexing import Indexing
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.pool import run_batch
from restride.backends.cuda.jobs import FILL, Driver, JobList, add_job, start_work
from restride.backends.nest import Element, Nest, Span
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.builtin import WRITEABLE
from restride.jit.externs import Object, Tuple
from restride.jit.native import NULL, address, call, place_of, python_object
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.runtime.context import GATHER, INDEXED, PAIRS, VIEW
from restride.runtime.native.arrays import (
    NumPyArray,
    Strided,
    allocate,
    allocate_cupy,
    describe,
    is_cupy,
    read_cupy,
    read_numpy_or_torch,
    stream_of_cupy,
    torch_stream,
    type_of,
)
from restride.runtime.native.numpy_allocator import NDARRAY

_TOOLBOX, _QUEUES, _WAITS, _DRIVER = (python_object(name, name) for name in ("toolbox", "queues", "waits", "driver"))
_FEW_SOURCES = 8


class CallArguments(Struct):
    """The arguments of `run_parts`, in order."""

    context: Object
    # One of the kinds of call in `runtime/context.py`, which says what each takes.
    kind: Object
    inputs: Object
    out: Object
    operation: Object
    arguments: Tuple
    dtype: Object
    scale: Object
    bias: Object
    # The constant that fills a result's gaps.
    value: Object
    # `allocator(shape, dtype)` makes the result, if the first input's library should not.
    allocator: Object


_ARGUMENTS = len(CallArguments.FIELDS)


class Factors(Struct):
    """A table of scales and biases, and how many rows a step along each dim of the result moves in it."""

    table: int
    row_steps: Annotated[Array[int], Inline(MAX_RANK)]


class CallState(Batch):
    given: Annotated[CallArguments, Inline()]
    kind: int
    # The addresses of a `Strided` for each input, and for each of the user's arrays that is written.
    sources: Array[int]
    source_count: int
    few_sources: Annotated[Array[int], Inline(_FEW_SOURCES)]
    destinations: Array[int]
    destination_count: int
    # What the parts write: `out`, a temporary for it, or a new array. Null for pairs, which each have their own.
    result: Strided
    out: Strided
    # If several parts write `out`, the bytes that it spans. Otherwise it is empty.
    out_span: Annotated[Span, Inline()]
    # The checker found an input that a part would overwrite. The parts are then listed again, with a temporary.
    found_overlap: int
    uses_temporary: int
    # What happens to each element of an input of `source_dtype`.
    source_dtype: Object
    element: Annotated[Element, Inline()]
    factors: Factors
    # For arithmetic in floats and in doubles. Inputs of different dtypes may need both.
    factors_by_width: Annotated[Array[Factors], Inline(2)]
    # The batch points to this if it has an index. It has to outlive the lister.
    indexing_in_place: Annotated[Indexing, Inline()]
    # A further limit on the threads, or 0.
    most_threads: int
    # Once an array on a GPU has been read: its ordinal plus 1, and a bit for each library whose stream is known.
    gpu: int
    libraries: int
    work_on_gpu: Annotated[JobList, Inline()]


def open_call(state: CallState, arguments: Array[int], count: int) -> bool:
    """Take the fields of `CallArguments`, of which the last may be left out, and read the inputs."""
    clear_batch(state)
    given = cast(Array[int], state.given)
    for position in range(_ARGUMENTS):
        given[position] = arguments[position] if position < count else c.NONE
    state.kind, state.gpu, state.libraries = c.PyLong_AsSsize_t(state.given.kind), 0, 0
    if state.kind == VIEW or state.kind == INDEXED or state.kind == GATHER:
        return _read_inputs(state, cast(Array[int], place_of(state.given.inputs)), 1)
    return _read_inputs(state, cast(Tuple, state.given.inputs).items, cast(Tuple, state.given.inputs).length)


def start_planning(state: CallState) -> bool:
    state.result, state.out, state.may_defer, state.most_threads = NULL, NULL, True, 0
    state.destination_count = state.out_span.low = state.out_span.high = state.found_overlap = state.uses_temporary = 0
    state.source_dtype = state.factors_by_width[0].table = state.factors_by_width[1].table = 0
    # The parts of one result are known to be apart.
    state.needs_spans = state.kind == PAIRS and state.source_count > 1
    return take_toolbox(state, c.PyObject_GetAttr(state.given.context, _TOOLBOX))


def read_anywhere(state: CallState, item: Object, write: bool) -> Strided:
    plain = cast(NumPyArray, item)
    if type_of(item) == NDARRAY and (not write or plain.flags & WRITEABLE):
        return describe(state, item, plain.data, plain.dtype, plain.rank, plain.shape, plain.strides, 1)
    array = read_cupy(state, item) if is_cupy(item) else read_numpy_or_torch(state, item, write)
    if not array or not array.gpu:
        return array
    work, library = state.work_on_gpu, 1 << array.is_tensor
    if not state.gpu:
        state.gpu = array.gpu
        start_work(work)
    if array.gpu != state.gpu:
        return NULL
    if not state.libraries & library:
        stream = torch_stream(state, array) if array.is_tensor else stream_of_cupy(state, array)
        if not stream or (state.libraries and c.PyLong_AsSsize_t(stream) != work.stream):
            return NULL
        work.stream, state.libraries = c.PyLong_AsSsize_t(stream), state.libraries | library
    return array


def _read_inputs(state: CallState, inputs: Array[int], count: int) -> bool:
    state.source_count = count
    state.sources = state.few_sources if count <= _FEW_SOURCES else cast(Array[int], reserve(state, count * WORD))
    if not (state.sources and count):
        return False
    for position in range(count):
        state.sources[position] = address(read_anywhere(state, inputs[position], False))
        if not state.sources[position]:
            return False
    return True


def allocate_beside(
    batch: Batch, like: Strided, allocator: Object, rank: int, shape: Array[int], dtype: Object, nbytes: int
) -> Strided:
    if like.gpu and not like.is_tensor:
        return allocate_cupy(batch, like, rank, shape, dtype)
    return allocate(batch, like, allocator, rank, shape, dtype, nbytes)


def add_between(state: CallState, nest: Nest, source: Strided, destination: Strided, kind: int) -> bool:
    """Add a normalised nest that is not empty. `kind` is that of a GPU's job, and a `FILL` has no `source`."""
    source_gpu = source.gpu if kind != FILL else 0
    if not source_gpu | destination.gpu:
        return call(state.group.add, state, nest) != 0 if state.group else add_copy(state, nest)
    job = add_job(state, state.work_on_gpu, kind, nest)
    if job:
        job.host_source = 0 if source_gpu or kind == FILL else source.object
        job.host_destination = 0 if destination.gpu else destination.object
    return address(job) != 0


def run_anywhere(state: CallState, most_threads: int, known_apart: bool) -> bool:
    """As `run_batch`. It declines a batch that has copies for both the CPU and a GPU."""
    work = state.work_on_gpu
    if not state.gpu or not work.count:
        return run_batch(state, most_threads, known_apart)
    if state.count:
        return False
    work.waits = keep(state, c.PyObject_GetAttr(state.given.context, _WAITS)) == c.TRUE
    queues = keep(state, c.PyObject_GetAttr(state.given.context, _QUEUES))
    ordinal = keep(state, c.PyLong_FromSsize_t(state.gpu - 1)) if queues else 0
    queue = keep(state, c.PyObject_GetItem(queues, ordinal)) if ordinal else 0
    packed = keep(state, c.PyObject_GetAttr(queue, _DRIVER)) if queue else 0
    return packed != 0 and call(cast(Driver, c.PyBytes_AsString(packed)).queue, state, work, queue, known_apart) != 0
