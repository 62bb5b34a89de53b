"""The single-input operations, with PyTorch's names, arguments and values."""

from collections.abc import Sequence
from typing import Any

from restride.ops.arguments import integer, integer_or_none, integers
from restride.ops.memory_format import copy_in_format, format_name
from restride.ops.registry import Operation
from restride.ops.routes import materialize
from restride.plan import changes
from restride.plan.view import View
from restride.runtime.calls import ArrayT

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


def flip(input: ArrayT, dims: Sequence[int], *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `input` reversed along each of `dims`."""
    return materialize(input, _FLIP, ((*dims,) if type(dims) is list else dims,), out, dtype)


def pixel_shuffle(input: ArrayT, upscale_factor: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `(..., C * r * r, H, W)` to `(..., C, H * r, W * r)`."""
    return materialize(input, _PIXEL_SHUFFLE, (upscale_factor,), out, dtype)


def pixel_unshuffle(input: ArrayT, downscale_factor: int, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Copy `(..., C, H * r, W * r)` to `(..., C * r * r, H, W)`."""
    return materialize(input, _PIXEL_UNSHUFFLE, (downscale_factor,), out, dtype)
