"""Running checked copies on any device: in one launch where that is safe, and otherwise through temporaries."""

import math
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from restride import backends
from restride.arrays.dtypes import field_ranges, has_gaps
from restride.arrays.operand import Description, Operand, dense_strides
from restride.backends.protocol import Backend, PreparedCopy
from restride.caches import Cache, cached
from restride.locks import import_late
from restride.plan.changes import broadcast_to, given_view, unchanged
from restride.plan.conversion import Conversion
from restride.plan.nesting import TooManyPartsError
from restride.plan.view import View
from restride.runtime.coefficients import Coefficients, OnDevice, coefficient_table, shapes_of, table_shape
from restride.runtime.request import Request, check

# A CUDA launch carries only a few hundred scales from the host. A column of scales and a row of biases make a far
# longer table than the two together. From this ratio on, uploading the two and building the table on the device takes
# fewer launches.
_SPREAD_ON_DEVICE = 8


class PreparedRequest(NamedTuple):
    """The result's shape, and what the backend's `launch` takes.

    `for_backend` is None if the copy needs a temporary, or crosses between the host and a device.
    """

    shape: tuple[int, ...]
    for_backend: Any


def backend_kinds() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg]


@cached
def backend_for(device: str) -> Backend:
    return cast(Backend, import_late(f"restride.backends.{device.partition(':')[0]}.launch"))


def _prepare(request: Request) -> PreparedRequest:
    transfer, device = check(request), request.source.device
    if request.destination and request.destination.device != device:
        return PreparedRequest(transfer.shape, None)
    try:
        return PreparedRequest(transfer.shape, backend_for(device).prepare(transfer, device, request.available))
    except TooManyPartsError:
        return PreparedRequest(transfer.shape, None)


# `prepared[request]` raises if the request is refused.
prepared = Cache(_prepare)


class Task(NamedTuple):
    """A request, and the arrays that it is for."""

    request: Request
    source: Operand
    destination: Operand
    coefficients: Coefficients | None = None
    # The table of `coefficients`, once it has been made on the device.
    table: Operand | None = None


def plain_task(source: Operand, destination: Operand) -> Task:
    """Copy or cast between arrays of one shape."""
    written = destination.description
    return Task(Request(unchanged, (), source.description, written, written.dtype), source, destination)


def task_between_views(
    source: Operand, read: View, destination: Operand, written: View, coefficients: Coefficients | None
) -> Task:
    """The views have the same extents. The scale and the bias broadcast against the whole of `destination`."""
    whole, shapes = destination.description, coefficients and shapes_of(coefficients)
    part = given_view, (written,)
    request = Request(given_view, (read,), source.description, whole, whole.dtype, shapes, part=part)
    return Task(request, source, destination, coefficients)


def allocate_and_run(request: Request, source: Operand, coefficients: Coefficients | None = None) -> Operand:
    result = source.adapter.allocate(source, prepared[request].shape, request.result_dtype)
    run([Task(request, source, result, coefficients)], known_apart=True)
    return result


def copy_between(source: Operand, destination: Operand) -> None:
    run([plain_task(source, destination)])


def snapshot(source: Operand) -> Operand:
    """A C-ordered copy."""
    return allocate_and_run(Request(unchanged, (), source.description), source)


def run(tasks: Sequence[Task], known_apart: bool = False) -> None:
    """Give the effect of each task in turn. They are on one device, and all are checked before any is run."""
    ready = [prepared[task.request].for_backend for task in tasks]
    if any(map(_needs_device_table, tasks)):
        tasks = list(_with_device_tables(tasks))
        ready = [prepared[task.request].for_backend for task in tasks]
    is_direct = None not in ready and not any(_keeps_gaps(task.request) for task in tasks)
    if is_direct and (known_apart or are_independent(tasks)):
        device = tasks[0].request.source.device
        backend_for(device).launch(list(map(_copy_for, ready, tasks)), device)
    elif len(tasks) > 1:
        for task in tasks:
            run([task], known_apart)
    elif _keeps_gaps(tasks[0].request):
        _copy_fields(*tasks[0][:3])
    else:
        request, source, destination, coefficients, _ = tasks[0]
        request = request._replace(table_on_device=False)
        if is_direct or isinstance(source.description.strides, tuple):
            result = allocate_and_run(request._replace(destination=None, part=None), source, coefficients)
            direct = plain_task(result, destination)
            run([direct._replace(request=direct.request._replace(part=request.part))], known_apart=True)
        else:
            source = snapshot(source)
            run([Task(request._replace(source=source.description, available=None), source, destination, coefficients)])


def _copy_for(for_backend: object, task: Task) -> PreparedCopy:
    _, source, destination, coefficients, table = task
    rows = table.handle if table else coefficient_table(coefficients, _working_dtype(task)) if coefficients else None
    return PreparedCopy(for_backend, source.handle, destination.handle, rows)


def _working_dtype(task: Task) -> np.dtype:
    return Conversion(task.request.source.dtype, task.request.result_dtype).working_dtype


def _needs_device_table(task: Task) -> bool:
    coefficients, request = task.coefficients, task.request
    if not coefficients or task.table or request.available is not None or not request.source.device.startswith("cuda"):
        return False
    if any(isinstance(given, OnDevice) for given in coefficients):
        return True
    return bool(math.prod(table_shape(coefficients)) > _SPREAD_ON_DEVICE * sum(given.size for given in coefficients))


def _with_device_tables(tasks: Iterable[Task]) -> Iterator[Task]:
    """The parts of one result share their table, if their arithmetic is in the same type."""
    tables: dict[tuple[int, np.dtype], Operand] = {}
    for task in tasks:
        if task.coefficients and _needs_device_table(task):
            key = id(task.coefficients), _working_dtype(task)
            tables[key] = tables.get(key) or device_table(task.coefficients, task.source, _working_dtype(task))
            task = task._replace(request=task.request._replace(table_on_device=True), table=tables[key])
        yield task


def device_table(coefficients: Coefficients, like: Operand, working: np.dtype) -> Operand:
    """Fill the table by copies on the device, so that the host waits for nothing."""
    shape = table_shape(coefficients)
    table = like.adapter.allocate(like, (math.prod(shape), 2), working)
    strides = dense_strides(shape, 2 * working.itemsize)
    column = Description(shape, strides, working, like.description.device)
    for position, given in enumerate(coefficients):
        source = given.operand if isinstance(given, OnDevice) else _uploaded(given, like, working)
        written = table._replace(description=column, handle=table.adapter.shifted(table, position * working.itemsize))
        run([Task(Request(broadcast_to, (shape,), source.description, column, working), source, written)], True)
    return table


def _uploaded(values: np.ndarray, like: Operand, dtype: np.dtype) -> Operand:
    """Host values on the device of `like`.

    They travel as the biases of a launch, which needs no transfer: any byte times -0.0, plus a bias, is that bias.
    """
    byte = like.adapter.allocate(like, (), np.dtype(np.uint8))
    request = Request(broadcast_to, (values.shape,), byte.description, None, dtype, ((), values.shape))
    return allocate_and_run(request, byte, (np.array(-0.0), values))


def are_apart(first: Operand, second: Operand) -> bool:
    """Whether two arrays share no memory. The host and a CUDA device have one address space, so their spans compare."""
    spans = ((side.adapter.span(side), True) for side in (first, second))
    return _spans_are_apart(spans) or not first.adapter.may_overlap(first, second)


def _keeps_gaps(request: Request) -> bool:
    return request.destination is not None and has_gaps(request.result_dtype)


def are_independent(tasks: Sequence[Task]) -> bool:
    """Whether nothing that is written is touched twice. For several tasks only the spans are compared."""
    source, destination = tasks[0][1:3]
    spans = ((side.adapter.span(side), side is task.destination) for task in tasks for side in task[1:3])
    return _spans_are_apart(spans) or (len(tasks) == 1 and not source.adapter.may_overlap(source, destination))


def _spans_are_apart(spans: Iterable[tuple[tuple[int, int], bool]]) -> bool:
    touched_end = written_end = 0
    for (low, high), is_written in sorted(span for span in spans if span[0][0] < span[0][1]):
        if low < (touched_end if is_written else written_end):
            return False
        touched_end, written_end = max(touched_end, high), high if is_written else written_end
    return True


def field_of(whole: Operand, stretch: range) -> Operand:
    """The bytes `stretch` of each element, as an array of opaque elements."""
    description = whole.description._replace(dtype=np.dtype(f"V{len(stretch)}"))
    return whole._replace(description=description, handle=whole.adapter.shifted(whole, stretch.start))


def _copy_fields(request: Request, source: Operand, destination: Operand) -> None:
    """Leave the gaps of a structured dtype alone: they may be another view's fields."""
    if source.adapter.may_overlap(source, destination):
        source = snapshot(source)
    for stretch in field_ranges(destination.description.dtype):
        read, written = field_of(source, stretch), field_of(destination, stretch)
        part = request._replace(source=read.description, destination=written.description, dtype=None, available=None)
        run([Task(part, read, written)], known_apart=True)
