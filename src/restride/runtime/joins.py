"""`cat` and `stack`: one copy for each input, into its part of the result."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK, Description, Operand
from restride.arrays.torch import TorchAdapter
from restride.plan import changes
from restride.plan.conversion import find_conversion, promote
from restride.plan.view import View
from restride.runtime import context as native
from restride.runtime.dispatch import Allocator, as_ndarrays, finish, load_for_cuda
from restride.runtime.execute import Task, are_apart, plain_task, snapshot
from restride.runtime.host_device import run_anywhere
from restride.runtime.request import Request, check_destination, check_device

# An input, where it starts along the joined dim, and its extent there: None if it lacks that dim.
_Input = tuple[Operand, int, int | None]
# The inputs, the joined dim counted from the front, and the result's shape.
_Joined = tuple[list[_Input], int, tuple[int, ...]]


def join_now(tensors: Sequence[Any], dim: int, new_dim: bool, out: Any, dtype: Any) -> Any:
    result = native.join(native.shared, tuple(tensors), dim, new_dim, out, dtype, None)
    if result is not None:
        return result
    sources = _operands(tensors)
    destination = None if out is None else arrays.operand(out, "out", write=True)
    read, written = as_ndarrays(sources), as_ndarrays([destination], write=True) if destination else (None,)
    allocator, dtype = Allocator(sources[0]), promoted_dtype(sources) if dtype is None else dtype
    if (
        not (read and written)
        or native.load("join")(native.shared, read, dim, new_dim, *written, dtype, allocator) is None
    ):
        load_for_cuda("join", sources[0], destination)
        parts, dim, shape = (_stack if new_dim else _cat)(sources, dim)
        result_dtype = joined_dtype([source.description.dtype for source in sources], dtype)
        if destination:
            check_destination(destination.description, "out", shape, result_dtype, sources[0].description.device)
            parts = [part if are_apart(part[0], destination) else (snapshot(part[0]), *part[1:]) for part in parts]
        else:
            allocator.allocate(shape, result_dtype)
        if tasks := [_task(destination or allocator.result, dim, *part) for part in parts]:
            run_anywhere(tasks, known_apart=True)
    return finish(destination, out) if destination else allocator.publish()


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


def promoted_dtype(sources: Sequence[Operand]) -> np.dtype:
    """Call this before a builtin gets NumPy views of the sources, from which it cannot tell their library."""
    are_tensors = all(isinstance(source.adapter, TorchAdapter) for source in sources)
    return promote([source.description.dtype for source in sources], are_tensors)


def joined_dtype(dtypes: Iterable[np.dtype], dtype: Any) -> np.dtype:
    """`dtype`, once it is known that all `dtypes` can be cast to it. For None, what torch promotes them to."""
    distinct = dict.fromkeys(dtypes)
    result_dtype = promote(distinct, are_tensors=True) if dtype is None else to_dtype(dtype)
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
    if not 0 < rank <= MAX_RANK:
        raise ValueError(f"tensors such as {model} would give a result of {rank} dims: expected 1 to {MAX_RANK}")
    if not -rank <= dim < rank:
        raise IndexError(f"dim={dim} is out of range: expected {-rank} to {rank - 1} (the tensors are like {model})")
    return dim % rank


def _task(destination: Operand, dim: int, source: Operand, start: int, length: int | None) -> Task:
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
