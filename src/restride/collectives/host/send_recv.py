"""Send and recv, as native functions. Each rank has a ring of cells for its packets to each other rank.

This is a rendezvous protocol:

1. The sender sends an OFFER, with the data if that fits in the cell.
2. Once a recv matches it, the receiver copies the data from the cell or straight from the sender's memory. If it can do
   neither, it sends an ASK, and the sender answers with DATA packets.
3. The receiver sends DONE.

An offer that comes before its recv is remembered without its data, so that it does not block the ring.
"""

from typing import Annotated, cast

from restride.backends.cpu.batch import Batch, clear_batch
from restride.collectives.host.barrier import PyDict_GetItem, call_python, copy, fence, pause, sleep, wake_sleepers
from restride.collectives.host.dense import dense_bytes
from restride.collectives.host.single_copy import is_member, read_rank
from restride.collectives.host.structs import (
    BROKEN,
    CELLS,
    IDLE,
    LINE_PAIR,
    MAX_RANKS,
    MESSAGE_FUTEXES,
    RUNNING,
    ChannelState,
)
from restride.collectives.host.windows import mapped_address, window_of
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep
from restride.jit.externs import Object
from restride.jit.native import NULL, address, atomic_load, atomic_store, local
from restride.jit.structs import Array, Inline, Struct
from restride.runtime.native.arrays import DType, NumPyArray, mark_written, read, type_of

ANY_RANK = -1
# A message's stages. OFFER to DONE are also the kinds of packet: in such a stage, the message has that packet to send.
OFFER, ASK, DATA, DONE, AWAITS_OFFER, AWAITS_ANSWER, AWAITS_DATA, EARLY, FINISHED = range(9)
_MESSAGE_FUTEXES = MESSAGE_FUTEXES.start


class Offer(Struct):
    # The sender's address of the message, by which packets name it.
    name: int
    tag: int
    dtype: int
    count: int
    # `PeerRings.refusals` when the message was posted.
    refusals: int
    # The data's address if it is dense, and the number of its window and its offset there if it has one.
    data: int
    window: int
    offset: int


class Packet(Struct):
    """The start of a cell. `stamp` counts the ring's packets, and is written last."""

    stamp: int
    kind: int
    nbytes: int
    offer: Annotated[Offer, Inline()]


class Message(Struct):
    """A send, a recv, or an offer that came early. `data` is 0 for a strided array."""

    next: "Message"
    stage: int
    peer: int
    data: int
    nbytes: int
    moved: int
    offer: Annotated[Offer, Inline()]


class PeerRings(Struct):
    """The rings to and from one peer, and counts of packets: sent, taken, and known to be taken by the peer."""

    outgoing: int
    incoming: int
    sent: int
    taken: int
    delivered: int
    # The sends to the peer and recvs from it that failed before they were posted. See `CallSignature.refusals`.
    refusals: int


class MailboxState(Struct):
    state: ChannelState
    status: int
    cell_bytes: int
    scratch: int
    # Python's callables, to refuse an offer and to move part of a strided array.
    refuse: Object
    move: Object
    # A dictionary from a dtype to its `calls.dtype_word`.
    dtypes: Object
    # The unfinished messages in the order of their posting.
    first: Message
    # Room for messages: a list of those that were released, and a range that has never been used.
    released: Message
    unused: int
    posted: int
    has_moved: int
    links: Annotated[Array[PeerRings], Inline(MAX_RANKS)]


_FIRST = MailboxState.FIELDS["first"].offset


def futex_of(mail: MailboxState, rank: int) -> int:
    return mail.state.segment + _MESSAGE_FUTEXES + rank * LINE_PAIR


def _head(mail: MailboxState) -> Message:
    """The list's dummy head: a pseudo-message whose `next` field is `mail.first`."""
    return cast(Message, address(mail) + _FIRST)


def new_message(mail: MailboxState) -> Message:
    """Append a message to the unfinished ones. `Mailbox` has reserved room for all that the ranks can have posted."""
    message = mail.released
    if message:
        mail.released = message.next
    else:
        message, mail.unused = cast(Message, mail.unused), mail.unused + Message.NBYTES
    last = _head(mail)
    while last.next:
        last = last.next
    last.next, message.next, message.moved = message, NULL, 0
    return message


def release(mail: MailboxState, message: Message) -> None:
    message.next, mail.released = mail.released, message


def _unlist(mail: MailboxState, message: Message) -> None:
    before = _head(mail)
    while before.next != message:
        before = before.next
    before.next = message.next


def make_progress(mail: MailboxState) -> bool:
    """Take and emit all packets that need no waiting. Here and below, False means that a Python exception is set."""
    for peer in range(mail.state.world_size):
        link = mail.links[peer]
        while peer != mail.state.rank:
            packet = _cell(mail, link.incoming, link.taken)
            if atomic_load(address(packet)) != link.taken + 1:
                break
            if not _take(mail, peer, packet):
                return False
            link.taken, mail.has_moved = link.taken + 1, True
            atomic_store(link.incoming, link.taken)
            wake_sleepers(futex_of(mail, peer))
    message, full = mail.first, 0
    while message:
        following = message.next
        # A ring that was found full stays so for this pass, or a later offer could overtake an earlier one.
        while message.stage <= DONE and not full >> message.peer & 1:
            if not _has_room(mail.links[message.peer]):
                full |= 1 << message.peer
            elif not _emit(mail, message):
                return False
        message = following
    return True


def match_early_offer(mail: MailboxState, message: Message) -> bool:
    early = mail.first
    while early and not (early.stage == EARLY and _matches(message, early.peer, early.offer)):
        early = early.next
    if not early:
        return True
    _unlist(mail, early)
    release(mail, early)
    return _accept(mail, message, early.peer, early.offer, 0)


def _cell(mail: MailboxState, ring: int, number: int) -> Packet:
    return cast(Packet, ring + LINE_PAIR + (number & (CELLS - 1)) * (LINE_PAIR + mail.cell_bytes))


def _has_room(link: PeerRings) -> bool:
    if link.sent - link.delivered == CELLS:
        link.delivered = atomic_load(link.outgoing)
    return link.sent - link.delivered < CELLS


def _matches(message: Message, peer: int, offer: Offer) -> bool:
    return (message.peer == peer or message.peer == ANY_RANK) and message.offer.tag == offer.tag


def _emit(mail: MailboxState, message: Message) -> bool:
    link, kind, nbytes = mail.links[message.peer], message.stage, 0
    packet = _cell(mail, link.outgoing, link.sent)
    if kind == DATA or (kind == OFFER and message.nbytes <= mail.cell_bytes and not message.offer.window):
        nbytes = min(message.nbytes - message.moved, mail.cell_bytes)
        if not _move(mail, message, address(packet) + LINE_PAIR, nbytes, True):
            return False
    packet.kind, packet.nbytes, packet.offer = kind, nbytes, message.offer
    link.sent, mail.has_moved = link.sent + 1, True
    atomic_store(address(packet), link.sent)
    wake_sleepers(futex_of(mail, message.peer))
    if kind == DONE:
        _finish(mail, message)
    elif kind == ASK:
        message.stage = AWAITS_DATA
    elif kind == OFFER or message.moved == message.nbytes:
        message.stage, message.moved = AWAITS_ANSWER, 0
    return True


def _take(mail: MailboxState, peer: int, packet: Packet) -> bool:
    message, payload = mail.first, address(packet) + LINE_PAIR
    if packet.kind == OFFER:
        while message and not (message.stage == AWAITS_OFFER and _matches(message, peer, packet.offer)):
            message = message.next
        if message:
            return _accept(mail, message, peer, packet.offer, payload if packet.nbytes else 0)
        message = new_message(mail)
        message.stage, message.peer, message.offer = EARLY, peer, packet.offer
    elif packet.kind == DATA:
        while message.stage != AWAITS_DATA or message.peer != peer or message.offer.name != packet.offer.name:
            message = message.next
        if message.moved + packet.nbytes == message.nbytes:
            message.stage = DONE
        return _move(mail, message, payload, packet.nbytes, False)
    elif packet.kind == ASK:
        cast(Message, packet.offer.name).stage = DATA
    else:
        _finish(mail, cast(Message, packet.offer.name))
    return True


def _accept(mail: MailboxState, message: Message, peer: int, offer: Offer, payload: int) -> bool:
    state, nbytes = mail.state, message.nbytes
    own = message.offer
    if message.peer == ANY_RANK:
        own.refusals = mail.links[peer].refusals
    if offer.dtype != own.dtype or offer.count != own.count or offer.refusals != own.refusals:
        return call_python(mail.refuse, peer, address(offer), address(own), 0)
    message.peer, message.offer.name, message.stage = peer, offer.name, DONE
    if payload or not nbytes:
        return _move(mail, message, payload, nbytes, False)
    if offer.window and offer.window == message.offer.window:
        copy(message.data, mapped_address(state, window_of(state, message.data, nbytes), peer, offer.offset), nbytes)
        return is_member(state, peer) or call_python(state.refuse_read, peer, 0, 0, 0)
    if not offer.data or nbytes < state.single_copy_move_bytes:
        message.stage = ASK
        return True
    if message.data:
        return read_rank(state, peer, message.data, offer.data, nbytes)
    while message.moved < nbytes:
        length = min(nbytes - message.moved, state.chunk_bytes)
        if not read_rank(state, peer, mail.scratch, offer.data + message.moved, length):
            return False
        if not _move(mail, message, mail.scratch, length, False):
            return False
    return True


def _move(mail: MailboxState, message: Message, place: int, nbytes: int, is_packing: int) -> bool:
    """Copy the next bytes of a message's array to `place`, or from it."""
    start, message.moved = message.moved, message.moved + nbytes
    if nbytes and not message.data:
        return call_python(mail.move, address(message), place, start, nbytes)
    copy(place if is_packing else message.data + start, message.data + start if is_packing else place, nbytes)
    return True


def _finish(mail: MailboxState, message: Message) -> None:
    _unlist(mail, message)
    message.stage = FINISHED
    mail.state.finished[message.peer] += 1


# --- The builtins through which Python sends and receives. A message is known by its address while it is unfinished.
#
# `post` and `advance` give that address, or once the message is finished, the complement of its peer. They give None if
# they did nothing.

SENDS, RECEIVES, RECEIVES_FROM_ANY = range(3)
# The `effort`: how hard a call tries to finish a posted message. `post` takes a strided array only with ONLY_POSTS.
TRIES_ONCE, SPINS, ONLY_POSTS = range(3)
# The sends and recvs that one rank can have unfinished.
MAX_MESSAGES = 4096
# The stage of a recv that is posted, but not yet compared with the offers that arrived before it.
_NEW = FINISHED + 1


def post(_: Object, arguments: Array[int], count: int) -> Object:
    """`post(mail, direction, array, peer, tag, effort)`. The array and the peer may be any objects."""
    mail, batch = cast(MailboxState, cast(NumPyArray, arguments[0]).data), local(Batch)
    state, direction, effort = mail.state, c.PyLong_AsSsize_t(arguments[1]), c.PyLong_AsSsize_t(arguments[5])
    clear_batch(batch)
    peer = c.PyLong_AsSsize_t(arguments[3]) if type_of(arguments[3]) == c.INT else -1
    c.PyErr_Clear()
    if direction == RECEIVES_FROM_ANY:
        peer = ANY_RANK
    elif peer == state.rank or not 0 <= peer < state.world_size:
        return close_arena(batch, 0)
    tag = c.PyLong_AsSsize_t(arguments[4])
    array = read(batch, arguments[2], direction != SENDS)
    is_dense, dtype = dense_bytes(array) >= 0, PyDict_GetItem(mail.dtypes, array.dtype) if array else 0
    if not dtype or not (is_dense or effort == ONLY_POSTS):
        return close_arena(batch, 0)
    if mail.status != IDLE or state.closed or mail.posted == MAX_MESSAGES:
        return close_arena(batch, 0)
    if direction != SENDS and state.counts_versions and not mark_written(batch, array):
        return close_arena(batch, 0)

    message, size = new_message(mail), 1
    for dim in range(array.rank):
        size *= array.shape[dim]
    message.stage, message.peer = OFFER if direction == SENDS else _NEW, peer
    message.data, message.nbytes = array.data if is_dense else 0, size * cast(DType, array.dtype).itemsize
    offer, window = message.offer, window_of(state, message.data, message.nbytes)
    offer.name, offer.tag, offer.dtype, offer.count = address(message), tag, c.PyLong_AsSsize_t(dtype), size
    offer.data, offer.window = message.data, window.number if window else 0
    offer.offset = message.data - window.start if window else 0
    offer.refusals = 0 if peer == ANY_RANK else mail.links[peer].refusals
    mail.posted += 1
    result = c.PyLong_FromSsize_t(address(message)) if effort == ONLY_POSTS else _advance(mail, message, effort)
    return close_arena(batch, keep(batch, result))


def advance(_: Object, arguments: Array[int], count: int) -> Object:
    """`advance(mail, message, effort)` advances all messages. If SPINS did not finish it, call `sleep_on_futex`."""
    mail = cast(MailboxState, cast(NumPyArray, arguments[0]).data)
    if mail.status != IDLE or mail.state.closed:
        c.Py_IncRef(c.NONE)
        return c.NONE
    return _advance(mail, cast(Message, c.PyLong_AsSsize_t(arguments[1])), c.PyLong_AsSsize_t(arguments[2]))


def sleep_on_futex(_: Object, arguments: Array[int], count: int) -> Object:
    """`sleep_on_futex(futex_of)` sleeps until a packet comes or goes, or for a while."""
    futex = c.PyLong_AsSsize_t(arguments[0])
    thread = c.PyEval_SaveThread()
    sleep(futex)
    c.PyEval_RestoreThread(thread)
    c.Py_IncRef(c.NONE)
    return c.NONE


def _advance(mail: MailboxState, message: Message, effort: int) -> Object:
    mail.status, going, polls = RUNNING, True, 0
    thread = c.PyEval_SaveThread()
    if message.stage == _NEW:
        message.stage = AWAITS_OFFER
        going = match_early_offer(mail, message)
    while going and message.stage != FINISHED:
        is_last = effort == SPINS and polls >= mail.state.spins
        if is_last:
            # Store 1 in the futex, fence, and then load the rings. A sender stores its packet, fences, and then loads
            # the futex. So this pass finds the packet, or the sender finds the 1 and wakes this rank.
            atomic_store(futex_of(mail, mail.state.rank), 1)
            fence()
        mail.has_moved = False
        going = make_progress(mail)
        if effort != SPINS or (is_last and not mail.has_moved):
            break
        polls = 0 if mail.has_moved else polls + 1
        if polls:
            pause()
    c.PyEval_RestoreThread(thread)
    mail.status = IDLE if going else BROKEN
    if not going or message.stage != FINISHED:
        return c.PyLong_FromSsize_t(address(message)) if going else 0
    mail.posted -= 1
    release(mail, message)
    return c.PyLong_FromSsize_t(-1 - message.peer)
