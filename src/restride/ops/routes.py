"""Sending a call to torch's custom ops if autograd or a tracer has to see it, and otherwise to the runtime."""

from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from numpy import ndarray

from restride import arrays
from restride.arrays.torch import TORCH
from restride.ops.registry import Operation
from restride.ops.torch.tracing import is_traced, must_record
from restride.runtime import context as native
from restride.runtime.dispatch import ArrayT, copy_now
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
    if type(out) is ndarray or TORCH.accepts(out):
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
    is_scaled = scale is not None or bias is not None
    if is_scaled and out is not None and dtype is None:
        dtype = dtype_of(out)
    # An unscaled call skips `must_record`: the builtin declines an input that needs a gradient, and checks faster.
    if type(input) is ndarray or not (must_record(input, (scale, bias)) if is_scaled else is_traced(input)):
        result = native.copy_view(native.shared, input, out, operation, arguments, dtype, scale, bias, None)
        if result is not None:
            return result  # type: ignore[no-any-return]
    if type(input) is Probe:
        return cast(ArrayT, Call(operation.change, operation.read(arguments), out, dtype, scale, bias))
    if must_record(input, (scale, bias)):
        from restride.ops.torch import calls

        return cast(ArrayT, calls.copy(input, operation.change, operation.read(arguments), out, dtype, scale, bias))
    return copy_now(input, operation, operation.read(arguments), out, dtype, scale, bias)
