"""The one copy behind every operation: find the prepared launch, allocate, run."""

import functools
from typing import TypeVar, cast

import numpy as np
from numpy import ndarray

from restride.arrays.dtypes import field_ranges
from restride.arrays.operand import Operand
from restride.ops.backend import backend_for
from restride.ops.coefficients import Coefficients, coefficient_table
from restride.ops.families import prepare_like_before
from restride.ops.request import CACHED_PLANS, Prepared, Request, check
from restride.plan.changes import unchanged
from restride.plan.conversion import Conversion
from restride.plan.storage import NotALayoutError

ArrayT = TypeVar("ArrayT")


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
