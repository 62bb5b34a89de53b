"""The collectives, as native functions.

A route is how ranks get at each other's arrays. A *staged* call works in rounds: each rank copies a chunk into its slot
of shared memory, passes a barrier, and reads the others' slots. The other two routes read the arrays where they lie: a
*single copy* through a system call, and a *window* (see `windows.py`) through a mapping. There the ranks say where
their arrays are, and end with a barrier, after which the arrays are free again.
"""

from typing import cast

from restride.collectives import calls, tuning
from restride.collectives.host.barrier import MIXED, PASSED
from restride.collectives.host.dealing import deal, window_of_deals
from restride.collectives.host.records import Job
from restride.collectives.host.rounds import (
    clip,
    count_rounds,
    fetch,
    find_operands,
    incoming,
    meet,
    outgoing,
    rank_after,
)
from restride.collectives.host.system import copy, prefetch_to_write
from restride.collectives.host.tables import INLINE_BYTES, LINE, LINE_PAIR, SINGLE_COPY, STAGED, Header
from restride.collectives.host.windows import mapped_address, window_of
from restride.jit.native import call, divide_up, round_up
from restride.jit.structs import Array


def run_job(job: Job) -> None:
    """Each rank proposes a route for its own array. If the proposals differ, all start again and stage."""
    state, is_dealt = job.state, job.call_spec.kind >= calls.ALL_TO_ALL
    job.payload = Header.NBYTES if is_dealt or job.nbytes <= INLINE_BYTES else LINE_PAIR
    job.window = window_of_deals(job) if is_dealt else window_of(state, job.source, job.nbytes)
    least = state.single_copy_bytes if job.call_spec.kind >= calls.ALL_REDUCE else state.single_copy_move_bytes
    job.header.route = SINGLE_COPY if job.nbytes >= least and not is_dealt else STAGED
    if job.window:
        job.header.route = job.window.number
    _follow_route(job)
    if job.outcome == MIXED:
        job.header.route = STAGED
        _follow_route(job)
    if job.outcome == PASSED and job.header.route == STAGED and job.nbytes > INLINE_BYTES:
        # Take the next slot's lines back from the ranks that read them, before the next call has to wait for that.
        following = outgoing(job)
        for line in range(0, min(job.nbytes, tuning.RECLAIM_BYTES), 64):
            prefetch_to_write(following + line)


def _follow_route(job: Job) -> None:
    kind, is_staged = job.call_spec.kind, job.header.route == STAGED
    if kind >= calls.ALL_TO_ALL:
        deal(job)
        return
    if not is_staged and not _share_origins(job):
        return
    if kind == calls.BARRIER:
        meet(job)
    elif kind <= calls.BROADCAST:
        _spread(job)
    elif kind == calls.REDUCE_SCATTER:
        _reduce_scatter(job)
    elif kind == calls.ALL_REDUCE and job.header.route == SINGLE_COPY:
        _all_reduce_by_reading(job)
    elif kind == calls.ALL_REDUCE and not is_staged:
        _all_reduce_in_window(job)
    elif job.header.call & calls.TWO_SHOT_BIT:
        _two_shot(job)
    else:
        _one_shot(job)
    if not is_staged and job.outcome == PASSED:
        meet(job)


def _share_origins(job: Job) -> bool:
    """Tell the other ranks where this rank's source is, and fill `job.origins` with where theirs are."""
    is_mapped = job.header.route != SINGLE_COPY
    cast(Array[int], outgoing(job))[0] = job.source - job.window.start if is_mapped else job.source
    if not meet(job):
        return False
    for rank in range(job.state.world_size):
        told = cast(Array[int], incoming(job, rank))[0]
        job.origins[rank] = mapped_address(job.state, job.window, rank, told) if is_mapped else told
    return True


def _one_shot(job: Job) -> None:
    """Each rank that wants the result reduces everything."""
    state, call_spec = job.state, job.call_spec
    is_root = state.rank == call_spec.root
    for round in range(count_rounds(job.nbytes, state.chunk_bytes)):
        start = round * state.chunk_bytes
        length = clip(job.nbytes, start, state.chunk_bytes)
        if job.header.route == STAGED:
            if call_spec.kind != calls.REDUCE or not is_root:
                copy(outgoing(job), job.source + start, length)
            if not meet(job):
                return
        if call_spec.kind == calls.REDUCE and not is_root:
            continue
        if not find_operands(job, start, 0, length):
            return
        if call_spec.kind == calls.RMS_NORM:
            _add_and_normalise(job, call_spec.add_all, state.world_size, start, length)
        else:
            call(call_spec.reduce, job.destination + start, job.operands, length)


def _two_shot(job: Job) -> None:
    """Each rank reduces one share of every chunk (the first shot), and then collects the others' (the second).

    A rank need not stage its own share, so that place in its slot carries its reduced share of the chunk before.
    One barrier then serves both shots.
    """
    state, call_spec, is_norm = job.state, job.call_spec, job.call_spec.kind == calls.RMS_NORM
    largest = (state.chunk_bytes // state.world_size) & -LINE
    share = _even_share(job, largest, job.row_bytes if is_norm and 0 < job.row_bytes <= largest else LINE)
    chunk, own = share * state.world_size, state.rank * share
    for round in range(count_rounds(job.nbytes, chunk) + 1):
        first = round * chunk
        for distance in range(1, state.world_size if job.header.route == STAGED else 0):
            theirs = rank_after(state, distance) * share
            copy(outgoing(job) + theirs, job.source + first + theirs, clip(job.nbytes, first + theirs, share))
        if not meet(job):
            return
        for turn in range(state.world_size if round else 0):
            # A norm takes the shares in order, because a very long row spans several.
            owner = turn if is_norm else rank_after(state, turn)
            start, job.operands[0] = first - chunk + owner * share, incoming(job, owner) + owner * share
            if is_norm:
                _add_and_normalise(job, call_spec.add_sum, 1, start, clip(job.nbytes, start, share))
            elif turn:
                copy(job.destination + start, job.operands[0], clip(job.nbytes, start, share))
        length = clip(job.nbytes, first + own, share)
        if not find_operands(job, first + own, own, length):
            return
        reduced = outgoing(job) + own if is_norm else job.destination + first + own
        call(call_spec.reduce, reduced, job.operands, length)
        copy(outgoing(job) + own, reduced, length)


def _even_share(job: Job, largest: int, unit: int) -> int:
    """A multiple of `unit`, up to `largest`, that leaves the last round about as long as the others."""
    rounds = count_rounds(job.nbytes, (largest - largest % unit) * job.state.world_size)
    return max(divide_up(job.nbytes, rounds * job.state.world_size * unit), 1) * unit


def _add_and_normalise(job: Job, add: int, operands: int, start: int, nbytes: int) -> None:
    """Add the operands to part of the residual. Each row that this completes is finished while it is in the cache."""
    stop, eps = start + nbytes, job.header.call >> calls.EPS_SHIFT
    while start < stop:
        row = start - start % job.row_bytes
        length = min(row + job.row_bytes, stop) - start
        call(add, job.residual + start, job.operands, length)
        start += length
        for operand in range(operands):
            job.operands[operand] += length
        if start == row + job.row_bytes:
            call(job.call_spec.normalise, job.destination + row, job.residual + row, job.weight, job.header.detail, eps)


def _all_reduce_by_reading(job: Job) -> None:
    """`_two_shot` with single copies. The barrier keeps a rank from overwriting a share that its owner still reads."""
    state = job.state
    share = _even_share(job, state.single_copy_chunk_bytes, LINE)
    for round in range(count_rounds(job.nbytes, share * state.world_size)):
        start = (round * state.world_size + state.rank) * share
        if not find_operands(job, start, 0, clip(job.nbytes, start, share)):
            return
        call(job.call_spec.reduce, job.destination + start, job.operands, clip(job.nbytes, start, share))
        if not meet(job):
            return
        for distance in range(1, state.world_size):
            owner = rank_after(state, distance)
            start = (round * state.world_size + owner) * share
            if not fetch(job, job.destination + start, owner, start, clip(job.nbytes, start, share)):
                return


def _all_reduce_in_window(job: Job) -> None:
    """Each rank reduces one share and writes it to every rank. No other rank uses that share, so none need wait."""
    state = job.state
    share = round_up(divide_up(job.nbytes, state.world_size), LINE)
    start, stop = state.rank * share, min((state.rank + 1) * share, job.nbytes)
    while start < stop:
        length = min(stop - start, tuning.WINDOW_BLOCK_BYTES)
        find_operands(job, start, 0, length)
        call(job.call_spec.reduce, job.destination + start, job.operands, length)
        for distance in range(1, state.world_size):
            copy(job.origins[rank_after(state, distance)] + start, job.destination + start, length)
        start += length


def _reduce_scatter(job: Job) -> None:
    state, is_staged = job.state, job.header.route == STAGED
    share = job.nbytes // state.world_size
    most = (state.chunk_bytes // state.world_size) & -LINE if is_staged else state.chunk_bytes
    for round in range(count_rounds(share, most)):
        start = round * most
        length = clip(share, start, most)
        if is_staged:
            for distance in range(1, state.world_size):
                peer = rank_after(state, distance)
                copy(outgoing(job) + peer * length, job.source + peer * share + start, length)
            if not meet(job):
                return
        if not find_operands(job, state.rank * share + start, state.rank * length, length):
            return
        call(job.call_spec.reduce, job.destination + start, job.operands, length)


def _spread(job: Job) -> None:
    """All-gather, or broadcast, in which only the root's source counts."""
    state, is_staged, is_gather = job.state, job.header.route == STAGED, job.call_spec.kind != calls.BROADCAST
    most = state.chunk_bytes if is_staged else job.nbytes
    for round in range(count_rounds(job.nbytes, most)):
        start = round * most
        length = clip(job.nbytes, start, most)
        if is_staged:
            if is_gather or state.rank == job.call_spec.root:
                copy(outgoing(job), job.source + start, length)
            if not meet(job):
                return
        for distance in range(state.world_size):
            rank = rank_after(state, distance)
            destination = job.destination + start + (rank * job.nbytes if is_gather else 0)
            if not is_gather and rank != job.call_spec.root:
                continue
            if is_staged or rank == state.rank:
                copy(destination, incoming(job, rank) if distance else job.source + start, length)
            elif not fetch(job, destination, rank, start, length):
                return
