"""The Python engine for a join or a placement: the checks, with their messages, and a task for each part."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK, Description, Operand
from restride.plan import changes
from restride.plan.assembly import Part, Placement, place_all
from restride.plan.conversion import find_conversion, promote
from restride.plan.view import Axis, View
from restride.runtime.coefficients import (
    Coefficients,
    fill_bytes,
    fit_coefficients,
    read_coefficients,
    require_in_range,
)
from restride.runtime.execute import Task, are_apart, plain_task, snapshot, task_between_views
from restride.runtime.host_device import map_to, run_anywhere, settle
from restride.runtime.request import Request, check_destination, check_device, check_size

# An input, where it starts along the joined dim, and its extent there: None if it lacks that dim.
_Input = tuple[Operand, int, int | None]
# The inputs, the joined dim counted from the front, and the result's shape.
_Joined = tuple[list[_Input], int, tuple[int, ...]]


def check_inputs(sources: Sequence[Operand], names: Iterable[str]) -> None:
    for source, name in zip(sources, names):
        require_plain_bits(source.description.dtype, name)
        check_device(source.description, name, sources[0].description.device)


def run_join(sources: list[Operand], destination: Operand | None, dim: int, new_dim: bool, dtype: Any) -> Operand:
    """Gives `destination`, or a new array."""
    parts, dim, shape = (_stack if new_dim else _cat)(sources, dim)
    dtype = joined_dtype([source.description.dtype for source in sources], dtype)
    result = _open_result(sources[0], destination, shape, dtype)
    if tasks := [_joined_task(result, dim, _apart_from(destination, part[0]), *part[1:]) for part in parts]:
        run_anywhere(tasks, known_apart=True)
    return result


def run_placement(
    sources: list[Operand],
    destination: Operand | None,
    placement: Placement,
    arguments: tuple[Hashable, ...],
    dtype: Any,
    scale: Any,
    bias: Any,
    value: Any,
) -> Operand:
    """Gives `destination`, or a new array."""
    assemblies = place_all(placement, arguments, [source.description.shape for source in sources])
    shape, coefficients = assemblies[0].shape, read_coefficients(scale, bias, sources[0].description.device)
    dtype = to_dtype(dtype)
    for source_dtype in {source.description.dtype for source in sources}:
        find_conversion(source_dtype, dtype, coefficients is not None)
        require_in_range(coefficients, source_dtype, dtype)
    coefficients = fit_coefficients(coefficients, shape)
    if len(shape) > MAX_RANK:
        raise ValueError(f"the result would have {len(shape)} dims: expected at most {MAX_RANK}")
    element = np.ndarray((), dtype, fill_bytes(value, dtype))
    result = whole = _open_result(sources[0], destination, shape, dtype)
    sources = [_apart_from(destination, source) for source in sources]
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
        _placed_task(source, result, part, coefficients) if part.source else _placed_task(fill, result, part, None)
        for source, part in parts
    ]
    try:
        if tasks:
            run_anywhere(tasks, known_apart=True)
    finally:
        settle([result], True, device)
    return whole


def run_split(source: Operand, outs: list[Operand] | None, sizes: Any, dim: int, dtype: Any) -> list[Operand]:
    """Gives `outs`, or new arrays."""
    shape, _, source_dtype, device = source.description
    lengths, dtype = changes.split_sizes(shape, sizes, dim), source_dtype if dtype is None else to_dtype(dtype)
    require_plain_bits(source_dtype, "input")
    find_conversion(source_dtype, dtype)
    shapes = [
        tuple(length if at == dim % len(shape) else extent for at, extent in enumerate(shape)) for length in lengths
    ]
    if outs is not None and len(outs) != len(shapes):
        raise ValueError(f"out has {len(outs)} arrays: expected {len(shapes)}, one for each piece")
    for position, out in enumerate(outs or ()):
        check_destination(out.description, f"out[{position}]", shapes[position], dtype, device)
        source = _apart_from(out, source)
    pieces = outs or [_open_result(source, None, each, dtype) for each in shapes]
    tasks = [
        Task(Request(changes.narrow, (dim, start, length), source.description, piece.description, dtype), source, piece)
        for piece, start, length in zip(pieces, itertools.accumulate(lengths, initial=0), lengths)
    ]
    if tasks:
        run_anywhere(tasks, known_apart=outs is None)
    return pieces


def _open_result(first: Operand, destination: Operand | None, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
    check_size(shape, dtype)
    if destination:
        check_destination(destination.description, "out", shape, dtype, first.description.device)
    return destination or first.adapter.allocate(first, shape, dtype)


def _apart_from(destination: Operand | None, source: Operand) -> Operand:
    return source if not destination or are_apart(source, destination) else snapshot(source)


def _placed_task(source: Operand, result: Operand, part: Part, coefficients: Coefficients | None) -> Task:
    read = part.source or View(tuple(map(Axis, part.destination.extents)), ())
    return task_between_views(source, read, result, part.destination, coefficients)


def _cat(sources: list[Operand], dim: int) -> _Joined:
    # As in torch, an array of shape (0,) goes with anything.
    joined = {position: source for position, source in enumerate(sources) if source.description.shape != (0,)}
    model = next(iter(joined.values()), sources[0]).description
    dim = _wrap(dim, len(model.shape), model)
    before, after = model.shape[:dim], model.shape[dim + 1 :]
    parts: list[_Input] = []
    total = 0
    for position, source in joined.items():
        shape = source.description.shape
        if len(shape) != len(model.shape) or (shape[:dim], shape[dim + 1 :]) != (before, after):
            raise ValueError(f"tensors[{position}] has shape {shape}: expected {model.shape}, except along dim {dim}")
        parts.append((source, total, shape[dim]))
        total += shape[dim]
    return parts, dim, (*before, total, *after)


def _stack(sources: list[Operand], dim: int) -> _Joined:
    model = sources[0].description
    dim = _wrap(dim, len(model.shape) + 1, model)
    for position, source in enumerate(sources):
        if source.description.shape != model.shape:
            raise ValueError(f"tensors[{position}] has shape {source.description.shape}: expected {model.shape}")
    parts: list[_Input] = [(source, position, None) for position, source in enumerate(sources)]
    return parts, dim, (*model.shape[:dim], len(sources), *model.shape[dim:])


def joined_dtype(dtypes: Iterable[np.dtype], dtype: Any) -> np.dtype:
    """`dtype`, once it is known that all `dtypes` can be cast to it. For None, what torch promotes them to."""
    distinct = dict.fromkeys(dtypes)
    result_dtype = promote(distinct, are_tensors=True) if dtype is None else to_dtype(dtype)
    for source_dtype in distinct:
        find_conversion(source_dtype, result_dtype)
    return result_dtype


def _wrap(dim: int, rank: int, model: Description) -> int:
    if not 0 < rank <= MAX_RANK:
        raise ValueError(f"tensors such as {model} would give a result of {rank} dims: expected 1 to {MAX_RANK}")
    if not -rank <= dim < rank:
        raise IndexError(f"dim={dim} is out of range: expected {-rank} to {rank - 1} (the tensors are like {model})")
    return dim % rank


def _joined_task(destination: Operand, dim: int, source: Operand, start: int, length: int | None) -> Task:
    _, strides, dtype, device = whole = destination.description
    # Describe the part as an array of its own, so that parts of one shape share one plan. A Vulkan handle cannot point
    # inside its buffer, and needs a view instead.
    if (
        isinstance(strides, tuple)
        and (handle := destination.adapter.shifted(destination, start * strides[dim])) is not None
    ):
        kept = strides if length is not None else (*strides[:dim], *strides[dim + 1 :])
        window = Description(source.description.shape, kept, dtype, device)
        return plain_task(source, Operand(window, handle, destination.owner, destination.adapter))
    part = (View.select, (dim, start)) if length is None else (changes.narrow, (dim, start, length))
    return Task(Request(changes.unchanged, (), source.description, whole, dtype, part=part), source, destination)
