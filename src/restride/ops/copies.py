"""The single-input operations, with PyTorch's names, arguments and values."""

from collections.abc import Sequence
from typing import Any

from restride import arrays
from restride.ops.arguments import integer, integers
from restride.ops.dispatch import ArrayT, deliver, materialize, prepare, unchanged
from restride.ops.request import Request
from restride.plan.view import View


def permute_copy(
    input: ArrayT,
    dims: Sequence[int],
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Copy `input` with its dimensions in the order `dims`.

    >>> restride.permute_copy(np.arange(6).reshape(2, 3), (1, 0)).tolist()
    [[0, 3], [1, 4], [2, 5]]
    """
    return materialize(input, View.permute, (integers(dims, "dims"),), out, dtype, scale, bias)


def select_copy(input: ArrayT, dim: int, index: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy the slice of `input` at `index` along `dim`, dropping that dimension."""
    return materialize(input, View.select, (integer(dim, "dim"), integer(index, "index")), out, dtype)


def contiguous(
    input: ArrayT, *, out: ArrayT | None = None, dtype: Any = None, scale: Any = None, bias: Any = None
) -> ArrayT:
    """Copy any strided view to a new C-ordered array, even if it is C-ordered already."""
    return materialize(input, unchanged, (), out, dtype, scale, bias)


def copyto(dst: Any, src: Any) -> None:
    """Copy `src` into `dst`, broadcasting it by NumPy's rules and casting it to the dtype of `dst`."""
    source, destination = arrays.operand(src, "src"), arrays.operand(dst, "dst", write=True)
    target = destination.description
    request = Request(broadcast_to, (target.shape,), source.description, target, target.dtype, names=("src", "dst"))
    deliver(request, prepare(request), source, destination, None, dst)


def broadcast_to(view: View, shape: tuple[int, ...]) -> View:
    while view.rank > len(shape) and view.extents[0] == 1:
        view = view.select(0, 0)
    return view.broadcast(shape, lambda: f"src does not broadcast to dst's shape {shape}: expected equal extents, or 1")
