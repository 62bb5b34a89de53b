"""The copies through an index."""

import math
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from restride import arrays
from restride.ops.arguments import integer, integer_or_none, integers
from restride.ops.routes import dtype_of
from restride.ops.torch.tracing import is_compiling, must_record
from restride.plan.index import Indexed
from restride.runtime import context as native
from restride.runtime.context import INDEXED, shared
from restride.runtime.dispatch import ArrayT, index_copyto_now, index_select_now
from restride.runtime.indexed import index_array

# A range of up to this many entries is written out as an array in a few milliseconds, and then checked as one.
_SHORT_RANGE = 1 << 16


class LongRangeError(ValueError, IndexError):
    """A range is far too long to be an index, and so has entries that are out of range. It is caught as either."""


def index_select(
    input: ArrayT,
    dim: int | Sequence[int],
    index: Any,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Copy the slices of `input` along `dim` that `index` lists. Several dims are indexed as if merged.

    >>> restride.index_select(np.arange(6).reshape(2, 3), 1, [2, 0, -1]).tolist()
    [[2, 0, 2], [5, 3, 5]]
    """
    if scale is None and bias is None and (type(input) is ndarray or not is_compiling()):
        result = native.run_parts(shared, INDEXED, input, out, None, (dim, index, None, None), dtype)
        if result is not None:
            return result  # type: ignore[no-any-return]
    dims = dim if type(dim) is int else _dims(dim)
    if type(index) is range:
        _check_length(index, "index", input, dims)
    if dtype is None and out is not None and (scale is not None or bias is not None):
        dtype = dtype_of(out)
    if type(input) is not ndarray and must_record(input, (scale, bias)):
        from restride.ops.torch import calls

        return calls.index_select(input, dims, index, out, dtype, scale, bias)  # type: ignore[no-any-return]
    index = index_array(index, "index") if type(index) is list else index
    return index_select_now(input, dims, index, out, dtype, scale, bias)  # type: ignore[no-any-return]


def index_copyto(
    dst: Any,
    dim: int | Sequence[int],
    index: Any,
    src: Any,
    *,
    src_index: Any = None,
    ignore_index: int | None = None,
    scale: Any = None,
    bias: Any = None,
    non_blocking: bool = False,
) -> None:
    """Copy the slices of `src` along `dim`, or those that `src_index` lists, to the places in `dst` that `index` lists.

    An item is skipped if its entry in either index is `ignore_index`. `non_blocking` is as for `copyto`.

    >>> cache = np.zeros((2, 2), int)
    >>> restride.index_copyto(cache, (0, 1), [3, -1, 0], np.array([7, 8, 9]), ignore_index=-1)
    >>> cache.tolist()
    [[9, 0], [0, 7]]
    """
    if index is None:
        raise TypeError("index is None: expected an array or a list of integers")
    if (
        (scale is None and bias is None and not non_blocking)
        and (type(dst) is ndarray or (dst is not None and not is_compiling()))
        and native.run_parts(shared, INDEXED, src, dst, None, (dim, src_index, index, ignore_index)) is not None
    ):
        return
    dims, ignored = dim if type(dim) is int else _dims(dim), integer_or_none(ignore_index, "ignore_index")
    if type(index) is range:
        _check_length(index, "index", dst, dims)
    if type(src_index) is range:
        _check_length(src_index, "src_index", src, None)
    if type(dst) is not ndarray and must_record(dst, (src, scale, bias)):
        from restride.ops.torch import calls

        calls.index_copyto(dst, dims, index, src, src_index, ignored, scale, bias)
    else:
        index, src_index = _entries(index, "index"), _entries(src_index, "src_index")
        index_copyto_now(dst, dims, index, src, src_index, ignored, scale, bias, non_blocking)


def _dims(dim: Any) -> int | tuple[int, ...]:
    return integers(dim, "dim") if isinstance(dim, (tuple, list)) else integer(dim, "dim")


def _check_length(index: range, name: str, array: Any, dims: int | tuple[int, ...] | None) -> None:
    """Refuse a long range without writing it out. With `dims` None, any of the array's dims may be the indexed ones."""
    if not index[_SHORT_RANGE:]:
        return
    shape = tuple(array.shape) if hasattr(array, "shape") else arrays.operand(array).description.shape
    places = math.prod(filter(None, shape)) if dims is None else Indexed.of(shape, dims).extent
    # The entries of a range all differ. Each place has two, one of them negative, and one more may be ignored.
    if index[2 * places + 1 :]:
        raise LongRangeError(
            f"{name}={index} is out of range for an array of shape {shape}: expected at most {-places} to {places - 1}"
        )


def _entries(index: Any, name: str) -> Any:
    return index_array(index, name) if type(index) is list else index
