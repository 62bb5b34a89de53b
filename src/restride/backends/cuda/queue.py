"""The queue that every kernel launch goes through. It is native code, and calls the driver directly.

A `JobList` is a list of jobs, from a builtin or from Python. A job is a nest, whose launches come from a recipe of the
planner, or else launches that Python has planned. Native code calls back into the GPU's `Queue` only for a new kind of
job, for copies that touch host memory, and to raise an error.
"""

import array
import ctypes
import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Any, NoReturn, cast

from restride.backends.cuda import bridge, driver, tuning
from restride.backends.cuda.batch import (
    MOVERS_PER_CAST,
    MOVES_PER_BLOCK,
    PATTERN_BYTES,
    PLAIN_MOVERS,
    BatchEntry,
    BatchKernel,
    FormHead,
    FormLoop,
)
from restride.backends.cuda.jobs import COPY, FILL, MEMBER, PLANNED, Driver, Job, JobList, add_job, start_work
from restride.backends.cuda.kernel import KernelSpec
from restride.backends.cuda.problem import ElementKind, Launch
from restride.backends.cuda.recipes import LaunchRecord, MisalignedIndexError, RecipeKey, record_of, records_for
from restride.backends.nest import FIRST_LOOP, MAX_LOOPS, Loop, Nest, Span, Stretch, are_untangled, conversions, measure
from restride.caches import Cache, cached
from restride.jit import externs as c
from restride.jit import recipes
from restride.jit.arena import Arena, clear_arena, close_arena, keep, reserve
from restride.jit.builtin import load_native, load_native_builtin
from restride.jit.externs import Object
from restride.jit.following import follow
from restride.jit.native import NULL, address, call, divide_up, local, local_words, place_of, python_object
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.plan.nesting import TooManyPartsError

_DRIVER, _LEARN, _BATCH_KERNEL, _LOCATE, _SETTLE, _FAIL = (
    python_object(name, name) for name in ("driver", "learn", "batch_kernel", "locate", "settle", "fail")
)
# The most inputs of a recipe: a nest's offsets and loops, and the description of two indices.
_MAX_INPUTS = 16 + 8 * MAX_LOOPS
_TABLE_WORDS = max(tuning.TABLE_BYTES, tuning.UPLOAD_BYTES) // WORD
_BATCH_WORDS = tuning.BATCH_TABLE_BYTES // WORD
_PLAIN_MOVERS, _FORM_WORDS = len(PLAIN_MOVERS), 1 + 3 * MAX_LOOPS
# Each cast in a batch adds to its kernel. Copies with further ones keep their own launches.
_MAX_CASTS = 32
# The driver's functions return 32 bits.
_STATUS = (1 << 32) - 1


class _QueueState(Struct):
    driver: Driver
    stream: int
    # The status of the first call into the driver that failed, or 0.
    status: int
    # The batch's kernel, and its conversions in order.
    function: int
    cast_count: int
    casts: Annotated[Array[int], Inline(_MAX_CASTS)]
    # Entries fill the batch's table from its start, and forms from its end.
    entry_count: int
    block_count: int
    forms_start: int
    table: Annotated[Array[int], Inline(_BATCH_WORDS)]


class _PinnedSpan(Span):
    """Pinned host memory, which the device sees `shift` bytes further on."""

    shift: int


def queue_jobs(_: Object, arguments: Array[int], count: int) -> Object:
    """`queue_jobs(queue, stream, jobs)` gives True.

    Each job's bytes are its kind and then its `Nest`. A `PLANNED` job is the only one, and has in place of a nest what
    a recipe would give.
    """
    arena, work, no_nest = local(Arena), local(JobList), local(Nest)
    clear_arena(arena)
    start_work(work)
    work.stream, position = c.PyLong_AsSsize_t(arguments[1]), c.PyBytes_AsString(arguments[2])
    end = position + c.PyBytes_Size(arguments[2])
    if cast(Array[int], position)[0] == PLANNED:
        c.memset(address(no_nest), 0, FIRST_LOOP)
        if not add_job(arena, work, PLANNED, no_nest):
            return close_arena(arena, 0)
        work.last.launches, position = cast(Array[int], position + WORD), end
    while position < end and add_job(arena, work, cast(Array[int], position)[0], cast(Nest, position + WORD)):
        position += WORD + FIRST_LOOP + work.last.nest.rank * Loop.NBYTES
    return close_arena(arena, c.TRUE if position == end and queue_work(arena, work, arguments[0], True) else 0)


def queue_work(arena: Arena, work: JobList, queue: Object, known_apart: bool) -> bool:
    """Give the effect of each job in turn. Unless the driver fails, False means that nothing was queued."""
    state, packed = local(_QueueState), keep(arena, c.PyObject_GetAttr(queue, _DRIVER))
    hosts = _map_hosts(arena, work, queue) if packed else 0
    if not hosts:
        return False
    together = work.count > 1 and (known_apart or _are_apart(arena, work))
    state.driver, state.stream, state.status = cast(Driver, c.PyBytes_AsString(packed)), work.stream, 0
    if c.PyErr_Occurred() or not _plan(arena, state, work, queue, together):
        return False

    # A launch blocks while the stream's queue is full.
    interpreter, driver, current = c.PyEval_SaveThread(), state.driver, local_words(1)
    state.status = call(driver.cuCtxGetCurrent, current) & _STATUS
    is_pushed = not state.status and current[0] != driver.context
    if is_pushed:
        state.status = call(driver.cuCtxPushCurrent, driver.context) & _STATUS
        is_pushed = not state.status
    _launch_all(state, work)
    if is_pushed:
        call(driver.cuCtxPopCurrent, current)
    c.PyEval_RestoreThread(interpreter)

    if hosts != c.NONE:
        stream = keep(arena, c.PyLong_FromSsize_t(work.stream))
        if not stream or not _ask(arena, queue, _SETTLE, stream, hosts, c.TRUE if work.waits else c.FALSE):
            return False
    if state.status and keep(arena, c.PyLong_FromSsize_t(state.status)):
        _ask(arena, queue, _FAIL, arena.kept.item, 0, 0)
    return not state.status


def _ask(arena: Arena, queue: Object, method: Object, first: Object, second: Object, third: Object) -> Object:
    """Call a method with those of the arguments that are not 0."""
    given = local_words(4)
    given[0], given[1], given[2], given[3] = queue, first, second, third
    return keep(arena, c.PyObject_VectorcallMethod(method, given, 2 + (second != 0) + (third != 0), NULL))


def _map_hosts(arena: Arena, work: JobList, queue: Object) -> Object:
    """Change the jobs' host addresses to the device's.

    Gives a list of the host arrays, None if there are none, or 0 if one is not pinned.
    """
    job, hosts, mapping, read, written = work.first, address(c.NONE), local(_PinnedSpan), local(Span), local(Span)
    mapping.low = mapping.high = 0
    while job:
        array = job.host_source | job.host_destination
        if array:
            hosts = keep(arena, c.PyList_New(0)) if hosts == c.NONE else hosts
            if not hosts or c.PyList_Append(hosts, array):
                return 0
            measure(job.nest, read, written)
            span = read if job.host_source else written
            _reach_items(job, span, job.host_destination != 0)
            # Views of one pinned array share a mapping, so ask only if the last one does not cover this span.
            if span.low < mapping.low or span.high > mapping.high:
                packed = keep(arena, c.PyBytes_FromStringAndSize(address(span), Span.NBYTES))
                found = _ask(arena, queue, _LOCATE, packed, 0, 0) if packed else 0
                if not found or found == c.NONE:
                    return 0
                c.memcpy(address(mapping), c.PyBytes_AsString(found), _PinnedSpan.NBYTES)
            job.nest.source += mapping.shift if job.host_source else 0
            job.nest.destination += mapping.shift if job.host_destination else 0
        job = job.next
    return hosts


def _reach_items(job: Job, span: Span, side: int) -> None:
    """Widen the span of a side's first item to all that its entries may name."""
    # Where this side's digits begin in the numbers that `recipes.read_items` describes.
    first = 5 + side * (2 + 2 * job.forms[0].rank)
    for digit in range(job.forms[side].rank):
        reach = (job.numbers[first + 2 * digit] - 1) * job.numbers[first + 2 * digit + 1]
        span.low, span.high = span.low + min(reach, 0), span.high + max(reach, 0)


def _are_apart(arena: Arena, work: JobList) -> bool:
    job, stretches = work.first, cast(Array[Stretch], reserve(arena, 2 * work.count * Stretch.NBYTES))
    if not stretches:
        return False
    for position in range(0, 2 * work.count, 2):
        measure(job.nest, stretches[position], stretches[position + 1])
        stretches[position].is_written, stretches[position + 1].is_written, job = False, True, job.next
    return are_untangled(stretches, 2 * work.count)


def _plan(arena: Arena, state: _QueueState, work: JobList, queue: Object, together: bool) -> bool:
    """Find every job's launches, which loads their kernels."""
    job, key, earlier, inputs = work.first, local(RecipeKey), local(RecipeKey), local_words(_MAX_INPUTS)
    earlier.kind, packed_key, recipe, has_members, state.cast_count = -1, 0, 0, False, 0
    while job and job.kind != PLANNED:
        nest = job.nest
        joins = together and job.kind == COPY and state.cast_count < _MAX_CASTS
        key.kind, key.element, key.rank = MEMBER if joins else job.kind, nest.element, nest.rank
        key.forms[0], key.forms[1] = job.forms[0], job.forms[1]
        if c.memcmp(address(key), address(earlier), RecipeKey.NBYTES):
            c.memcpy(address(earlier), address(key), RecipeKey.NBYTES)
            packed_key = keep(arena, c.PyBytes_FromStringAndSize(address(key), RecipeKey.NBYTES))
            recipe = keep(arena, c.PyObject_GetItem(queue, packed_key)) if packed_key else 0
        inputs[0], inputs[1], inputs[2], count = nest.source, nest.destination, nest.coefficient, 3 + 4 * nest.rank
        c.memcpy(address(inputs) + 3 * WORD, address(nest.loops), nest.rank * Loop.NBYTES)
        c.memcpy(address(inputs) + count * WORD, address(job.numbers), job.number_count * WORD)
        count += job.number_count
        job.launches = follow(arena, recipe, inputs, count)
        if not job.launches and not c.PyErr_Occurred():
            packed = keep(arena, c.PyBytes_FromStringAndSize(address(inputs), count * WORD))
            recipe = _ask(arena, queue, _LEARN, packed_key, packed, 0) if packed else 0
            job.launches = follow(arena, recipe, inputs, count)
        if not job.launches or (job.launches[0] and cast(Array[int], job.launches[0])[0]):
            return False
        if not _first_record(job).function:
            has_members = True
            _add_cast(state, nest.element.conversion)
        job = job.next
    if has_members:
        casts = keep(arena, c.PyBytes_FromStringAndSize(address(state.casts), state.cast_count * WORD))
        function = _ask(arena, queue, _BATCH_KERNEL, casts, 0, 0) if casts else 0
        if not function:
            return False
        state.function = c.PyLong_AsSsize_t(function)
    return True


def _first_record(job: Job) -> LaunchRecord:
    return cast(LaunchRecord, address(job.launches) + 2 * WORD)


def _add_cast(state: _QueueState, conversion: int) -> None:
    position = _place_of_cast(state, conversion)
    if conversion and (position == state.cast_count or state.casts[position] != conversion):
        for later in range(state.cast_count, position, -1):
            state.casts[later] = state.casts[later - 1]
        state.casts[position], state.cast_count = conversion, state.cast_count + 1


def _place_of_cast(state: _QueueState, conversion: int) -> int:
    position = 0
    while position < state.cast_count and state.casts[position] < conversion:
        position += 1
    return position


def _launch_all(state: _QueueState, work: JobList) -> None:
    job, rows = work.first, local_words(_TABLE_WORDS)
    state.entry_count, state.block_count, state.forms_start = 0, 0, tuning.BATCH_TABLE_BYTES
    while job:
        record = _first_record(job)
        for _ in range(job.launches[1]):
            if record.function:
                # The driver reads a table of full size, which the job's may not be, so its rows are copied here. For a
                # table on the device, the kernel takes just this address.
                rows[0] = job.nest.table + record.table_start
                if record.table_bytes > 0:
                    c.memcpy(address(rows), rows[0], record.table_bytes)
                _launch(state, record.function, record.blocks, record, record.words, rows)
            else:
                _add_member(state, job, record)
            record = cast(LaunchRecord, address(record.words) + record.word_count * WORD)
        job = job.next
    _launch_members(state)


def _launch(
    state: _QueueState, function: int, blocks: int, record: LaunchRecord, words: Array[int], table: Array[int]
) -> None:
    """The driver has copied the parameters when it returns."""
    parameters, threads = local_words(4), tuning.THREADS
    parameters[0], parameters[1] = place_of(record.source), place_of(record.destination)
    parameters[2], parameters[3] = address(words), address(table)
    if not state.status:
        status = call(
            state.driver.cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, state.stream, parameters, 0
        )
        state.status = status & _STATUS


def _add_member(state: _QueueState, job: Job, record: LaunchRecord) -> None:
    form, conversion, rank = local_words(_FORM_WORDS), job.nest.element.conversion, record.word_count // 4
    head, loops = cast(FormHead, form), cast(Array[FormLoop], address(form) + FormHead.NBYTES)
    first_mover = _PLAIN_MOVERS + MOVERS_PER_CAST * _place_of_cast(state, conversion) if conversion else 0
    head.moves, head.mover_and_length = record.blocks, first_mover + record.table_start | rank * FormLoop.NBYTES << 16
    for dim in range(rank):
        loops[dim].source, loops[dim].destination = record.words[4 * dim], record.words[4 * dim + 1]
        loops[dim].extent, loops[dim].multiplier = record.words[4 * dim + 2], record.words[4 * dim + 3]

    table, nbytes, at = address(state.table), FormHead.NBYTES + rank * FormLoop.NBYTES, state.forms_start
    while at < tuning.BATCH_TABLE_BYTES and not _is_same_form(cast(FormHead, table + at), head, nbytes):
        at += FormHead.NBYTES + (cast(FormHead, table + at).mover_and_length >> 16)
    is_new = at == tuning.BATCH_TABLE_BYTES
    if (state.entry_count + 1) * BatchEntry.NBYTES > state.forms_start - is_new * nbytes:
        _launch_members(state)
        is_new = True
    if is_new:
        at = state.forms_start = state.forms_start - nbytes
        c.memcpy(table + at, address(form), nbytes)
    entry = cast(Array[BatchEntry], table)[state.entry_count]
    entry.source, entry.destination, entry.first_block, entry.form = (
        record.source,
        record.destination,
        state.block_count,
        at,
    )
    for byte in range(PATTERN_BYTES if job.kind == FILL else 0):
        within = (record.source + byte) % job.nest.element.destination_size
        c.memcpy(place_of(entry.source) + byte, job.nest.source + within, 1)
    state.entry_count += 1
    state.block_count += divide_up(record.blocks, MOVES_PER_BLOCK)


def _is_same_form(stored: FormHead, head: FormHead, nbytes: int) -> bool:
    return stored.mover_and_length == head.mover_and_length and c.memcmp(address(stored), address(head), nbytes) == 0


def _launch_members(state: _QueueState) -> None:
    nowhere = local(LaunchRecord)
    nowhere.source = nowhere.destination = 0
    if state.entry_count:
        words = cast(Array[int], place_of(state.entry_count))
        _launch(state, state.function, state.block_count, nowhere, words, state.table)
    state.entry_count, state.block_count, state.forms_start = 0, 0, tuning.BATCH_TABLE_BYTES


# The release whose signatures the calls into the driver follow.
_CUDA_VERSION = 12000


class Queue(Cache):
    """One GPU's queue: a cache from a `RecipeKey`'s bytes to a recipe. With `available`, only those kernels run."""

    def __init__(self, gpu: driver.CudaDevice, available: Collection[KernelSpec] | None) -> None:
        super().__init__(lambda key: b"")
        self._gpu, self._available = gpu, available
        flags = int(driver.bindings().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        names = (name for name in Driver.FIELDS if name.startswith("cu"))
        functions = {name: int(driver.call("cuGetProcAddress", name.encode(), _CUDA_VERSION, flags)) for name in names}
        self.driver = Driver.pack(queue=load_native(queue_work), context=int(gpu.context), **functions)
        self.batch_kernel = Cache(self._load_batch_kernel).__getitem__

    def submit(self, stream: int, jobs: bytes) -> None:
        """`jobs` are as `queue_jobs` takes them."""
        if not _queue_jobs()(self, stream, jobs):
            raise OverflowError("the copy's offsets need more than 64 bits")

    def submit_planned(self, stream: int, launches: Sequence[Launch], table: bytes | int = b"") -> None:
        """Each launch gets the same `table`: its bytes, or its address on the device."""
        place = (table, -1) if isinstance(table, int) else (address_of_bytes(table) if table else 0, len(table))
        records = (word for launch in launches for word in record_of(self._gpu, launch, *place))
        self.submit(stream, array.array("q", [PLANNED, 0, len(launches), *records]).tobytes())

    def learn(self, key: bytes, inputs: bytes) -> bytes:
        """The recipe under `key`, extended to a job that it does not cover. It is empty if that job is refused."""
        traced = functools.partial(records_for, self._gpu, self._available, RecipeKey.unpack(key))
        try:
            return self.store(key, recipes.extend(self[key], traced, array.array("q", inputs)))  # type: ignore[no-any-return]
        except (TooManyPartsError, MisalignedIndexError):
            return b""

    def locate(self, span: bytes) -> bytes | None:
        mapping = bridge.find_pinned(self._gpu, *array.array("q", span))
        return mapping and array.array("q", mapping).tobytes()

    def settle(self, stream: int, hosts: Sequence[object], waits: bool) -> None:
        bridge.wait_or_keep(self._gpu, stream, hosts, waits)

    def fail(self, status: int) -> NoReturn:
        name = driver.call("cuGetErrorName", driver.bindings().CUresult(status))
        raise driver.DriverError(f"cuLaunchKernel failed with {name.decode()}")

    def _load_batch_kernel(self, numbers: bytes) -> int:
        casts: list[Any] = [conversions[number] for number in array.array("q", numbers)]
        kinds = (ElementKind(cast.source.itemsize, cast.destination.itemsize, cast) for cast in casts)
        return int(self._gpu.load(BatchKernel(tuple(kinds))))


@cached
def _queue_jobs() -> Any:
    return load_native_builtin(queue_jobs, (), (queue_work,))


@cached
def queue_for(device: str, available: Collection[KernelSpec] | None) -> Queue:
    return Queue(driver.device_named(device), available)


def address_of_bytes(content: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(content), ctypes.c_void_p).value or 0
