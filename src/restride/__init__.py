"""Move tensor data at memory speed."""

import importlib
from typing import TYPE_CHECKING

from restride import layout
from restride.backends.cpu.threads import get_num_threads, set_num_threads
from restride.jit.lock import compile_lock as _compile_lock
from restride.layout import Layout
from restride.ops.compiled import Kernel, compile
from restride.ops.copies import (
    contiguous,
    copyto,
    diagonal_copy,
    expand_copy,
    flip,
    narrow_copy,
    permute_copy,
    pixel_shuffle,
    pixel_unshuffle,
    rearrange,
    select_copy,
    slice_copy,
    transpose_copy,
    unfold_copy,
)
from restride.ops.explain import cache_info, explain
from restride.ops.joins import cat, stack
from restride.ops.tensor import Tensor, from_dlpack, view

__version__ = "0.1.0"
__all__ = [
    "CollectiveError",
    "Group",
    "Kernel",
    "Layout",
    "Tensor",
    "cache_info",
    "cat",
    "compile",
    "contiguous",
    "copyto",
    "diagonal_copy",
    "expand_copy",
    "explain",
    "flip",
    "from_dlpack",
    "get_num_threads",
    "layout",
    "narrow_copy",
    "permute_copy",
    "pixel_shuffle",
    "pixel_unshuffle",
    "rearrange",
    "select_copy",
    "set_num_threads",
    "slice_copy",
    "stack",
    "transpose_copy",
    "unfold_copy",
    "view",
]

if TYPE_CHECKING:
    from restride.collectives import CollectiveError, Group
else:

    def __getattr__(name: str) -> object:
        # The collectives load LLVM, so they wait until they are asked for.
        if name not in ("CollectiveError", "Group"):
            raise AttributeError(f"module 'restride' has no attribute {name!r}")
        with _compile_lock:
            return getattr(importlib.import_module("restride.collectives"), name)
