"""Carrying out a placement from `plan/assembly.py`: by the builtin if it accepts, or else as a task for each part."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK, Operand
from restride.plan.assembly import Part, Placement, place_all
from restride.plan.conversion import find_conversion
from restride.plan.view import Axis, View
from restride.runtime import context as native
from restride.runtime.coefficients import (
    Coefficients,
    fill_bytes,
    find_affine,
    read_coefficients,
    require_in_range,
    shapes_of,
)
from restride.runtime.dispatch import Allocator, as_ndarrays, finish, load_for_cuda
from restride.runtime.execute import Task, are_apart, snapshot, task_between_views
from restride.runtime.host_device import map_to, run_anywhere, settle
from restride.runtime.joins import promoted_dtype
from restride.runtime.request import check_destination, check_device, check_size


def assemble_now(
    inputs: Sequence[Any],
    placement: Placement,
    arguments: tuple[Hashable, ...],
    out: Any = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    value: Any = None,
) -> Any:
    """`scale` and `bias` broadcast against the result, and leave alone what is filled with `value`."""
    result = native.assemble(native.shared, tuple(inputs), out, placement, arguments, dtype, scale, bias, value, None)
    if result is not None:
        return result
    names = ["input"] if len(inputs) == 1 else [f"arrays[{position}]" for position in range(len(inputs))]
    sources = list(map(arrays.operand, inputs, names))
    destination = None if out is None else arrays.operand(out, "out", write=True)
    read, written = as_ndarrays(sources), as_ndarrays([destination], write=True) if destination else (None,)
    allocator = Allocator(sources[0])
    options = placement, arguments, promoted_dtype(sources) if dtype is None else dtype, scale, bias, value
    if not (read and written) or native.load("assemble")(native.shared, read, *written, *options, allocator) is None:
        for source, name in zip(sources, names):
            require_plain_bits(source.description.dtype, name)
            check_device(source.description, name, sources[0].description.device)
        load_for_cuda("assemble", sources[0], destination)
        _assemble_by_tasks(sources, destination, allocator, *options)
    return finish(destination, out) if destination else allocator.publish()


def _assemble_by_tasks(
    sources: list[Operand],
    destination: Operand | None,
    allocator: Allocator,
    placement: Placement,
    arguments: tuple[Hashable, ...],
    dtype: Any,
    scale: Any,
    bias: Any,
    value: Any,
) -> None:
    assemblies = place_all(placement, arguments, [source.description.shape for source in sources])
    shape, coefficients = assemblies[0].shape, read_coefficients(scale, bias, sources[0].description.device)
    dtype = to_dtype(dtype)
    for source_dtype in {source.description.dtype for source in sources}:
        find_conversion(source_dtype, dtype, coefficients is not None)
        require_in_range(coefficients, source_dtype, dtype)
    if coefficients:
        find_affine(*shapes_of(coefficients), shape)
    if len(shape) > MAX_RANK:
        raise ValueError(f"the result would have {len(shape)} dims: expected at most {MAX_RANK}")
    check_size(shape, dtype)
    element = np.ndarray((), dtype, fill_bytes(value, dtype))
    if destination:
        check_destination(destination.description, "out", shape, dtype, sources[0].description.device)
        sources = [source if are_apart(source, destination) else snapshot(source) for source in sources]
    result = destination or allocator.allocate(shape, dtype)
    device = sources[0].description.device
    if result.description.device == "cpu" != device:
        # The device then fills in the constant too, in the order of its stream.
        result = map_to(result, sources[0]) or result
    parts = [
        (source, part)
        for source, assembly in zip(sources, assemblies)
        for part in assembly.parts
        if math.prod(part.destination.extents)
    ]
    fill = result.adapter.constant(result, element) if any(part.source is None for _, part in parts) else result
    tasks = [
        _task(source, result, part, coefficients) if part.source else _task(fill, result, part, None)
        for source, part in parts
    ]
    try:
        if tasks:
            run_anywhere(tasks, known_apart=True)
    finally:
        settle([result], True, device)


def _task(source: Operand, result: Operand, part: Part, coefficients: Coefficients | None) -> Task:
    read = part.source or View(tuple(map(Axis, part.destination.extents)), ())
    return task_between_views(source, read, result, part.destination, coefficients)
