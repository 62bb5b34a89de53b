"""The operations that take lists of arrays, or put a result together from parts. Each call is one launch."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, cast

from numpy import asarray, ndarray
from numpy import integer as numpy_integer

from restride.ops.arguments import array_tuple, integer, integers, pattern_lengths, refuse_ambiguous_keywords
from restride.ops.routes import dtype_of
from restride.ops.tensor import Tensor, unwrapped
from restride.ops.torch.tracing import is_compiling, is_traced, must_record
from restride.plan.assembly import (
    NUMPY_PAD_MODES,
    PAD_MODES,
    Placement,
    collated,
    padded,
    rolled,
    rolled_in_memory,
    unfolded,
)
from restride.runtime import context as native
from restride.runtime.context import JOIN, PAIRS, PLACEMENT, SPLIT, shared
from restride.runtime.dispatch import ArrayT, assemble_now, assign_declined, join_declined, split_declined
from restride.runtime.swizzled import assign_swizzled

_MODES = PAD_MODES + NUMPY_PAD_MODES


def copyto(dst: Any, src: Any, *, non_blocking: bool = False) -> None:
    """Copy `src` into `dst`, broadcasting it by NumPy's rules and casting it to the dtype of `dst`.

    `src` may be a number, which must fit that dtype. One of the two may be on the host and the other on a GPU. With
    `non_blocking`, a copy between a GPU and pinned memory is only queued.
    """
    if type(dst) is not ndarray and is_traced(dst):
        from restride.ops.torch import calls

        calls.copyto((dst,), (src,))
    elif not native.run_parts(context := native.non_blocking if non_blocking else shared, PAIRS, (src,), (dst,)):
        if type(dst) is Tensor and (swizzled := dst._swizzled):
            done = native.copy_swizzled(context.toolbox, swizzled.plans[True], swizzled.array, src)
        elif type(src) is Tensor and (swizzled := src._swizzled):
            done = native.copy_swizzled(context.toolbox, swizzled.plans[False], dst, swizzled.array)
        else:
            return assign_declined(context, (dst,), (src,), ("src", "dst"))
        if not done:
            assign_swizzled(context, [unwrapped(dst)], [unwrapped(src)], ("src", "dst"))


def copyto_many(dsts: Sequence[Any], srcs: Sequence[Any], *, non_blocking: bool = False) -> None:
    """`copyto` for each pair in order, in one launch where nothing overlaps. All pairs are checked first.

    >>> pages = np.zeros((3, 2), int)
    >>> restride.copyto_many([pages[2], pages[0]], [np.array([1, 2]), np.array([3, 4])])
    >>> pages.tolist()
    [[3, 4], [0, 0], [1, 2]]
    """
    dsts, srcs = array_tuple(dsts, "dsts"), array_tuple(srcs, "srcs")
    if len(dsts) != len(srcs):
        raise ValueError(f"dsts has {len(dsts)} arrays and srcs has {len(srcs)}: expected one source for each")
    if dsts and type(dsts[0]) is not ndarray and is_traced(dsts[0]):
        from restride.ops.torch import calls

        calls.copyto(dsts, srcs)
    elif dsts:
        context = native.non_blocking if non_blocking else shared
        if native.run_parts(context, PAIRS, srcs, dsts):
            return
        names = "srcs[{}]", "dsts[{}]"
        if any(type(side) is Tensor and side._swizzled for side in dsts + srcs):
            assign_swizzled(context, list(map(unwrapped, dsts)), list(map(unwrapped, srcs)), names)
        else:
            assign_declined(context, dsts, srcs, names)


def cat(tensors: Sequence[ArrayT], dim: int = 0, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Join `tensors` along an existing dimension. Dtypes are promoted as in NumPy, or for torch tensors as in torch."""
    return _join(tensors, dim, False, out, dtype)


def stack(tensors: Sequence[ArrayT], dim: int = 0, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Join `tensors`, all of one shape, along a new dimension. Dtypes are promoted as in `cat`."""
    return _join(tensors, dim, True, out, dtype)


def _join(tensors: Sequence[ArrayT], dim: int, new_dim: bool, out: ArrayT | None, dtype: Any) -> ArrayT:
    items = (*tensors,) if type(tensors) is list or type(tensors) is tuple else ()
    tensors = items or array_tuple(tensors, "tensors", may_be_empty=False)
    dim = dim if type(dim) is int else integer(dim, "dim")
    if type(tensors[0]) is ndarray or not is_compiling():
        result: ArrayT | None = native.run_parts(shared, JOIN, tensors, out, None, (dim, new_dim), dtype)
        if result is not None:
            return result
    if must_record(tensors[0], tensors):
        from restride.ops.torch import calls

        return calls.join(tensors, dim, new_dim, out, dtype)  # type: ignore[no-any-return]
    return join_declined(tensors, dim, new_dim, out, dtype)  # type: ignore[no-any-return]


def pad(
    input: ArrayT,
    pad: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    value: Any = None,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Pad as `torch.nn.functional.pad` does: `pad` has a pair for the last dim, then one for the dim before it.

    Or, as for `np.pad`, it is a sequence of pairs, one for each dim from the first, or one width for all sides.

    >>> restride.pad(np.arange(4), (2, -1), "reflect").tolist()
    [2, 1, 0, 1, 2]
    """
    if mode not in _MODES:
        if not isinstance(mode, str) or mode.strip().lower() not in _MODES:
            raise ValueError(f"mode={mode!r} is unknown: expected one of {', '.join(_MODES)}")
        mode = mode.strip().lower()
    if mode != "constant" and value is not None and value != 0:
        raise ValueError(f"value={value!r} has no effect with mode={mode!r}: expected mode='constant', or no value")
    # A tensor as `value`, `scale` or `bias` may need a gradient.
    is_plain = type(pad) is tuple and (value is None or type(value) in (int, float)) and scale is None and bias is None
    if is_plain and (type(input) is ndarray or not is_compiling()):
        result = native.run_parts(shared, PLACEMENT, (input,), out, padded, (pad, mode), dtype, None, None, value)
        if result is not None:
            return result  # type: ignore[no-any-return]
    return assemble((input,), padded, (_widths(pad), mode), out, dtype, scale, bias, value)


def _widths(pad: Any) -> tuple[Any, ...]:
    if isinstance(pad, (int, numpy_integer)) or type(pad).__name__ == "SymInt":
        pad = ((pad, pad),)
    elif isinstance(pad, ndarray) and pad.ndim == 2:
        pad = pad.tolist()
    if isinstance(pad, (list, tuple)) and pad and _is_sequence(pad[0]):
        return tuple([integers(pair, f"pad[{dim}]") for dim, pair in enumerate((*pad,))])
    return integers(pad, "pad")


def im2col(
    input: ArrayT,
    kernel_size: int | Sequence[int],
    dilation: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    stride: int | Sequence[int] = 1,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
) -> ArrayT:
    """Copy each window of `(N, C, H, W)` or `(C, H, W)` to a column, as `torch.nn.functional.unfold` does.

    >>> restride.im2col(np.arange(6).reshape(1, 2, 3), 2).tolist()
    [[0, 1], [1, 2], [3, 4], [4, 5]]
    """
    windows = (
        _pair(kernel_size, "kernel_size"),
        _pair(dilation, "dilation"),
        _pair(padding, "padding"),
        _pair(stride, "stride"),
    )
    if type(input) is ndarray or not is_compiling():
        result = native.run_parts(shared, PLACEMENT, (input,), out, unfolded, windows, dtype)
        if result is not None:
            return result  # type: ignore[no-any-return]
    return assemble((input,), unfolded, windows, out, dtype)


def _pair(given: Any, name: str) -> tuple[int, ...]:
    if type(given) is int:
        return given, given
    if type(given) is tuple and len(given) == 2 and type(given[0]) is int and type(given[1]) is int:
        return given
    values = _one_or_more(given, name)
    return values * 2 if len(values) == 1 else values


def split_copy(
    input: ArrayT,
    split_size_or_sections: int | Sequence[int],
    dim: int = 0,
    *,
    out: Sequence[ArrayT] | None = None,
    dtype: Any = None,
) -> tuple[ArrayT, ...]:
    """Copy `input` into pieces along `dim`: of one size, of which the last may be smaller, or of the sizes listed.

    >>> restride.split_copy(np.arange(5), 2)
    (array([0, 1]), array([2, 3]), array([4]))
    """
    sizes: Any = (*split_size_or_sections,) if type(split_size_or_sections) is list else split_size_or_sections
    outs = None if out is None else array_tuple(out, "out")
    if type(input) is ndarray or not is_compiling():
        pieces: list[ArrayT] = []
        if native.run_parts(shared, SPLIT, (input,), outs, pieces, (sizes, dim), dtype):
            return outs or tuple(pieces)
    name, dim = "split_size_or_sections", integer(dim, "dim")
    if isinstance(sizes, tuple):
        sizes = tuple([integer(size, name) for size in sizes])
    else:
        sizes = integers(sizes, name) if _is_sequence(sizes) else integer(sizes, name)
    if type(input) is not ndarray and must_record(input, ()):
        from restride.ops.torch import calls

        return calls.split(cast(Any, input), sizes, dim, outs, dtype)
    return split_declined(input, sizes, dim, outs, dtype)


def roll(
    input: ArrayT,
    shifts: int | Sequence[int],
    dims: int | Sequence[int] | None = None,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Move the elements along `dims`, and those that fall off the end to the start. Without `dims`, as if flat.

    >>> restride.roll(np.arange(6).reshape(2, 3), 1).tolist()
    [[5, 0, 1], [2, 3, 4]]
    """
    is_plain = type(shifts) is int and type(dims) is int and scale is None and bias is None
    if is_plain and (type(input) is ndarray or not is_compiling()):
        result = native.run_parts(shared, PLACEMENT, (input,), out, rolled, ((shifts,), (dims,)), dtype)
        if result is not None:
            return result  # type: ignore[no-any-return]
    arguments = _one_or_more(shifts, "shifts"), () if dims is None else _one_or_more(dims, "dims")
    if (
        not arguments[1]
        and len(arguments[0]) == 1
        and out is None
        and scale is None
        and bias is None
        and _is_flat(input)
    ):
        return assemble_now((input,), rolled_in_memory, arguments[0], None, dtype)  # type: ignore[no-any-return]
    return assemble((input,), rolled, arguments, out, dtype, scale, bias)


def collate(
    arrays: Sequence[ArrayT],
    pattern: str | None = None,
    *,
    size: Sequence[int] | None = None,
    value: Any = 0,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    **axis_lengths: int,
) -> ArrayT:
    """Rearrange each array and stack them, padding the end of each dim with `value` up to `size`, or to the largest.

    >>> restride.collate([np.array([1, 2, 3]), np.array([4])], value=-1).tolist()
    [[1, 2, 3], [4, -1, -1]]
    """
    arrays = array_tuple(arrays, "arrays", may_be_empty=False)
    if pattern is None and axis_lengths:
        raise TypeError(f"{next(iter(axis_lengths))}= is not a keyword of collate, and there is no pattern to name it")
    lengths = () if pattern is None else pattern_lengths(pattern, axis_lengths)
    if pattern is not None:
        # `value=0` may be just the default, and would be no length to split an axis by, so it is not taken as
        # ambiguous.
        keywords = {"size": size, "value": None if type(value) is int and value == 0 else value, "out": out}
        refuse_ambiguous_keywords(pattern, "collate", **keywords, dtype=dtype, scale=scale, bias=bias)
    arguments = pattern, lengths, None if size is None else _one_or_more(size, "size")
    return assemble(arrays, collated, arguments, out, dtype, scale, bias, value)


def assemble(
    inputs: Sequence[ArrayT],
    placement: Placement,
    arguments: tuple[Hashable, ...],
    out: ArrayT | None,
    dtype: Any,
    scale: Any = None,
    bias: Any = None,
    value: Any = None,
) -> ArrayT:
    if dtype is None and out is not None and (scale is not None or bias is not None):
        dtype = dtype_of(out)
    if type(inputs[0]) is not ndarray and must_record(inputs[0], (*inputs, scale, bias, value)):
        from restride.ops.torch import calls

        return calls.assemble(inputs, placement, arguments, out, dtype, scale, bias, value)  # type: ignore[no-any-return]
    return assemble_now(inputs, placement, arguments, out, dtype, scale, bias, value)  # type: ignore[no-any-return]


def _one_or_more(given: Any, name: str) -> tuple[int, ...]:
    return integers(given, name) if _is_sequence(given) else (integer(given, name),)


def _is_sequence(given: Any) -> bool:
    # Test for an int first: Dynamo takes a symbolic size for one, and fails on `getattr` of it.
    return not isinstance(given, int) and (isinstance(given, (tuple, list, range)) or getattr(given, "ndim", 0) > 0)


def _is_flat(array: Any) -> bool:
    """Whether `rolled_in_memory` applies: several dims, C order, on the CPU, and neither autograd nor a tracer."""
    if issubclass(type(array), ndarray):
        plain = asarray(array)
        return plain.ndim > 1 and plain.flags.c_contiguous
    torch = sys.modules.get("torch")
    if torch is None or type(array) is not torch.Tensor or must_record(array, ()):
        return False
    return bool(array.is_cpu and array.layout is torch.strided and array.ndim > 1 and array.is_contiguous())
