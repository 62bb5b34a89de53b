"""Protection for work that neither a fork nor Ctrl-C may leave half done: calls into llvmlite, and lazy imports.

An interrupt inside llvmlite frees objects twice, leaves its lock held, or is lost in a finaliser, and imports have
similar faults. Python runs signal handlers on the main thread only, so such work gets a thread of its own.
"""

import _thread
import atexit
import functools
import importlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from restride import system

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Taken before any code generator is imported, so `jit/sources.py` can tell which source files were edited since.
IMPORTED_AT_NS = time.time_ns()
# As much as a main thread has. LLVM recurses, and the program may have asked for small stacks.
_STACK_BYTES = 8 << 20

compile_lock: Any = threading.RLock()
# Held by the thread that runs an `uninterrupted` function, which outlives its caller's wait after a second Ctrl-C.
_worker_lock: Any = threading.RLock()


def locked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hold `compile_lock` during each call. A `with` would leave it held if a debugger raised as the block ended."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if compile_lock._is_owned() or _worker_lock._is_owned():
            return function(*arguments, **keywords)
        try:
            compile_lock.acquire()
            result = function(*arguments, **keywords)
            compile_lock.release()
        except BaseException:
            if compile_lock._is_owned():
                compile_lock.release()
            raise
        return result

    return call


def uninterrupted(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `locked`, and an interrupt is raised only once the call has ended.

    The caller holds `compile_lock` for the thread that runs `function`, so `function` may take the lock only
    through `locked`.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        job = functools.partial(function, *arguments, **keywords)
        return job() if _worker_lock._is_owned() or sys.is_finalizing() else _run_on_worker(job)

    return locked(call)


def import_late(name: str) -> Any:
    """Import one of restride's modules when it is first needed."""
    return uninterrupted(importlib.import_module)(name)


def _run_on_worker(job: Callable[[], Result]) -> Result:
    results: list[Result] = []
    errors: list[BaseException] = []
    cancelled, finished = False, threading.Lock()

    def work() -> None:
        try:
            with _worker_lock:
                if not cancelled:
                    results.append(job())
        except BaseException as error:
            errors.append(error)
        finished.release()

    finished.acquire()
    try:
        _start_thread(work)
        finished.acquire()
    except BaseException:
        cancelled = True
        _wait_for_worker()
        raise
    if errors:
        raise errors.pop()
    return results[0]


def _start_thread(work: Callable[[], None]) -> None:
    # `threading.Thread.start` is itself unsafe to interrupt.
    usual_stack = _thread.stack_size(_STACK_BYTES)
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError:  # the process is at its limit of threads, or is exiting
        work()
    finally:
        _thread.stack_size(usual_stack)


@atexit.register
def _wait_for_worker() -> None:
    with _worker_lock:
        pass


# Before a fork the hooks run in reverse, so `compile_lock` is taken first, as everywhere.
for _lock in (_worker_lock, compile_lock):
    system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
