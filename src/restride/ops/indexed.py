"""The copies through an index."""

import math
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy import ndarray

from restride import arrays
from restride.ops.arguments import integer, integer_or_none, integers
from restride.ops.registry import Operation
from restride.ops.routes import dtype_of, materialize
from restride.ops.torch.tracing import is_compiling, is_traced, must_record
from restride.plan import changes
from restride.plan.index import Indexed, masked_dims
from restride.plan.view import View
from restride.runtime import context as native
from restride.runtime.context import GATHER, INDEXED, shared
from restride.runtime.dispatch import ArrayT, gather_now, index_copyto_now, index_select_now, is_number
from restride.runtime.indexed import index_array, number_to_scale, on_host

# A range of up to this many entries is written out as an array in a few milliseconds, and then checked as one.
_SHORT_RANGE = 1 << 16
# More entries than any memory holds, and few enough that their bytes cannot overflow.
_MAX_REPEATS = 1 << 56
_NUMBERS = (int, float, bool, complex)
_REPEAT_INTERLEAVE = Operation(changes.repeat_interleave, repeats=integer, dim=integer_or_none)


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
    """Copy the slices of `input` along `dim` that `index` lists, or where it is True. Several dims count as merged.

    >>> restride.index_select(np.arange(6).reshape(2, 3), 1, [2, 0, -1]).tolist()
    [[2, 0, 2], [5, 3, 5]]
    """
    if scale is None and bias is None and (type(input) is ndarray or not is_compiling()):
        result = native.run_parts(shared, INDEXED, input, out, None, (dim, index, None, None), dtype)
        if result is not None:
            return result  # type: ignore[no-any-return]
    dims = dim if type(dim) is int else _dims(dim)
    if _is_mask(index):
        return index_select(input, *_masked(input, dims, index), out=out, dtype=dtype, scale=scale, bias=bias)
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
    if (scale is None and bias is None and not non_blocking) and (
        type(dst) is ndarray or (dst is not None and not is_compiling())
    ):
        arguments = dim, src_index, index, ignore_index
        if type(src) is ndarray or type(src) not in _NUMBERS:
            if native.run_parts(shared, INDEXED, src, dst, None, arguments) is not None:
                return
        elif native.run_parts(shared, INDEXED, index, dst, None, arguments, None, None, None, src) is not None:
            return
    dims, ignored = dim if type(dim) is int else _dims(dim), integer_or_none(ignore_index, "ignore_index")
    if _is_mask(index):
        if ignored is not None:
            raise ValueError("ignore_index= has no meaning for a mask: expected one or the other")
        options = {"src_index": src_index, "scale": scale, "bias": bias, "non_blocking": non_blocking}
        return index_copyto(dst, *_masked(dst, dims, index), src, **options)
    if type(index) is range:
        _check_length(index, "index", dst, dims)
    if type(src_index) is range:
        _check_length(src_index, "src_index", src, None)
    if type(dst) is not ndarray and must_record(dst, (src, scale, bias)):
        from restride.ops.torch import calls

        calls.index_copyto(dst, dims, index, src, src_index, ignored, scale, bias)
    else:
        if is_number(src) and (scale is not None or bias is not None):
            src = number_to_scale(src, arrays.operand(dst, "dst").description.dtype)
        index, src_index = _entries(index, "index"), _entries(src_index, "src_index")
        index_copyto_now(dst, dims, index, src, src_index, ignored, scale, bias, non_blocking)


def gather(input: ArrayT, dim: int, index: Any, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy one element for each entry of `index`, which replaces its coordinate along `dim`, as `torch.gather` does.

    >>> restride.gather(np.array([[1, 2], [3, 4]]), 1, np.array([[0, 0], [1, 0]])).tolist()
    [[1, 1], [4, 3]]
    """
    if type(input) is ndarray or not is_compiling():
        result = native.run_parts(shared, GATHER, input, out, None, (dim, index), dtype)
        if result is not None:
            return result  # type: ignore[no-any-return]
    if type(input) is not ndarray and must_record(input, ()):
        from restride.ops.torch import calls

        return calls.gather(input, integer(dim, "dim"), index, out, dtype)  # type: ignore[no-any-return]
    return gather_now(input, integer(dim, "dim"), index, out, dtype)  # type: ignore[no-any-return]


def repeat_interleave(
    input: ArrayT,
    repeats: Any,
    dim: int | None = None,
    *,
    output_size: int | None = None,
    out: ArrayT | None = None,
    dtype: Any = None,
) -> ArrayT:
    """Repeat each slice along `dim`, or without one each element, `repeats` times: one count, or one for each.

    >>> restride.repeat_interleave(np.array([1, 2, 3]), [2, 0, 1]).tolist()
    [1, 1, 3]
    """
    is_one = isinstance(repeats, (int, np.integer)) or type(repeats).__name__ == "SymInt"
    if is_one and output_size is None:
        return materialize(input, _REPEAT_INTERLEAVE, (repeats, dim), out, dtype)
    if type(dim) is int and output_size is None and (type(input) is ndarray or not is_compiling()):
        result = native.run_parts(shared, INDEXED, input, out, True, (dim, repeats, None, None), dtype)
        if result is not None:
            return result  # type: ignore[no-any-return]
    shape, total = _shape(input), integer_or_none(output_size, "output_size")
    dims = tuple(range(len(shape) or 1)) if dim is None else View.whole(shape).wrap(integer(dim, "dim"))
    extent = shape[dims] if isinstance(dims, int) else math.prod(shape)
    if not is_one and (is_traced(input) or is_traced(repeats)):
        from restride.ops.torch import calls

        entries: Any = calls.repeated_entries(repeats, extent, total)
        return index_select(input if shape else cast(Any, input)[None], dims, entries, out=out, dtype=dtype)
    counts: Any = repeats if is_one else _counts(repeats, extent)
    is_one = not isinstance(counts, ndarray)
    if total is not None and total != (found := counts * extent if is_one else counts.sum()):
        raise ValueError(f"output_size={total} is not what the repeats add up to: expected {found}")
    if is_one:
        return materialize(input, _REPEAT_INTERLEAVE, (counts, dim), out, dtype)
    if (
        not must_record(input, ())
        and (made := native.run_parts(shared, INDEXED, input, out, True, (dims, counts, None, None), dtype)) is not None
    ):
        return made  # type: ignore[no-any-return]
    # NumPy's own sum of the counts may wrap around, and it then writes past the end of its result.
    if counts.size and (counts.min() < 0 or counts.sum(dtype=np.float64) >= _MAX_REPEATS):
        raise ValueError(f"repeats has {counts.min()} to {counts.max()}: expected 0 or more, and few enough to hold")
    entries = np.arange(extent, dtype=np.int32 if extent < 1 << 31 else np.int64).repeat(counts)
    return index_select(input, dims, entries, out=out, dtype=dtype)


def _counts(repeats: Any, extent: int) -> Any:
    """One integer, or an array of `extent`."""
    if isinstance(repeats, (float, complex)) or repeats is None:
        raise TypeError(f"repeats={repeats!r} is not an integer, nor an array of them")
    counts = _values(repeats, "repeats")
    counts = counts if counts.dtype == np.int64 else index_array(counts if counts.size else (), "repeats")
    if counts.ndim > 1 or counts.size not in (1, extent):
        raise ValueError(f"repeats has shape {counts.shape}: expected one count, or {extent}")
    return counts.item() if counts.size == 1 else counts


def _values(given: Any, name: str) -> ndarray:
    torch = sys.modules.get("torch")
    if torch and type(given) is torch.Tensor and given.is_cpu and given.dtype in (torch.bool, torch.int64):
        # The adapter would take longer than a small copy.
        return given.numpy(force=given.is_neg())  # type: ignore[no-any-return]
    return on_host(given, name)


def _is_mask(index: Any) -> bool:
    while isinstance(index, (list, tuple)) and index:
        index = index[0]
        # Dynamo takes a symbolic size for an int, and fails on `getattr` of it.
        if isinstance(index, int):
            return type(index) is bool
    torch = sys.modules.get("torch")
    # Dynamo cannot read the dtype of a NumPy array.
    if torch and (isinstance(index, torch.Tensor) or (isinstance(index, ndarray) and is_compiling())):
        return (torch.as_tensor(index) if isinstance(index, ndarray) else index).dtype is torch.bool
    return isinstance(dtype := getattr(index, "dtype", None), np.dtype) and dtype.kind == "b"


def _masked(array: Any, dims: int | tuple[int, ...], mask: Any) -> tuple[Any, Any]:
    """The dims and the index that do what a boolean mask does."""
    if is_traced(array):
        from restride.ops.torch import calls

        return calls.masked_entries(tuple(array.shape), dims, mask)
    values, shape = _values(mask, "index"), _shape(array)
    if values.dtype.kind != "b":
        raise TypeError("index has both bools and numbers: expected a mask, or integers")
    return masked_dims(shape, dims, values.shape), values.ravel().nonzero()[0]


def _shape(array: Any) -> tuple[int, ...]:
    has_shape = hasattr(array, "dtype") and not getattr(array, "is_nested", False) and hasattr(array, "shape")
    return tuple(array.shape) if has_shape else arrays.operand(array).description.shape


def _dims(dim: Any) -> int | tuple[int, ...]:
    return integers(dim, "dim") if isinstance(dim, (tuple, list)) else integer(dim, "dim")


def _check_length(index: range, name: str, array: Any, dims: int | tuple[int, ...] | None) -> None:
    """Refuse a long range without writing it out. With `dims` None, any of the array's dims may be the indexed ones."""
    if not index[_SHORT_RANGE:]:
        return
    shape = _shape(array)
    places = math.prod(filter(None, shape)) if dims is None else Indexed.of(shape, dims).extent
    # The entries of a range all differ. Each place has two, one of them negative, and one more may be ignored.
    if index[2 * places + 1 :]:
        raise LongRangeError(
            f"{name}={index} is out of range for an array of shape {shape}: expected at most {-places} to {places - 1}"
        )


def _entries(index: Any, name: str) -> Any:
    return index_array(index, name) if type(index) is list else index
