"""The builtin that runs schedules made in Python on the pool's threads."""

from typing import cast

from restride.backends.cpu.batch import Batch, Schedule, append_scheduled, open_batch
from restride.backends.cpu.pool import run_batch
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.externs import Object
from restride.jit.native import local
from restride.jit.structs import WORD, Array


def launch_schedules(_: Object, arguments: Array[int], count: int) -> Object:
    """`launch_schedules(toolbox, words)`, with the addresses of a `Schedule` and of its table for each copy."""
    batch, words = local(Batch), cast(Array[int], c.PyBytes_AsString(arguments[1]))
    if not open_batch(batch, arguments[0]):
        return close_arena(batch, 0)
    for position in range(0, c.PyBytes_Size(arguments[1]) // WORD, 2):
        copy = append_scheduled(batch, cast(Schedule, words[position]))
        if not copy:
            return close_arena(batch, 0)
        copy.table = words[position + 1]
    return close_arena(batch, c.TRUE if run_batch(batch, 0, True) else 0)
