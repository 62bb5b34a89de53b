"""The adjoint of a view: each element goes back to where it came from, and those from one place add up."""

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride import arrays
from restride.arrays.dtypes import from_torch
from restride.caches import cached
from restride.plan.changes import unchanged
from restride.plan.view import Axis, View
from restride.runtime.dispatch import copy_now
from restride.runtime.execute import Task, run
from restride.runtime.request import Change, Request


class _Reach(NamedTuple):
    """How often a view reads each element of its array.

    `repeated` are the axes that do not move, as in `expand_copy`. The view `overlaps` if the other axes may reach an
    element twice, as in `unfold_copy`.
    """

    extents: tuple[int, ...]
    repeated: tuple[int, ...]
    overlaps: bool


def apply_adjoint(
    grad: Tensor, change: Change, arguments: tuple[Any, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    if grad.numel() == 0 or grad._is_zerotensor():
        return torch.zeros(shape, dtype=dtype, device=grad.device)
    extents, repeated, overlaps = _reach(change, arguments, shape)
    grad, count = grad.reshape(extents), math.prod(shape)
    if repeated or overlaps:
        wide = torch.float32 if min(dtype.itemsize, grad.itemsize) <= 2 else grad.dtype
        wide = torch.float64 if torch.float64 in (dtype, grad.dtype) else wide
        grad = grad.sum(repeated, keepdim=True, dtype=wide) if repeated else grad.to(wide)
    if overlaps:
        places = torch.arange(count, device=grad.device).view(shape)
        places = copy_now(places, _without_repeats, (change, arguments))
        return grad.new_zeros(count).index_add_(0, places.view(-1), grad.reshape(-1)).view(shape).to(dtype)

    source = arrays.operand(grad, "grad")
    result = source.adapter.allocate(source, shape, from_torch(dtype))
    tensor: Tensor = source.adapter.publish(result, source)
    if grad.numel() < count:
        tensor.zero_()
    part = _without_repeats, (change, arguments)
    request = Request(unchanged, (), source.description, result.description, result.description.dtype, part=part)
    run([Task(request, source, result)], known_apart=True)
    return tensor


def _without_repeats(whole: View, change: Change, arguments: tuple[Any, ...]) -> View:
    view = change(whole, *arguments)
    return view.with_axes([axis if axis.steps else Axis(1) for axis in view.axes])


@cached
def _reach(change: Change, arguments: tuple[Any, ...], shape: tuple[int, ...]) -> _Reach:
    axes = cast(list[tuple[int, tuple[tuple[int, int], ...]]], change(View.whole(shape), *arguments).axes)
    moving = [
        (abs(sum(step * math.prod(shape[dim + 1 :]) for dim, step in steps)), extent)
        for extent, steps in axes
        if steps and extent > 1
    ]
    span, overlaps = 1, False
    for stride, extent in sorted(moving):
        overlaps |= stride < span
        span += (extent - 1) * stride
    repeated = tuple(position for position, (extent, steps) in enumerate(axes) if not steps and extent > 1)
    return _Reach(tuple(extent for extent, _ in axes), repeated, overlaps)
