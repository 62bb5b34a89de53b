"""Copies that write into the same lines, as the planes of a `stack` or a padded row and its edges do.

One after another, each would fetch those lines from memory again. There are two remedies.

Copies that differ only in their addresses form a group. That is planned as one copy with one more loop, which steps
through a table of the sources' offsets. So the shuffle or the transpose kernel interleaves them in registers.

Any others take turns. Each is cut into as many shares as there are turns, and a turn runs one share of every copy. To
the pool, the turns are the blocks of a single copy.
"""

from typing import cast

from restride.backends.cpu.batch import Batch, Claim, Copy, CopyGroup, Schedule
from restride.backends.cpu.draft import MAX_GROUP, TABLED
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.tuning import LINE
from restride.backends.nest import FIRST_LOOP, GEOMETRY, Loop, Nest, add_loop, count_moves
from restride.jit import externs as c
from restride.jit.arena import reserve
from restride.jit.native import NULL, address, call, local

# With fewer turns, the whole result stays in the cache anyway.
_LEAST_TURNS = 4
# Each turn visits every input, so an input's share must repay that. This keeps the time linear in their number.
_LEAST_INPUT_SHARE_BYTES = 1024
# Copies are grouped if they lie at most this far apart in the destination. Longer runs are mostly whole lines.
_GROUPED_STEP_BYTES = 2 * LINE


def start_grouping(batch: Batch) -> bool:
    """Call this before adding copies of which no two write the same element. False if memory ran out."""
    batch.group = cast(CopyGroup, reserve(batch, CopyGroup.NBYTES))
    if batch.group:
        batch.group.add, batch.group.count = address(add_to_group), 0
    return address(batch.group) != 0


def add_to_group(batch: Batch, nest: Nest) -> bool:
    """As `add_copy`, but the nest waits in the group while later ones may join it."""
    group, first, nbytes = batch.group, batch.group.first, FIRST_LOOP + nest.rank * Loop.NBYTES
    if group.count == 1:
        group.destination_step = nest.destination - first.destination
        group.coefficient_step = nest.coefficient - first.coefficient
    if (
        0 < group.count < MAX_GROUP
        and 0 < group.destination_step <= min(_GROUPED_STEP_BYTES, nest.loops[nest.rank - 1].destination - 1)
        and nest.destination == first.destination + group.count * group.destination_step
        and nest.coefficient == first.coefficient + group.count * group.coefficient_step
        and nest.table == first.table
        and c.memcmp(address(nest) + GEOMETRY, address(first) + GEOMETRY, nbytes - GEOMETRY) == 0
    ):
        group.offsets[group.count], group.count = nest.source - first.source, group.count + 1
        return True
    if not _add_group(batch):
        return False
    if count_moves(nest) < batch.tuning.specialise_elements:
        return add_copy(batch, nest)
    c.memcpy(address(first), address(nest), nbytes)
    group.offsets[0], group.count = 0, 1
    return True


def _add_group(batch: Batch) -> bool:
    group = batch.group
    if group.count > 1:
        add_loop(group.first, group.count, TABLED, group.destination_step, group.coefficient_step)
        # The offsets are part of the schedule, so this group cannot share the last one's.
        batch.planned.rank, batch.can_repeat = 0, False
    is_added = not group.count or add_copy(batch, group.first)
    group.count = 0
    return is_added


def plan_turns(batch: Batch, nbytes: int, input_count: int) -> None:
    """Call this before adding the copies that make up a result of `nbytes`, no two of which write the same element."""
    turns = nbytes // max(2 * batch.tuning.block_bytes, input_count * _LEAST_INPUT_SHARE_BYTES)
    batch.turns = turns if turns >= _LEAST_TURNS else 1


def finish_interleaving(batch: Batch) -> bool:
    """Call this after the copies have been added. False if an exception is set, or a kernel is missing."""
    return (not batch.group or _add_group(batch)) and _take_turns(batch)


def _take_turns(batch: Batch) -> bool:
    """Replace the copies by one whose blocks are the turns. False if memory ran out."""
    part = batch.first
    # A carry is emptied whenever its driver returns, which would leave lines half streamed at every turn.
    while part and not (part.schedule.workspace and part.schedule.slots):
        part = part.next
    if batch.turns == 1 or batch.count < 2 or part:
        return True
    whole = cast(Copy, reserve(batch, Copy.NBYTES + Schedule.NBYTES))
    if not whole:
        return False
    whole.next, whole.schedule = NULL, cast(Schedule, address(whole) + Copy.NBYTES)
    whole.table, whole.first_block, whole.end_block = address(batch.first), 0, batch.turns
    whole.schedule.driver, whole.schedule.work = address(_drive_turns), batch.work
    batch.first, batch.last, batch.count, batch.can_repeat = whole, whole, 1, False
    return True


def _drive_turns(whole: Copy, claim: Claim, workspace: int) -> None:
    share, turn, part = local(Claim), claim.block, cast(Copy, whole.table)
    while part:
        blocks = part.end_block - part.first_block
        share.block = part.first_block + blocks * turn // whole.end_block
        share.end_block, share.renew = part.first_block + blocks * (turn + 1) // whole.end_block, 0
        if share.block < share.end_block:
            call(part.schedule.driver, part, share, workspace)
        part = part.next
    claim.block += 1
    if claim.block == claim.end_block and claim.renew:
        call(claim.renew, claim)
