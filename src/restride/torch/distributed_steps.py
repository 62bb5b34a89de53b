"""Collectives on tensors as steps: in shared memory within a host, and through gloo between the hosts' first ranks.

As with gloo, autograd does not see them: they take tensors that require grad, and leave version counters alone.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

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
from restride.collectives.reduction import is_reducible
from restride.ops.assembly import copyto
from restride.ops.views import contiguous
from restride.torch.distributed_work import Step

OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}
_NOT_IN_GLOO = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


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
    """With several hosts, the first rank of each is given `leaders`, their gloo group."""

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
        call_call_spec = call_spec("broadcast", self._size, from_torch(tensor.dtype), root=root)
        return self.in_place(call_call_spec, tensor, is_written=self._rank != root)

    def reduce(self, tensor: Tensor, op: str, root: int) -> Step:
        call_call_spec = call_spec("reduce", self._size, from_torch(tensor.dtype), op, root=root)
        return self.in_place(call_call_spec, tensor, is_written=self._rank == root)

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
            call_call_spec = call_spec("reduce_scatter", self._size, from_torch(input.dtype), op)
            return self._between(call_call_spec, output, input)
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
        call_call_spec = self.channel.remember("all_to_all", dtype, call_spec("all_to_all", self._size, dtype))
        pieces = arguments.split(values_of(input), sent), arguments.split(written.to_numpy(write=True), received)
        return _then_settle(staging.prepare_all_to_all(self.channel, call_call_spec, *pieces), [written])

    def deal(self, kind: str, outputs: Mapping[int, Tensor], inputs: Mapping[int, Tensor], root: int = 0) -> Step:
        """The tensors, all of one dtype, are listed under the rank that each comes from or goes to."""
        dtype, ranks = from_torch(next(iter({**inputs, **outputs}.values())).dtype), range(self._size)
        written, nothing = {rank: written_operand(output) for rank, output in outputs.items()}, np.empty(0, dtype)
        sources = [values_of(inputs[rank]) if rank in inputs else nothing for rank in ranks]
        outs = [written[rank].to_numpy(write=True) if rank in written else nothing for rank in ranks]
        run = staging.prepare_all_to_all(self.channel, call_spec(kind, self._size, dtype, root=root), sources, outs)
        return _then_settle(run, written.values())

    def in_place(self, call_call_spec: np.ndarray, tensor: Tensor, is_written: bool = True) -> Step:
        _require_usable(tensor, is_written)
        alias = tensor.data

        def run_staged() -> None:
            values, written = values_of(alias), written_operand(alias) if is_written else None
            staging.run_in_place(
                self.channel, call_call_spec, values.dtype, values, written and written.to_numpy(write=True)
            )
            if written:
                settle(written)

        return self._direct_or(run_staged, call_call_spec, alias, alias)

    def _between(self, call_call_spec: np.ndarray, output: Tensor, input: Tensor) -> Step:
        _require_usable(output, write=True)
        _require_usable(input)
        output, input = output.data, input.data

        def run_staged() -> None:
            values, written = values_of(input), written_operand(output)
            staging.run_between(self.channel, call_call_spec, values.dtype, values, written.to_numpy(write=True))
            settle(written)

        return self._direct_or(run_staged, call_call_spec, input, output)

    def _direct_or(self, run_staged: Callable[[], None], call_call_spec: np.ndarray, *aliases: Tensor) -> Step:
        """A step that runs natively on the tensors, or calls `run_staged` if the builtin declines them.

        It holds aliases (`.data`), since the caller may point its tensors elsewhere before the step has run.
        """

        def step(may_postpone: bool) -> bool:
            is_done = self.channel.run(call_call_spec, *aliases, may_postpone=may_postpone)
            return self._whole(run_staged)(may_postpone) if is_done is None else is_done

        return step

    def _whole(self, action: Callable[[], object]) -> Step:
        """`action` as a step. It cannot stop halfway, so it is always postponed where that is allowed."""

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
