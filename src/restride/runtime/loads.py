"""Cutting copies between the host and a device into loads for `relay`.

A copy is cut into slabs, each a box of its views' axes. A slab lies in the buffer in the order of the host's array, so
the CPU only packs it, and any transposition falls to the device.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.operand import Description, Operand, dense_strides
from restride.layout.rounding import round_up
from restride.plan.changes import given_view, unchanged
from restride.plan.view import Axis, View
from restride.runtime.coefficients import Coefficients, shapes_of
from restride.runtime.relay import Load, bridge_for
from restride.runtime.request import Request, check
from restride.runtime.staging import Task, run

# Slabs begin on multiples of this in a buffer, for the sake of the device's widest accesses.
_ALIGNMENT = 16


class _ArrayView(NamedTuple):
    operand: Operand
    view: View


class _Slab(NamedTuple):
    """A box of a copy. In the buffer it has elements of `dtype`, `steps` apart along each axis.

    The side that fills the buffer casts if `dtype` is the destination's. Otherwise the side that empties it does.
    """

    source: _ArrayView
    destination: _ArrayView
    coefficients: Coefficients | None
    dtype: np.dtype
    steps: tuple[int, ...]
    sender_scales: bool

    @property
    def stored_extents(self) -> tuple[Any, ...]:
        """The extents in the buffer. An axis that only repeats the source, as in a broadcast, is stored once."""
        return tuple([extent if step else 1 for extent, step in zip(self.source.view.extents, self.steps)])

    @property
    def nbytes(self) -> int:
        return round_up(math.prod(self.stored_extents) * self.dtype.itemsize, math.lcm(_ALIGNMENT, self.dtype.itemsize))

    def sending(self, buffer: Operand, start: int) -> Task:
        extents = self.stored_extents
        source = self.source._replace(view=_box(self.source.view, [0] * len(extents), extents))
        coefficients = _along(self.coefficients, self.destination) if self.sender_scales else None
        return _task(source, self._in(buffer, start, extents), coefficients, are_along=True)

    def receiving(self, buffer: Operand, start: int) -> Task:
        stored = self._in(buffer, start, self.source.view.extents)
        return _task(stored, self.destination, None if self.sender_scales else self.coefficients, are_along=False)

    def _in(self, buffer: Operand, start: int, extents: Sequence[Any]) -> _ArrayView:
        size, (nbytes,), device = self.dtype.itemsize, buffer.description.shape, buffer.description.device
        flat = buffer._replace(description=Description((nbytes // size,), (size,), self.dtype, device))
        axes = tuple([Axis(extent, ((0, step),) if step else ()) for extent, step in zip(extents, self.steps)])
        return _ArrayView(flat, View(axes, (start // size,)))


def loads_of(tasks: Sequence[Task], capacity: int) -> Iterator[Load]:
    """Loads of up to `capacity` bytes. The tasks are all uploads or all downloads, and are independent."""
    placed: list[tuple[_Slab, int]] = []
    used = 0
    for slab in (slab for task in tasks for slab in _slabs(task, capacity)):
        start = round_up(used, math.lcm(_ALIGNMENT, slab.dtype.itemsize))
        if placed and start + slab.nbytes > capacity:
            yield _load(placed, used)
            placed, start = [], 0
        placed.append((slab, start))
        used = min(start + slab.nbytes, capacity)
    if placed:
        yield _load(placed, used)


def _load(placed: list[tuple[_Slab, int]], nbytes: int) -> Load:
    return Load(
        nbytes,
        lambda buffer: run([slab.sending(buffer, start) for slab, start in placed], known_apart=True),
        lambda buffer: run([slab.receiving(buffer, start) for slab, start in placed], known_apart=True),
    )


def crossing_dtype(source: Description, destination: Description, is_scaled: bool) -> tuple[np.dtype, bool]:
    """The dtype in the buffer, and whether the sender applies the scale and the bias.

    The narrower dtype crosses, unless the device lacks some casts: then the host does the casting.
    """
    uploads = source.device == "cpu"
    sender_casts = uploads
    if bridge_for((destination if uploads else source).device).HAS_EVERY_CAST:
        sizes = destination.dtype.itemsize, source.dtype.itemsize
        sender_casts = sizes[0] < sizes[1] or (sizes[0] == sizes[1] and not uploads)
    return (destination if sender_casts else source).dtype, sender_casts and is_scaled


def _slabs(task: Task, capacity: int) -> Iterator[_Slab]:
    request, source, destination, coefficients, _ = task
    transfer = check(request)
    sides = _ArrayView(source, transfer.source.view), _ArrayView(destination, transfer.destination.view)
    extents: Sequence[Any] = sides[0].view.extents
    dtype, sender_scales = crossing_dtype(source.description, destination.description, coefficients is not None)
    if 0 in extents or not dtype.itemsize:
        return
    if dtype.itemsize > capacity:
        raise ValueError(
            f"an element of {dtype} is too large to cross from pageable memory: expected {capacity} bytes at most"
        )
    read, on_host = _strides_of(sides[0]), _strides_of(sides[source.description.device != "cpu"])
    stored = [dim for dim in range(len(extents)) if read is None or read[dim] or sender_scales]
    if on_host:
        stored.sort(key=lambda dim: -abs(on_host[dim]))

    # The innermost axes go whole, the next in runs, and the rest one index at a time.
    lengths, room = list(extents), capacity // dtype.itemsize
    for dim in reversed(stored):
        lengths[dim] = min(extents[dim], room)
        room //= lengths[dim]
    for corner in itertools.product(*(range(0, extents[dim], lengths[dim]) for dim in stored)):
        starts = [dict(zip(stored, corner)).get(dim, 0) for dim in range(len(extents))]
        box = [min(length, extent - start) for length, extent, start in zip(lengths, extents, starts)]
        steps = dict(zip(stored, dense_strides([box[dim] for dim in stored], 1)))
        parts = (side._replace(view=_box(side.view, starts, box)) for side in sides)
        ordered = tuple([steps.get(dim, 0) for dim in range(len(box))])
        yield _Slab(next(parts), next(parts), coefficients, dtype, ordered, sender_scales)


def _box(view: View, starts: Sequence[int], extents: Sequence[int]) -> View:
    for dim, (start, extent) in enumerate(zip(starts, extents)):
        if extent != view.axes[dim].extent:
            view = view.window(dim, start, extent)
    return view.with_axes(view.axes)


def _strides_of(part: _ArrayView) -> list[Any] | None:
    strides = part.operand.description.strides
    return part.view.addresses(strides)[1:] if isinstance(strides, tuple) else None


def _as_array(part: _ArrayView) -> Operand | None:
    """The view as an array of its own, so that slabs of one shape share one plan. None for nested storage or Vulkan."""
    operand, view = part
    _, strides, dtype, device = operand.description
    if not isinstance(strides, tuple):
        return None
    offset, *steps = view.addresses(strides)
    handle = operand.adapter.shifted(operand, offset)  # type: ignore[arg-type]
    if handle is None:
        return None
    return operand._replace(description=Description(view.extents, tuple(steps), dtype, device), handle=handle)  # type: ignore[arg-type]


def _task(source: _ArrayView, destination: _ArrayView, coefficients: Coefficients | None, are_along: bool) -> Task:
    """The coefficients broadcast against the destination's view if they `are_along` it, and else against its array."""
    read, written = _as_array(source), _as_array(destination)
    if written and not are_along:
        coefficients = _along(coefficients, destination)
    target = written or destination.operand
    request = Request(
        unchanged if read else given_view,
        () if read else (source.view,),
        (read or source.operand).description,
        target.description,
        target.description.dtype,
        coefficients and shapes_of(coefficients),
        part=None if written else (given_view, (destination.view,)),
    )
    return Task(request, read or source.operand, target, coefficients)


def _along(coefficients: Coefficients | None, destination: _ArrayView) -> Coefficients | None:
    """From a scale and a bias for the whole destination array, ones that broadcast against its view."""

    def viewed(values: np.ndarray) -> np.ndarray:
        whole = np.broadcast_to(values, destination.operand.description.shape)
        corner: Any = (*(slice(start, None) for start in destination.view.origin), ...)
        first = whole[corner]
        strides: list[Any] = destination.view.addresses(whole.strides)[1:]
        extents: list[Any] = [extent if stride else 1 for extent, stride in zip(destination.view.extents, strides)]
        # `as_strided` loses the dtypes of ml_dtypes.
        raw = np.lib.stride_tricks.as_strided(first.view(f"V{first.itemsize}"), extents, strides)
        typed: np.ndarray = raw.view(first.dtype)
        return typed

    return coefficients and (viewed(coefficients[0]), viewed(coefficients[1]))
