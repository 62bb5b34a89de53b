"""Sending a call to torch's custom ops if autograd or a tracer has to see it, and otherwise to the runtime."""

from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from numpy import ndarray

from restride import arrays
from restride.arrays.torch import TORCH
from restride.ops.registry import Operation
from restride.ops.torch.tracing import is_compiling, must_record
from restride.runtime import context as native
from restride.runtime.context import VIEW, shared
from restride.runtime.dispatch import ArrayT, copy_declined, copy_now
from restride.runtime.request import Change


class Probe:
    """Given one of these as its input, an operation returns its `Call` and copies nothing."""

    def __array__(self, *arguments: Any, **keywords: Any) -> ndarray:
        """Refuse a function that is not restride's, such as `np.transpose`, when it tries to read the elements."""
        raise TypeError("this function cannot be compiled: expected one operation that copies a view of one array")


class Call(NamedTuple):
    change: Change
    arguments: tuple[Hashable, ...]
    out: Any
    dtype: Any
    scale: Any
    bias: Any


def dtype_of(out: Any) -> Any:
    """With `scale=` or `bias=`, this is the default of `dtype=`."""
    if isinstance(out, ndarray) or TORCH.accepts(out):
        return out.dtype
    return arrays.operand(out, "out", write=True).description.dtype


def materialize(
    input: ArrayT,
    operation: Operation,
    arguments: tuple[Any, ...],
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Copy `operation(view of input, *arguments)` to `out`, or to a new array.

    The builtin declines a list among `arguments`, which could change while it is read: pass a tuple of its items.
    """
    if scale is None and bias is None:
        is_direct = type(input) is ndarray or not is_compiling()
    else:
        dtype = dtype_of(out) if dtype is None and out is not None else dtype
        is_direct = type(input) is ndarray or not must_record(input, (scale, bias))
    if is_direct:
        result = native.run_parts(shared, VIEW, input, out, operation, arguments, dtype, scale, bias)
        if result is not None:
            return result  # type: ignore[no-any-return]
    if type(input) is Probe:
        return cast(ArrayT, Call(operation.change, operation.read(arguments), out, dtype, scale, bias))
    if must_record(input, (scale, bias)):
        from restride.ops.torch import calls

        return cast(ArrayT, calls.copy(input, operation.change, operation.read(arguments), out, dtype, scale, bias))
    options = operation, operation.read(arguments), out, dtype, scale, bias
    if _are_plain(arguments):
        return cast(ArrayT, copy_declined(shared, arrays.operand(input), *options))
    return copy_now(input, *options)


def _are_plain(arguments: Any) -> bool:
    """False if the builtin declined them as they were given, as it does NumPy's integers."""
    kind = type(arguments)
    return all(map(_are_plain, arguments)) if kind is tuple else kind in (int, str, type(None))
