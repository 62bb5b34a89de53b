"""An ordinary copy between an array and a thread's scratch, planned once and run by another driver for each tile."""

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu.batch import Claim, Copy, Schedule
from restride.backends.cpu.launch import plan_only
from restride.backends.cpu.toolbox import Toolbox
from restride.backends.cpu.tuning import Tuning
from restride.caches import cached
from restride.jit.code import VOID, Value, integers
from restride.jit.native import pointer
from restride.jit.target import Target
from restride.plan.plan import Plan

# Shorter runs are streamed only if they are whole lines: a line that two tiles share goes to memory in parts.
STREAMED_RUN_BYTES = 1024
_NEVER = 1 << 60


def plan_staging(plan: Plan, target: Target, tuning: bytes, is_large: bool, is_result: bool) -> np.ndarray:
    """The words of a `Copy` and then of its `Schedule`. `is_large` describes the whole array, not the tile."""
    _, copy, schedule = plan_only(_staging_toolbox(target, tuning, is_large, is_result), plan)
    return np.frombuffer(copy + schedule, np.int64).copy()


def workspace_of(staging: np.ndarray) -> int:
    return Schedule(numpy_address(staging) + Copy.NBYTES).workspace


def run_copy(model: Value, source: Value, destination: Value, workspace: Value) -> None:
    """Generate a call of the copy from `plan_staging` at `model`. Its addresses are offsets from these two."""
    code = model.code
    copy, claim, planned = code.buffer(Copy.NBYTES), code.buffer(Claim.NBYTES), Copy.load(model)
    copy.store(model.load(integers(1, Copy.NBYTES)))
    Copy.place(copy, "schedule").store(model + Copy.NBYTES)
    Copy.place(copy, "source").store(source + planned.source)
    Copy.place(copy, "destination").store(destination + planned.destination)
    claim.store(code.constant(integers(1, Claim.NBYTES), 0))
    Claim.place(claim, "end_block").store(planned.end_block)
    code.call(pointer(Schedule.load(model + Copy.NBYTES).driver), VOID, copy, claim, workspace)


@cached
def _staging_toolbox(target: Target, tuning: bytes, is_large: bool, is_result: bool) -> Toolbox:
    """A toolbox whose schedules suit any addresses: it neither peels edges nor streams from registers."""
    tuned = {name: getattr(Tuning.unpack(tuning), name) for name in Tuning.FIELDS}
    tuned |= {"peeled_bytes": _NEVER, "line_tiles": 0, "line_run_bytes": _NEVER}
    # The planner sees one tile, but whether to stream and how far to prefetch depends on the whole array.
    tuned["stream_bytes"] = 0 if is_large and is_result else _NEVER
    tuned["far_bytes"] = 0 if is_large and not is_result else _NEVER
    return Toolbox(target, Tuning.pack(**tuned))
