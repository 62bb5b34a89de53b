"""Sending an operation's call the quickest way that it can go: as a repeat, through torch's tracers, or in full."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

from numpy import ndarray

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.ops import repeats
from restride.ops.coefficients import read_coefficients
from restride.ops.dispatch import ArrayT, deliver, prepare
from restride.ops.request import Change, Request
from restride.ops.torch_repeats import repeat_for_tensors
from restride.ops.torch_tracing import must_record
from restride.plan.changes import broadcast_to

repeatable: repeats.Table = {}


class Probe:
    """Given one of these as its input, an operation returns its `Call` and copies nothing."""


class Call(NamedTuple):
    change: Change
    arguments: tuple[Hashable, ...]
    out: Any
    dtype: Any
    scale: Any
    bias: Any


def materialize(
    input: ArrayT,
    change: Change,
    arguments: tuple[Hashable, ...],
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Copy `change(view of input, *arguments)` to `out`, or to a new array."""
    found: Any = None
    if type(input) is ndarray and scale is None and bias is None:
        found = repeats.repeat(repeatable, input, out, change, arguments, dtype)
        if type(found) is ndarray:
            return found  # type: ignore[return-value]
    elif type(input) is Probe:
        return cast(ArrayT, Call(change, arguments, out, dtype, scale, bias))
    elif must_record(input, (scale, bias)):
        from restride.ops import torch_calls

        return torch_calls.copy(input, change, arguments, out, dtype, scale, bias)  # type: ignore[no-any-return]
    return copy_now(input, change, arguments, out, dtype, scale, bias, found)


def copy_now(
    input: ArrayT,
    change: Change,
    arguments: tuple[Hashable, ...],
    out: ArrayT | None,
    dtype: Any,
    scale: Any,
    bias: Any,
    key: bytes | None = None,
) -> ArrayT:
    """`materialize`, unseen by autograd and tracers. `key` is what `repeat` will know the call by."""
    if scale is None and bias is None and "torch" in sys.modules:
        result: ArrayT | None = repeat_for_tensors(input, out, change, arguments, dtype)
        if result is not None:
            return result
    source = arrays.operand(input)
    destination = None if out is None else arrays.operand(out, "out", write=True)
    coefficients = read_coefficients(scale, bias)
    request = Request(
        change,
        arguments,
        source.description,
        destination and destination.description,
        None if dtype is None else to_dtype(dtype),
        coefficients and (coefficients[0].shape, coefficients[1].shape),
    )
    prepared = prepare(request)
    repeats.remember(repeatable, key, prepared, input, out, arguments, dtype)
    return deliver(request, prepared, source, destination, coefficients, out)


def assign(dst: Any, src: Any) -> None:
    """The routes of `copyto`."""
    found = None
    if type(src) is ndarray and type(dst) is ndarray:
        found = repeats.repeat(repeatable, src, dst)
        if found is dst:
            return
    elif must_record(dst):
        from restride.ops import torch_calls

        return torch_calls.copyto(dst, src)
    elif "torch" in sys.modules and repeat_for_tensors(src, dst) is not None:
        return
    source, destination = arrays.operand(src, "src"), arrays.operand(dst, "dst", write=True)
    target = destination.description
    request = Request(broadcast_to, (target.shape,), source.description, target, target.dtype, names=("src", "dst"))
    prepared = prepare(request)
    repeats.remember(repeatable, found, prepared, src, dst)
    deliver(request, prepared, source, destination, None, dst)
