"""Running tasks of which some may cross between the host and a device.

Pinned memory is handed to the device's kernels as if it were the device's own. The rest is relayed through buffers.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Operand
from restride.runtime.coefficients import Coefficients, OnDevice
from restride.runtime.loads import loads_of
from restride.runtime.prepared import prepared
from restride.runtime.relay import bridge_for, relay
from restride.runtime.staging import Task, allocate_and_run, are_independent, plain_task, run


def run_anywhere(tasks: Sequence[Task], known_apart: bool = False, waits: bool = True) -> None:
    """As `staging.run`, but a task may cross between the host and a device.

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
