"""The worker threads, as generated code: they never hold the GIL, so one wakes in microseconds.

Each worker has a mailbox. A launch offers its job there and starts on the blocks itself. It then withdraws any offer
that was not taken up, so it waits only for workers that really hold a block. One launch owns the pool at a time; the
others run alone. Threads and locks come from Python's portable C API, which needs no interpreter state for them.
"""

from restride.backends.cpu.driver import JOB, SCHEDULE
from restride.backends.cpu.threads import MAX_THREADS
from restride.backends.cpu.tuning import LINE
from restride.jit.code import I32, I64, POINTER, VOID, Code, Value, Variable
from restride.jit.record import Record

_POOL = Record("busy", "started")
_MAILBOX = Record("state", "job", "lock")
POOL_BYTES = LINE * MAX_THREADS

_IDLE, _ASLEEP, _OFFERED, _RUNNING = range(4)
# How often an idle worker yields before it sleeps: about 0.1 ms, to catch the next of a series of copies.
_POLLS = 200
# Claims per thread. More balance better, but break more runs and share more pages between threads.
_CLAIMS = 6


def generate_worker(code: Code) -> None:
    with code.function("work", VOID, POINTER, prefix="internal") as (mailbox,):
        state, polls = _MAILBOX.field(mailbox, "state"), Variable(code.word(0))
        with code.forever():
            polls.set(polls.get() + 1)
            with code.when(state.atomic_load().equals(_OFFERED)), code.when(state.compare_and_swap(_OFFERED, _RUNNING)):
                _drive(_MAILBOX.field(mailbox, "job").load(POINTER))
                state.atomic_store(_IDLE)
                polls.set(0)
            with code.when(polls.get() > _POLLS), code.when(state.compare_and_swap(_IDLE, _ASLEEP)):
                _acquire(_MAILBOX.field(mailbox, "lock").load(POINTER))
                polls.set(0)
            code.call("sched_yield", I32)


def run_job(job: Value, threads: Value, block_count: Value) -> Value:
    """Run `job` on up to `threads` threads. Returns the driver's status on the calling one."""
    code = job.code
    pool, status = code.symbol("restride_pool"), Variable(code.word(0))
    busy, share = _POOL.field(pool, "busy"), JOB.field(job, "share")
    owner = Variable(code.word(0))
    with code.when(threads > 1):
        owner.set(busy.compare_and_swap(0, 1).resize(64))
    for owns_pool in code.cases(owner.get().equals(1)):
        if not owns_pool:
            share.store(block_count)
            status.set(_drive(job))
            continue
        workers = _start_workers(pool, threads - 1)
        share.store((block_count + threads * _CLAIMS - 1) // (threads * _CLAIMS))
        with code.loop(workers) as worker:
            mailbox = _mailbox(pool, worker)
            _MAILBOX.field(mailbox, "job").store(job)
            with code.when(_MAILBOX.field(mailbox, "state").atomic_update("xchg", _OFFERED).equals(_ASLEEP)):
                code.call("PyThread_release_lock", VOID, _MAILBOX.field(mailbox, "lock").load(POINTER))
        status.set(_drive(job))
        with code.loop(workers) as worker:
            state = _MAILBOX.field(_mailbox(pool, worker), "state")
            state.compare_and_swap(_OFFERED, _IDLE)
            with code.forever() as finished:
                finished.when(state.atomic_load().differs(_RUNNING))
                code.call("sched_yield", I32)
        busy.atomic_store(0)
    return status.get()


def _start_workers(pool: Value, wanted: Value) -> Value:
    """Returns how many of the `wanted` workers there are: fewer if the system has no more threads to give."""
    code, started = pool.code, _POOL.field(pool, "started")
    with code.forever() as done:
        done.when(started.load() >= wanted)
        mailbox = _mailbox(pool, started.load())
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


def _mailbox(pool: Value, worker: Value) -> Value:
    return pool + (worker + 1) * LINE


def _acquire(lock: Value) -> None:
    lock.code.call("PyThread_acquire_lock", I32, lock, lock.code.constant(I32, 1))


def _drive(job: Value) -> Value:
    driver = SCHEDULE.field(JOB.field(job, "schedule").load(POINTER), "driver").load(POINTER)
    return job.code.call(driver, I64, job)
