"""`cat` and `stack`: one copy for each input, into its part of the result."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK, Description, Operand
from restride.ops.arguments import integer
from restride.ops.dispatch import ArrayT, copy_between, prepare, run, snapshot
from restride.ops.request import Request, check_destination, check_device
from restride.ops.torch_tracing import must_record
from restride.plan import changes
from restride.plan.conversion import find_conversion, promote
from restride.plan.view import View

# An input, where it starts along the joined dim, and its extent there: None if it lacks that dim.
_Part = tuple[Operand, int, int | None]


def cat(tensors: Sequence[ArrayT], dim: int = 0, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Join `tensors` along an existing dimension. Their dtypes are promoted as torch promotes them."""
    return _dispatch(tensors, dim, False, out, dtype)


def stack(tensors: Sequence[ArrayT], dim: int = 0, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Join `tensors`, all of one shape, along a new dimension. Their dtypes are promoted as torch promotes them."""
    return _dispatch(tensors, dim, True, out, dtype)


def _dispatch(tensors: Sequence[ArrayT], dim: int, new_dim: bool, out: ArrayT | None, dtype: Any) -> ArrayT:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"tensors is a {type(tensors).__name__}: expected a list or tuple of arrays")
    if not tensors:
        raise ValueError("tensors is empty: expected at least one array")
    if must_record(tensors[0], tensors):
        from restride.ops import torch_calls

        return torch_calls.join(tensors, integer(dim, "dim"), new_dim, out, dtype)  # type: ignore[no-any-return]
    return (stack_now if new_dim else cat_now)(tensors, dim, out, dtype)


def cat_now(tensors: Sequence[ArrayT], dim: int, out: ArrayT | None, dtype: Any) -> ArrayT:
    sources = _operands(tensors)
    # As in torch, an array of shape (0,) goes with anything.
    joined = {position: source for position, source in enumerate(sources) if source.description.shape != (0,)}
    model = next(iter(joined.values()), sources[0]).description
    dim = _wrap(dim, len(model.shape), model)
    before, after = model.shape[:dim], model.shape[dim + 1 :]
    parts: list[_Part] = []
    total = 0
    for position, source in joined.items():
        shape = source.description.shape
        if len(shape) != len(model.shape) or (shape[:dim], shape[dim + 1 :]) != (before, after):
            raise ValueError(f"tensors[{position}] has shape {shape}: expected {model.shape}, except along dim {dim}")
        parts.append((source, total, shape[dim]))
        total += shape[dim]
    return _join(sources, parts, dim, (*before, total, *after), out, dtype)


def stack_now(tensors: Sequence[ArrayT], dim: int, out: ArrayT | None, dtype: Any) -> ArrayT:
    sources = _operands(tensors)
    model = sources[0].description
    dim = _wrap(dim, len(model.shape) + 1, model)
    for position, source in enumerate(sources):
        if source.description.shape != model.shape:
            raise ValueError(f"tensors[{position}] has shape {source.description.shape}: expected {model.shape}")
    parts: list[_Part] = [(source, position, None) for position, source in enumerate(sources)]
    return _join(sources, parts, dim, (*model.shape[:dim], len(sources), *model.shape[dim:]), out, dtype)


def joined_dtype(dtypes: Iterable[np.dtype], dtype: Any) -> np.dtype:
    distinct = dict.fromkeys(dtypes)
    result_dtype = functools.reduce(promote, distinct) if dtype is None else to_dtype(dtype)
    for source_dtype in distinct:
        find_conversion(source_dtype, result_dtype)
    return result_dtype


def _operands(tensors: Sequence[Any]) -> list[Operand]:
    sources = [arrays.operand(tensor, f"tensors[{position}]") for position, tensor in enumerate(tensors)]
    for position, source in enumerate(sources):
        require_plain_bits(source.description.dtype, f"tensors[{position}]")
        check_device(source.description, f"tensors[{position}]", sources[0].description.device)
    return sources


def _wrap(dim: int, rank: int, model: Description) -> int:
    dim = integer(dim, "dim")
    if not 0 < rank <= MAX_RANK:
        raise ValueError(f"tensors such as {model} would give a result of {rank} dims: expected 1 to {MAX_RANK}")
    if not -rank <= dim < rank:
        raise IndexError(f"dim={dim} is out of range: expected {-rank} to {rank - 1} (the tensors are like {model})")
    return dim % rank


def _join(
    sources: list[Operand], parts: list[_Part], dim: int, shape: tuple[int, ...], out: ArrayT | None, dtype: Any
) -> ArrayT:
    first, result_dtype = sources[0], joined_dtype([source.description.dtype for source in sources], dtype)
    if out is None:
        result = first.adapter.allocate(first, shape, result_dtype)
        _fill(result, parts, dim)
        return cast(ArrayT, first.adapter.publish(result, first))

    destination = arrays.operand(out, "out", write=True)
    check_destination(destination.description, "out", shape, result_dtype, first.description.device)
    overlaps = destination.adapter.may_overlap
    safe = [(snapshot(source) if overlaps(source, destination) else source, *place) for source, *place in parts]
    if not _fill(destination, cast(list[_Part], safe), dim):
        temporary = first.adapter.allocate(first, shape, result_dtype)
        _fill(temporary, parts, dim)
        copy_between(temporary, destination)
    destination.adapter.written(destination)
    return out


def _fill(destination: Operand, parts: list[_Part], dim: int) -> bool:
    """Returns False, with nothing written, if no strides describe a part of nested storage."""
    copies = []
    for source, start, length in parts:
        request, written = _request(source, destination, dim, start, length)
        copies.append((request, prepare(request), source, written))
    if any(request.part and prepared.launch is None for request, prepared, *_ in copies):
        return False
    for copy in copies:
        run(*copy)
    return True


def _request(
    source: Operand, destination: Operand, dim: int, start: int, length: int | None
) -> tuple[Request, Operand]:
    _, strides, dtype, device = whole = destination.description
    # Where a handle can move, parts of one shape share one plan.
    if (
        isinstance(strides, tuple)
        and (handle := destination.adapter.shifted(destination, start * strides[dim])) is not None
    ):
        kept = strides if length is not None else (*strides[:dim], *strides[dim + 1 :])
        window = Description(source.description.shape, kept, dtype, device)
        written = Operand(window, handle, destination.owner, destination.adapter)
        return Request(changes.unchanged, (), source.description, window, dtype), written
    part = (View.select, (dim, start)) if length is None else (changes.narrow, (dim, start, length))
    return Request(changes.unchanged, (), source.description, whole, dtype, part=part), destination
