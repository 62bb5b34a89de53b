"""All-to-all, gather and scatter, as native functions: each rank has a piece of any size for each rank.

A slot starts with the sizes that its rank sends and expects. Every rank checks all of them, so all refuse a mismatch,
and all know how many rounds there are. A piece in a window, or a large dense one, is read where it lies. The others are
staged, a share of the slot at a time.
"""

from typing import cast

from restride.collectives.host.barrier import PASSED, RAISED
from restride.collectives.host.records import Deal, Job, Window
from restride.collectives.host.rounds import clip, count_rounds, incoming, meet, outgoing, rank_after, read
from restride.collectives.host.system import call_python, copy
from restride.collectives.host.tables import LINE, STAGED, Header
from restride.collectives.host.windows import mapped_address, window_of
from restride.jit.native import NULL, round_up
from restride.jit.structs import Array

# In a slot's table, in place of the source of a piece that is staged.
_IN_SLOT = -1


def window_of_deals(job: Job) -> Window:
    """The window that holds every piece that this rank sends, or NULL."""
    low, high = 1 << 62, 0
    for rank in range(job.state.world_size):
        piece = job.deals[rank]
        if piece.sent:
            low, high = min(low, piece.source), max(high, piece.source + piece.sent)
    return window_of(job.state, low, high - low) if high else NULL


def deal(job: Job) -> None:
    state = job.state
    first_share = round_up(Header.NBYTES + state.world_size * Deal.NBYTES, LINE) - Header.NBYTES
    share = ((state.chunk_bytes - first_share) // max(state.world_size - 1, 1)) & -LINE
    round, rounds, is_read_in_place = 0, 1, False
    while round < rounds:
        start = round * share
        for distance in range(1, state.world_size):
            peer = rank_after(state, distance)
            place, length = (
                outgoing(job) + first_share + (distance - 1) * share,
                clip(job.deals[peer].sent, start, share),
            )
            if _origin(job, peer) == _IN_SLOT and not _pack(job, place, peer, start, length):
                return
        if round == 0:
            _publish_sizes(job)
        if not meet(job):
            return
        if round == 0:
            longest = 0
            for sender in range(state.world_size):
                for receiver in range(state.world_size):
                    piece, expected = _told(job, sender, receiver), _told(job, receiver, sender).expected
                    if piece.sent != expected:
                        call_python(
                            state.refuse_sizes, sender, receiver, piece.sent // job.itemsize, expected // job.itemsize
                        )
                        job.outcome = RAISED
                        return
                    if sender != receiver and piece.source == _IN_SLOT:
                        longest = max(longest, piece.sent)
                    elif sender != receiver:
                        is_read_in_place = True
                job.origins[sender] = _told(job, sender, state.rank).source
            rounds = count_rounds(longest, share)
            if not _take_unstaged(job):
                return
        for distance in range(1, state.world_size):
            peer = rank_after(state, distance)
            place = incoming(job, peer) + first_share + (state.world_size - distance - 1) * share
            length = clip(job.deals[peer].expected, start, share)
            if job.origins[peer] == _IN_SLOT and not _unpack(job, place, peer, start, length):
                return
        round += 1
    if is_read_in_place:
        meet(job)


def _origin(job: Job, peer: int) -> int:
    """What a peer is told of its piece: its offset in the window, its address, or that it is staged."""
    piece = job.deals[peer]
    if piece.sent and job.header.route != STAGED:
        return piece.source - job.window.start
    return piece.source if piece.source and piece.sent >= job.state.single_copy_move_bytes else _IN_SLOT


def _publish_sizes(job: Job) -> None:
    table = cast(Array[Deal], outgoing(job))
    for rank in range(job.state.world_size):
        table[rank].source = _origin(job, rank)
        table[rank].sent, table[rank].expected = job.deals[rank].sent, job.deals[rank].expected


def _told(job: Job, emitter: int, about: int) -> Deal:
    """What rank `emitter` published of its exchange with rank `about`."""
    return cast(Array[Deal], incoming(job, emitter))[about]


def _take_unstaged(job: Job) -> bool:
    """Copy the pieces that pass through no slot: this rank's own, and those that it reads from a peer's array."""
    state = job.state
    for distance in range(state.world_size):
        peer = rank_after(state, distance)
        piece, origin = job.deals[peer], job.origins[peer]
        if distance == 0 and piece.source:
            _unpack(job, piece.source, peer, 0, piece.expected)
        elif distance and origin == _IN_SLOT:
            continue
        elif distance and job.header.route != STAGED:
            _unpack(job, mapped_address(state, job.window, peer, origin), peer, 0, piece.expected)
        else:
            # A strided destination is filled from scratch, a chunk at a time.
            start, most = 0, piece.expected if piece.destination else state.chunk_bytes
            while start < piece.expected and job.outcome == PASSED:
                place, length = (
                    piece.destination if piece.destination else state.scratch,
                    min(piece.expected - start, most),
                )
                if (
                    read(job, place, peer, origin + start, length)
                    if distance
                    else _pack(job, place, peer, start, length)
                ):
                    _unpack(job, place, peer, start, length)
                start += length
        if job.outcome != PASSED:
            return False
    return True


def _pack(job: Job, place: int, peer: int, start: int, nbytes: int) -> bool:
    if job.deals[peer].source:
        copy(place, job.deals[peer].source + start, nbytes)
    elif nbytes and not call_python(job.state.move, 2 * peer, place, start, nbytes):
        job.outcome = RAISED
    return job.outcome != RAISED


def _unpack(job: Job, place: int, peer: int, start: int, nbytes: int) -> bool:
    if job.deals[peer].destination:
        copy(job.deals[peer].destination + start, place, nbytes)
    elif nbytes and not call_python(job.state.move, 2 * peer + 1, place, start, nbytes):
        job.outcome = RAISED
    return job.outcome != RAISED
