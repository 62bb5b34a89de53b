"""Copies between the host and a device.

Pinned memory is handed to the device's kernels as if it were the device's own. Any other copy is cut into loads, which
pass through two staging buffers: one is filled while the other is emptied. A load holds slabs, each a box of a copy's
axes. A slab lies in the buffer in the order of the host's array, so any transposition falls to the device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Description, Operand, dense_strides
from restride.backends.protocol import Bridge, Buffer
from restride.caches import cached
from restride.layout.rounding import round_up
from restride.locks import import_late
from restride.plan.changes import given_view, unchanged
from restride.plan.view import Axis, View
from restride.runtime.coefficients import Coefficients, OnDevice, shapes_of
from restride.runtime.execute import Task, allocate_and_run, are_independent, plain_task, prepared, run
from restride.runtime.request import Request, check

# Slabs begin on multiples of this in a buffer, for the sake of the device's widest accesses.
_ALIGNMENT = 16


def run_anywhere(tasks: Sequence[Task], known_apart: bool = False, waits: bool = True) -> None:
    """As `execute.run`, but a task may cross between the host and a device.

    Unless it `waits`, a copy between a GPU and pinned memory is only queued.
    """
    places = {_places_of(task) for task in tasks}
    if len(places) == 1 and len(set(*places)) == 1:
        run(tasks, known_apart)
        return
    for task in tasks:
        prepared[task.request]  # raises any refusal before anything is written
    if len(tasks) > 1 and not (known_apart or are_independent(tasks)):
        # The host must not touch what an earlier task has only queued.
        for task in tasks:
            run_anywhere([task])
        return

    mapped = [_mapped(task) for task in tasks]
    direct = sorted(filter(None, mapped), key=_places_of)
    relayed = sorted((task for task, its_own in zip(tasks, mapped) if not its_own), key=_places_of)
    # Relayed tasks come first: they may be refused during a CUDA graph's capture, and nothing should be queued by then.
    for (source_device, _), group in itertools.groupby(relayed, _places_of):
        _relay(list(group), source_device == "cpu", known_apart or len(tasks) > 1)
    for (device, _), group in itertools.groupby(direct, _places_of):
        alike = list(group)
        try:
            run(alike, known_apart or len(tasks) > 1)
        finally:
            settle([side for task in alike for side in task[1:3]], waits, device)


def _places_of(task: Task) -> tuple[str, str]:
    return task.source.description.device, task.destination.description.device


def map_to(host: Operand, like: Operand) -> Operand | None:
    """A host array as an operand on the device of `like`, if its kernels can reach it."""
    device = like.description.device
    handle = bridge_for(device).map(host.address, host.adapter.span(host), like.handle, device)
    return handle and _Mapped(host.description._replace(device=device), handle, like.owner, like.adapter).of(host)


class _Mapped(Operand):
    """The memory of the array `host`, as a device's kernels see it.

    Its owner and adapter are those of an array on that device, so that temporaries are allocated there.
    """

    host: Operand

    def of(self, host: Operand) -> "_Mapped":
        self.host = host
        return self


def settle(operands: Sequence[Operand], waits: bool, device: str) -> None:
    """Call after the launches. For the operands from `map_to`: wait for the device, or else keep their memory alive."""
    if mapped := [operand for operand in operands if isinstance(operand, _Mapped)]:
        bridge_for(device).settle([each.handle for each in mapped], [each.host for each in mapped], waits, device)


def _mapped(task: Task) -> Task | None:
    """The task with both arrays in one place, or None if it has to be relayed."""
    request, source, destination = task[:3]
    read: Operand | None = source
    written: Operand | None = destination
    if len(set(_places_of(task))) > 1:
        uploads = source.description.device == "cpu"
        read, written = (map_to(source, destination), destination) if uploads else (source, map_to(destination, source))
        # The kernels that `restride.compile` loaded for a host array are the CPU's, and this copy runs on the device.
        request = request._replace(available=None) if uploads else request
    if not (read and written):
        return None
    return task._replace(
        request=request._replace(source=read.description, destination=written.description),
        source=read,
        destination=written,
    )


def _relay(tasks: list[Task], uploads: bool, known_apart: bool) -> None:
    if not (known_apart or are_independent(tasks)):
        # Managed memory can be both the host's array and the device's.
        ((request, source, destination, coefficients, _),) = tasks
        whole = allocate_and_run(request._replace(destination=None), source, coefficients)
        tasks = [plain_task(whole, destination)]
    downloaded = {id(task.coefficients): task.coefficients for task in tasks}
    downloaded = {key: coefficients_on_host(coefficients) for key, coefficients in downloaded.items()}
    tasks = [task._replace(coefficients=downloaded[id(task.coefficients)]) for task in tasks]

    def on_device(task: Task) -> Operand:
        return task.destination if uploads else task.source

    # A buffer follows one stream, and arrays of one kind share theirs.
    for _, group in itertools.groupby(tasks, lambda task: (on_device(task).adapter, type(on_device(task).owner))):
        alike = list(group)
        relay(functools.partial(loads_of, alike), on_device(alike[0]), uploads)


def download(operand: Operand) -> Operand:
    shape, _, dtype, _ = operand.description
    copy = NUMPY.allocate(operand, shape, dtype)
    run_anywhere([plain_task(operand, copy)], known_apart=True)
    return copy


def coefficients_on_host(coefficients: Coefficients | None) -> Coefficients | None:
    def values(given: Any) -> np.ndarray:
        return download(given.operand).to_numpy() if isinstance(given, OnDevice) else given

    return coefficients and (values(coefficients[0]), values(coefficients[1]))


class Load(NamedTuple):
    """What a buffer carries at one time. `send` fills the buffer and `receive` empties it.

    Each is given the buffer as an array of bytes, on the host or on the device as it needs.
    """

    nbytes: int
    send: Callable[[Operand], None]
    receive: Callable[[Operand], None]


@cached
def bridge_for(device: str) -> Bridge:
    return cast(Bridge, import_late(f"restride.backends.{device.partition(':')[0]}.bridge"))


def relay(loads: Callable[[int], Iterable[Load]], like: Operand, uploads: bool) -> None:
    """Carry `loads(a buffer's size)` to or from the device of `like`. The host is done with them when this returns."""
    device = like.description.device
    with bridge_for(device).borrow(like.handle, device) as buffers:
        arriving: list[tuple[Load, Buffer]] = []
        for load, buffer in zip(loads(buffers[0].nbytes), _in_turn(buffers)):
            if uploads:
                load.send(_on_host(buffer))
            with buffer.for_device(like.handle, load.nbytes if uploads else 0) as handle:
                bytes_there = Description((buffer.nbytes,), (1,), np.dtype(np.uint8), device)
                (load.receive if uploads else load.send)(like._replace(description=bytes_there, handle=handle))
            if not uploads:
                buffer.download(load.nbytes)
                arriving.append((load, buffer))
            # Empty the oldest buffer only now, so that the device fills the other one meanwhile.
            if len(arriving) == len(buffers):
                _receive(*arriving.pop(0))
        for load, buffer in arriving:
            _receive(load, buffer)


def _in_turn(buffers: list[Buffer]) -> Iterator[Buffer]:
    while True:
        buffers.append(buffers.pop(0))
        yield buffers[-1]


def _on_host(buffer: Buffer) -> Operand:
    return NUMPY.operand(buffer.for_host(), "buffer", write=False)


def _receive(load: Load, buffer: Buffer) -> None:
    load.receive(_on_host(buffer))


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
