"""The CPU's side of `restride.backends.protocol`, and the ways from Python into the native planner."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu import threads, toolbox
from restride.backends.cpu.batch import Batch, Copy, Schedule, open_batch
from restride.backends.cpu.copy_driver import generate_driver
from restride.backends.cpu.draft import LINES, MEMCPY, Draft, Tools
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.kernels.stores import Hints
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.pool import run_batch
from restride.backends.cpu.toolbox import Toolbox, host_toolbox, read_key
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import FIRST_LOOP, Loop, Nest, pack_nest
from restride.backends.protocol import PreparedCopy
from restride.caches import cached
from restride.jit import compiler
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep, reserve
from restride.jit.builtin import load_native_builtin
from restride.jit.externs import Object
from restride.jit.native import address, local
from restride.jit.structs import Array
from restride.plan.plan import Plan, Transfer

# All builtins share one planner and one pool.
SHARED_FUNCTIONS = add_copy, run_batch
_SCHEDULE_START = Draft.NBYTES + Copy.NBYTES


class _UnscheduledPlans(NamedTuple):
    """Scheduling is left to the launch, where it takes less time than looking it up would."""

    plans: list[Plan]
    toolbox: Toolbox


@cached
def default_toolbox() -> Toolbox:
    return host_toolbox()


def prepare(transfer: Transfer, device: str, available: Toolbox | None) -> _UnscheduledPlans:
    plans = [plan for plan in transfer.plans() if plan.nest.size]
    return _UnscheduledPlans(plans, default_toolbox() if available is None else available)


def launch(copies: Sequence[PreparedCopy], device: str) -> None:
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

    def __getitem__(self, key: bytes) -> bytearray:
        return bytearray(Tools.pack(driver=1))


def schedule_of(plan: Plan, tools: Toolbox) -> tuple[Draft, bytes]:
    """The planner's decisions for a plan that is not empty, and their `Schedule`, which has no code."""
    draft, _, schedule = plan_only(_Everything(tools.tuning), plan)
    return draft, schedule


def _address(handle: np.ndarray | int | None) -> int:
    return numpy_address(handle) if isinstance(handle, np.ndarray) else handle or 0


@cached
def load_builtin(function: Callable[..., Object], *optimised: Callable[..., int]) -> Callable[..., Any]:
    """Compile a native `function(self, arguments, count)`."""
    return load_native_builtin(function, shared=SHARED_FUNCTIONS, optimised=optimised)


def launch_nests(_: Object, arguments: Array[int], count: int) -> Object:
    """`launch_nests(toolbox, nests)`, with the bytes of `Nest`s that each end after their last loop. Gives True."""
    batch, nest = local(Batch), local(Nest)
    going = open_batch(batch, arguments[0])
    batch.may_defer = True
    position = c.PyBytes_AsString(arguments[1])
    end = position + c.PyBytes_Size(arguments[1])
    while going and position < end:
        nbytes = FIRST_LOOP + cast(Nest, position).rank * Loop.NBYTES
        c.memcpy(address(nest), position, nbytes)
        going, position = add_copy(batch, nest), position + nbytes
    return close_arena(batch, c.TRUE if going and run_batch(batch, 0, True) else 0)


def plan_only(toolbox: object, plan: Plan) -> tuple[Draft, bytes, bytes]:
    """Plan a copy from address 0 to address 0, and do not run it. Gives its draft, its `Copy` and its `Schedule`.

    If edges are peeled, these describe only the body.
    """
    packed = load_builtin(plan_nest)(toolbox, pack_nest(plan, 0, 0, 0))
    return Draft.unpack(packed), packed[Draft.NBYTES : _SCHEDULE_START], packed[_SCHEDULE_START:]


def plan_nest(_: Object, arguments: Array[int], count: int) -> Object:
    """`plan_nest(toolbox, nest)` gives the bytes of a `Draft`, a `Copy` and a `Schedule`, one after another."""
    batch, nest = local(Batch), local(Nest)
    c.memcpy(address(nest), c.PyBytes_AsString(arguments[1]), c.PyBytes_Size(arguments[1]))
    if not (open_batch(batch, arguments[0]) and add_copy(batch, nest)):
        return close_arena(batch, 0)
    schedule = batch.last.schedule
    packed = reserve(batch, _SCHEDULE_START + schedule.nbytes)
    if not packed:
        return close_arena(batch, 0)
    c.memcpy(packed, address(batch.draft), Draft.NBYTES)
    c.memcpy(packed + Draft.NBYTES, address(batch.last), Copy.NBYTES)
    c.memcpy(packed + _SCHEDULE_START, address(schedule), schedule.nbytes)
    return close_arena(batch, keep(batch, c.PyBytes_FromStringAndSize(packed, _SCHEDULE_START + schedule.nbytes)))
