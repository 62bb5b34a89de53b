"""Copies that write into the same lines, as a padded row and its edges do, take turns.

One after another, each would fetch those lines from memory again. So each is cut into as many shares as there are
turns, and a turn runs one share of every copy. To the pool, the turns are the blocks of a single copy.
"""

from typing import cast

from restride.backends.cpu.batch import Batch, Claim, Copy, Schedule
from restride.jit.arena import reserve
from restride.jit.native import NULL, address, call, local

# With fewer turns, the whole result stays in the cache anyway.
_LEAST_TURNS = 4


def plan_turns(batch: Batch, nbytes: int) -> None:
    """Call this before adding the copies that make up a result of `nbytes`, no two of which write the same element."""
    turns = nbytes // (2 * batch.tuning.block_bytes)
    batch.turns = turns if turns >= _LEAST_TURNS else 1


def take_turns(batch: Batch) -> bool:
    """After the copies have been added, replace them by one whose blocks are the turns. False if memory ran out."""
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
    batch.first, batch.last, batch.count = whole, whole, 1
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
