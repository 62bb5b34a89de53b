"""The ways into the native planner and the threads, from native code and from Python."""

from collections.abc import Callable
from typing import Any, cast

from restride.backends.cpu.batch import Batch, open_batch
from restride.backends.cpu.draft import Draft
from restride.backends.cpu.peeling import add_copy
from restride.backends.cpu.pool import run_batch
from restride.backends.cpu.records import Copy
from restride.backends.nest import FIRST_LOOP, Loop, Nest, pack_nest
from restride.caches import cached
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep, reserve
from restride.jit.builtin import load_native_builtin
from restride.jit.externs import Object
from restride.jit.native import address, local
from restride.jit.structs import Array
from restride.plan.plan import Plan

_SCHEDULE_START = Draft.NBYTES + Copy.NBYTES


@cached
def load_builtin(function: Callable[..., Object], *optimised: Callable[..., int]) -> Callable[..., Any]:
    """Compile a native `function(self, arguments, count)`. All of them share one planner and one pool."""
    return load_native_builtin(function, shared=(add_copy, run_batch), optimised=optimised)


def launch_nests(_: Object, arguments: Array[int], count: int) -> Object:
    """`launch_nests(toolbox, nests)`, with the bytes of `Nest`s that each end after their last loop. Gives True."""
    batch, nest = local(Batch), local(Nest)
    going = open_batch(batch, arguments[0])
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
