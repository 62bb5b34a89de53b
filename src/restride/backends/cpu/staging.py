"""An ordinary copy between an array and a thread's scratch, planned once and run by another driver for each tile."""

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu.batch import Batch, open_batch
from restride.backends.cpu.entry import load_builtin
from restride.backends.cpu.peeling import add_copy
from restride.backends.cpu.records import Claim, Copy, Schedule
from restride.backends.cpu.toolbox import Toolbox
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import Nest, pack_nest
from restride.caches import cached
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep, reserve
from restride.jit.code import VOID, Value, integers
from restride.jit.externs import Object
from restride.jit.native import address, local, pointer
from restride.jit.structs import Array
from restride.jit.target import Target
from restride.plan.plan import Plan

# Shorter runs are streamed only if they are whole lines: a line that two tiles share goes to memory in parts.
STREAMED_RUN_BYTES = 1024
_NEVER = 1 << 60


def plan_staging(plan: Plan, target: Target, tuning: bytes, is_large: bool, is_result: bool) -> np.ndarray:
    """The words of a `Copy` and then of its `Schedule`. `is_large` is said of the whole array."""
    tools = _staging_toolbox(target, tuning, is_large, is_result)
    return np.frombuffer(load_builtin(plan_copy)(tools, pack_nest(plan, 0, 0, 0)), np.int64).copy()


def workspace_of(staging: np.ndarray) -> int:
    return Schedule(numpy_address(staging) + Copy.NBYTES).workspace


def run_copy(model: Value, source: Value, destination: Value, workspace: Value) -> None:
    """`model` was planned between address 0 and address 0, and its schedule follows it."""
    code = model.code
    copy, claim, planned = code.buffer(Copy.NBYTES), code.buffer(Claim.NBYTES), Copy.load(model)
    copy.store(model.load(integers(1, Copy.NBYTES)))
    Copy.place(copy, "schedule").store(model + Copy.NBYTES)
    Copy.place(copy, "source").store(source + planned.source)
    Copy.place(copy, "destination").store(destination + planned.destination)
    claim.store(code.constant(integers(1, Claim.NBYTES), 0))
    Claim.place(claim, "end_block").store(planned.end_block)
    code.call(pointer(Schedule.load(model + Copy.NBYTES).driver), VOID, copy, claim, workspace)


def plan_copy(_: Object, arguments: Array[int], count: int) -> Object:
    """`plan_copy(toolbox, nest)` gives the bytes of a `Copy` and then of its `Schedule`. The toolbox must not peel."""
    batch, nest = local(Batch), local(Nest)
    c.memcpy(address(nest), c.PyBytes_AsString(arguments[1]), c.PyBytes_Size(arguments[1]))
    if not (open_batch(batch, arguments[0]) and add_copy(batch, nest)):
        return close_arena(batch, 0)
    schedule = batch.last.schedule
    both = reserve(batch, Copy.NBYTES + schedule.nbytes)
    if not both:
        return close_arena(batch, 0)
    c.memcpy(both, address(batch.last), Copy.NBYTES)
    c.memcpy(both + Copy.NBYTES, address(schedule), schedule.nbytes)
    return close_arena(batch, keep(batch, c.PyBytes_FromStringAndSize(both, Copy.NBYTES + schedule.nbytes)))


@cached
def _staging_toolbox(target: Target, tuning: bytes, is_large: bool, is_result: bool) -> Toolbox:
    """Its schedules suit any addresses: it neither peels edges nor streams from registers."""
    tuned = {name: getattr(Tuning.unpack(tuning), name) for name in Tuning.FIELDS}
    tuned |= {"peeled_bytes": _NEVER, "line_tiles": 0, "line_run_bytes": _NEVER}
    # The planner sees one tile, but whether to stream and how far to prefetch depends on the whole array.
    tuned["stream_bytes"] = 0 if is_large and is_result else _NEVER
    tuned["far_bytes"] = 0 if is_large and not is_result else _NEVER
    return Toolbox(target, Tuning.pack(**tuned))
