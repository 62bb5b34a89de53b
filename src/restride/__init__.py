"""Move tensor data at memory speed."""

from typing import TYPE_CHECKING

from restride import layout
from restride.backends.cpu.threads import get_num_threads, set_num_threads
from restride.layout import Layout
from restride.locks import import_late as _import_late
from restride.ops.assembly import cat, collate, copyto, copyto_many, im2col, pad, roll, split_copy, stack
from restride.ops.compiled import Kernel, compile
from restride.ops.explain import cache_info, explain
from restride.ops.indexed import gather, index_copyto, index_select, repeat_interleave
from restride.ops.tensor import Tensor, from_dlpack, view
from restride.ops.views import (
    contiguous,
    diagonal_copy,
    expand_copy,
    flip,
    narrow_copy,
    permute_copy,
    pixel_shuffle,
    pixel_unshuffle,
    rearrange,
    repeat,
    select_copy,
    slice_copy,
    transpose_copy,
    unfold_copy,
)

__version__ = "0.1.0"
__all__ = [
    "CollectiveError",
    "Group",
    "Kernel",
    "Layout",
    "Tensor",
    "cache_info",
    "cat",
    "collate",
    "compile",
    "contiguous",
    "convert",
    "copyto",
    "copyto_many",
    "dequantize",
    "diagonal_copy",
    "expand_copy",
    "explain",
    "flip",
    "from_dlpack",
    "gather",
    "get_num_threads",
    "im2col",
    "index_copyto",
    "index_select",
    "layout",
    "load",
    "narrow_copy",
    "pad",
    "permute_copy",
    "pixel_shuffle",
    "pixel_unshuffle",
    "quantize",
    "rearrange",
    "repeat",
    "repeat_interleave",
    "roll",
    "rules",
    "select_copy",
    "set_num_threads",
    "slice_copy",
    "split_copy",
    "stack",
    "transpose_copy",
    "unfold_copy",
    "view",
]

if TYPE_CHECKING:
    from restride import rules
    from restride.collectives import CollectiveError, Group
    from restride.files.convert import convert
    from restride.files.load import load
    from restride.ops.quantization import dequantize, quantize
else:
    # These take a while to import, so they wait until they are asked for.
    _LATE = {
        **dict.fromkeys(("quantize", "dequantize"), "ops.quantization"),
        **dict.fromkeys(("Group", "CollectiveError"), "collectives"),
        **{name: f"files.{name}" for name in ("convert", "load")},
    }

    def __getattr__(name: str) -> object:
        if name == "rules":
            return _import_late("restride.rules")
        if name not in _LATE:
            raise AttributeError(f"module 'restride' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_import_late(f"restride.{_LATE[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
