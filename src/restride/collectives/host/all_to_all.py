"""All-to-all, gather and scatter, as native functions: each rank has a piece of any size for each rank.

A slot starts with the sizes that its rank sends and expects. Every rank checks all of them, so all refuse a mismatch,
and all know how many rounds there are. A piece in a window, or a large dense one, is read where it lies. The others are
staged, a share of the slot at a time.
"""

from typing import cast

from restride.collectives.host.barrier import PASSED, RAISED, call_python, copy
from restride.collectives.host.rounds import clip, count_rounds, incoming, outgoing, pass_barrier, rank_after, read
from restride.collectives.host.structs import LINE, STAGED, ActiveCall, PeerTransfer, SlotHeader, Window
from restride.collectives.host.windows import mapped_address, window_of
from restride.jit.native import NULL, round_up
from restride.jit.structs import Array

# In a slot's table, in place of the source of a piece that is staged.
_IN_SLOT = -1


def window_of_pieces(active: ActiveCall) -> Window:
    """The window that holds every piece that this rank sends, or NULL."""
    low, high = 1 << 62, 0
    for rank in range(active.state.world_size):
        piece = active.transfers[rank]
        if piece.sent:
            low, high = min(low, piece.source), max(high, piece.source + piece.sent)
    return window_of(active.state, low, high - low) if high else NULL


def all_to_all(active: ActiveCall) -> None:
    state = active.state
    first_share = round_up(SlotHeader.NBYTES + state.world_size * PeerTransfer.NBYTES, LINE) - SlotHeader.NBYTES
    share = ((state.chunk_bytes - first_share) // max(state.world_size - 1, 1)) & -LINE
    round, rounds, is_read_in_place = 0, 1, False
    while round < rounds:
        start = round * share
        for distance in range(1, state.world_size):
            peer = rank_after(state, distance)
            place, length = (
                outgoing(active) + first_share + (distance - 1) * share,
                clip(active.transfers[peer].sent, start, share),
            )
            if _origin(active, peer) == _IN_SLOT and not _pack(active, place, peer, start, length):
                return
        if round == 0:
            _publish_sizes(active)
        if not pass_barrier(active):
            return
        if round == 0:
            longest = 0
            for sender in range(state.world_size):
                for receiver in range(state.world_size):
                    piece, expected = (
                        _published(active, sender, receiver),
                        _published(active, receiver, sender).expected,
                    )
                    if piece.sent != expected:
                        call_python(
                            state.refuse_sizes,
                            sender,
                            receiver,
                            piece.sent // active.itemsize,
                            expected // active.itemsize,
                        )
                        active.outcome = RAISED
                        return
                    if sender != receiver and piece.source == _IN_SLOT:
                        longest = max(longest, piece.sent)
                    elif sender != receiver:
                        is_read_in_place = True
                active.origins[sender] = _published(active, sender, state.rank).source
            rounds = count_rounds(longest, share)
            if not _take_unstaged(active):
                return
        for distance in range(1, state.world_size):
            peer = rank_after(state, distance)
            place = incoming(active, peer) + first_share + (state.world_size - distance - 1) * share
            length = clip(active.transfers[peer].expected, start, share)
            if active.origins[peer] == _IN_SLOT and not _unpack(active, place, peer, start, length):
                return
        round += 1
    if is_read_in_place:
        pass_barrier(active)


def _origin(active: ActiveCall, peer: int) -> int:
    """What a peer is told of its piece: its offset in the window, its address, or that it is staged."""
    piece = active.transfers[peer]
    if piece.sent and active.header.route != STAGED:
        return piece.source - active.window.start
    return piece.source if piece.source and piece.sent >= active.state.single_copy_move_bytes else _IN_SLOT


def _publish_sizes(active: ActiveCall) -> None:
    table = cast(Array[PeerTransfer], outgoing(active))
    for rank in range(active.state.world_size):
        table[rank].source = _origin(active, rank)
        table[rank].sent, table[rank].expected = active.transfers[rank].sent, active.transfers[rank].expected


def _published(active: ActiveCall, sender: int, about: int) -> PeerTransfer:
    """What rank `sender` published of its exchange with rank `about`."""
    return cast(Array[PeerTransfer], incoming(active, sender))[about]


def _take_unstaged(active: ActiveCall) -> bool:
    """Copy the pieces that pass through no slot: this rank's own, and those that it reads from a peer's array."""
    state = active.state
    for distance in range(state.world_size):
        peer = rank_after(state, distance)
        piece, origin = active.transfers[peer], active.origins[peer]
        if distance == 0 and piece.source:
            _unpack(active, piece.source, peer, 0, piece.expected)
        elif distance and origin == _IN_SLOT:
            continue
        elif distance and active.header.route != STAGED:
            _unpack(active, mapped_address(state, active.window, peer, origin), peer, 0, piece.expected)
        else:
            # A strided destination is filled from scratch, a chunk at a time.
            start, most = 0, piece.expected if piece.destination else state.chunk_bytes
            while start < piece.expected and active.outcome == PASSED:
                place, length = (
                    piece.destination if piece.destination else state.scratch,
                    min(piece.expected - start, most),
                )
                if (
                    read(active, place, peer, origin + start, length)
                    if distance
                    else _pack(active, place, peer, start, length)
                ):
                    _unpack(active, place, peer, start, length)
                start += length
        if active.outcome != PASSED:
            return False
    return True


def _pack(active: ActiveCall, place: int, peer: int, start: int, nbytes: int) -> bool:
    if active.transfers[peer].source:
        copy(place, active.transfers[peer].source + start, nbytes)
    elif nbytes and not call_python(active.state.move, 2 * peer, place, start, nbytes):
        active.outcome = RAISED
    return active.outcome != RAISED


def _unpack(active: ActiveCall, place: int, peer: int, start: int, nbytes: int) -> bool:
    if active.transfers[peer].destination:
        copy(active.transfers[peer].destination + start, place, nbytes)
    elif nbytes and not call_python(active.state.move, 2 * peer + 1, place, start, nbytes):
        active.outcome = RAISED
    return active.outcome != RAISED
