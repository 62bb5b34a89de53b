"""A rank's sends and recvs: posting them, waiting for them, and advancing them in the background."""

import numbers
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NoReturn

import numpy as np

from restride.arrays.dtypes import has_gaps
from restride.collectives import tuning
from restride.collectives.errors import CollectiveError, lateness
from restride.collectives.host import staging, structs
from restride.collectives.host.barrier import load_builtin
from restride.collectives.host.channel import Channel, Packer, find_deadlock, publish_wait
from restride.collectives.host.send_recv import (
    ANY_RANK,
    FINISHED,
    MAX_MESSAGES,
    ONLY_POSTS,
    SENDS,
    SPINS,
    TRIES_ONCE,
    MailboxState,
    Message,
    Offer,
    advance,
    post,
    sleep_on_futex,
)
from restride.collectives.host.structs import new_struct
from restride.collectives.signature import RECV, SEND, CallSignature, dtype_word, mismatch
from restride.runtime.native.arrays import connect_torch

# The progress thread advances messages while nobody waits for them. It ends only after this many idle rounds,
# because starting a thread costs more than a small message.
_IDLE_ROUNDS = 100


@dataclass(slots=True)
class Ticket:
    """A posted message and its array. `number` is the address of its `Message`, or `~peer` once it is finished."""

    direction: int
    number: int
    array: object = None
    move: Packer | None = None

    @property
    def is_finished(self) -> bool:
        return self.number < 0

    @property
    def peer(self) -> int:
        return ~self.number if self.is_finished else Message(self.number).peer


class Mailbox:
    """One rank's sends and recvs. A caller either blocks in `transfer`, or uses `start` and later `wait`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, channel.mail_lock
        self._mail, self._memory = new_struct(MailboxState)
        self._dtypes: dict[np.dtype, int] = {}
        self._tickets: dict[int, Ticket] = {}
        # Declines every call until `_set_up` loads the builtin. So a group that sends nothing compiles nothing.
        self._post: Callable[..., Any] = lambda *_: None
        self._progress_thread: threading.Thread | None = None
        channel.on_close.append(self._tickets.clear)

    def transfer(self, direction: int, array: Any, peer: Any, is_checked: bool = False) -> bool:
        """Send or receive, as one of the group's calls. Gives False if the arguments have to be checked first."""
        with self._channel.lock:
            try:
                number = self._post(direction, array, peer, 0, SPINS)
                if number is None and not is_checked:
                    return False
                if number is None or number > 0:
                    ticket = Ticket(direction, number) if number else self._post_view(direction, array, peer, 0)
                    self.wait(ticket, self._channel.current_timeout, is_blocking=True)
            except BaseException as error:
                if self._mail.posted:
                    self._channel.abandon(error)
                raise
        return True

    def start(self, direction: int, array: Any, peer: int, tag: int, is_checked: bool = False) -> Ticket | None:
        """Gives None if the arguments have to be checked first."""
        try:
            with self._lock:
                number = self._post(direction, array, peer, tag, TRIES_ONCE)
                if number is None and not is_checked:
                    return None
                ticket = Ticket(direction, number, array) if number else self._post_view(direction, array, peer, tag)
                if ticket.number > 0:
                    self._tickets[ticket.number] = ticket
                    if self._progress_thread is None:
                        self._progress_thread = threading.Thread(
                            target=self._serve, name="restride-progress", daemon=True
                        )
                        self._progress_thread.start()
                return ticket
        except BaseException as error:
            if self._mail.posted > len(self._tickets) or isinstance(error, CollectiveError):
                self._channel.abandon(error)
            raise

    def wait(
        self, ticket: Ticket, timeout: Callable[[], float], patience: float | None = None, is_blocking: bool = False
    ) -> bool:
        """After `patience` seconds, gives False and leaves the message posted. After `timeout()`, closes the group."""
        since = time.monotonic()
        try:
            while not self._advance(ticket, TRIES_ONCE if patience == 0 else SPINS):
                waited = time.monotonic() - since
                if patience is not None or waited >= tuning.SLEEP_SECONDS:
                    self._inspect(ticket, limit if waited >= (limit := timeout()) else None, is_blocking)
                if patience is not None and waited >= patience:
                    return ticket.is_finished
                if not ticket.is_finished:
                    self._sleep_on_futex(self._futex)
        except BaseException as error:
            self._channel.abandon(error)
            raise
        return True

    def count_refusal(self, peer: object) -> None:
        """A send or a recv failed before it was posted. The next with `peer` succeeds only if the peer's did too."""
        with self._lock:
            for rank in intended_peers(peer, self._channel.rank, self._channel.world_size):
                self._mail.links[rank].refusals += 1

    def _post_view(self, direction: int, array: np.ndarray, peer: int, tag: int) -> Ticket:
        self._channel.require_ready()
        if not self._mail.state:
            self._set_up()
        connect_torch()
        self._dtypes.setdefault(array.dtype, dtype_word(array.dtype))
        number = self._post(direction, array, peer, tag, ONLY_POSTS)
        if number is None:
            self._channel.require_open()
            raise RuntimeError(f"{self._mail.posted} sends and recvs are unfinished: expected under {MAX_MESSAGES}")
        move = None if array.flags.c_contiguous else staging.packer(array, is_packing=direction == SENDS)
        ticket = self._tickets[number] = Ticket(direction, number, array, move)
        self._advance(ticket, TRIES_ONCE)
        return ticket

    def _advance(self, ticket: Ticket, effort: int) -> bool:
        with self._lock:
            if (before := ticket.number) > 0:
                # `_mapped` keeps the segment mapped, should a signal handler close the group.
                _mapped, number = self._channel.segment.memory, self._advance_all(before, effort)
                if number is None:
                    self._channel.require_open()
                    raise RuntimeError("a signal handler used a group whose call it interrupted")
                ticket.number = number
                if number < 0:
                    self._tickets.pop(before, None)
            return ticket.number < 0

    def _inspect(self, ticket: Ticket, expired: float | None, is_blocking: bool) -> None:
        channel, segment = self._channel, self._channel.segment
        with self._lock:
            channel.require_open()
            # Look for gone ranks first: once a rank has answered, it may leave without that being an error.
            gone = segment.gone_ranks()
            if self._advance(ticket, TRIES_ONCE):
                return
            others = [rank for rank in range(channel.world_size) if rank != channel.rank]
            awaited = others if ticket.peer == ANY_RANK else [ticket.peer]
            lost = [rank for rank in awaited if rank in gone]
            if lost and (lost == awaited or not all(map(segment.has_left, lost))):
                raise CollectiveError(segment.explain(lost))
            if is_blocking:
                kind, offer = SEND if ticket.direction == SENDS else RECV, Message(ticket.number).offer
                publish_wait(segment, channel.state, kind, ticket.peer)
                complaint = find_deadlock(
                    segment, channel.state, CallSignature(kind, offer.dtype, offer.count), awaited
                )
                if complaint and not self._advance(ticket, TRIES_ONCE):
                    raise CollectiveError(complaint)
            if expired is not None and not ticket.is_finished:
                raise CollectiveError(lateness([channel.labels[rank] for rank in awaited], expired))

    def _serve(self) -> None:
        idle_rounds = 0
        try:
            while True:
                time.sleep(tuning.PROGRESS_SECONDS)
                with self._lock:
                    idle_rounds = 0 if self._tickets else idle_rounds + 1
                    if idle_rounds > _IDLE_ROUNDS:
                        self._progress_thread = None
                        return
                    for position, ticket in enumerate(list(self._tickets.values())):
                        # Advancing one ticket advances all messages. If any packet moved, more are likely to follow.
                        is_due = position == 0 or Message(ticket.number).stage == FINISHED
                        if is_due and not self._advance(ticket, TRIES_ONCE) and self._mail.has_moved:
                            self._advance(ticket, SPINS)
        except Exception as error:
            self._channel.abandon(error)

    def _set_up(self) -> None:
        channel, mail, segment = self._channel, self._mail, self._channel.segment
        self._advance_all, self._sleep_on_futex = (
            MethodType(load_builtin(advance), self._memory),
            load_builtin(sleep_on_futex),
        )
        posting, start = MethodType(load_builtin(post), self._memory), segment.memory.ctypes.data
        self._futex = start + structs.MESSAGE_FUTEXES.offset(rank=channel.rank)
        # This rank's own messages, and the others' early offers. Only the pages that are used take memory.
        self._messages = np.empty((channel.world_size * MAX_MESSAGES, Message.NBYTES), np.uint8)
        self._scratch = np.empty(segment.chunk_bytes, np.uint8)
        self._callbacks = (self._refuse, self._move)
        for distance in range(1, channel.world_size):
            peer = (channel.rank + distance) % channel.world_size
            mail.links[peer].update(
                outgoing=start + segment.rings.offset(sender=channel.rank, receiver=distance - 1),
                incoming=start + segment.rings.offset(sender=peer, receiver=channel.world_size - distance - 1),
            )
        mail.update(
            cell_bytes=structs.cell_bytes(channel.world_size, segment.chunk_bytes),
            scratch=self._scratch.ctypes.data,
            refuse=id(self._callbacks[0]),
            move=id(self._callbacks[1]),
            dtypes=id(self._dtypes),
            unused=self._messages.ctypes.data,
            state=channel.state.address,
        )
        self._post = posting

    def _refuse(self, peer: int, sent: int, expected: int, _: int) -> NoReturn:
        sides = (peer, SEND, Offer(sent)), (self._channel.rank, RECV, Offer(expected))
        made = {
            self._channel.labels[rank]: CallSignature(kind, offer.dtype, offer.count, refusals=offer.refusals)
            for rank, kind, offer in sides
        }
        raise CollectiveError(mismatch(made))

    def _move(self, number: int, place: int, start: int, nbytes: int) -> None:
        self._channel.require_open()
        self._tickets[number].move(place, start, nbytes)  # type: ignore[misc]


def intended_peers(peer: object, rank: int, world_size: int) -> list[int]:
    """The ranks that a refused message may have been meant for: `peer`, or all others if it is none of them."""
    others = [other for other in range(world_size) if other != rank]
    return [int(peer)] if isinstance(peer, numbers.Integral) and int(peer) in others else others


def transfer_view(mailbox: Mailbox, direction: int, array: np.ndarray, peer: int) -> None:
    """Send or receive a checked array. If its dtype has gaps between fields, a copy travels, as plain bytes."""
    if not has_gaps(array.dtype):
        mailbox.transfer(direction, array, peer, is_checked=True)
        return
    dense = staging.readable(array, array.dtype)
    mailbox.transfer(direction, dense.view(f"V{dense.itemsize}"), peer, is_checked=True)
    staging.deliver(dense, None if direction == SENDS else array)
