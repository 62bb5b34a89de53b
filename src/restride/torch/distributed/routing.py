"""Which of a group's collectives go through shared memory, and which through gloo.

A method of `Routes` that is named after one of ProcessGroup's takes the arguments of its first overload, and returns
None to leave the call to gloo. Every rank must decide alike, so the decision depends only on what the ranks have to
agree on anyway.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from restride.collectives.errors import CollectiveError, out_of_step
from restride.collectives.host.channel import Channel
from restride.collectives.host.mailbox import intended_peers
from restride.runtime.native.arrays import connect_torch
from restride.torch.distributed.shared_memory import OPS, Messages, Steps, is_ordinary
from restride.torch.distributed.work import Runner, Step, Work

_POLL_SECONDS = 0.005

_NO_TIME = timedelta(0)
_begin_span = torch._C._autograd._record_function_with_args_enter


class _Scope(NamedTuple):
    """The ranks that must all have been refused: the whole group for a collective, and two for a message."""

    name: str
    ranks: tuple[int, ...]


class RefusalLog:
    """Keeps a rank whose call was refused from pairing its next call with the others' current one, on gloo.

    Shared memory compares the ranks' counts of refusals with every call. gloo has no room for a count, so a rank notes
    each refusal in the store, and before it next uses gloo it waits until the others have noted the same one.

    `labels[rank]` is the number by which error messages name that rank.
    """

    def __init__(self, store: c10d.Store, channel: Channel, rank: int, labels: list[int]) -> None:
        self._store, self._channel, self._rank, self._labels = store, channel, rank, labels
        self._counts: Counter[_Scope] = Counter()
        # The store's key for the last refusal, until it is known that the other members have it too.
        self._unconfirmed: dict[_Scope, str] = {}
        self._everyone = _Scope("all", tuple(range(len(labels))))
        # Part of a collective's key, so that refusals on either side of an asynchronous call do not pass for the same.
        self.started_on_gloo = 0

    def note_collective(self) -> None:
        self._note(self._everyone, self.started_on_gloo)

    def note_message(self, peers: Iterable[int]) -> None:
        for peer in peers:
            self._note(self._pair_with(peer), 0)

    def confirm_collectives(self, timeout: float) -> None:
        self._confirm(self._everyone, timeout)

    def confirm_messages(self, peers: Iterable[int], timeout: float) -> None:
        for peer in peers if self._unconfirmed else ():
            self._confirm(self._pair_with(peer), timeout)

    def _pair_with(self, peer: int) -> _Scope:
        first, second = sorted((self._rank, peer))
        return _Scope(f"{first}-{second}", (first, second))

    def _note(self, scope: _Scope, position: int) -> None:
        self._counts[scope] += 1
        key = self._unconfirmed[scope] = f"refused/{scope.name}/{position}/{self._counts[scope]}"
        self._store.set(f"{key}/{self._rank}", "1")

    def _confirm(self, scope: _Scope, timeout: float) -> None:
        if (key := self._unconfirmed.get(scope)) is None:
            return
        deadline, missing = time.monotonic() + timeout, list(scope.ranks)
        try:
            while True:
                # In this order, because a rank may leave as soon as it has noted the refusal.
                gone = {self._channel.labels[rank] for rank in self._channel.gone_ranks()}
                missing = [rank for rank in missing if not self._store.check([f"{key}/{rank}"])]
                if not missing:
                    break
                if any(self._labels[rank] in gone for rank in missing) or time.monotonic() > deadline:
                    counts = {self._labels[rank]: int(rank not in missing) for rank in scope.ranks}
                    raise CollectiveError(out_of_step(counts))
                time.sleep(_POLL_SECONDS)
        except BaseException as error:
            self._channel.abandon(error)
            raise
        del self._unconfirmed[scope]


class Options(NamedTuple):
    """The fields that are read from torch's options, such as `AllreduceOptions`. Any of those may stand for this."""

    timeout: timedelta
    asyncOp: bool = True
    reduceOp: Any = None
    rootRank: int = 0
    rootTensor: int = 0


class Timeout:
    """A call's own timeout, or else the group's.

    That is read from gloo's options, which all of torch's setters change.
    """

    def __init__(self, gloo: dist.ProcessGroupGloo) -> None:
        self._group_options = gloo.options
        # The running call's timeout, or its options: reading those is slow, and can wait until a rank is late.
        self.running: timedelta | Options = _NO_TIME

    def of(self, options: Options) -> timedelta:
        own = options.timeout
        return own if own > _NO_TIME else self._group_options._timeout

    def of_group(self) -> float:
        return float(self._group_options._timeout.total_seconds())

    def applied(self, limit: timedelta, step: Step) -> Step:
        def timed(may_postpone: bool) -> bool:
            self.running = limit
            return step(may_postpone)

        return timed

    def seconds(self) -> float:
        return (self.running if isinstance(self.running, timedelta) else self.of(self.running)).total_seconds()


class Routes:
    def __init__(self, channel: Channel, steps: Steps, gloo: dist.ProcessGroupGloo, refusals: RefusalLog) -> None:
        self._refusals = refusals
        self.channel, self.runner, self.timeout = channel, Runner(), Timeout(gloo)
        connect_torch()
        channel.current_timeout = self.timeout.seconds
        self._gloo_may_be_busy = False
        self.messages = Messages(channel, self.timeout.of_group, steps.is_one_host)
        # For each dtype, the ops that have been through an all-reduce on one host, and their call specs.
        self.call_specs: dict[torch.dtype, list[tuple[object, np.ndarray]]] = {}
        self._steps, self._gloo, self._size, self._is_one_host = steps, gloo, gloo.size(), steps.is_one_host

    def allreduce(self, tensors: Any, options: Options) -> Work | None:
        return self.allreduce_coalesced(tensors, options) if _is_one(tensors) else None

    def allreduce_coalesced(self, tensors: Any, options: Options) -> Work | None:
        op = self._reduction(tensors, options)
        if op is None:
            return None
        known = self.call_specs.setdefault(tensors[0].dtype, [])
        if self._is_one_host and not any(seen is OPS[op] for seen, _ in known):
            known.append((OPS[op], self._steps.all_reduce_call_spec(tensors[0].dtype, op)))
        steps = [self._steps.all_reduce(tensor, op) for tensor in tensors]
        return self._submit("all_reduce", steps, tensors, tensors, options)

    def repeat_allreduce(self, call_spec: np.ndarray, tensors: list[Tensor], options: Options) -> Work:
        """An all-reduce of one tensor that `is_ordinary`, with its `call_spec` from `self.call_specs`."""
        return self._submit("all_reduce", [self._steps.in_place(call_spec, tensors[0])], tensors, tensors, options)

    def run_at_once(self, call_spec: object, input: Tensor, output: Tensor, options: Options) -> bool:
        """Run a synchronous call natively, on this thread. Gives False, having done nothing, if that is not possible.

        `call_spec` may also be the key under which the channel remembers one.
        """
        runner, channel = self.runner, self.channel
        with runner.lock, channel.lock:
            self.timeout.running = options
            try:
                return not runner.backlog and channel.attempt(call_spec, False, input, output) is not None
            except BaseException as error:
                channel.after_error(error)
                raise

    def broadcast(self, tensors: Any, options: Options) -> Work | None:
        root = options.rootRank
        if not (self._has_root(options) and options.rootTensor == 0 and _is_one(tensors) and is_ordinary(tensors[0])):
            return None
        return self._submit("broadcast", [self._steps.broadcast(tensors[0], root)], tensors, tensors, options)

    def allgather(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        if not (self._is_one_host and _is_one(outputs) and _is_one(inputs) and self._are_shares(outputs[0], inputs[0])):
            return None
        steps = [self._steps.all_gather_list(outputs[0], inputs[0])]
        return self._submit("all_gather", steps, outputs[0], inputs, options)

    def all_gather_single(self, output: Any, input: Any, options: Options) -> Work | None:
        return self.all_gather_single_coalesced([output], [input], options)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        if not (self._is_one_host and self._are_wholes(outputs, inputs)):
            return None
        return self._submit("all_gather", list(map(self._steps.all_gather, outputs, inputs)), outputs, inputs, options)

    def reduce_scatter(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        if not (_is_one(outputs) and _is_one(inputs) and self._are_shares(inputs[0], outputs[0])):
            return None
        return self.reduce_scatter_single(outputs[0], torch.stack([share.data for share in inputs[0]]), options)

    def reduce_scatter_single(self, output: Any, input: Any, options: Options) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], options)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        op = self._reduction(inputs, options)
        if op is None or not self._are_wholes(inputs, outputs):
            return None
        steps = [self._steps.reduce_scatter(*pair, op) for pair in zip(outputs, inputs)]
        return self._submit("reduce_scatter", steps, outputs, inputs, options)

    def reduce(self, tensors: Any, options: Options) -> Work | None:
        op = self._reduction(tensors, options)
        if op is None or not (self._has_root(options) and _is_one(tensors) and options.rootTensor == 0):
            return None
        return self._submit("reduce", [self._steps.reduce(tensors[0], op, options.rootRank)], tensors, tensors, options)

    def gather(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        if (shares := self._roots_shares(outputs, inputs, options)) is None:
            return None
        step = self._steps.exchange_lists(
            "gather", dict(enumerate(shares)), {options.rootRank: inputs[0]}, options.rootRank
        )
        return self._submit("gather", [step], shares, inputs, options)

    def scatter(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        if (shares := self._roots_shares(inputs, outputs, options)) is None:
            return None
        step = self._steps.exchange_lists(
            "scatter", {options.rootRank: outputs[0]}, dict(enumerate(shares)), options.rootRank
        )
        return self._submit("scatter", [step], outputs, shares, options)

    def alltoall(self, outputs: Any, inputs: Any, options: Options) -> Work | None:
        if not (
            self._is_one_host
            and self._is_per_rank(outputs)
            and self._is_per_rank(inputs)
            and _are_alike(*outputs, *inputs)
        ):
            return None
        step = self._steps.exchange_lists("all_to_all", dict(enumerate(outputs)), dict(enumerate(inputs)))
        return self._submit("all_to_all", [step], outputs, inputs, options)

    def all_to_all_single(self, output: Any, input: Any, received: Any, sent: Any, options: Options) -> Work | None:
        if not (self._is_one_host and _are_alike(output, input) and type(received) is type(sent) is list):
            return None
        step = self._steps.all_to_all(output, input, received, sent)
        return self._submit("all_to_all", [step], [output], [input], options)

    def barrier(self, options: Options) -> Work:
        steps: list[Step] = [self.channel.barrier] if self._is_one_host else []
        # A barrier also completes the collectives before it, and only gloo knows about those that went to it.
        if self._gloo_may_be_busy or not self._is_one_host:
            gloo_options = dist.BarrierOptions()
            gloo_options.timeout = self.timeout.of(options)
            started = self.start_on_gloo(lambda: self._gloo.barrier(gloo_options), options)  # type: ignore[attr-defined]
            self._gloo_may_be_busy = False
            steps.append(lambda may_postpone: not may_postpone and started.wait())
        return self._submit("barrier", steps, [], [], options)

    def start_on_gloo(self, start: Callable[[], Any], options: Options) -> Any:
        """`start()`, for a collective that shared memory has declined."""
        self.channel.require_open()
        self._refusals.confirm_collectives(self.timeout.of(options).total_seconds())
        started = start()
        self._refusals.started_on_gloo += 1
        self._gloo_may_be_busy = True
        return started

    def before_message_on_gloo(self, peer: object) -> None:
        self._refusals.confirm_messages(self._intended_peers(peer), self.timeout.of_group())

    def count_refusal(self) -> None:
        """A collective has raised. Unless that closed the group, this rank never joined it."""

        def count(_: bool) -> bool:
            self.channel.count_refusal()
            return True

        if self.channel.is_open:
            # As a step, so that the asynchronous calls before it keep their count.
            self.runner.submit([count], [], is_async=True)
            self._refusals.note_collective()

    def count_refused_message(self, peer: object) -> None:
        if self.channel.is_open:
            if self._is_one_host:
                self.messages.mailbox.count_refusal(peer)
            self._refusals.note_message(self._intended_peers(peer))

    def close(self) -> None:
        self.channel.close()
        self.runner.stop()

    def _intended_peers(self, peer: object) -> list[int]:
        return intended_peers(peer, self._gloo.rank(), self._size)

    def _reduction(self, tensors: Any, options: Options) -> str | None:
        """The name of the op, if shared memory can reduce all of `tensors` with it."""
        wanted = options.reduceOp
        op = next((name for name, known in OPS.items() if wanted == known), None)
        if op is None or not isinstance(tensors, list) or not tensors:
            return None
        return op if all(is_ordinary(each) and self._steps.can_reduce(each.dtype, op) for each in tensors) else None

    def _has_root(self, options: Options) -> bool:
        return self._is_one_host and 0 <= options.rootRank < self._size

    def _is_per_rank(self, tensors: object) -> bool:
        return isinstance(tensors, list) and len(tensors) == self._size

    def _roots_shares(self, lists: Any, own: Any, options: Options) -> list[Tensor] | None:
        """The root's list of tensors in a gather or a scatter. [] on other ranks, and None for an unusual call."""
        if not (self._has_root(options) and _is_one(own) and isinstance(lists, list)):
            return None
        if options.rootRank != self.channel.rank:
            return [] if lists in ([], [[]]) and is_ordinary(own[0]) else None
        return lists[0] if _is_one(lists) and self._is_per_rank(lists[0]) and _are_alike(*lists[0], *own) else None

    def _are_wholes(self, wholes: Any, parts: Any) -> bool:
        """Whether each of `wholes` is exactly as large as the matching one of `parts` from all ranks together."""
        if not (isinstance(wholes, list) and isinstance(parts, list) and len(wholes) == len(parts)):
            return False
        return all(
            is_ordinary(whole)
            and is_ordinary(part)
            and (whole.dtype, whole.numel()) == (part.dtype, self._size * part.numel())
            for whole, part in zip(wholes, parts)
        )

    def _are_shares(self, shares: Any, model: Any) -> bool:
        """Whether there is one tensor like `model` for every rank."""
        return (
            self._is_per_rank(shares)
            and is_ordinary(model)
            and all(is_ordinary(share) and (share.dtype, share.shape) == (model.dtype, model.shape) for share in shares)
        )

    def _submit(
        self, title: str, steps: Sequence[Step], outputs: list[Tensor], inputs: list[Tensor], options: Options
    ) -> Work:
        # A step that runs later keeps the timeout that holds now.
        limit = self.timeout.of(options)
        if not self._is_one_host:
            self._refusals.confirm_collectives(limit.total_seconds())
            self._refusals.started_on_gloo += 1
        steps = [self.timeout.applied(limit, step) for step in steps]
        if profiler._is_profiler_enabled:
            steps = [_in_span(f"restride:{title}", inputs, steps)]
        try:
            return self.runner.submit(steps, outputs, options.asyncOp)
        except BaseException as error:
            # Some of the steps may have run, so this rank is no longer where the others think it is.
            self.channel.abandon(error)
            raise


def _in_span(title: str, inputs: list[Tensor], steps: Sequence[Step]) -> Step:
    """The steps as one, inside a span of the profiler.

    The span ends before the work does: a caller whose wait returns may stop the profiler, and so free its record.
    """
    remaining = deque(steps)
    # Through a future, torch ends the span with this thread's profiler, whichever thread gets there.
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(_begin_span(title, *inputs), ended)

    def run(may_postpone: bool) -> bool:
        try:
            while remaining and remaining[0](may_postpone):
                remaining.popleft()
        except BaseException:
            ended.set_result(None)
            raise
        if not remaining:
            ended.set_result(None)
        return not remaining

    return run


def _are_alike(*tensors: Any) -> bool:
    return all(is_ordinary(tensor) and tensor.dtype == tensors[0].dtype for tensor in tensors)


def _is_one(tensors: object) -> bool:
    return isinstance(tensors, list) and len(tensors) == 1
