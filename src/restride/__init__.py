"""Move tensor data at memory speed."""

from restride.backends.cpu.threads import get_num_threads, set_num_threads
from restride.ops.copies import contiguous, copyto, permute_copy, select_copy
from restride.ops.explain import cache_info, explain

__all__ = [
    "cache_info",
    "contiguous",
    "copyto",
    "explain",
    "get_num_threads",
    "permute_copy",
    "select_copy",
    "set_num_threads",
]
