"""The steps that the native algorithms are made of. A step that gives False has set `job.outcome`.

A rank fills its slot for barrier n + 1 only after passing barrier n, when every rank has finished with the slots of
barrier n - 1. So two slots for each rank suffice, and a staged call needs no closing barrier.
"""

from restride.collectives.host.barrier import PASSED, RAISED
from restride.collectives.host.records import Job, State
from restride.collectives.host.single_copy import read_rank
from restride.collectives.host.system import copy
from restride.collectives.host.tables import LINE, SINGLE_COPY, STAGED
from restride.jit.native import call, round_up


def outgoing(job: Job) -> int:
    """Where to stage for the next barrier."""
    state = job.state
    return state.slots + state.rank * state.emitter_stride + ((state.step + 1) & 1) * state.parity_stride + job.payload


def incoming(job: Job, emitter: int) -> int:
    """What `emitter` staged for the last barrier."""
    state = job.state
    return state.slots + emitter * state.emitter_stride + (state.step & 1) * state.parity_stride + job.payload


def meet(job: Job) -> bool:
    """Wait at the barrier. Only the first barrier of a call may be postponed."""
    job.outcome, job.may_postpone = call(job.state.barrier, job.state, job.header, job.may_postpone), False
    return job.outcome == PASSED


def rank_after(state: State, distance: int) -> int:
    """Each rank takes the others in this order, so that they do not all queue at one cache."""
    rank = state.rank + distance
    return rank if rank < state.world_size else rank - state.world_size


def clip(total: int, start: int, most: int) -> int:
    """The length of the part of `total` bytes that begins at `start`."""
    return max(min(total - start, most), 0)


def count_rounds(total: int, most: int) -> int:
    """An empty call has one round, in which the ranks compare calls."""
    return 1 if total <= most else (total + most - 1) // most


def read(job: Job, destination: int, rank: int, source: int, nbytes: int) -> bool:
    if not read_rank(job.state, rank, destination, source, nbytes):
        job.outcome = RAISED
    return job.outcome == PASSED


def fetch(job: Job, destination: int, rank: int, offset: int, nbytes: int) -> bool:
    """Copy from another rank's source, in a call that is not staged."""
    if job.header.route == SINGLE_COPY:
        return read(job, destination, rank, job.origins[rank] + offset, nbytes)
    copy(destination, job.origins[rank] + offset, nbytes)
    return True


def find_operands(job: Job, offset: int, staged_at: int, nbytes: int) -> bool:
    """Point `job.operands` at one part of every rank's source. If it is staged, it is at `staged_at` in the slots."""
    state, free = job.state, job.state.scratch
    for rank in range(state.world_size):
        if rank == state.rank:
            job.operands[rank] = job.source + offset
        elif job.header.route == STAGED:
            job.operands[rank] = incoming(job, rank) + staged_at
        elif job.header.route == SINGLE_COPY:
            job.operands[rank] = free
            if not fetch(job, free, rank, offset, nbytes):
                return False
            free += round_up(nbytes, LINE)
        else:
            job.operands[rank] = job.origins[rank] + offset
    return True
