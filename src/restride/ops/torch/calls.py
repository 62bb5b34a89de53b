"""From a public call to a custom op. Dynamo traces this code, so it keeps to what Dynamo can follow.

Importing it registers the ops. Dynamo carries out an import for real, so that may happen in the middle of a trace.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from restride import arrays
from restride.arrays.dtypes import to_dtype, to_torch
from restride.ops.registry import BROADCAST
from restride.ops.torch import assembly, indexed, views
from restride.ops.torch.gather import gather as gather_op
from restride.ops.torch.registration import is_eager, to_form
from restride.ops.torch.tracing import is_known, needs_gradient
from restride.plan.assembly import Placement, padded
from restride.plan.changes import split_sizes, unchanged
from restride.plan.conversion import Conversion
from restride.plan.index import Indexed, masked_dims, select_shape, with_index_dims
from restride.runtime.coefficients import read_coefficient
from restride.runtime.dispatch import is_number
from restride.runtime.indexed import index_array
from restride.runtime.request import Change

# A size that is being traced, or a number computed from one. Dynamo shows these as an int and a float.
_SYMBOLS = (torch.SymInt, torch.SymFloat)
# A scale or a bias of these types has no gradient, and cannot change before the backward pass.
_CONSTANTS = (type(None), int, float)


def copy(input: Any, change: Change, arguments: tuple[Any, ...], out: Any, dtype: Any, scale: Any, bias: Any) -> Any:
    if out is not None:
        _refuse_gradients({"input": input, "out": out, "scale": scale, "bias": bias})
    elif is_eager(input) and type(scale) in _CONSTANTS and type(bias) in _CONSTANTS:
        return views.copy_eagerly(input, change, arguments, None if dtype is None else _dtype(dtype), scale, bias)
    values: list[int] = []
    form = to_form(arguments, values)
    _require_64_bits(values)
    coefficients = coefficient(scale, "scale"), coefficient(bias, "bias")
    return _store(views.copy(input, change.__name__, form, values, _dtype(dtype), *coefficients), out)


def copyto(dsts: Sequence[Any], srcs: Sequence[Any]) -> None:
    tensors = [_source(src, dst) for dst, src in zip(dsts, srcs)]
    for dst, src in zip(dsts, tensors):
        _refuse_gradients({"src": src, "dst": dst})
        extents = zip(src.shape[::-1], (*dst.shape[::-1], *[1] * src.ndim))
        if len(dsts) > 1 and not all(given == 1 or given == wanted for given, wanted in extents):
            raise ValueError(f"a src of shape {src.shape} does not broadcast to its dst's shape {dst.shape}")
    for dst, src in zip(dsts, tensors):
        # Under `torch.jit.trace` a size is a tensor, which a list of symbolic sizes cannot hold.
        shape = tuple([int(size) if isinstance(size, Tensor) else size for size in dst.shape])
        copy(src, BROADCAST.change, (shape,), dst, dst.dtype, None, None)


def _source(src: Any, dst: Any) -> Tensor:
    if is_number(src) or isinstance(src, _SYMBOLS):
        # Padding nothing to one element gives the number the checks and the rounding of an eager call.
        nothing = torch.empty(0, dtype=dst.dtype, device=dst.device)
        return assemble((nothing,), padded, ((0, 1), "constant"), None, None, None, None, src)[0]  # type: ignore[no-any-return]
    if not isinstance(src, Tensor):
        src = torch.as_tensor(src if torch.compiler.is_dynamo_compiling() else np.array(src), device="cpu")
    return src.to(dst.device) if src.ndim == 0 and src.is_cpu else src  # type: ignore[no-any-return]


def join(tensors: Sequence[Any], dim: int, new_dim: bool, out: Any, dtype: Any) -> Any:
    _check_list(tensors, "tensors", out)
    _require_64_bits([dim])
    return _store(assembly.join(list(tensors), dim, new_dim, _dtype(dtype)), out)


def assemble(
    inputs: Sequence[Any], placement: Placement, arguments: Any, out: Any, dtype: Any, scale: Any, bias: Any, value: Any
) -> Any:
    _check_list(inputs, "arrays", out)
    if out is not None:
        _refuse_gradients({"scale": scale, "bias": bias})
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError("value requires grad, and padding records none for it: pass a number, or use .detach()")
    values: list[int] = []
    placing = placement.__name__, to_form(arguments, values), values
    _require_64_bits(values)
    fill = None if value is None else _scalar(value, "value")
    coefficients = coefficient(scale, "scale"), coefficient(bias, "bias")
    return _store(assembly.assemble(list(inputs), *placing, fill, _dtype(dtype), *coefficients), out)


def split(input: Tensor, sizes: Any, dim: int, outs: Sequence[Any] | None, dtype: Any) -> tuple[Any, ...]:
    """torch's views join the pieces' gradients in one pass, where a `narrow_copy` each would make a whole one each."""
    lengths = split_sizes(tuple(input.shape), sizes, dim)
    if outs is not None and len(outs) != len(lengths):
        raise ValueError(f"out has {len(outs)} arrays: expected {len(lengths)}, one for each piece")
    for out in outs or ():
        _refuse_gradients({"input": input, "out": out})
    pieces = [copy(piece, unchanged, (), None, dtype, None, None) for piece in input.split_with_sizes(lengths, dim)]
    for piece, out in zip(pieces, outs or ()):
        _check_out(piece, out)
    return tuple(pieces if outs is None else [_store(piece, out) for piece, out in zip(pieces, outs)])


def gather(input: Any, dim: int, index: Any, out: Any, dtype: Any) -> Any:
    if out is not None:
        _refuse_gradients({"input": input, "out": out})
    _require_64_bits([dim])
    return _store(gather_op(input, dim, _index(index, "index"), _dtype(dtype)), out)


def repeated_entries(repeats: Any, extent: Any, total: Any) -> Tensor:
    """The index that does `repeat_interleave` with a count for each of `extent` items."""
    counts = _index(repeats, "repeats")
    indexed.require_integers(counts, "repeats")
    if counts.ndim > 1 or (counts.numel() != extent and counts.numel() != 1):
        raise ValueError(f"repeats has shape {tuple(counts.shape)}: expected one count, or {extent}")
    return torch.repeat_interleave(counts.long().expand(extent), output_size=total)


def masked_entries(shape: Any, dim: Any, mask: Any) -> tuple[Any, Tensor]:
    mask = torch.as_tensor(mask)
    if mask.dtype is not torch.bool:
        raise TypeError("index has both bools and numbers: expected a mask, or integers")
    return masked_dims(shape, dim, mask.shape), mask.reshape(-1).nonzero()[:, 0]


def _for_flat_items(given: Tensor | None, shape: Sequence[Any], place: int, index: Tensor) -> Tensor | None:
    """A scale or a bias that broadcasts against `shape`, for the same copy with the index's dims merged into one."""
    end = place + index.ndim
    if given is None or index.ndim < 2 or given.ndim <= len(shape) - end:
        return given
    views.check_result(torch.float64, torch.float64, shape, given, None)
    given = given.reshape(*[1] * (len(shape) - given.ndim), *given.shape)
    return given.expand(*given.shape[:place], *index.shape, *given.shape[end:]).flatten(place, end - 1)


def index_select(input: Any, dim: Any, index: Any, out: Any, dtype: Any, scale: Any, bias: Any) -> Any:
    index = index if type(index) is Tensor else _index(index, "index")
    if index.ndim > 1:
        if out is not None:
            _refuse_gradients({"input": input, "out": out, "scale": scale, "bias": bias})
        place = Indexed.of(tuple(input.shape), dim).place
        shape = with_index_dims(select_shape(tuple(input.shape), dim, index.numel()), place, index.shape)
        scale = _for_flat_items(coefficient(scale, "scale"), shape, place, index)
        bias = _for_flat_items(coefficient(bias, "bias"), shape, place, index)
        return _store(index_select(input, dim, index.reshape(-1), None, dtype, scale, bias).view(shape), out)
    if out is not None:
        _refuse_gradients({"input": input, "out": out, "scale": scale, "bias": bias})
    elif dtype is None and scale is None and bias is None and type(dim) is int and is_eager(input, index):
        return indexed.select_eagerly(input, dim, index)
    coefficients = coefficient(scale, "scale"), coefficient(bias, "bias")
    return _store(indexed.index_select(input, _dims(dim), index, _dtype(dtype), *coefficients), out)


def index_copyto(dst: Any, dim: Any, index: Any, src: Any, src_index: Any, ignored: Any, scale: Any, bias: Any) -> None:
    if is_number(src) or isinstance(src, _SYMBOLS):
        is_scaled = scale is not None or bias is not None
        src = _source(src, dst.new_empty(0, dtype=getattr(torch, _working_name(dst.dtype))) if is_scaled else dst)
    elif isinstance(src, (np.ndarray, np.generic)) and src.ndim == 0:
        src = _source(src, dst)
    if not isinstance(src, Tensor):
        raise _not_a_tensor(src, "src")
    _require_64_bits([ignored])
    rows = None if src_index is None else _index(src_index, "src_index")
    scale, bias = coefficient(scale, "scale"), coefficient(bias, "bias")
    index, written = _index(index, "index"), Indexed.of(tuple(dst.shape), dim)
    items = written.copied_shape(index.numel())
    shape = with_index_dims(items, written.place, index.shape)
    if rows is None:
        src = _as_items(src, dst, shape, items)
    elif max(index.ndim, rows.ndim) > 1:
        if rows.shape != index.shape:
            raise ValueError(f"src_index has shape {tuple(rows.shape)}: expected {tuple(index.shape)}, like index")
        rows = rows.reshape(-1)
    scale, bias = (
        _for_flat_items(scale, shape, written.place, index),
        _for_flat_items(bias, shape, written.place, index),
    )
    arguments = dst, _dims(dim), index.reshape(-1) if index.ndim > 1 else index, src, rows, ignored, scale, bias
    if torch._C._are_functorch_transforms_active() or needs_gradient((dst, src, scale, bias)):
        indexed.record_copyto(*arguments)
    else:
        indexed.index_copyto(*arguments)


def _as_items(src: Tensor, dst: Tensor, shape: tuple[Any, ...], items: tuple[Any, ...]) -> Tensor:
    """`src` broadcast to `shape`, and then with the index's dims merged, which gives `items`."""
    pairs = [pair for pair in zip(src.shape[::-1], shape[::-1]) if not is_known(pair[0] == pair[1])]
    unmatched = [(given, wanted) for given, wanted in pairs if not is_known(given == 1)]
    if src.ndim > len(shape) or any(is_known(given != wanted) for given, wanted in unmatched):
        raise ValueError(f"src has shape {tuple(src.shape)}: expected {shape}, or one that broadcasts to it")
    # What depends on a mask is checked when the graph runs.
    for given, wanted in unmatched:
        torch._check(given == wanted)  # type: ignore[no-untyped-call]
    is_ready = len(pairs) == len(unmatched) and src.ndim == len(shape) == len(items)
    return src if is_ready else _source(src, dst).expand(shape).reshape(items)


def _check_list(tensors: Sequence[Any], name: str, out: Any) -> None:
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise _not_a_tensor(tensor, f"{name}[{position}]")
        if out is not None:
            _refuse_gradients({f"{name}[{position}]" if len(tensors) > 1 else "input": tensor, "out": out})


def _not_a_tensor(given: Any, name: str) -> TypeError:
    expected = "expected only torch tensors in a call that autograd or a tracer records"
    return TypeError(f"{name} is a {type(given).__name__}: {expected}")


def _dims(dim: int | tuple[int, ...]) -> list[int]:
    dims = list(dim) if isinstance(dim, tuple) else [dim]
    _require_64_bits(dims)
    return dims


def _require_64_bits(values: Sequence[Any]) -> None:
    """torch's schemas take no larger integers. Dynamo would turn the comparison of a symbolic size into a guard."""
    for value in () if torch.compiler.is_dynamo_compiling() else values:
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            raise ValueError("an integer argument is too large for a call that torch records: expected one of 64 bits")


def _index(given: Any, name: str) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if _has_symbols(given):
        if not isinstance(given, list | tuple) or not all(isinstance(entry, int | torch.SymInt) for entry in given):
            raise TypeError(f"{name} is {given}: expected an array or a list of integers")
        return _from_symbols(given, torch.int64)
    if not torch.compiler.is_dynamo_compiling():
        is_listed = isinstance(given, list | tuple | range)
        given = index_array(given if is_listed else arrays.operand(given, name).to_numpy(), name)
    elif not isinstance(given, np.ndarray):
        return torch.tensor(list(given), dtype=None if len(given) else torch.int64, device="cpu")
    return torch.as_tensor(given, device="cpu")


def _scalar(given: Any, name: str) -> Tensor:
    """A 0-d tensor that holds the number exactly."""
    if isinstance(given, Tensor) and given.ndim == 0:
        return given
    if isinstance(given, (int, float, *_SYMBOLS)) and _has_symbols(given):
        return _from_symbols(given, torch.int64 if isinstance(given, (int, torch.SymInt)) else torch.float64)
    if isinstance(given, int) and -(1 << 63) <= given < 1 << 64:
        return torch.full((), given, dtype=torch.int64 if given < 1 << 63 else torch.uint64, device="cpu")
    if isinstance(given, int) and abs(given) > sys.float_info.max:
        raise ValueError(f"{name} does not fit any dtype: expected a magnitude up to 1.8e+308")
    if isinstance(given, (int, float, complex)):
        given = given if isinstance(given, complex) else float(given)
        return torch.full(
            (), given, dtype=torch.float64 if isinstance(given, float) else torch.complex128, device="cpu"
        )
    if not isinstance(given, (np.ndarray, np.generic)) or given.ndim:
        raise TypeError(f"{name} is a {type(given).__name__}: expected a number")
    return torch.as_tensor(given, device="cpu")


def _has_symbols(given: Any) -> bool:
    """Whether a number, or any in nested lists, is symbolic."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    if isinstance(given, (list, tuple)):
        # Only a tracer has symbols, so an eager call need not look through a long index.
        return (is_compiling or torch._C._len_torch_dispatch_stack() > 0) and any(map(_has_symbols, given))
    if is_compiling and is_number(given) and not isinstance(given, complex):
        return not torch.fx.experimental.symbolic_shapes.has_static_value(given)
    return isinstance(given, _SYMBOLS)


def _from_symbols(given: Any, dtype: torch.dtype) -> Tensor:
    """`torch.tensor`, but that would fix each symbol at its present value."""
    if isinstance(given, (list, tuple)):
        return torch.stack([_from_symbols(part, dtype) for part in given])
    return torch.full((), given, dtype=dtype, device="cpu")


def _dtype(given: Any) -> torch.dtype | None:
    if given is None or isinstance(given, torch.dtype):
        return given
    return getattr(torch, _dtype_name(given))  # type: ignore[no-any-return]


def _dtype_name(given: Any) -> str:
    return str(to_torch(to_dtype(given))).removeprefix("torch.")


def _working_name(result: torch.dtype) -> str:
    return Conversion(to_dtype(result), to_dtype(result)).working_dtype.name


# Makes Dynamo call these instead of tracing them. `torch.compiler.assume_constant_result` sets the same flag, but
# imports Dynamo.
_dtype_name._dynamo_marked_constant = _working_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def coefficient(given: Any, name: str) -> Tensor | None:
    if given is None or isinstance(given, Tensor):
        return given
    if _has_symbols(given):
        return _from_symbols(given, torch.float64)
    if not torch.compiler.is_dynamo_compiling():
        given = read_coefficient(given, name).astype(np.float64)
    return torch.as_tensor(given, dtype=torch.float64, device="cpu")


def _refuse_gradients(arguments: dict[str, Any]) -> None:
    for name, argument in arguments.items():
        if isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and a copy into an existing tensor cannot record one: use torch.no_grad() "
                "or .detach(), or call an operation without out="
            )


def _store(result: Tensor, out: Any) -> Any:
    if out is None:
        return result
    _check_out(result, out)
    out.copy_(result)
    return out


def _check_out(result: Tensor, out: Any) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__}: expected a torch tensor in a call that a tracer records")
    if out.device != result.device and not ((out.is_cpu and result.is_cuda) or (out.is_cuda and result.is_cpu)):
        raise ValueError(f"out is on {out.device}: expected {result.device}, like the input, or the host")
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}: expected the result's, {result.dtype} (pass dtype= to cast)")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape} and is never resized: expected the result's, {result.shape}")
