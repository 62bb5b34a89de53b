"""The steps that the native algorithms are made of. A step that gives False has set `active.outcome`.

A rank fills its slot for barrier n + 1 only after passing barrier n, when every rank has finished with the slots of
barrier n - 1. So two slots for each rank suffice, and a staged call needs no closing barrier.
"""

from restride.collectives.host.barrier import PASSED, RAISED, copy
from restride.collectives.host.single_copy import read_rank
from restride.collectives.host.structs import LINE, SINGLE_COPY, STAGED, ActiveCall, ChannelState
from restride.jit.native import call, round_up


def outgoing(active: ActiveCall) -> int:
    """Where to stage for the next barrier."""
    state = active.state
    return (
        state.slots + state.rank * state.sender_stride + ((state.step + 1) & 1) * state.parity_stride + active.payload
    )


def incoming(active: ActiveCall, sender: int) -> int:
    """What `sender` staged for the last barrier."""
    state = active.state
    return state.slots + sender * state.sender_stride + (state.step & 1) * state.parity_stride + active.payload


def pass_barrier(active: ActiveCall) -> bool:
    """Wait at the barrier. Only the first barrier of a call may be postponed."""
    active.outcome, active.may_postpone = (
        call(active.state.barrier, active.state, active.header, active.may_postpone),
        False,
    )
    return active.outcome == PASSED


def rank_after(state: ChannelState, distance: int) -> int:
    """Each rank takes the others in this order, so that they do not all read from one core at once."""
    rank = state.rank + distance
    return rank if rank < state.world_size else rank - state.world_size


def clip(total: int, start: int, most: int) -> int:
    """The length of the part of `total` bytes that begins at `start`."""
    return max(min(total - start, most), 0)


def count_rounds(total: int, most: int) -> int:
    """An empty call has one round, in which the ranks compare calls."""
    return 1 if total <= most else (total + most - 1) // most


def read(active: ActiveCall, destination: int, rank: int, source: int, nbytes: int) -> bool:
    if not read_rank(active.state, rank, destination, source, nbytes):
        active.outcome = RAISED
    return active.outcome == PASSED


def fetch(active: ActiveCall, destination: int, rank: int, offset: int, nbytes: int) -> bool:
    """Copy from another rank's source, in a call that is not staged."""
    if active.header.route == SINGLE_COPY:
        return read(active, destination, rank, active.origins[rank] + offset, nbytes)
    copy(destination, active.origins[rank] + offset, nbytes)
    return True


def find_operands(active: ActiveCall, offset: int, staged_at: int, nbytes: int) -> bool:
    """Point `active.operands` at one part of every rank's source. A staged part is at `staged_at` in the slots."""
    state, free = active.state, active.state.scratch
    for rank in range(state.world_size):
        if rank == state.rank:
            active.operands[rank] = active.source + offset
        elif active.header.route == STAGED:
            active.operands[rank] = incoming(active, rank) + staged_at
        elif active.header.route == SINGLE_COPY:
            active.operands[rank] = free
            if not fetch(active, free, rank, offset, nbytes):
                return False
            free += round_up(nbytes, LINE)
        else:
            active.operands[rank] = active.origins[rank] + offset
    return True
