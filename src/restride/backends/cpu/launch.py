"""The CPU's side of the interface that `restride.backends.protocol` describes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu import threads, toolbox
from restride.backends.cpu.draft import LINES, MEMCPY, Draft
from restride.backends.cpu.driver import generate_driver
from restride.backends.cpu.entry import launch_nests, load_builtin, plan_only
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.kernels.stores import Hints
from restride.backends.cpu.records import Schedule
from restride.backends.cpu.toolbox import Toolbox, host_toolbox, read_key
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import pack_nest
from restride.backends.protocol import Copy
from restride.caches import cached
from restride.jit import compiler
from restride.plan.plan import Plan, Transfer


class _Prepared(NamedTuple):
    """Scheduling is left to the launch, where it takes less time than looking it up would."""

    plans: list[Plan]
    toolbox: Toolbox


@cached
def default_toolbox() -> Toolbox:
    return host_toolbox()


def prepare(transfer: Transfer, device: str, available: Toolbox | None) -> _Prepared:
    plans = [plan for plan in transfer.plans() if plan.nest.size]
    return _Prepared(plans, default_toolbox() if available is None else available)


def launch(copies: Sequence[Copy], device: str) -> None:
    nests = [pack_nest(plan, *map(_address, operands)) for prepared, *operands in copies for plan in prepared.plans]
    load_builtin(launch_nests)(copies[0].prepared.toolbox, b"".join(nests))


def preload(transfers: Sequence[Transfer], device: str) -> Toolbox:
    tools, plans = default_toolbox(), [plan for transfer in transfers for plan in transfer.plans()]
    # The first kernel and drivers can copy any strides. The loop over the plans then adds faster ones.
    kernels = {(toolbox.kernel_for_any_strides(max(plans[0].source_itemsize, 1)), Hints())}
    conversion = plans[0].conversion
    drivers: set[Flush | None] = {None}
    for varying in {False, conversion.affine} if conversion else ():
        drivers |= {Flush(conversion, False, scatter, varying) for scatter in (False, True)}
    for plan in plans:
        if plan.nest.size and (key := schedule_of(plan, tools)[0].key).kind != MEMCPY:
            kernel, hints, flush = read_key(key)
            kernels, drivers = kernels | {(kernel, hints)}, drivers | {flush}
    for kernel, hints in kernels:
        toolbox.load_kernel(kernel, hints, tools.target)
    for flush in drivers:
        toolbox.load_driver(flush, tools.target)
    return Toolbox(tools.target, tools.tuning, frozenset(drivers))


def describe(transfer: Transfer, device: str) -> tuple[dict[str, str], Callable[[], str]]:
    if device != "cpu":
        raise ValueError(f"target={device!r} is unknown: expected 'cpu'")
    tools, plans = default_toolbox(), transfer.plans()
    plan = max(plans, key=lambda plan: plan.nest.size)
    if plan.nest.size == 0:
        return {**plan.decisions(), "kernel": "none: there is nothing to copy"}, str
    draft, schedule = schedule_of(plan, tools)
    if draft.key.kind == MEMCPY:
        return {**plan.decisions(), "kernel": "rows: one memcpy for each", "threads": "1"}, str
    kernel, hints, flush = read_key(draft.key)
    lines = draft.key.stores == LINES
    shares = Schedule.unpack(schedule).work // Tuning.unpack(tools.tuning).thread_bytes

    def box(extents: Any) -> str:
        return f"({','.join(map(str, extents[: draft.rank]))})"

    def source() -> str:
        code = toolbox.kernel_code(kernel, hints, tools.target)
        generate_driver(code, flush, tools.target)
        return compiler.assembly(str(code), tools.target)

    return {
        **({"parts": f"{len(plans)}, of which this is the largest"} if plans[1:] else {}),
        **plan.decisions(),
        "kernel": f"{kernel.kind}: {kernel}",
        "blocking": f"pieces of {box(draft.piece)} in blocks of {box(draft.block)}",
        "stores": f"through scratch, with {flush}" if flush else "streaming, from registers" if lines else "direct",
        "threads": str(min(max(shares, 1), threads.get_num_threads())),
        "target": str(tools.target),
    }, source


class _Everything:
    """A toolbox that claims to have any code, and so lets the planner choose without compiling."""

    def __init__(self, tuning: bytes) -> None:
        self.tuning = tuning

    def __getitem__(self, key: bytes) -> bytes:
        return bytes(16)


def schedule_of(plan: Plan, tools: Toolbox) -> tuple[Draft, bytes]:
    """The planner's decisions for a plan that is not empty, and their `Schedule`, which has no code."""
    draft, _, schedule = plan_only(_Everything(tools.tuning), plan)
    return draft, schedule


def _address(handle: np.ndarray | int | None) -> int:
    return numpy_address(handle) if isinstance(handle, np.ndarray) else handle or 0
