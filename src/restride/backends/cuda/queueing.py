"""Queueing a `Work`, in native code: each job's recipe gives its launches, and the driver is called directly.

It calls a `Launcher`, in Python, only for a new kind of job, for copies that touch host memory, and to raise an error.
"""

from typing import Annotated, cast

from restride.backends.cuda import tuning
from restride.backends.cuda.batch import (
    MOVERS_PER_CAST,
    MOVES_PER_BLOCK,
    PATTERN_BYTES,
    PLAIN_MOVERS,
    Entry,
    FormLoop,
    Head,
)
from restride.backends.cuda.launches import RecipeKey, Record
from restride.backends.cuda.work import COPY, FILL, MEMBER, Driver, Job, Work, add_job, start_work
from restride.backends.nest import FIRST_LOOP, MAX_LOOPS, Loop, Nest, Span, Stretch, are_untangled, measure
from restride.jit import externs as c
from restride.jit.arena import Arena, clear_arena, close_arena, keep, reserve
from restride.jit.externs import Object
from restride.jit.following import follow
from restride.jit.native import NULL, address, call, divide_up, local, local_words, place_of, python_object
from restride.jit.structs import WORD, Array, Inline, Struct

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


class _Queue(Struct):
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


class _Mapping(Span):
    """Pinned host memory, which the device sees `shift` bytes further on."""

    shift: int


def queue_jobs(_: Object, arguments: Array[int], count: int) -> Object:
    """`queue_jobs(launcher, stream, jobs)` gives True. Each job's bytes are its kind and then its `Nest`."""
    arena, work = local(Arena), local(Work)
    clear_arena(arena)
    start_work(work)
    work.stream, position = c.PyLong_AsSsize_t(arguments[1]), c.PyBytes_AsString(arguments[2])
    end = position + c.PyBytes_Size(arguments[2])
    while position < end and add_job(arena, work, cast(Array[int], position)[0], cast(Nest, position + WORD)):
        position += WORD + FIRST_LOOP + work.last.nest.rank * Loop.NBYTES
    return close_arena(arena, c.TRUE if position == end and queue_work(arena, work, arguments[0], True) else 0)


def queue_work(arena: Arena, work: Work, launcher: Object, known_apart: bool) -> bool:
    """Give the effect of each job in turn. Unless the driver fails, False means that nothing was queued."""
    queue, packed = local(_Queue), keep(arena, c.PyObject_GetAttr(launcher, _DRIVER))
    hosts = _map_hosts(arena, work, launcher) if packed else 0
    if not hosts:
        return False
    together = work.count > 1 and (known_apart or _are_apart(arena, work))
    queue.driver, queue.stream, queue.status = cast(Driver, c.PyBytes_AsString(packed)), work.stream, 0
    if c.PyErr_Occurred() or not _plan(arena, queue, work, launcher, together):
        return False

    # A launch blocks while the stream's queue is full.
    interpreter, driver, current = c.PyEval_SaveThread(), queue.driver, local_words(1)
    queue.status = call(driver.cuCtxGetCurrent, current) & _STATUS
    is_pushed = not queue.status and current[0] != driver.context
    if is_pushed:
        queue.status = call(driver.cuCtxPushCurrent, driver.context) & _STATUS
        is_pushed = not queue.status
    _launch_all(queue, work)
    if is_pushed:
        call(driver.cuCtxPopCurrent, current)
    c.PyEval_RestoreThread(interpreter)

    if hosts != c.NONE:
        stream = keep(arena, c.PyLong_FromSsize_t(work.stream))
        if not stream or not _ask(arena, launcher, _SETTLE, stream, hosts, c.TRUE if work.waits else c.FALSE):
            return False
    if queue.status and keep(arena, c.PyLong_FromSsize_t(queue.status)):
        _ask(arena, launcher, _FAIL, arena.kept.item, 0, 0)
    return not queue.status


def _ask(arena: Arena, launcher: Object, method: Object, first: Object, second: Object, third: Object) -> Object:
    """Call a method with those of the arguments that are not 0."""
    given = local_words(4)
    given[0], given[1], given[2], given[3] = launcher, first, second, third
    return keep(arena, c.PyObject_VectorcallMethod(method, given, 2 + (second != 0) + (third != 0), NULL))


def _map_hosts(arena: Arena, work: Work, launcher: Object) -> Object:
    """Change the jobs' host addresses to the device's.

    Gives a list of the host arrays, None if there are none, or 0 if one is not pinned.
    """
    job, hosts, mapping, read, written = work.first, address(c.NONE), local(_Mapping), local(Span), local(Span)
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
                found = _ask(arena, launcher, _LOCATE, packed, 0, 0) if packed else 0
                if not found or found == c.NONE:
                    return 0
                c.memcpy(address(mapping), c.PyBytes_AsString(found), _Mapping.NBYTES)
            job.nest.source += mapping.shift if job.host_source else 0
            job.nest.destination += mapping.shift if job.host_destination else 0
        job = job.next
    return hosts


def _reach_items(job: Job, span: Span, side: int) -> None:
    """Widen the span of a side's first item to all that its entries may name."""
    # Where this side's digits begin in the numbers that `launches.read_items` describes.
    first = 5 + side * (2 + 2 * job.forms[0].rank)
    for digit in range(job.forms[side].rank):
        reach = (job.numbers[first + 2 * digit] - 1) * job.numbers[first + 2 * digit + 1]
        span.low, span.high = span.low + min(reach, 0), span.high + max(reach, 0)


def _are_apart(arena: Arena, work: Work) -> bool:
    job, stretches = work.first, cast(Array[Stretch], reserve(arena, 2 * work.count * Stretch.NBYTES))
    if not stretches:
        return False
    for position in range(0, 2 * work.count, 2):
        measure(job.nest, stretches[position], stretches[position + 1])
        stretches[position].is_written, stretches[position + 1].is_written, job = False, True, job.next
    return are_untangled(stretches, 2 * work.count)


def _plan(arena: Arena, queue: _Queue, work: Work, launcher: Object, together: bool) -> bool:
    """Find every job's launches, which loads their kernels."""
    job, key, earlier, inputs = work.first, local(RecipeKey), local(RecipeKey), local_words(_MAX_INPUTS)
    earlier.kind, packed_key, recipe, has_members, queue.cast_count = -1, 0, 0, False, 0
    while job:
        nest = job.nest
        joins = together and job.kind == COPY and queue.cast_count < _MAX_CASTS
        key.kind, key.element, key.rank = MEMBER if joins else job.kind, nest.element, nest.rank
        key.forms[0], key.forms[1] = job.forms[0], job.forms[1]
        if c.memcmp(address(key), address(earlier), RecipeKey.NBYTES):
            c.memcpy(address(earlier), address(key), RecipeKey.NBYTES)
            packed_key = keep(arena, c.PyBytes_FromStringAndSize(address(key), RecipeKey.NBYTES))
            recipe = keep(arena, c.PyObject_GetItem(launcher, packed_key)) if packed_key else 0
        inputs[0], inputs[1], inputs[2], count = nest.source, nest.destination, nest.coefficient, 3 + 4 * nest.rank
        c.memcpy(address(inputs) + 3 * WORD, address(nest.loops), nest.rank * Loop.NBYTES)
        c.memcpy(address(inputs) + count * WORD, address(job.numbers), job.number_count * WORD)
        count += job.number_count
        job.launches = follow(arena, recipe, inputs, count)
        if not job.launches and not c.PyErr_Occurred():
            packed = keep(arena, c.PyBytes_FromStringAndSize(address(inputs), count * WORD))
            recipe = _ask(arena, launcher, _LEARN, packed_key, packed, 0) if packed else 0
            job.launches = follow(arena, recipe, inputs, count)
        if not job.launches or (job.launches[0] and cast(Array[int], job.launches[0])[0]):
            return False
        if not _first_record(job).function:
            has_members = True
            _add_cast(queue, nest.element.conversion)
        job = job.next
    if has_members:
        casts = keep(arena, c.PyBytes_FromStringAndSize(address(queue.casts), queue.cast_count * WORD))
        function = _ask(arena, launcher, _BATCH_KERNEL, casts, 0, 0) if casts else 0
        if not function:
            return False
        queue.function = c.PyLong_AsSsize_t(function)
    return True


def _first_record(job: Job) -> Record:
    return cast(Record, address(job.launches) + 2 * WORD)


def _add_cast(queue: _Queue, conversion: int) -> None:
    position = _place_of_cast(queue, conversion)
    if conversion and (position == queue.cast_count or queue.casts[position] != conversion):
        for later in range(queue.cast_count, position, -1):
            queue.casts[later] = queue.casts[later - 1]
        queue.casts[position], queue.cast_count = conversion, queue.cast_count + 1


def _place_of_cast(queue: _Queue, conversion: int) -> int:
    position = 0
    while position < queue.cast_count and queue.casts[position] < conversion:
        position += 1
    return position


def _launch_all(queue: _Queue, work: Work) -> None:
    job, rows = work.first, local_words(_TABLE_WORDS)
    queue.entry_count, queue.block_count, queue.forms_start = 0, 0, tuning.BATCH_TABLE_BYTES
    while job:
        record = _first_record(job)
        for _ in range(job.launches[1]):
            if record.function:
                # The driver reads a table of full size, which the job's may not be, so its rows are copied here. For a
                # table on the device, the kernel takes just this address.
                rows[0] = job.nest.table + record.table_start
                if record.table_bytes > 0:
                    c.memcpy(address(rows), rows[0], record.table_bytes)
                _launch(queue, record.function, record.blocks, record, record.words, rows)
            else:
                _add_member(queue, job, record)
            record = cast(Record, address(record.words) + record.word_count * WORD)
        job = job.next
    _launch_members(queue)


def _launch(queue: _Queue, function: int, blocks: int, record: Record, words: Array[int], table: Array[int]) -> None:
    """The driver has copied the parameters when it returns."""
    parameters, threads = local_words(4), tuning.THREADS
    parameters[0], parameters[1] = place_of(record.source), place_of(record.destination)
    parameters[2], parameters[3] = address(words), address(table)
    if not queue.status:
        status = call(
            queue.driver.cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, queue.stream, parameters, 0
        )
        queue.status = status & _STATUS


def _add_member(queue: _Queue, job: Job, record: Record) -> None:
    form, conversion, rank = local_words(_FORM_WORDS), job.nest.element.conversion, record.word_count // 4
    head, loops = cast(Head, form), cast(Array[FormLoop], address(form) + Head.NBYTES)
    first_mover = _PLAIN_MOVERS + MOVERS_PER_CAST * _place_of_cast(queue, conversion) if conversion else 0
    head.moves, head.mover_and_length = record.blocks, first_mover + record.table_start | rank * FormLoop.NBYTES << 16
    for dim in range(rank):
        loops[dim].source, loops[dim].destination = record.words[4 * dim], record.words[4 * dim + 1]
        loops[dim].extent, loops[dim].multiplier = record.words[4 * dim + 2], record.words[4 * dim + 3]

    table, nbytes, at = address(queue.table), Head.NBYTES + rank * FormLoop.NBYTES, queue.forms_start
    while at < tuning.BATCH_TABLE_BYTES and not _is_same_form(cast(Head, table + at), head, nbytes):
        at += Head.NBYTES + (cast(Head, table + at).mover_and_length >> 16)
    is_new = at == tuning.BATCH_TABLE_BYTES
    if (queue.entry_count + 1) * Entry.NBYTES > queue.forms_start - is_new * nbytes:
        _launch_members(queue)
        is_new = True
    if is_new:
        at = queue.forms_start = queue.forms_start - nbytes
        c.memcpy(table + at, address(form), nbytes)
    entry = cast(Array[Entry], table)[queue.entry_count]
    entry.source, entry.destination, entry.first_block, entry.form = (
        record.source,
        record.destination,
        queue.block_count,
        at,
    )
    for byte in range(PATTERN_BYTES if job.kind == FILL else 0):
        within = (record.source + byte) % job.nest.element.destination_size
        c.memcpy(place_of(entry.source) + byte, job.nest.source + within, 1)
    queue.entry_count += 1
    queue.block_count += divide_up(record.blocks, MOVES_PER_BLOCK)


def _is_same_form(stored: Head, head: Head, nbytes: int) -> bool:
    return stored.mover_and_length == head.mover_and_length and c.memcmp(address(stored), address(head), nbytes) == 0


def _launch_members(queue: _Queue) -> None:
    nowhere = local(Record)
    nowhere.source = nowhere.destination = 0
    if queue.entry_count:
        words = cast(Array[int], place_of(queue.entry_count))
        _launch(queue, queue.function, queue.block_count, nowhere, words, queue.table)
    queue.entry_count, queue.block_count, queue.forms_start = 0, 0, tuning.BATCH_TABLE_BYTES
