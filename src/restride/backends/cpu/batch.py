"""A batch: the copies of one launch, as they are planned."""

from typing import Annotated, cast

from restride.backends.cpu.draft import Draft
from restride.backends.cpu.indexing import Indexing
from restride.backends.cpu.records import Copy, Schedule
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import FIRST_LOOP, GEOMETRY, Loop, Nest, measure
from restride.jit import externs as c
from restride.jit.arena import Arena, clear_arena, keep, reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address, divide_up, python_object
from restride.jit.structs import Inline

_TUNING = python_object("tuning", "tuning")


class Batch(Arena):
    toolbox: Object
    tuning: Tuning
    # Null without an index. With one, each copy describes a single item, and is repeated for every entry.
    indexing: Indexing
    first: Copy
    last: Copy
    count: int
    # Into how many shares each copy is cut: see `turns.py`.
    turns: int
    # The bytes that all copies move, and the largest workspace that one needs.
    work: int
    workspace: int
    # The nest that the last schedule was made for, and the decisions that went into it.
    planned: Annotated[Nest, Inline()]
    draft: Annotated[Draft, Inline()]


def clear_batch(batch: Batch) -> None:
    clear_arena(batch)
    batch.first, batch.last, batch.indexing, batch.turns = NULL, NULL, NULL, 1
    batch.count = batch.work = batch.workspace = 0


def open_batch(batch: Batch, toolbox: Object) -> bool:
    clear_batch(batch)
    c.Py_IncRef(toolbox)
    batch.toolbox = keep(batch, toolbox)
    packed = keep(batch, c.PyObject_GetAttr(toolbox, _TUNING)) if toolbox else 0
    if packed:
        batch.tuning = cast(Tuning, c.PyBytes_AsString(packed))
    return packed != 0


def earlier_schedule(batch: Batch, nest: Nest) -> Schedule:
    """The last copy's schedule if `nest` differs from it only in addresses, as a `stack`'s inputs do. Else null."""
    nbytes = FIRST_LOOP - GEOMETRY + nest.rank * Loop.NBYTES
    planned, given = address(batch.planned) + GEOMETRY, address(nest) + GEOMETRY
    if batch.last and not batch.last.schedule.streams_lines and c.memcmp(planned, given, nbytes) == 0:
        return batch.last.schedule
    c.memcpy(planned, given, nbytes)
    return cast(Schedule, 0)


def append(batch: Batch, nest: Nest, schedule: Schedule) -> bool:
    copy = append_scheduled(batch, schedule)
    if not copy:
        return False
    measure(nest, copy.read, copy.written)
    copy.source, copy.destination = nest.source, nest.destination
    copy.coefficient, copy.table = nest.coefficient, nest.table
    return True


def append_scheduled(batch: Batch, schedule: Schedule) -> Copy:
    """Add a copy that has a schedule already. The caller fills in the addresses that the schedule's driver reads."""
    copy = cast(Copy, reserve(batch, Copy.NBYTES))
    if not copy:
        return NULL
    copy.next, copy.schedule = NULL, schedule
    if batch.last:
        copy.first_block, batch.last.next = batch.last.end_block, copy
    else:
        copy.first_block, batch.first = 0, copy
    chunks = divide_up(batch.indexing.count, schedule.chunk) if batch.indexing else 1
    copy.indexing, copy.end_block = batch.indexing, copy.first_block + chunks * schedule.block_count
    batch.last, batch.count = copy, batch.count + 1
    batch.work, batch.workspace = batch.work + schedule.work, max(batch.workspace, schedule.workspace)
    return copy
