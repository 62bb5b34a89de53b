"""CUDA's side of the interface that `restride.backends.protocol` describes."""

import array
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from restride.arrays.cuda import DevicePointer
from restride.arrays.operand import numpy_address
from restride.backends.cuda import driver, tuning
from restride.backends.cuda.jobs import COPY, FILL
from restride.backends.cuda.kernel import ARCHITECTURES, KernelSpec, compile_ptx, generate, target_for
from restride.backends.cuda.planner import fallback_kernels, make_schedule
from restride.backends.cuda.problem import Launch
from restride.backends.cuda.queue import address_of_bytes, queue_for
from restride.backends.nest import pack_nest
from restride.backends.protocol import PreparedCopy
from restride.jit.target import Target
from restride.layout.core import leaves
from restride.layout.expression import evaluate
from restride.plan.plan import Plan, Transfer


class _CudaPlans(NamedTuple):
    """Scheduling is left to the launch, since it depends on how the pointers are aligned."""

    plans: list[Plan]
    available: Collection[KernelSpec] | None


def prepare(transfer: Transfer, device: str, available: Collection[KernelSpec] | None) -> _CudaPlans:
    plans = [plan for plan in transfer.plans() if plan.nest.size]
    for plan in plans if available is not None else ():
        # Schedule for the worst alignment. If that raises `TooManyPartsError`, the runtime can still use a temporary,
        # which it could not at the launch.
        make_schedule(plan, 1, 1, available)
    return _CudaPlans(plans, available)


def launch(copies: Sequence[PreparedCopy], device: str) -> None:
    jobs = []
    for prepared, source, destination, table in copies:
        kind = array.array("q", [FILL if isinstance(source, bytes) else COPY]).tobytes()
        addresses = _address(source), _address(destination), _address(table)
        jobs += [kind + pack_nest(plan, *addresses) for plan in prepared.plans]
    if jobs:
        pointers = [pointer for copy in copies for pointer in copy[1:] if isinstance(pointer, DevicePointer)]
        queue = queue_for(device, copies[0].prepared.available)
        with driver.in_order(driver.device_named(device), pointers) as stream:
            queue.submit(stream, b"".join(jobs))


def _address(handle: DevicePointer | np.ndarray | bytes | None) -> int:
    if isinstance(handle, bytes):
        return address_of_bytes(handle)
    return numpy_address(handle) if isinstance(handle, np.ndarray) else int(handle or 0)


def preload(transfers: Sequence[Transfer], device: str) -> frozenset[KernelSpec]:
    plans = transfers[0].plans()
    rank = max(transfers[0].source.view.rank, *(len(plan.loops) for plan in plans))
    kernels = {*fallback_kernels(plans[0], rank)}
    kernels.update(each.kernel for transfer in transfers for each in _aligned_schedule(transfer))
    for kernel in kernels:
        driver.device_named(device).load(kernel)
    return frozenset(kernels)


def describe(transfer: Transfer, device: str) -> tuple[dict[str, str], Callable[[], str]]:
    target, plan, launches = _target_named(device), transfer.plans()[0], _aligned_schedule(transfer)
    kernels = dict.fromkeys(each.kernel for each in launches)
    decisions = plan.decisions() | {"kernel": "; then ".join(map(str, kernels)) or "none: there is nothing to copy"}
    blocks = sum(each.blocks for each in launches)
    decisions |= {"launches": f"{len(launches)}, with {blocks} x {tuning.THREADS} threads in all", "target": target.cpu}
    return decisions, functools.partial(_source, kernels, target)


def _aligned_schedule(transfer: Transfer) -> list[Launch]:
    """The launches if each array's lowest byte is on a 16-byte boundary, as it is straight from a GPU's allocator."""
    source, destination = (
        -sum(min(0, evaluate((extent - 1) * stride)) for extent, stride in leaves(access.storage.layout))
        for access in (transfer.source, transfer.destination)
    )
    return [launch for plan in transfer.plans() for launch in make_schedule(plan, source, destination)]


def _source(kernels: Collection[KernelSpec], target: Target) -> str:
    """One module, in which the kernels after the first have a number after their name."""
    modules = [compile_ptx(generate(kernel, target).ir, target).decode() for kernel in kernels]
    bodies = (
        module.partition(".address_size 64\n")[2].replace(kernel.name, f"{kernel.name}{position}")
        for position, (kernel, module) in enumerate(zip(kernels, modules))
        if position
    )
    return "".join([*modules[:1], *bodies])


def _target_named(device: str) -> Target:
    if device == "cuda":
        return target_for(ARCHITECTURES[-1])
    if named := re.fullmatch(r"cuda:\s*sm_?([0-9]{2,3})[af]?", device):
        return target_for(int(named[1]))
    if re.fullmatch(r"cuda:[0-9]{1,3}", device):
        try:
            return driver.device_named(device).target
        except (ImportError, RuntimeError) as error:
            raise ValueError(
                f"target={device!r} is no GPU that can be used here ({error}): name an architecture, as in 'cuda:sm_90'"
            ) from error
    raise ValueError(f"target={device!r} is unknown: expected 'cuda', or an architecture such as 'cuda:sm_90'")
