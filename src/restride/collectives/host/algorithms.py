"""The collectives, as native functions.

A route is how ranks get at each other's arrays. A *staged* call works in rounds: each rank copies a chunk into its slot
of shared memory, passes a barrier, and reads the others' slots. The other two routes read the arrays where they lie: a
*single copy* through a system call, and a *window* (see `windows.py`) through a mapping. There the ranks first
exchange their arrays' addresses, and end with a barrier, so that none changes its array while another still reads it.
"""

from typing import cast

from restride.backends.cpu.batch import Batch, clear_batch
from restride.collectives import signature, tuning
from restride.collectives.host.all_to_all import all_to_all, window_of_pieces
from restride.collectives.host.barrier import MIXED, PASSED, RAISED, PyDict_GetItem, copy, prefetch_to_write
from restride.collectives.host.dense import dense_bytes, has_shape, is_same_dtype, overlap
from restride.collectives.host.norm import add_and_normalise, finish_quantizing, publish_norm, take_norm
from restride.collectives.host.rounds import (
    clip,
    count_rounds,
    fetch,
    find_operands,
    incoming,
    outgoing,
    pass_barrier,
    rank_after,
)
from restride.collectives.host.structs import (
    BROKEN,
    IDLE,
    INLINE_BYTES,
    LINE,
    LINE_PAIR,
    RUNNING,
    SINGLE_COPY,
    STAGED,
    ActiveCall,
    CallSpec,
    ChannelState,
    PeerTransfer,
    SlotHeader,
)
from restride.collectives.host.windows import mapped_address, window_of
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.externs import Object
from restride.jit.native import NULL, address, call, divide_up, local, round_up
from restride.jit.structs import Array
from restride.runtime.native.arrays import DType, NumPyArray, Strided, allocate, mark_written, read, type_of
from restride.runtime.native.numpy_allocator import NDARRAY


def _run_collective(active: ActiveCall) -> None:
    """Each rank proposes a route for its own array. If the proposals differ, all start again and stage."""
    state, is_all_to_all = active.state, active.call_spec.kind >= signature.ALL_TO_ALL
    active.payload = SlotHeader.NBYTES if is_all_to_all or active.nbytes <= INLINE_BYTES else LINE_PAIR
    active.window = window_of_pieces(active) if is_all_to_all else window_of(state, active.source, active.nbytes)
    least = state.single_copy_bytes if active.call_spec.kind >= signature.ALL_REDUCE else state.single_copy_move_bytes
    active.header.route = SINGLE_COPY if active.nbytes >= least and not is_all_to_all else STAGED
    if active.window:
        active.header.route = active.window.number
    _follow_route(active)
    if active.outcome == MIXED:
        active.header.route = STAGED
        _follow_route(active)
    if active.outcome == PASSED and active.call_spec.encode:
        finish_quantizing(active)
    if active.outcome == PASSED and active.header.route == STAGED and active.nbytes > INLINE_BYTES:
        # Other cores still cache the next slot. Invalidate their copies now, so that the next call does not stall.
        following = outgoing(active)
        for line in range(0, min(active.nbytes, tuning.RECLAIM_BYTES), 64):
            prefetch_to_write(following + line)


def _follow_route(active: ActiveCall) -> None:
    kind, is_staged = active.call_spec.kind, active.header.route == STAGED
    if kind >= signature.ALL_TO_ALL:
        all_to_all(active)
        return
    if not is_staged and not _share_origins(active):
        return
    if kind == signature.BARRIER:
        pass_barrier(active)
    elif kind <= signature.BROADCAST:
        _all_gather_or_broadcast(active)
    elif kind == signature.REDUCE_SCATTER:
        _reduce_scatter(active)
    elif kind == signature.ALL_REDUCE and active.header.route == SINGLE_COPY:
        _all_reduce_by_reading(active)
    elif kind == signature.ALL_REDUCE and not is_staged:
        _all_reduce_in_window(active)
    elif active.header.call & signature.TWO_SHOT_BIT:
        _two_shot(active)
    else:
        _one_shot(active)
    if not is_staged and active.outcome == PASSED:
        pass_barrier(active)


def _share_origins(active: ActiveCall) -> bool:
    """Tell the other ranks where this rank's source is, and fill `active.origins` with where theirs are."""
    is_mapped = active.header.route != SINGLE_COPY
    cast(Array[int], outgoing(active))[0] = active.source - active.window.start if is_mapped else active.source
    if not pass_barrier(active):
        return False
    for rank in range(active.state.world_size):
        told = cast(Array[int], incoming(active, rank))[0]
        active.origins[rank] = mapped_address(active.state, active.window, rank, told) if is_mapped else told
    return True


def _one_shot(active: ActiveCall) -> None:
    """Each rank that wants the result reduces everything."""
    state, call_spec = active.state, active.call_spec
    is_root = state.rank == call_spec.root
    for round in range(count_rounds(active.nbytes, state.chunk_bytes)):
        start = round * state.chunk_bytes
        length = clip(active.nbytes, start, state.chunk_bytes)
        if active.header.route == STAGED:
            if call_spec.kind != signature.REDUCE or not is_root:
                copy(outgoing(active), active.source + start, length)
            if not pass_barrier(active):
                return
        if call_spec.kind == signature.REDUCE and not is_root:
            continue
        if not find_operands(active, start, 0, length):
            return
        if call_spec.kind == signature.RMS_NORM:
            add_and_normalise(active, call_spec.add_all, state.world_size, start, length)
        else:
            call(call_spec.reduce, active.destination + start, active.operands, length)


def _two_shot(active: ActiveCall) -> None:
    """Each rank reduces one share of every chunk (the first shot), and then collects the others' (the second).

    The two shots are pipelined, with one barrier for each chunk. A rank need not stage its own share of chunk n, so
    that part of its slot holds its reduced share of chunk n - 1.
    """
    state, call_spec, is_norm = active.state, active.call_spec, active.call_spec.kind == signature.RMS_NORM
    largest = (state.chunk_bytes // state.world_size) & -LINE
    share = _even_share(active, largest, active.row_bytes if is_norm and 0 < active.row_bytes <= largest else LINE)
    chunk, own = share * state.world_size, state.rank * share
    for round in range(count_rounds(active.nbytes, chunk) + 1):
        first = round * chunk
        for distance in range(1, state.world_size if active.header.route == STAGED else 0):
            theirs = rank_after(state, distance) * share
            copy(outgoing(active) + theirs, active.source + first + theirs, clip(active.nbytes, first + theirs, share))
        if not pass_barrier(active):
            return
        for turn in range(state.world_size if round else 0):
            # A norm takes the shares in order, because a very long row spans several.
            owner = turn if is_norm else rank_after(state, turn)
            start, active.operands[0] = first - chunk + owner * share, incoming(active, owner) + owner * share
            if is_norm:
                add_and_normalise(active, call_spec.add_sum, 1, start, clip(active.nbytes, start, share))
            elif turn:
                copy(active.destination + start, active.operands[0], clip(active.nbytes, start, share))
        length = clip(active.nbytes, first + own, share)
        if not find_operands(active, first + own, own, length):
            return
        reduced = outgoing(active) + own if is_norm else active.destination + first + own
        call(call_spec.reduce, reduced, active.operands, length)
        copy(outgoing(active) + own, reduced, length)


def _even_share(active: ActiveCall, largest: int, unit: int) -> int:
    """A multiple of `unit`, up to `largest`, that leaves the last round about as long as the others."""
    rounds = count_rounds(active.nbytes, (largest - largest % unit) * active.state.world_size)
    return max(divide_up(active.nbytes, rounds * active.state.world_size * unit), 1) * unit


def _all_reduce_by_reading(active: ActiveCall) -> None:
    """`_two_shot` with single copies. The barrier keeps a rank from overwriting a share that its owner still reads."""
    state = active.state
    share = _even_share(active, state.single_copy_chunk_bytes, LINE)
    for round in range(count_rounds(active.nbytes, share * state.world_size)):
        start = (round * state.world_size + state.rank) * share
        if not find_operands(active, start, 0, clip(active.nbytes, start, share)):
            return
        call(active.call_spec.reduce, active.destination + start, active.operands, clip(active.nbytes, start, share))
        if not pass_barrier(active):
            return
        for distance in range(1, state.world_size):
            owner = rank_after(state, distance)
            start = (round * state.world_size + owner) * share
            if not fetch(active, active.destination + start, owner, start, clip(active.nbytes, start, share)):
                return


def _all_reduce_in_window(active: ActiveCall) -> None:
    """Each rank reduces one share and writes it to every rank. No other rank uses that share, so none need wait."""
    state = active.state
    share = round_up(divide_up(active.nbytes, state.world_size), LINE)
    start, stop = state.rank * share, min((state.rank + 1) * share, active.nbytes)
    while start < stop:
        length = min(stop - start, tuning.WINDOW_BLOCK_BYTES)
        find_operands(active, start, 0, length)
        call(active.call_spec.reduce, active.destination + start, active.operands, length)
        for distance in range(1, state.world_size):
            copy(active.origins[rank_after(state, distance)] + start, active.destination + start, length)
        start += length


def _reduce_scatter(active: ActiveCall) -> None:
    state, is_staged = active.state, active.header.route == STAGED
    share = active.nbytes // state.world_size
    most = (state.chunk_bytes // state.world_size) & -LINE if is_staged else state.chunk_bytes
    for round in range(count_rounds(share, most)):
        start = round * most
        length = clip(share, start, most)
        if is_staged:
            for distance in range(1, state.world_size):
                peer = rank_after(state, distance)
                copy(outgoing(active) + peer * length, active.source + peer * share + start, length)
            if not pass_barrier(active):
                return
        if not find_operands(active, state.rank * share + start, state.rank * length, length):
            return
        call(active.call_spec.reduce, active.destination + start, active.operands, length)


def _all_gather_or_broadcast(active: ActiveCall) -> None:
    """All-gather, or broadcast, in which only the root's source counts."""
    state, is_staged, is_gather = (
        active.state,
        active.header.route == STAGED,
        active.call_spec.kind != signature.BROADCAST,
    )
    most = state.chunk_bytes if is_staged else active.nbytes
    for round in range(count_rounds(active.nbytes, most)):
        start = round * most
        length = clip(active.nbytes, start, most)
        if is_staged:
            if is_gather or state.rank == active.call_spec.root:
                copy(outgoing(active), active.source + start, length)
            if not pass_barrier(active):
                return
        for distance in range(state.world_size):
            rank = rank_after(state, distance)
            destination = active.destination + start + (rank * active.nbytes if is_gather else 0)
            if not is_gather and rank != active.call_spec.root:
                continue
            if is_staged or rank == state.rank:
                copy(destination, incoming(active, rank) if distance else active.source + start, length)
            elif not fetch(active, destination, rank, start, length):
                return


# --- The builtin through which Python runs a collective, and its checks of the arrays.

# The number of arguments when a table of `PeerTransfer`s takes the place of the source and the destination.
_WITH_TRANSFERS = 4


def collective(_: Object, arguments: Array[int], count: int) -> Object:
    """`collective(state, call_spec, may_postpone, source, destination)`. A norm has more: see `norm.py`.

    It gives the destination, or False if it postponed, or None if Python must check the arrays. A destination of None
    is allocated like the source. In place of `call_spec` may stand its key in `state.call_specs`, and then the arrays
    may be any objects. With no destination at all, the source is a table of one `PeerTransfer` for each rank, and then
    the itemsize.
    """
    state, batch, active = cast(ChannelState, cast(NumPyArray, arguments[0]).data), local(Batch), local(ActiveCall)
    clear_batch(batch)
    active.state, active.may_postpone, active.outcome = state, arguments[2] == c.TRUE, PASSED
    written = cast(Strided, 0)
    if count == _WITH_TRANSFERS:
        _take_transfers(active, cast(NumPyArray, arguments[1]), cast(NumPyArray, arguments[3]))
    else:
        written = _take_arrays(batch, active, arguments)
        if not written:
            return close_arena(batch, 0)
    if state.status != IDLE or state.closed:
        return close_arena(batch, 0)
    active.header.call = active.call_spec.call | (
        signature.TWO_SHOT_BIT if active.nbytes >= active.call_spec.two_shot_bytes else 0
    )
    active.header.dtype, active.header.refusals = active.call_spec.dtype, state.refusals

    state.status = RUNNING
    thread = c.PyEval_SaveThread()
    _run_collective(active)
    c.PyEval_RestoreThread(thread)
    state.status = BROKEN if active.outcome == RAISED else IDLE
    if active.outcome != PASSED:
        return close_arena(batch, 0 if active.outcome == RAISED else c.FALSE)
    if not written:
        return close_arena(batch, c.TRUE)
    if state.counts_versions and arguments[4] != c.NONE and not mark_written(batch, written):
        return close_arena(batch, 0)
    if active.call_spec.kind == signature.RMS_NORM and not publish_norm(batch, active, arguments):
        return close_arena(batch, 0)
    return close_arena(batch, written.object)


def _take_transfers(active: ActiveCall, call_spec: NumPyArray, table: NumPyArray) -> None:
    active.call_spec, nbytes = cast(CallSpec, call_spec.data), active.state.world_size * PeerTransfer.NBYTES
    c.memcpy(address(active.transfers), table.data, nbytes)
    active.itemsize = cast(Array[int], table.data + nbytes)[0]
    active.nbytes = active.header.count = active.header.detail = 0


def _take_arrays(batch: Batch, active: ActiveCall, arguments: Array[int]) -> Strided:
    """Describe the arrays in `active`. Gives the destination, or NULL if Python has to check or copy them first."""
    state, call_spec, is_in_place = active.state, arguments[1], arguments[3] == arguments[4]
    is_checked = type_of(call_spec) == NDARRAY
    source = read(batch, arguments[3], is_in_place and not is_checked)
    nbytes = dense_bytes(source)
    if nbytes >= 0 and not is_checked:
        call_spec = PyDict_GetItem(state.call_specs, call_spec)
        call_spec = PyDict_GetItem(call_spec, source.dtype) if call_spec else 0
    if nbytes < 0 or not call_spec:
        return NULL
    active.call_spec, active.itemsize = (
        cast(CallSpec, cast(NumPyArray, call_spec).data),
        max(cast(DType, source.dtype).itemsize, 1),
    )
    active.source, active.nbytes = source.data, nbytes
    active.header.count, active.header.detail = nbytes // active.itemsize, 0
    if active.call_spec.kind == signature.RMS_NORM:
        written = take_norm(batch, active, source, arguments)
        active.destination = written.data if written else 0
        return written
    if arguments[4] == c.NONE:
        written = allocate(batch, source, c.NONE, source.rank, source.shape, source.dtype, nbytes)
    else:
        written = source if is_in_place else read(batch, arguments[4], True)
    room, kind = dense_bytes(written), active.call_spec.kind
    if (
        room < 0
        or not is_same_dtype(source.dtype, written.dtype)
        or not (is_checked or has_shape(written, source.rank, source.shape))
    ):
        return NULL
    active.destination = written.data
    if overlap(source.data, nbytes, written.data, room) and not _is_in_place(active, room):
        return NULL
    if kind == signature.ALL_TO_ALL:
        if not source.rank or source.shape[0] % state.world_size:
            return NULL
        active.header.count, share = 0, nbytes // state.world_size
        for rank in range(state.world_size):
            piece = active.transfers[rank]
            piece.source, piece.destination = source.data + rank * share, written.data + rank * share
            piece.sent = piece.expected = share
    return written


def _is_in_place(active: ActiveCall, room: int) -> bool:
    """Whether an overlap is that of a call in place: of the whole array, or of this rank's own share of it."""
    kind, distance = active.call_spec.kind, active.source - active.destination
    if kind == signature.ALL_GATHER or kind == signature.EXCHANGE:
        return distance == active.state.rank * active.nbytes
    if kind == signature.REDUCE_SCATTER:
        return distance == -active.state.rank * room
    return distance == 0 and kind != signature.ALL_TO_ALL
