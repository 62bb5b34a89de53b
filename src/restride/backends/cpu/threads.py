"""How many threads a copy may use."""

import ctypes
import operator
import os

MAX_THREADS = 1024

# Generated code reads this word on each launch.
limit = ctypes.c_int64(1)
_chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Let each copy use up to `n` threads, the caller's included."""
    global _chosen
    n = operator.index(n)
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n={n} is not a number of threads: expected 1 to {MAX_THREADS}")
    _chosen = limit.value = n


def get_num_threads() -> int:
    """The count from `set_num_threads`, else RESTRIDE_NUM_THREADS, else the CPUs that this process may run on."""
    limit.value = _chosen or _default()
    return limit.value


def _default() -> int:
    text = os.environ.get("RESTRIDE_NUM_THREADS", "").strip()
    if not text:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cpus or 1, MAX_THREADS)
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"RESTRIDE_NUM_THREADS={text!r} is not a number of threads: expected 1 to {MAX_THREADS}")
    return int(text)
