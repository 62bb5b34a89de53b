"""The one copy behind every operation: describe the arrays, find the prepared launch, allocate, run."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy import empty, ndarray

from restride import arrays
from restride.arrays.dtypes import field_ranges, to_dtype
from restride.arrays.operand import Description, Operand
from restride.ops.backend import backend_for
from restride.ops.coefficients import Coefficients, coefficient_table, read_coefficients
from restride.ops.families import prepare_like_before
from restride.ops.request import Change, Prepared, Request, check
from restride.plan.changes import unchanged
from restride.plan.conversion import Conversion
from restride.plan.storage import NotALayoutError

# Prepared copies kept in memory, a few kilobytes each. Preparing one again takes a fraction of a millisecond.
CACHED_PLANS = 1024

ArrayT = TypeVar("ArrayT")


class Probe:
    """Given one of these as its input, an operation returns its `Call` and copies nothing."""


class Call(NamedTuple):
    change: Change
    arguments: tuple[Hashable, ...]
    out: Any
    dtype: Any
    scale: Any
    bias: Any


@functools.lru_cache(maxsize=CACHED_PLANS)
def prepare(request: Request) -> Prepared:
    if prepared := prepare_like_before(request):
        return prepared
    transfer, device = check(request), request.source.device
    try:
        launch = backend_for(device).prepare(transfer, device, request.available)
    except NotALayoutError:
        launch = None
    return Prepared(transfer.shape, transfer.destination.storage.dtype, launch)


@functools.lru_cache(maxsize=CACHED_PLANS)
def prepare_numpy(change: Change, arguments: tuple[Hashable, ...], *arrays: Any) -> Any:
    """`prepare`, for the flat key of one or two NumPy arrays' shapes, strides and dtypes."""
    destination = Description(*arrays[3:]) if arrays[3:] else None
    return prepare(Request(change, arguments, Description(*arrays[:3]), destination))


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
    result: Any
    # A small NumPy copy takes a microsecond, so it cannot afford operands.
    if type(input) is ndarray and dtype is None and scale is None and bias is None:
        kind = input.dtype
        if out is None:
            shape, _, launch = prepare_numpy(change, arguments, input.shape, input.strides, kind)
            result = empty(shape, kind)
            launch(input, result, 0, 0)
            return result  # type: ignore[no-any-return]
        if type(out) is ndarray and out.flags.writeable and kind.names is None:
            copy = prepare_numpy(change, arguments, input.shape, input.strides, kind, out.shape, out.strides, out.dtype)
            if copy.launch(input, out, 0):
                return out  # type: ignore[return-value]

    if type(input) is Probe:
        return cast(ArrayT, Call(change, arguments, out, dtype, scale, bias))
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
    return deliver(request, prepare(request), source, destination, coefficients, out)


def deliver(
    request: Request,
    prepared: Prepared,
    source: Operand,
    destination: Operand | None,
    coefficients: Coefficients | None,
    out: ArrayT | None,
) -> ArrayT:
    """Run a prepared request, and return what the user gets."""
    if destination is None:
        result = source.adapter.allocate(source, prepared.shape, prepared.dtype)
        run(request, prepared, source, result, coefficients)
        return cast(ArrayT, source.adapter.publish(result, source))
    run(request, prepared, source, destination, coefficients)
    destination.adapter.written(destination)
    return cast(ArrayT, out)


def run(
    request: Request,
    prepared: Prepared,
    source: Operand,
    destination: Operand,
    coefficients: Coefficients | None = None,
) -> None:
    table: ndarray | int = 0
    if coefficients:
        table = coefficient_table(coefficients, Conversion(request.source.dtype, prepared.dtype).working_dtype)
    launch = prepared.launch
    if (
        request.destination
        and prepared.dtype.names
        and field_ranges(prepared.dtype) != [range(prepared.dtype.itemsize)]
    ):
        _copy_fields(request, source, destination)
    elif launch is None:
        source = snapshot(source)
        _through_temporary(
            request._replace(source=source.description, available=None), source, destination, coefficients
        )
    elif launch(source.handle, destination.handle, table):
        return
    elif source.adapter.may_overlap(source, destination):
        _through_temporary(request, source, destination, coefficients)
    else:
        launch(source.handle, destination.handle, table, 0)


def copy_between(source: Operand, destination: Operand) -> None:
    request = Request(unchanged, (), source.description, destination.description)
    run(request, prepare(request), source, destination)


def snapshot(source: Operand) -> Operand:
    """A C-ordered copy."""
    return _to_temporary(Request(unchanged, (), source.description), source, None)


def _to_temporary(request: Request, source: Operand, coefficients: Coefficients | None) -> Operand:
    prepared = prepare(request)
    temporary = source.adapter.allocate(source, prepared.shape, prepared.dtype)
    run(request, prepared, source, temporary, coefficients)
    return temporary


def _through_temporary(
    request: Request, source: Operand, destination: Operand, coefficients: Coefficients | None
) -> None:
    copy_between(_to_temporary(request._replace(destination=None), source, coefficients), destination)


def _copy_fields(request: Request, source: Operand, destination: Operand) -> None:
    """Leave the gaps of a structured dtype alone: they may be another view's fields."""
    if source.adapter.may_overlap(source, destination):
        source = snapshot(source)
    for stretch in field_ranges(destination.description.dtype):
        read, written = (
            whole._replace(
                description=whole.description._replace(dtype=np.dtype(f"V{len(stretch)}")),
                handle=whole.adapter.shifted(whole, stretch.start),
            )
            for whole in (source, destination)
        )
        part = request._replace(source=read.description, destination=written.description, dtype=None, available=None)
        run(part, prepare(part), read, written)
