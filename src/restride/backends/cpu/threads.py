"""How many threads a copy may use."""

import operator
import os

from restride import system
from restride.jit.builtin import allocate_forever
from restride.jit.structs import Struct

MAX_THREADS = 1024
# Asking the system for the affinity mask takes microseconds, so only one threaded launch in this many does.
_LAUNCHES_PER_CHECK = 64


class Limit(Struct):
    """The number of threads, for native code, which calls `get_num_threads` again when `launches_left` runs out."""

    count: int
    launches_left: int


limit = Limit(allocate_forever(Limit.NBYTES))
system.at_fork(after_in_child=lambda: limit.update(launches_left=0))
_chosen: int | None = None


def set_num_threads(n: int) -> None:
    """Let each copy use up to `n` threads, the caller's included."""
    global _chosen
    n = operator.index(n)
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"n={n} is not a number of threads: expected 1 to {MAX_THREADS}")
    _chosen = limit.count = n


def get_num_threads() -> int:
    """The count from `set_num_threads`, else RESTRIDE_NUM_THREADS, else the CPUs that this process may keep busy."""
    limit.update(count=_chosen or _default(), launches_left=_LAUNCHES_PER_CHECK)
    # Another thread may have called `set_num_threads` while `_default` was reading files.
    if _chosen:
        limit.count = _chosen
    return limit.count


def _default() -> int:
    text = os.environ.get("RESTRIDE_NUM_THREADS", "").strip()
    if not text:
        return min(system.usable_cpus(), MAX_THREADS)
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"RESTRIDE_NUM_THREADS={text!r} is not a number of threads: expected 1 to {MAX_THREADS}")
    return int(text)
