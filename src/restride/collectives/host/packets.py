"""Send and recv, as native functions. Each rank has a ring of cells for its packets to each other rank.

The sender offers a message, with its data if that fits in the cell. Once a recv matches the offer, the receiver takes
the data from the cell or from the sender's memory, or else asks for it in packets. Last it says that it is done. An
offer that comes early is remembered without its data, so no message holds up another.
"""

from typing import Annotated, cast

from restride.collectives.host.records import State
from restride.collectives.host.single_copy import is_member, read_rank
from restride.collectives.host.system import call_python, copy, wake_sleepers
from restride.collectives.host.tables import CELLS, DOORBELLS, LINE_PAIR
from restride.collectives.host.windows import mapped_address, window_of
from restride.collectives.tables import MAX_RANKS
from restride.jit.externs import Object
from restride.jit.native import NULL, address, atomic_load, atomic_store
from restride.jit.structs import Array, Inline, Struct

ANY_RANK = -1
# A message's stages. OFFER to DONE are also the kinds of packet: in such a stage, the message has that packet to send.
OFFER, ASK, DATA, DONE, AWAITS_OFFER, AWAITS_ANSWER, AWAITS_DATA, EARLY, FINISHED = range(9)
_DOORBELLS = DOORBELLS.start


class Offer(Struct):
    # The sender's address of the message, by which packets name it.
    name: int
    tag: int
    dtype: int
    count: int
    # `Link.refusals` when the message was posted.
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


class Link(Struct):
    """The rings to and from one peer, and counts of packets: sent, taken, and known to be taken by the peer."""

    outgoing: int
    incoming: int
    sent: int
    taken: int
    delivered: int
    # The sends to the peer and recvs from it that failed before they were posted. See `Call.refusals`.
    refusals: int


class Mail(Struct):
    state: State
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
    links: Annotated[Array[Link], Inline(MAX_RANKS)]


_FIRST = Mail.FIELDS["first"].offset


def doorbell(mail: Mail, rank: int) -> int:
    return mail.state.segment + _DOORBELLS + rank * LINE_PAIR


def _head(mail: Mail) -> Message:
    """A stand-in for a message before the first: its `next` is `mail.first`."""
    return cast(Message, address(mail) + _FIRST)


def new_message(mail: Mail) -> Message:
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


def release(mail: Mail, message: Message) -> None:
    message.next, mail.released = mail.released, message


def _unlist(mail: Mail, message: Message) -> None:
    before = _head(mail)
    while before.next != message:
        before = before.next
    before.next = message.next


def make_progress(mail: Mail) -> bool:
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
            wake_sleepers(doorbell(mail, peer))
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


def match_early_offer(mail: Mail, message: Message) -> bool:
    early = mail.first
    while early and not (early.stage == EARLY and _matches(message, early.peer, early.offer)):
        early = early.next
    if not early:
        return True
    _unlist(mail, early)
    release(mail, early)
    return _accept(mail, message, early.peer, early.offer, 0)


def _cell(mail: Mail, ring: int, number: int) -> Packet:
    return cast(Packet, ring + LINE_PAIR + (number & (CELLS - 1)) * (LINE_PAIR + mail.cell_bytes))


def _has_room(link: Link) -> bool:
    if link.sent - link.delivered == CELLS:
        link.delivered = atomic_load(link.outgoing)
    return link.sent - link.delivered < CELLS


def _matches(message: Message, peer: int, offer: Offer) -> bool:
    return (message.peer == peer or message.peer == ANY_RANK) and message.offer.tag == offer.tag


def _emit(mail: Mail, message: Message) -> bool:
    link, kind, nbytes = mail.links[message.peer], message.stage, 0
    packet = _cell(mail, link.outgoing, link.sent)
    if kind == DATA or (kind == OFFER and message.nbytes <= mail.cell_bytes and not message.offer.window):
        nbytes = min(message.nbytes - message.moved, mail.cell_bytes)
        if not _move(mail, message, address(packet) + LINE_PAIR, nbytes, True):
            return False
    packet.kind, packet.nbytes, packet.offer = kind, nbytes, message.offer
    link.sent, mail.has_moved = link.sent + 1, True
    atomic_store(address(packet), link.sent)
    wake_sleepers(doorbell(mail, message.peer))
    if kind == DONE:
        _finish(mail, message)
    elif kind == ASK:
        message.stage = AWAITS_DATA
    elif kind == OFFER or message.moved == message.nbytes:
        message.stage, message.moved = AWAITS_ANSWER, 0
    return True


def _take(mail: Mail, peer: int, packet: Packet) -> bool:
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


def _accept(mail: Mail, message: Message, peer: int, offer: Offer, payload: int) -> bool:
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


def _move(mail: Mail, message: Message, place: int, nbytes: int, is_packing: int) -> bool:
    """Copy the next bytes of a message's array to `place`, or from it."""
    start, message.moved = message.moved, message.moved + nbytes
    if nbytes and not message.data:
        return call_python(mail.move, address(message), place, start, nbytes)
    copy(place if is_packing else message.data + start, message.data + start if is_packing else place, nbytes)
    return True


def _finish(mail: Mail, message: Message) -> None:
    _unlist(mail, message)
    message.stage = FINISHED
    mail.state.finished[message.peer] += 1
