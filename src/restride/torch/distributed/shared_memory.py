"""Collectives, send and recv on tensors in shared memory, and finding the ranks that share it.

A reduction over several hosts also goes through gloo, between the first ranks of the hosts.

As with gloo, autograd sees none of this: the calls take tensors that require grad, and leave version counters alone.
"""

import contextlib
import functools
import math
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from restride.arrays.dtypes import from_torch
from restride.arrays.operand import Operand
from restride.arrays.torch import plain_address
from restride.caches import cached
from restride.collectives import CollectiveError, arguments
from restride.collectives.host import staging
from restride.collectives.host.channel import Channel
from restride.collectives.host.kernels import call_spec
from restride.collectives.host.mailbox import Mailbox, Ticket
from restride.collectives.host.segment import path_for
from restride.collectives.host.send_recv import RECEIVES, RECEIVES_FROM_ANY, SENDS
from restride.collectives.host.structs import MAX_RANKS
from restride.collectives.reduction import is_reducible
from restride.ops.assembly import copyto
from restride.ops.views import contiguous
from restride.torch.distributed.work import Step, Work

OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}
_NOT_IN_GLOO = (torch.int16, torch.uint16, torch.uint32, torch.uint64)

_MAX_TAG = (1 << 31) - 1

_TOKEN_BYTES = 16


def is_ordinary(tensor: object) -> bool:
    """Whether shared memory can carry it. Every rank must decide alike, so strides play no part."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


class Steps:
    """Makes a `Step` for each collective. With several hosts, `leaders` is the gloo group of their first ranks."""

    def __init__(self, channel: Channel, rank: int, size: int, leaders: Any = None) -> None:
        self.channel, self._rank, self._size, self._leaders = channel, rank, size, leaders
        self.is_one_host = channel.world_size == size
        # Dropping the group closes its sockets, which is how the other hosts hear of a fault on this one.
        channel.on_close.append(functools.partial(setattr, self, "_leaders", None))

    def can_reduce(self, dtype: torch.dtype, op: str) -> bool:
        return _is_reducible(dtype, op) and (self.is_one_host or dtype not in _NOT_IN_GLOO)

    def all_reduce_call_spec(self, dtype: torch.dtype, op: str) -> np.ndarray:
        return call_spec("all_reduce", self.channel.world_size, from_torch(dtype), op, "auto")

    def all_reduce(self, tensor: Tensor, op: str) -> Step:
        if self.is_one_host:
            return self.in_place(self.all_reduce_call_spec(tensor.dtype, op), tensor)
        _require_usable(tensor, write=True)
        return self._whole(lambda: _store(tensor, self._reduce_across_hosts(_dense(tensor), op)))

    def broadcast(self, tensor: Tensor, root: int) -> Step:
        spec = call_spec("broadcast", self._size, from_torch(tensor.dtype), root=root)
        return self.in_place(spec, tensor, is_written=self._rank != root)

    def reduce(self, tensor: Tensor, op: str, root: int) -> Step:
        spec = call_spec("reduce", self._size, from_torch(tensor.dtype), op, root=root)
        return self.in_place(spec, tensor, is_written=self._rank == root)

    def all_gather(self, output: Tensor, input: Tensor) -> Step:
        return self._between(call_spec("all_gather", self._size, from_torch(input.dtype)), output, input)

    def all_gather_list(self, outputs: Sequence[Tensor], input: Tensor) -> Step:
        for output in outputs:
            _require_usable(output, write=True)
        stacked = torch.empty((self._size, input.numel()), dtype=input.dtype, device="cpu")
        gather = self.all_gather(stacked, input)

        def step(may_postpone: bool) -> bool:
            if not gather(may_postpone):
                return False
            for output, row in zip(outputs, stacked):
                _store(output, row)
            return True

        return step

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> Step:
        if self.is_one_host:
            spec = call_spec("reduce_scatter", self._size, from_torch(input.dtype), op)
            return self._between(spec, output, input)
        _require_usable(output, write=True)
        _require_usable(input)

        def run() -> None:
            reduced = self._reduce_across_hosts(contiguous(input.data), op)
            _store(output, reduced.view(self._size, output.numel())[self._rank])

        return self._whole(run)

    def all_to_all(self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]) -> Step:
        """Empty split sizes stand for equal ones."""
        try:
            sent = arguments.shares(tuple(input.shape), "input", sent or None, "input_split_sizes", self._size)
            received = arguments.shares(
                tuple(output.shape), "output", received or None, "output_split_sizes", self._size
            )
        except ValueError as error:
            raise RuntimeError(str(error)) from None  # as on gloo
        dtype, written = from_torch(input.dtype), written_operand(output)
        spec = self.channel.remember("all_to_all", dtype, call_spec("all_to_all", self._size, dtype))
        pieces = arguments.split(values_of(input), sent), arguments.split(written.to_numpy(write=True), received)
        return _then_settle(staging.prepare_all_to_all(self.channel, spec, *pieces), [written])

    def exchange_lists(
        self, kind: str, outputs: Mapping[int, Tensor], inputs: Mapping[int, Tensor], root: int = 0
    ) -> Step:
        """The tensors, all of one dtype, are listed under the rank that each comes from or goes to."""
        dtype, ranks = from_torch(next(iter({**inputs, **outputs}.values())).dtype), range(self._size)
        written, nothing = {rank: written_operand(output) for rank, output in outputs.items()}, np.empty(0, dtype)
        sources = [values_of(inputs[rank]) if rank in inputs else nothing for rank in ranks]
        outs = [written[rank].to_numpy(write=True) if rank in written else nothing for rank in ranks]
        run = staging.prepare_all_to_all(self.channel, call_spec(kind, self._size, dtype, root=root), sources, outs)
        return _then_settle(run, written.values())

    def in_place(self, spec: np.ndarray, tensor: Tensor, is_written: bool = True) -> Step:
        _require_usable(tensor, is_written)
        alias = tensor.data

        def run_staged() -> None:
            values, written = values_of(alias), written_operand(alias) if is_written else None
            staging.run_in_place(self.channel, spec, values.dtype, values, written and written.to_numpy(write=True))
            if written:
                settle(written)

        return self._direct_or(run_staged, spec, alias, alias)

    def _between(self, spec: np.ndarray, output: Tensor, input: Tensor) -> Step:
        _require_usable(output, write=True)
        _require_usable(input)
        output, input = output.data, input.data

        def run_staged() -> None:
            values, written = values_of(input), written_operand(output)
            staging.run_between(self.channel, spec, values.dtype, values, written.to_numpy(write=True))
            settle(written)

        return self._direct_or(run_staged, spec, input, output)

    def _direct_or(self, run_staged: Callable[[], None], spec: np.ndarray, *aliases: Tensor) -> Step:
        """A step that runs natively on the tensors, or calls `run_staged` if the builtin declines them.

        It holds aliases (`.data`), since the caller may point its tensors elsewhere before the step has run.
        """

        def step(may_postpone: bool) -> bool:
            is_done = self.channel.run(spec, *aliases, may_postpone=may_postpone)
            return self._whole(run_staged)(may_postpone) if is_done is None else is_done

        return step

    def _whole(self, action: Callable[[], object]) -> Step:
        """`action` as a step. It may wait for other ranks, so it is left to the worker thread where that is allowed."""

        def step(may_postpone: bool) -> bool:
            if may_postpone:
                return False
            try:
                action()
            except BaseException as error:
                self.channel.abandon(error)
                raise
            return True

        return step

    def _reduce_across_hosts(self, dense: Tensor, op: str) -> Tensor:
        if dense.dtype in (torch.float16, torch.bfloat16) and op not in ("min", "max"):
            # Round once, as on one host: in 16 bits, one host's part may overflow where the whole result does not.
            dense = dense.float()
        is_average = op == "avg"
        op = "sum" if is_average else op
        self.channel.require_open()
        is_alone = self.channel.world_size == 1
        if not is_alone:
            self.in_place(self.all_reduce_call_spec(dense.dtype, op), dense)(False)
        if self.channel.rank == 0:
            self._reduce_among_leaders(dense, op)
            if is_average:
                dense.data.div_(self._size)
        if not is_alone:
            self.in_place(call_spec("broadcast", self.channel.world_size, from_torch(dense.dtype)), dense)(False)
        return dense

    def _reduce_among_leaders(self, dense: Tensor, op: str) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = OPS[op]  # type: ignore[assignment]
        options.timeout = timedelta(seconds=self.channel.current_timeout())
        try:
            self._leaders.allreduce([dense], options).wait()
        except RuntimeError as error:
            raise CollectiveError(f"the all-reduce between hosts failed: {error}") from None


@cached
def _is_reducible(dtype: torch.dtype, op: str) -> bool:
    return is_reducible(from_torch(dtype), op)


def values_of(tensor: Tensor) -> np.ndarray:
    return arguments.operand(tensor.data, "tensor").to_numpy()


def written_operand(tensor: Tensor) -> Operand:
    """`tensor` as a destination. Whoever fills it calls `settle` afterwards."""
    return arguments.operand(tensor.data, "tensor", write=True)


def settle(written: Operand) -> None:
    """Apply a destination's lazy conjugate or negative bit, if it has one, to the values that were just written."""
    if written.owner.is_conj() or written.owner.is_neg():
        written.adapter.written(written)


def _then_settle(run: Step, outputs: Iterable[Operand]) -> Step:
    def step(may_postpone: bool) -> bool:
        is_done = run(may_postpone)
        for output in outputs if is_done else ():
            settle(output)
        return is_done

    return step


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and plain_address(tensor, tensor.nbytes) != 0


def _require_usable(tensor: Tensor, write: bool = False) -> None:
    """Refuse now what would otherwise fail halfway through a step."""
    if not _is_plain(tensor):
        arguments.operand(tensor.data, "tensor", write)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.data if _is_plain(tensor) else contiguous(tensor.data)


def _store(tensor: Tensor, dense: Tensor) -> None:
    if dense.data_ptr() != tensor.data_ptr():
        copyto(tensor.data, dense.view(tensor.shape))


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
    """Send and recv, which are matched by peer and tag, and keep no order with the collectives.

    The methods take the arguments of ProcessGroup's, and return None to leave the call to gloo.
    """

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


class Host(NamedTuple):
    """Ranks that all see each other's shared memory, and a name that no other group has."""

    name: str
    ranks: list[int]


def find_hosts(gloo: dist.ProcessGroupGloo) -> list[Host]:
    """Each rank leaves an empty file where segments go, and looks for those of the others.

    Host names would not tell: containers may share a name and no memory, or the reverse.
    """
    names = [token.hex() for token in _gather(gloo, secrets.token_bytes(_TOKEN_BYTES))]
    probes = [path_for(f"probe {name}") for name in names]
    try:
        with contextlib.suppress(OSError):  # then this rank is a host of its own
            probes[gloo.rank()].touch(0o600, exist_ok=False)
        _gather(gloo, b"\0")
        sees = _gather(gloo, bytes(map(os.path.exists, probes)))
    finally:
        with contextlib.suppress(OSError):
            probes[gloo.rank()].unlink()
    return [Host(names[ranks[0]], ranks) for ranks in partition(sees)]


def partition(sees: list[bytes]) -> list[list[int]]:
    """Sets of ranks that all see each other, split evenly where they are too large for one group."""
    machines: list[list[int]] = []
    for rank in range(len(sees)):
        for machine in machines:
            if all(sees[rank][other] and sees[other][rank] for other in machine):
                machine.append(rank)
                break
        else:
            machines.append([rank])
    sizes = [math.ceil(len(machine) / math.ceil(len(machine) / MAX_RANKS)) for machine in machines]
    return [
        machine[start : start + size]
        for machine, size in zip(machines, sizes)
        for start in range(0, len(machine), size)
    ]


def _gather(gloo: dist.ProcessGroupGloo, message: bytes) -> list[bytes]:
    own = torch.tensor(list(message), dtype=torch.uint8, device="cpu")
    gathered = [torch.empty_like(own) for _ in range(gloo.size())]
    gloo.allgather([gathered], [own]).wait()  # type: ignore[attr-defined]
    return [bytes(tensor.tolist()) for tensor in gathered]
