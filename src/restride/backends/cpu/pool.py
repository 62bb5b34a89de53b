"""Running a batch. The worker threads are native code: they never hold the GIL, so one wakes in microseconds.

A launch gives each thread a range of its blocks, so that a repeated copy finds its data in the same core's cache. A
thread that finishes helps with the others' ranges. The caller withdraws any offer that a worker has not taken up by
then, so it waits only for those that really hold a block. One launch owns the pool at a time; the others run alone.

Threads and locks come from Python's portable C API, which needs no interpreter state for them.
"""

import ctypes
from typing import Annotated, cast

from restride import system
from restride.backends.cpu import threads
from restride.backends.cpu.batch import Batch, Claim, Copy
from restride.backends.cpu.tuning import LINE
from restride.backends.nest import Stretch, are_untangled
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.builtin import allocate_forever
from restride.jit.native import (
    NULL,
    address,
    atomic_add,
    atomic_load,
    atomic_store,
    atomic_swap,
    call,
    compare_and_swap,
    local,
    place_of,
    python_object,
    round_up,
    symbol,
)
from restride.jit.structs import WORD, Array, Inline, Struct

_IDLE, _ASLEEP, _OFFERED, _RUNNING = range(4)
# How often an idle worker yields before it sleeps: about 0.1 ms, to catch the next of a series of copies.
_POLLS = 200
# A thread's range of blocks is taken in this many claims. More balance better, but interrupt more streamed runs.
_CLAIMS = 8
_LINE_WORDS = system.CORE_GAP_BYTES // WORD


class _Thread(Struct):
    """Two lines: the thread's mailbox, and its range of blocks, of which any thread may claim `share` at a time."""

    state: int
    lock: int
    number: int
    gap: Annotated[Array[int], Inline(_LINE_WORDS - 3)]
    next_block: int
    end_block: int
    share: int
    rest: Annotated[Array[int], Inline(_LINE_WORDS - 3)]


class _Pool(Struct):
    busy: int
    started: int
    # The launch in progress.
    thread_count: int
    first: Copy
    workspace: int
    gap: Annotated[Array[int], Inline(_LINE_WORDS - 5)]
    threads: Annotated[Array[_Thread], Inline(threads.MAX_THREADS)]


_memory = allocate_forever(_Pool.NBYTES + system.CORE_GAP_BYTES)
_POOL = symbol("pool", _memory + -_memory % system.CORE_GAP_BYTES)
# A forked child has none of the workers.
system.at_fork(after_in_child=lambda: ctypes.memset(_POOL, 0, _Pool.NBYTES))
_LIMIT = symbol("thread_limit", threads.limit.address)
_GET_NUM_THREADS = python_object("get_num_threads", threads.get_num_threads)


def run_batch(batch: Batch, most_threads: int, known_apart: bool) -> bool:
    """Give the effect of each copy in turn. `most_threads` is a further limit, or 0. False if an exception is set."""
    if not batch.count:
        return True
    workspace = reserve(batch, batch.workspace + LINE) if batch.workspace else 1
    if not workspace:
        return False
    thread_count = 1 if most_threads == 1 or batch.work < batch.tuning.thread_bytes else count_threads(batch)
    thread_count = min(thread_count, most_threads) if most_threads else thread_count
    together = thread_count <= 1 or known_apart or batch.count == 1 or _are_apart(batch)
    if c.PyErr_Occurred():
        return False

    interpreter = c.PyEval_SaveThread() if batch.work >= batch.tuning.release_gil_bytes else 0
    copy = batch.first
    while copy:
        last, work = batch.last if together else copy, batch.work if together else copy.schedule.work
        wanted = min(thread_count, last.end_block - copy.first_block)
        if wanted > 1:
            wanted = min(wanted, work // batch.tuning.thread_bytes)
        if wanted > 1 and compare_and_swap(place_of(cast(_Pool, _POOL).busy), 0, 1):
            _share(batch, copy, last.end_block, wanted, workspace)
        else:
            claim = local(Claim)
            claim.block, claim.end_block, claim.renew = copy.first_block, last.end_block, 0
            _copy_claimed(claim, copy, workspace)
        copy = last.next
    if interpreter:
        c.PyEval_RestoreThread(interpreter)
    return True


def run_alone(batch: Batch) -> bool:
    """As `run_batch`, for one that is not empty, and too short to repay a thread or releasing the GIL."""
    claim, workspace = local(Claim), reserve(batch, batch.workspace + LINE) if batch.workspace else 1
    claim.block, claim.end_block, claim.renew = 0, batch.last.end_block, 0
    if workspace:
        _copy_claimed(claim, batch.first, workspace)
    return workspace != 0


def count_threads(batch: Batch) -> int:
    """The most threads that may share the batch. 0 if an exception is set."""
    if batch.work < 2 * batch.tuning.thread_bytes:
        return 1
    limit = cast(threads.Limit, _LIMIT)
    limit.launches_left -= 1
    if limit.launches_left < 0 and not keep(batch, c.PyObject_Vectorcall(_GET_NUM_THREADS, NULL, 0, NULL)):
        return 0
    return limit.count


def _are_apart(batch: Batch) -> bool:
    """Whether no destination's span meets any other span."""
    stretches = cast(Array[Stretch], reserve(batch, 2 * batch.count * Stretch.NBYTES))
    if not stretches:
        return False
    copy = batch.first
    for position in range(0, 2 * batch.count, 2):
        read, written = stretches[position], stretches[position + 1]
        read.low, read.high, read.is_written = copy.read.low, copy.read.high, False
        written.low, written.high, written.is_written = copy.written.low, copy.written.high, True
        copy = copy.next
    return are_untangled(stretches, 2 * batch.count)


def _copy_claimed(claim: Claim, copy: Copy, workspace: int) -> None:
    while claim.block < claim.end_block:
        while copy.end_block <= claim.block:
            copy = copy.next
        call(copy.schedule.driver, copy, claim, round_up(workspace, LINE))


def _renew(claim: Claim) -> None:
    owner = cast(_Thread, claim.job)
    claim.block = atomic_add(place_of(owner.next_block), owner.share)
    claim.end_block = min(claim.block + owner.share, owner.end_block)


def _share(batch: Batch, first: Copy, end_block: int, wanted: int, workspace: int) -> None:
    pool, blocks = cast(_Pool, _POOL), end_block - first.first_block
    count = _start_workers(pool, wanted - 1) + 1
    pool.thread_count, pool.first, pool.workspace = count, first, batch.workspace
    for number in range(count):
        thread = pool.threads[number]
        thread.next_block = first.first_block + blocks * number // count
        thread.end_block = first.first_block + blocks * (number + 1) // count
        thread.share = (thread.end_block - thread.next_block) // _CLAIMS + 1
    for number in range(1, count):
        if atomic_swap(place_of(pool.threads[number].state), _OFFERED) == _ASLEEP:
            c.PyThread_release_lock(pool.threads[number].lock)
    _copy_all(pool, 0, workspace)
    for number in range(1, count):
        compare_and_swap(place_of(pool.threads[number].state), _OFFERED, _IDLE)
        while atomic_load(place_of(pool.threads[number].state)) == _RUNNING:
            c.sched_yield()
    atomic_store(place_of(pool.busy), 0)


def _copy_all(pool: _Pool, own: int, workspace: int) -> None:
    claim = local(Claim)
    for step in range(pool.thread_count):
        owner = pool.threads[(own + step) % pool.thread_count]
        if atomic_load(place_of(owner.next_block)) < owner.end_block:
            claim.renew, claim.job = address(_renew), address(owner)
            _renew(claim)
            _copy_claimed(claim, pool.first, workspace)


def _start_workers(pool: _Pool, wanted: int) -> int:
    """Returns how many of the `wanted` workers there are: fewer if the system has no more threads to give."""
    while pool.started < wanted:
        thread = pool.threads[pool.started + 1]
        thread.number, thread.lock = pool.started + 1, c.PyThread_allocate_lock()
        if not thread.lock:
            break
        c.PyThread_acquire_lock(thread.lock, True)
        if c.PyThread_start_new_thread(address(_work), address(thread)) == -1:
            c.PyThread_free_lock(thread.lock)
            break
        pool.started += 1
    return min(pool.started, wanted)


def _work(thread: _Thread) -> None:
    pool, state, polls = cast(_Pool, _POOL), place_of(thread.state), 0
    while True:
        polls += 1
        if atomic_load(state) == _OFFERED and compare_and_swap(state, _OFFERED, _RUNNING):
            # A worker that gets no memory leaves its blocks to the other threads.
            workspace = c.malloc(pool.workspace + LINE)
            if workspace:
                _copy_all(pool, thread.number, workspace)
            c.free(workspace)
            atomic_store(state, _IDLE)
            polls = 0
        if polls > _POLLS and compare_and_swap(state, _IDLE, _ASLEEP):
            c.PyThread_acquire_lock(thread.lock, True)
            polls = 0
        c.sched_yield()
