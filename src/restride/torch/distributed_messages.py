"""Send and recv through shared memory. They are matched by peer and tag, and keep no order with the collectives."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from restride.arrays.operand import Operand
from restride.collectives import CollectiveError
from restride.collectives.host.channel import Channel
from restride.collectives.host.mailbox import Mailbox, Ticket
from restride.collectives.host.send_recv import RECEIVES, RECEIVES_FROM_ANY, SENDS
from restride.torch.distributed_steps import is_ordinary, settle, values_of, written_operand
from restride.torch.distributed_work import Work

_MAX_TAG = (1 << 31) - 1


class MessageWork(Work):
    """The Work of a send or a recv. As on gloo, it has no future."""

    messages: "Messages"
    ticket: Ticket
    # The destination of a recv, until `settle` has been called on it.
    written: Operand | None = None
    _error: CollectiveError | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._finish(timeout.total_seconds() if timeout else None):
            raise RuntimeError(f"the send or recv is still running after the wait's timeout of {timeout}")
        if self._error:
            raise self._error
        return self.handle is None or super().wait()

    def is_completed(self) -> bool:
        return self._finish(0.0)

    def exception(self) -> Any:
        return self._error

    def source_rank(self) -> int:
        self.wait()
        return self.ticket.peer

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        raise RuntimeError("a send or recv has no future: expected wait() or is_completed()")

    def _finish(self, patience: float | None) -> bool:
        try:
            if self.ticket.number > 0 and not self.messages.mailbox.wait(self.ticket, self.messages.timeout, patience):
                return False
        except CollectiveError as error:
            self._error = self._error or error
        if self.written:
            written, self.written = self.written, None
            settle(written)
        return True


class Messages:
    """Its methods take the arguments of ProcessGroup's, and return None to leave the call to gloo."""

    def __init__(self, channel: Channel, timeout: Callable[[], float], is_one_host: bool) -> None:
        self.mailbox, self.timeout, self._is_one_host = Mailbox(channel), timeout, is_one_host
        self._peers = set(range(channel.world_size)) - {channel.rank}

    def send(self, tensors: Any, peer: Any, tag: Any) -> Work | None:
        return self._post(SENDS, tensors, peer, tag) if type(peer) is int and peer in self._peers else None

    def recv(self, tensors: Any, peer: Any, tag: Any) -> Work | None:
        return self._post(RECEIVES, tensors, peer, tag) if type(peer) is int and peer in self._peers else None

    def recv_anysource(self, tensors: Any, tag: Any) -> Work | None:
        return self._post(RECEIVES_FROM_ANY, tensors, 0, tag) if self._peers else None

    def _post(self, direction: int, tensors: Any, peer: int, tag: Any) -> Work | None:
        is_usual = type(tensors) is list and len(tensors) == 1 and type(tag) is int and 0 <= tag <= _MAX_TAG
        if not (is_usual and self._is_one_host and isinstance(tensor := tensors[0], Tensor)):
            return None
        # An alias, because the caller may point the tensor elsewhere before the message has gone.
        ticket = self.mailbox.start(direction, tensor.data, peer, tag) if type(tensor) is Tensor else None
        written = None
        if ticket is None:
            if not is_ordinary(tensor):
                return None
            written = None if direction == SENDS else written_operand(tensor)
            view = written.to_numpy(write=True) if written else values_of(tensor)
            ticket = self.mailbox.start(direction, view, peer, tag, is_checked=True)
            assert ticket is not None
        work = MessageWork(tensors)
        work.messages, work.ticket, work.written = self, ticket, written
        return work
