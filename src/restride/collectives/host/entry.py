"""The builtin through which Python runs a collective, and the rule for which arrays it can take as they are."""

from typing import cast

from restride.backends.cpu.batch import Batch, clear_batch
from restride.collectives import calls
from restride.collectives.host.algorithms import run_job
from restride.collectives.host.barrier import PASSED, RAISED
from restride.collectives.host.records import BROKEN, IDLE, RUNNING, CallSpec, Deal, Job, State
from restride.collectives.host.system import PyDict_GetItem
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.externs import Object
from restride.jit.native import NULL, address, local
from restride.jit.structs import WORD, Array
from restride.runtime.native.objects import DType, NumPyArray, Strided, allocate, mark_written, read, type_of
from restride.runtime.native.results import NDARRAY

# The number of arguments when a table of `Deal`s takes the place of the source and the destination.
_WITH_DEALS = 4
# Python's Py_EQ.
_EQUAL = 2


def collective(_: Object, arguments: Array[int], count: int) -> Object:
    """`collective(state, call_spec, may_postpone, source, destination)`. A norm's residual and weight follow.

    It gives the destination, or False if it postponed, or None if the arrays need a closer look. A destination of None
    is allocated like the source. In place of `call_spec` may stand its key in `state.call_specs`, and then the arrays
    may be any objects. With no destination at all, the source is a table of `Deal`s, whose itemsize follows them.
    """
    state, batch, job = cast(State, cast(NumPyArray, arguments[0]).data), local(Batch), local(Job)
    clear_batch(batch)
    job.state, job.may_postpone, job.outcome = state, arguments[2] == c.TRUE, PASSED
    written, residual = cast(Strided, 0), cast(Strided, 0)
    if count == _WITH_DEALS:
        _take_deals(job, cast(NumPyArray, arguments[1]), cast(NumPyArray, arguments[3]))
    else:
        residual = read(batch, arguments[5], True) if count > 5 else NULL
        written = _take_arrays(batch, job, arguments, residual)
        if not written:
            return close_arena(batch, 0)
    if state.status != IDLE or state.closed:
        return close_arena(batch, 0)
    job.header.call = job.call_spec.call | (calls.TWO_SHOT_BIT if job.nbytes >= job.call_spec.two_shot_bytes else 0)
    job.header.dtype, job.header.refusals = job.call_spec.dtype, state.refusals

    state.status = RUNNING
    thread = c.PyEval_SaveThread()
    run_job(job)
    c.PyEval_RestoreThread(thread)
    state.status = BROKEN if job.outcome == RAISED else IDLE
    if job.outcome != PASSED:
        return close_arena(batch, 0 if job.outcome == RAISED else c.FALSE)
    if not written:
        return close_arena(batch, c.TRUE)
    if state.counts_versions and arguments[4] != c.NONE and not mark_written(batch, written):
        return close_arena(batch, 0)
    return close_arena(batch, written.object if not residual or mark_written(batch, residual) else 0)


def dense_bytes(array: Strided) -> int:
    """The size of a C-ordered array without gaps, and -1 for any other."""
    if not array:
        return -1
    nbytes, is_dense = cast(DType, array.dtype).itemsize, True
    for dim in range(array.rank - 1, -1, -1):
        is_dense = is_dense and (array.shape[dim] == 1 or array.strides[dim] == nbytes)
        nbytes *= array.shape[dim]
    return nbytes if is_dense or nbytes == 0 else -1


def _take_deals(job: Job, call_spec: NumPyArray, table: NumPyArray) -> None:
    job.call_spec, nbytes = cast(CallSpec, call_spec.data), job.state.world_size * Deal.NBYTES
    c.memcpy(address(job.deals), table.data, nbytes)
    job.itemsize = cast(Array[int], table.data + nbytes)[0]
    job.nbytes = job.header.count = job.header.detail = 0


def _take_arrays(batch: Batch, job: Job, arguments: Array[int], residual: Strided) -> Strided:
    """Describe the arrays in `job`. Gives the destination, or NULL if Python has to check or copy them first."""
    state, call_spec, is_in_place = job.state, arguments[1], arguments[3] == arguments[4]
    is_checked = type_of(call_spec) == NDARRAY
    source = read(batch, arguments[3], is_in_place and not is_checked)
    nbytes = dense_bytes(source)
    if nbytes >= 0 and not is_checked:
        call_spec = PyDict_GetItem(state.call_specs, call_spec)
        call_spec = PyDict_GetItem(call_spec, source.dtype) if call_spec else 0
    if nbytes < 0 or not call_spec:
        return NULL
    job.call_spec, job.itemsize = (
        cast(CallSpec, cast(NumPyArray, call_spec).data),
        max(cast(DType, source.dtype).itemsize, 1),
    )
    if arguments[4] == c.NONE:
        written = allocate(batch, source, c.NONE, source.rank, source.shape, source.dtype, nbytes)
    else:
        written = source if is_in_place else read(batch, arguments[4], True)
    room, kind = dense_bytes(written), job.call_spec.kind
    if room < 0 or not _is_same(source.dtype, written.dtype) or not (is_checked or _is_like(source, written)):
        return NULL
    job.source, job.destination, job.nbytes = source.data, written.data, nbytes
    job.header.count, job.header.detail = nbytes // job.itemsize, 0
    if _overlap(source.data, nbytes, written.data, room) and not _is_harmless(job, room):
        return NULL
    if kind == calls.RMS_NORM:
        return written if _take_norm(job, source, residual, read(batch, arguments[6], False)) else NULL
    if kind == calls.ALL_TO_ALL:
        if not source.rank or source.shape[0] % state.world_size:
            return NULL
        job.header.count, share = 0, nbytes // state.world_size
        for rank in range(state.world_size):
            piece = job.deals[rank]
            piece.source, piece.destination = source.data + rank * share, written.data + rank * share
            piece.sent = piece.expected = share
    return written


def _is_harmless(job: Job, room: int) -> bool:
    """Whether an overlap is that of a call in place: of the whole array, or of this rank's own share of it."""
    kind, distance = job.call_spec.kind, job.source - job.destination
    if kind == calls.ALL_GATHER or kind == calls.EXCHANGE:
        return distance == job.state.rank * job.nbytes
    if kind == calls.REDUCE_SCATTER:
        return distance == -job.state.rank * room
    return distance == 0 and kind != calls.RMS_NORM and kind != calls.ALL_TO_ALL


def _take_norm(job: Job, source: Strided, residual: Strided, weight: Strided) -> bool:
    nbytes, row_bytes = job.nbytes, dense_bytes(weight)
    if dense_bytes(residual) != nbytes or row_bytes < 0 or not source.rank or not _is_like(source, residual):
        return False
    if weight.rank != 1 or weight.shape[0] != source.shape[source.rank - 1]:
        return False
    job.residual, job.weight, job.row_bytes, job.header.detail = residual.data, weight.data, row_bytes, weight.shape[0]
    return (
        _is_same(source.dtype, residual.dtype)
        and _is_same(source.dtype, weight.dtype)
        and not _overlap(job.residual, nbytes, job.source, nbytes)
        and not _overlap(job.residual, nbytes, job.destination, nbytes)
        and not _overlap(job.weight, row_bytes, job.residual, nbytes)
        and not _overlap(job.weight, row_bytes, job.destination, nbytes)
    )


def _is_same(dtype: Object, other: Object) -> bool:
    return dtype == other or c.PyObject_RichCompareBool(dtype, other, _EQUAL) == 1


def _is_like(array: Strided, other: Strided) -> bool:
    return array.rank == other.rank and not c.memcmp(address(array.shape), address(other.shape), array.rank * WORD)


def _overlap(first: int, first_bytes: int, second: int, second_bytes: int) -> bool:
    return first_bytes > 0 and second_bytes > 0 and -first_bytes < first - second < second_bytes
