"""The operations that copy one view of their input: PyTorch's, with its names and arguments, and einops' patterns."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.torch import TORCH
from restride.ops.arguments import (
    array_tuple,
    as_given,
    integer,
    integer_or_none,
    integers,
    pattern_lengths,
    refuse_ambiguous_keywords,
)
from restride.ops.assembly import assemble
from restride.ops.registry import Operation
from restride.ops.routes import Probe, materialize
from restride.ops.torch.tracing import is_traced
from restride.plan import changes
from restride.plan import pattern as patterns
from restride.plan.assembly import stacked
from restride.plan.view import View
from restride.runtime.coefficients import read_coefficient
from restride.runtime.dispatch import ArrayT

_PERMUTE = Operation(View.permute, dims=integers)
_SELECT = Operation(View.select, dim=integer, index=integer)
_UNCHANGED = Operation(changes.unchanged)
_SLICE = Operation(View.slice, dim=integer, start=integer_or_none, end=integer_or_none, step=integer)
_TRANSPOSE = Operation(changes.transpose, dim0=integer, dim1=integer)
_NARROW = Operation(changes.narrow, dim=integer, start=integer, length=integer)
_EXPAND = Operation(changes.expand, size=integers)
_UNFOLD = Operation(changes.unfold, dimension=integer, size=integer, step=integer)
_DIAGONAL = Operation(changes.diagonal, offset=integer, dim1=integer, dim2=integer)
_FLIP = Operation(changes.flip, dims=integers)
_PIXEL_SHUFFLE = Operation(changes.pixel_shuffle, upscale_factor=integer)
_PIXEL_UNSHUFFLE = Operation(changes.pixel_unshuffle, downscale_factor=integer)
_REARRANGE = Operation(patterns.rearrange, pattern=as_given, axis_lengths=as_given)
_REPEAT = Operation(patterns.repeat, pattern=as_given, axis_lengths=as_given)
# The dims, from the outermost in memory to the innermost.
_CHANNELS_LAST = {"channels_last": (0, 2, 3, 1), "channels_last_3d": (0, 2, 3, 4, 1)}
_FORMATS = ("contiguous_format", *_CHANNELS_LAST, "preserve_format")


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
    return materialize(input, _PERMUTE, ((*dims,) if type(dims) is list else dims,), out, dtype, scale, bias)


def select_copy(input: ArrayT, dim: int, index: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy the slice of `input` at `index` along `dim`, dropping that dimension."""
    return materialize(input, _SELECT, (dim, index), out, dtype)


def contiguous(
    input: ArrayT,
    *,
    memory_format: Any = None,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Copy any strided view to a new array, even if it is in order already: C's, or that of torch's `memory_format`.

    >>> restride.contiguous(np.zeros((2, 3, 4, 5), np.uint8), memory_format="channels_last").strides
    (60, 1, 15, 3)
    """
    if memory_format is not None and (name := format_name(memory_format)) != "contiguous_format":
        return copy_in_format(permute_copy, input, name, out, dtype, scale, bias)  # type: ignore[no-any-return]
    return materialize(input, _UNCHANGED, (), out, dtype, scale, bias)


def slice_copy(
    input: ArrayT,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
) -> ArrayT:
    """Copy `start:end:step` along `dim`. The bounds are clamped, as in Python; `step` must be positive."""
    return materialize(input, _SLICE, (dim, start, end, step), out, dtype)


def transpose_copy(input: ArrayT, dim0: int, dim1: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `input` with `dim0` and `dim1` swapped."""
    return materialize(input, _TRANSPOSE, (dim0, dim1), out, dtype)


def narrow_copy(
    input: ArrayT, dim: int, start: int, length: int, *, out: ArrayT | None = None, dtype: Any = None
) -> ArrayT:
    """Copy `length` indices of `dim` from `start` on, all of which must exist."""
    return materialize(input, _NARROW, (dim, start, length), out, dtype)


def expand_copy(
    input: ArrayT, size: Sequence[int], *, implicit: bool = False, out: ArrayT | None = None, dtype: Any = None
) -> ArrayT:
    """Copy `input` broadcast to `size`, in which -1 keeps an extent. As in torch, `implicit` changes nothing."""
    return materialize(input, _EXPAND, ((*size,) if type(size) is list else size,), out, dtype)


def unfold_copy(
    input: ArrayT, dimension: int, size: int, step: int, *, out: ArrayT | None = None, dtype: Any = None
) -> ArrayT:
    """Copy the windows of `size` that begin every `step` along `dimension`. A new last dimension runs along each."""
    return materialize(input, _UNFOLD, (dimension, size, step), out, dtype)


def diagonal_copy(
    input: ArrayT, offset: int = 0, dim1: int = 0, dim2: int = 1, *, out: ArrayT | None = None, dtype: Any = None
) -> ArrayT:
    """Copy the diagonal of `dim1` and `dim2`, `offset` above the main one, as the last dimension."""
    return materialize(input, _DIAGONAL, (offset, dim1, dim2), out, dtype)


def flip(input: ArrayT, dims: int | Sequence[int], *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `input` reversed along each of `dims`."""
    if type(dims) is not tuple:
        dims = (*dims,) if type(dims) is list else (dims,) if isinstance(dims, (int, np.integer)) else dims
    return materialize(input, _FLIP, (dims,), out, dtype)


def pixel_shuffle(input: ArrayT, upscale_factor: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `(..., C * r * r, H, W)` to `(..., C, H * r, W * r)`."""
    return materialize(input, _PIXEL_SHUFFLE, (upscale_factor,), out, dtype)


def pixel_unshuffle(input: ArrayT, downscale_factor: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `(..., C, H * r, W * r)` to `(..., C * r * r, H, W)`."""
    return materialize(input, _PIXEL_UNSHUFFLE, (downscale_factor,), out, dtype)


def rearrange(
    input: ArrayT | list[ArrayT] | tuple[ArrayT, ...],
    pattern: str,
    /,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    **axis_lengths: int,
) -> ArrayT:
    """Copy `input` as an einops `pattern` says, in one pass. A list of arrays is the first dim.

    >>> restride.rearrange(np.arange(6), "(h p) -> p h", p=2).tolist()
    [[0, 2, 4], [1, 3, 5]]
    """
    return _apply(_REARRANGE, input, pattern, axis_lengths, out, dtype, scale, bias)


def repeat(
    input: ArrayT | list[ArrayT] | tuple[ArrayT, ...],
    pattern: str,
    /,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    **axis_lengths: int,
) -> ArrayT:
    """As `rearrange`, but the result may have new axes, along which the input repeats.

    >>> restride.repeat(np.arange(2), "w -> h (w 2)", h=2).tolist()
    [[0, 0, 1, 1], [0, 0, 1, 1]]
    """
    return _apply(_REPEAT, input, pattern, axis_lengths, out, dtype, scale, bias)


def _apply(
    operation: Operation,
    input: Any,
    pattern: str,
    axis_lengths: Any,
    out: ArrayT | None,
    dtype: Any,
    scale: Any,
    bias: Any,
) -> ArrayT:
    lengths, is_plain = (*axis_lengths.items(),), type(pattern) is str
    for _, length in lengths:
        is_plain = is_plain and type(length) is int
    if not is_plain:
        lengths = pattern_lengths(pattern, axis_lengths)
    has_keywords = out is not None or dtype is not None or scale is not None or bias is not None
    if has_keywords and ("out" in pattern or "dtype" in pattern or "scale" in pattern or "bias" in pattern):
        refuse_ambiguous_keywords(pattern, operation.change.__name__, out=out, dtype=dtype, scale=scale, bias=bias)
    if not isinstance(input, (list, tuple)):
        return materialize(input, operation, (pattern, lengths), out, dtype, scale, bias)
    input = array_tuple(input, "input", may_be_empty=False)
    has_shape = not getattr(input[0], "is_nested", False) and hasattr(input[0], "shape")
    first = input[0].shape if has_shape else arrays.operand(input[0], "input[0]").description.shape
    return assemble(
        input, stacked, (tuple(first), pattern, lengths, int(operation is _REPEAT)), out, dtype, scale, bias
    )


def format_name(given: Any) -> str:
    torch = sys.modules.get("torch")
    for name in _FORMATS if torch and isinstance(given, torch.memory_format) else ():
        if given == getattr(torch, name):
            return name
    name = given.strip().lower().removeprefix("torch.") if isinstance(given, str) else ""
    if name not in _FORMATS:
        error = ValueError if isinstance(given, str) else TypeError
        raise error(f"memory_format={given!r} is unknown: expected torch's {', '.join(_FORMATS)}, or such a name")
    return name


def copy_in_format(permute_copy: Callable[..., Any], input: Any, name: str, out: Any, dtype: Any, *factors: Any) -> Any:
    if type(input) is Probe:
        raise TypeError(f"a kernel's result is C-ordered: in place of memory_format={name}, give its calls an out=")
    order = _dim_order(input, name)
    rank = len(order)
    if is_traced(input):
        from restride.ops.torch import calls

        # They may hold symbolic sizes, which NumPy cannot.
        factors = calls.coefficient(factors[0], "scale"), calls.coefficient(factors[1], "bias")
    scale, bias = [_in_order(given, keyword, order) for given, keyword in zip(factors, ("scale", "bias"))]
    stored = None
    if out is not None:
        stored = _permuted(out, order, "out") if len(getattr(out, "shape", order)) == rank else None
        if stored is None or not (stored.is_contiguous() if TORCH.accepts(out) else stored.flags.c_contiguous):
            raise ValueError(f"out is not laid out as memory_format={name} says: expected that, or no memory_format=")
    result = permute_copy(input, order, out=stored, dtype=dtype, scale=scale, bias=bias)
    return _permuted(result, tuple([order.index(dim) for dim in range(rank)]), "the result") if out is None else out


def _dim_order(input: Any, name: str) -> tuple[int, ...]:
    if name in _CHANNELS_LAST:
        order = _CHANNELS_LAST[name]
        rank = len(input.shape if hasattr(input, "shape") else arrays.operand(input).description.shape)
        if rank != len(order):
            raise ValueError(f"input has {rank} dims: memory_format={name} needs {len(order)}")
        return order
    if TORCH.accepts(input):
        return tuple(input.dim_order())
    shape, strides, *_ = arrays.operand(input).description
    dims = range(len(shape))
    if not isinstance(strides, tuple) or 0 in strides:
        return tuple(dims)
    return tuple(sorted(dims, key=lambda dim: -abs(strides[dim])))


def _in_order(given: Any, name: str, order: tuple[int, ...]) -> Any:
    """A scale or a bias, for the permuted result."""
    if given is None or isinstance(given, (int, float)):
        return given
    if isinstance(given, (list, tuple)):
        given = np.asarray(given)
    elif not hasattr(given, "reshape") or not hasattr(given, "transpose"):
        given = read_coefficient(given, name)
    if given.ndim > len(order):
        raise ValueError(f"{name} has {given.ndim} dims: expected at most the result's {len(order)}")
    given = given.reshape((1,) * (len(order) - given.ndim) + tuple(given.shape))
    return given.permute(order) if TORCH.accepts(given) else given.transpose(order)


def _permuted(array: Any, order: tuple[int, ...], name: str) -> Any:
    if TORCH.accepts(array):
        return array.permute(order)
    if not hasattr(array, "strides") or not hasattr(array, "flags"):
        raise TypeError(
            f"{name} is a {type(array).__name__}, which cannot be viewed with other strides: memory_format= needs "
            "arrays of torch, NumPy or CuPy"
        )
    return array.transpose(order)
