"""The CPU's side of the interface that `restride.ops.backend` describes."""

import functools
from collections.abc import Callable, Collection, Sequence
from types import MethodType
from typing import Any

import numpy as np

from restride.backends.cpu import threads
from restride.backends.cpu.driver import SCHEDULE, generate_driver
from restride.backends.cpu.entry import load_entry
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.kernels.fit import Kernel
from restride.backends.cpu.schedule import Schedule, last_resorts, make_schedule
from restride.backends.cpu.tables import pack_schedule
from restride.backends.cpu.tuning import Tuning, tuning_for
from restride.jit import cache, compiler
from restride.jit.code import I64, POINTER, VOID, Code
from restride.jit.lock import compile_lock
from restride.jit.target import Target, host_target
from restride.layout.expression import evaluate, evaluator
from restride.plan.plan import Plan
from restride.plan.transfer import Transfer

# A dynamic dim needs this many blocks, so that the overlap of its last one wastes little.
_LEAST_BLOCKS = 3
# No kernel compiles in, or groups dims by, a source stride of this many bytes.
_PATTERN_REACH = 1024

_kernels: dict[tuple[Kernel, Target], int] = {}


def prepare(transfer: Transfer, device: str, available: Collection[object] | None) -> Callable[..., bool]:
    plan = transfer.plan()
    if plan.dims[0].extent == 0:
        return lambda *pointers: True
    return _bind(_record(_affordable_schedule(plan, available), plan))


def preload(transfers: Sequence[Transfer], device: str) -> frozenset[object]:
    target, plans = host_target(), [transfer.plan() for transfer in transfers]
    parts: set[Kernel | Flush | None] = {None, *last_resorts(plans[0], target)}
    for plan in plans:
        if plan.elements != 0:
            schedule = make_schedule(plan, target, host_tuning())
            parts |= {schedule.fit.kernel, schedule.flush}
    with compile_lock:
        _entry()
        for part in parts:
            load_driver(part, target) if part is None or isinstance(part, Flush) else load_kernel(part, target)
    return frozenset(parts)


def prepare_family(
    plan: Plan, names: Sequence[str], available: Collection[object] | None
) -> Callable[..., Callable[..., bool] | None] | None:
    """For a dynamic plan: a function from the values of its symbols to a launch, or to None if they do not suit.

    It reuses the example's schedule, and so exists only if that does not depend on the exact sizes.
    """
    example = plan.example()
    if any(dim.extent == 0 for dim in example.dims):
        return None
    schedule = _affordable_schedule(example, available)
    # No dynamic dim may fit in one block: the schedule would then have carried on into the next dim.
    least = [2 if block == 1 else _LEAST_BLOCKS * block for block in schedule.block]
    margins = [dim.extent - size for dim, size in zip(plan.dims, least) if not isinstance(dim.extent, int)]
    strides = [dim.source for dim in plan.dims if not isinstance(dim.source, int)]
    margins += [(stride if evaluate(stride) > 0 else -stride) - _PATTERN_REACH for stride in strides]
    if any(evaluate(margin) < 0 for margin in margins):
        return None
    margins_for, record_for = evaluator(margins, names), evaluator(_record(schedule, plan), names)
    return lambda *values: _bind(record_for(*values)) if min(margins_for(*values), default=0) >= 0 else None


def _affordable_schedule(plan: Plan, available: Collection[object] | None) -> Schedule:
    """Code is never unloaded, so a process that meets pattern after pattern ends up making do with what it has."""
    target, tuning = host_target(), host_tuning()
    schedule = make_schedule(plan, target, tuning, available)
    patterned = schedule.fit.kernel.kind in ("shuffle", "transpose")
    if not patterned or len(_kernels) < tuning.max_kernels or (schedule.fit.kernel, target) in _kernels:
        return schedule
    loaded = {kernel for kernel, its_target in list(_kernels) if its_target == target}
    return make_schedule(plan, target, tuning, {*loaded, *last_resorts(plan, target), None, schedule.flush})


def _record(schedule: Schedule, plan: Plan) -> list[int]:
    if schedule.threads > 1:
        threads.get_num_threads()  # follows a change of affinity
    with compile_lock:
        target = host_target()
        _entry()
        kernel, driver = load_kernel(schedule.fit.kernel, target), load_driver(schedule.flush, target)
    return pack_schedule(schedule, plan, kernel, driver)


def _bind(record: list[int]) -> Callable[..., bool]:
    # A bound method is the cheapest way to put a first argument in front.
    return MethodType(_entry(), np.array(record, np.int64))


def with_at_most(thread_count: int, launch: Any) -> Callable[..., bool]:
    """The same launch, with a limit of its own."""
    record, word = launch.__self__.copy(), SCHEDULE.index("threads")
    record[word] = min(record[word], thread_count)
    return _bind(record)


def describe(transfer: Transfer, device: str) -> tuple[dict[str, str], Callable[[], str]]:
    if device != "cpu":
        raise ValueError(f"target={device!r} is unknown: expected 'cpu'")
    plan = transfer.plan()
    if plan.dims[0].extent == 0:
        return {**plan.decisions(), "kernel": "none: there is nothing to copy"}, str
    target = host_target()
    schedule = make_schedule(plan, target, host_tuning())
    thread_count = min(schedule.threads, threads.get_num_threads())

    def source() -> str:
        code = kernel_code(schedule.fit.kernel, target)
        generate_driver(code, schedule.flush, target)
        return compiler.assembly(str(code), target)

    return {**plan.decisions(), **schedule.decisions(), "threads": str(thread_count), "target": str(target)}, source


def kernel_code(kernel: Kernel, target: Target) -> Code:
    code = Code()
    with code.function("fill", VOID, POINTER, POINTER, POINTER, I64) as (source, destination, arguments, ahead):
        kernel.generate(source, destination, arguments, ahead, target)
    return code


def load_kernel(kernel: Kernel, target: Target) -> int:
    if (kernel, target) not in _kernels:
        _kernels[kernel, target] = compiler.load(str(kernel_code(kernel, target)), target, "fill")
        cache.loaded_kernels.add(_kernels[kernel, target])
    return _kernels[kernel, target]


@functools.cache
def load_driver(flush: Flush | None, target: Target) -> int:
    code = Code()
    generate_driver(code, flush, target)
    address = compiler.load(str(code), target, "drive")
    cache.loaded_kernels.add(address)
    return address


@functools.cache
def host_tuning() -> Tuning:
    return tuning_for(host_target("host").cpu)


@functools.cache
def _entry() -> Callable[..., bool]:
    return load_entry(host_target())
