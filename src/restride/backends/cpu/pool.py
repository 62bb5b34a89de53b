"""The worker threads, as generated code: they never hold the GIL, so one wakes in microseconds.

A launch gives each thread a range of its blocks, so that a repeated copy finds its data in the same core's cache. A
thread that finishes helps with the others' ranges. The caller withdraws any offer that a worker has not taken up by
then, so it waits only for those that really hold a block. One launch owns the pool at a time; the others run alone.

Threads and locks come from Python's portable C API, which needs no interpreter state for them.
"""

from restride.backends.cpu.driver import JOB, SCHEDULE
from restride.backends.cpu.threads import MAX_THREADS
from restride.backends.cpu.tuning import LINE
from restride.jit.code import I32, I64, POINTER, VOID, Code, Value, Variable
from restride.jit.record import Record

# The pool's header is followed by two lines for each thread, the caller first: its mailbox, and its job.
_POOL = Record("busy", "started", "threads")
_MAILBOX = Record("state", "lock", "thread")
POOL_BYTES = 2 * LINE * (1 + MAX_THREADS)

_IDLE, _ASLEEP, _OFFERED, _RUNNING = range(4)
# How often an idle worker yields before it sleeps: about 0.1 ms, to catch the next of a series of copies.
_POLLS = 200
# Claims per range. More balance better, but break more runs.
_CLAIMS = 8


def generate_worker(code: Code) -> None:
    with code.function("work", VOID, POINTER, prefix="internal") as (mailbox,):
        state, polls = _MAILBOX.field(mailbox, "state"), Variable(code.word(0))
        with code.forever():
            polls.set(polls.get() + 1)
            with code.when(state.atomic_load().equals(_OFFERED)), code.when(state.compare_and_swap(_OFFERED, _RUNNING)):
                _drive_all(code.symbol("restride_pool"), _MAILBOX.field(mailbox, "thread").load())
                state.atomic_store(_IDLE)
                polls.set(0)
            with code.when(polls.get() > _POLLS), code.when(state.compare_and_swap(_IDLE, _ASLEEP)):
                _acquire(_MAILBOX.field(mailbox, "lock").load(POINTER))
                polls.set(0)
            code.call("sched_yield", I32)


def run_blocks(pointers: list[Value], wanted_threads: Value, block_count: Value) -> Value:
    """`pointers` are the first four words of a job. Returns 0 if the caller's thread had no memory for its part."""
    code = block_count.code
    pool, status, owner = code.symbol("restride_pool"), Variable(code.word(0)), Variable(code.word(0))
    busy = _POOL.field(pool, "busy")

    def write_job(job: Value, first: Value, end: Value, share: Value) -> Value:
        for name, pointer in zip(("schedule", "source", "destination", "coefficients"), pointers):
            JOB.field(job, name).store(pointer)
        for name, word in (("next_block", first), ("end_block", end), ("share", share)):
            JOB.field(job, name).store(word)
        return job

    with code.when(wanted_threads > 1):
        owner.set(busy.compare_and_swap(0, 1).resize(64))
    for owns_pool in code.cases(owner.get().equals(1)):
        if not owns_pool:
            status.set(_drive(write_job(code.buffer(JOB.nbytes), code.word(0), block_count, block_count)))
            continue
        threads = _start_workers(pool, wanted_threads - 1) + 1
        _POOL.field(pool, "threads").store(threads)
        with code.loop(threads) as thread:
            first, end = (block_count * boundary // threads for boundary in (thread, thread + 1))
            write_job(_mailbox(pool, thread) + LINE, first, end, (end - first) // _CLAIMS + 1)
        with code.loop(threads, start=1) as thread:
            mailbox = _mailbox(pool, thread)
            with code.when(_MAILBOX.field(mailbox, "state").atomic_update("xchg", _OFFERED).equals(_ASLEEP)):
                code.call("PyThread_release_lock", VOID, _MAILBOX.field(mailbox, "lock").load(POINTER))
        status.set(_drive_all(pool, code.word(0)))
        with code.loop(threads, start=1) as thread:
            state = _MAILBOX.field(_mailbox(pool, thread), "state")
            state.compare_and_swap(_OFFERED, _IDLE)
            with code.forever() as finished:
                finished.when(state.atomic_load().differs(_RUNNING))
                code.call("sched_yield", I32)
        busy.atomic_store(0)
    return status.get()


def _drive_all(pool: Value, own: Value) -> Value:
    code, threads = pool.code, _POOL.field(pool, "threads").load()
    status = Variable(code.word(1))
    with code.loop(threads) as step:
        job = _mailbox(pool, (own + step) % threads) + LINE
        with code.when(JOB.field(job, "next_block").atomic_load() < JOB.field(job, "end_block").load()):
            status.set(status.get() & _drive(job))
    return status.get()


def _start_workers(pool: Value, wanted: Value) -> Value:
    """Returns how many of the `wanted` workers there are: fewer if the system has no more threads to give."""
    code, started = pool.code, _POOL.field(pool, "started")
    with code.forever() as done:
        done.when(started.load() >= wanted)
        mailbox = _mailbox(pool, started.load() + 1)
        _MAILBOX.field(mailbox, "thread").store(started.load() + 1)
        lock = code.call("PyThread_allocate_lock", POINTER)
        done.when(lock.equals(0))
        _acquire(lock)
        _MAILBOX.field(mailbox, "lock").store(lock)
        failed = code.call("PyThread_start_new_thread", I64, code.symbol("work"), mailbox).equals(-1)
        with code.when(failed):
            code.call("PyThread_free_lock", VOID, lock)
        done.when(failed)
        started.store(started.load() + 1)
    return started.load().minimum(wanted)


def _mailbox(pool: Value, thread: Value) -> Value:
    return pool + (thread + 1) * (2 * LINE)


def _acquire(lock: Value) -> None:
    lock.code.call("PyThread_acquire_lock", I32, lock, lock.code.constant(I32, 1))


def _drive(job: Value) -> Value:
    driver = SCHEDULE.field(JOB.field(job, "schedule").load(POINTER), "driver").load(POINTER)
    return job.code.call(driver, I64, job)
