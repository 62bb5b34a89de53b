"""The "restride" backend of torch.distributed. Importing this module registers it.

Each override below returns None where it has no fast path, and the call then goes to gloo. So do the methods that are
not overridden, such as send and recv, because gloo is registered as the group's backend.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from restride.collectives.channel import Channel, require_supported_system
from restride.collectives.dense import plain_tensor_address
from restride.torch.distributed_hosts import find_hosts
from restride.torch.distributed_steps import OPS, Steps, is_ordinary
from restride.torch.distributed_work import Runner, Step, Work

NAME = "restride"

_ALLREDUCE_OPTIONS = c10d.AllreduceOptions
# What a synchronous all-reduce returns. Its caller only waits for it, and a new one costs more than the all-reduce.
_FINISHED = Work([])


def _or_gloo(options_type: type, name: str = "") -> Callable[[Callable[..., Work | None]], Any]:
    """Give a method the default options of the one that it overrides, and gloo for other overloads and for None."""

    def decorate(fast: Callable[..., Work | None]) -> Any:
        count = len(inspect.signature(fast).parameters) - 1

        @functools.wraps(fast)
        def method(self: "ProcessGroupRestride", *arguments: Any, **keywords: Any) -> Any:
            given = arguments if len(arguments) == count else (*arguments, keywords.get("opts") or options_type())
            if len(given) == count and isinstance(given[-1], options_type) and keywords.keys() <= {"opts"}:
                work = fast(self, *given)
                if work is not None:
                    return work
            return self._through_gloo(name or fast.__name__, *arguments, **keywords)

        return method

    return decorate


def _always_gloo(name: str) -> Any:
    return lambda self, *arguments, **keywords: self._through_gloo(name, *arguments, **keywords)


class ProcessGroupRestride(dist.ProcessGroup):
    """`global_ranks` are the members' ranks in the default group, by which errors name them."""

    def __init__(self, store: c10d.Store, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        require_supported_system()
        size = len(global_ranks)
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._gloo = dist.ProcessGroup(store, rank, size)
        backend = dist.ProcessGroupGloo(c10d.PrefixStore("gloo", store), rank, size, timeout)
        for group in (self, self._gloo):
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            for device in ("cpu", "cuda"):
                group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
        self._gloo_may_be_busy = False

        hosts = find_hosts(self._gloo)
        self.hosts = [[global_ranks[member] for member in host.ranks] for host in hosts]
        index, host = next((index, host) for index, host in enumerate(hosts) if rank in host.ranks)
        self._channel = Channel(host.name, host.ranks.index(rank), self.hosts[index], timeout.total_seconds())
        self._runner = Runner()
        self._close = weakref.finalize(self, _close, self._channel, self._runner)
        leaders = None
        if len(hosts) > 1 and rank == host.ranks[0]:
            leaders = dist.ProcessGroupGloo(c10d.PrefixStore(hosts[0].name, store), index, len(hosts), timeout)
        self._steps = Steps(self._channel, rank, size, leaders)
        self._is_one_host = len(hosts) == 1
        self._recipes: dict[torch.dtype, list[tuple[object, np.ndarray]]] = {}

    def allreduce(self, tensors: Any, *arguments: Any, **keywords: Any) -> Any:  # type: ignore[override]
        # The call that must take microseconds: a plain tensor, with a dtype and an op that have been here before.
        if type(tensors) is list and len(tensors) == 1 and arguments and type(arguments[0]) is _ALLREDUCE_OPTIONS:
            tensor, options, runner = tensors[0], arguments[0], self._runner
            if address := plain_tensor_address(tensor):
                wanted = options.reduceOp
                for op, recipe in self._recipes.get(tensor.dtype, ()):
                    if wanted == op:
                        if not options.asyncOp:
                            with runner.lock:
                                if not runner.backlog:
                                    self._channel.run(recipe, address, address, tensor.numel())
                                    return _FINISHED
                        return self._submit([self._steps.direct(recipe, tensor, tensor)], tensors, options)
        return self._any_allreduce(tensors, *arguments, **keywords)

    @_or_gloo(c10d.AllreduceOptions, "allreduce")
    def _any_allreduce(self, tensors: Any, options: Any) -> Work | None:
        return self._reduce_each(tensors, options) if _is_one(tensors) else None

    @_or_gloo(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: Any, options: Any) -> Work | None:
        return self._reduce_each(tensors, options)

    @_or_gloo(c10d.BroadcastOptions)
    def broadcast(self, tensors: Any, options: Any) -> Work | None:
        root = options.rootRank
        if not (self._is_one_host and _is_one(tensors) and is_ordinary(tensors[0]) and 0 <= root < self.size()):
            return None
        return self._submit([self._steps.broadcast(tensors[0], root)], tensors, options)

    @_or_gloo(c10d.AllgatherOptions)
    def allgather(self, outputs: Any, inputs: Any, options: Any) -> Work | None:
        if not (self._is_one_host and _is_one(outputs) and _is_one(inputs) and self._are_shares(outputs[0], inputs[0])):
            return None
        return self._submit([self._steps.all_gather_list(outputs[0], inputs[0])], outputs[0], options)

    @_or_gloo(c10d.AllgatherOptions)
    def all_gather_single(self, output: Any, input: Any, options: Any) -> Work | None:
        return self._gather_each([output], [input], options)

    @_or_gloo(c10d.AllgatherOptions)
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, options: Any) -> Work | None:
        return self._gather_each(outputs, inputs, options)

    @_or_gloo(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outputs: Any, inputs: Any, options: Any) -> Work | None:
        if not (_is_one(outputs) and _is_one(inputs) and self._are_shares(inputs[0], outputs[0])):
            return None
        return self._scatter_each(outputs, [torch.stack([share.data for share in inputs[0]])], options)

    @_or_gloo(c10d.ReduceScatterOptions)
    def reduce_scatter_single(self, output: Any, input: Any, options: Any) -> Work | None:
        return self._scatter_each([output], [input], options)

    @_or_gloo(c10d.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, options: Any) -> Work | None:
        return self._scatter_each(outputs, inputs, options)

    @_or_gloo(c10d.BarrierOptions)
    def barrier(self, options: Any) -> Work | None:
        steps = [self._steps.barrier(max(options.timeout.total_seconds(), 0))] if self._is_one_host else []
        # A barrier also completes the collectives before it, and only gloo knows about those that went to it.
        if self._gloo_may_be_busy or not self._is_one_host:
            started = self._through_gloo("barrier", options)
            self._gloo_may_be_busy = False
            steps.append(lambda may_postpone: not may_postpone and started.wait())
        return self._submit(steps, [], options)

    allgather_coalesced = _always_gloo("allgather_coalesced")
    all_to_all_single = _always_gloo("all_to_all_single")
    alltoall = _always_gloo("alltoall")
    gather = _always_gloo("gather")
    reduce = _always_gloo("reduce")
    scatter = _always_gloo("scatter")

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> c10d.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._channel.timeout = timeout.total_seconds()
        self._gloo.set_timeout(timeout)

    def shutdown(self) -> None:
        self._runner.drain()
        self._close()
        self._gloo.shutdown()

    def abort(self) -> None:
        self._close()
        self._gloo.abort()

    def _reduce_each(self, tensors: Any, options: Any) -> Work | None:
        op = self._reduction(tensors, options)
        if op is None:
            return None
        known = self._recipes.setdefault(tensors[0].dtype, [])
        if self._is_one_host and not any(seen is OPS[op] for seen, _ in known):
            known.append((OPS[op], self._steps.all_reduce_recipe(tensors[0].dtype, op)))
        return self._submit([self._steps.all_reduce(tensor, op) for tensor in tensors], tensors, options)

    def _gather_each(self, outputs: Any, inputs: Any, options: Any) -> Work | None:
        if not (self._is_one_host and self._are_wholes(outputs, inputs)):
            return None
        return self._submit(list(map(self._steps.all_gather, outputs, inputs)), outputs, options)

    def _scatter_each(self, outputs: Any, inputs: Any, options: Any) -> Work | None:
        op = self._reduction(inputs, options)
        if op is None or not self._are_wholes(inputs, outputs):
            return None
        return self._submit([self._steps.reduce_scatter(*pair, op) for pair in zip(outputs, inputs)], outputs, options)

    def _reduction(self, tensors: Any, options: Any) -> str | None:
        """The name of the op, if it has a fast path for all of `tensors`."""
        wanted = options.reduceOp
        op = next((name for name, known in OPS.items() if wanted == known), None)
        if op is None or not isinstance(tensors, list) or not tensors:
            return None
        return op if all(is_ordinary(each) and self._steps.can_reduce(each.dtype, op) for each in tensors) else None

    def _are_wholes(self, wholes: Any, parts: Any) -> bool:
        """Whether each whole has room for exactly one of its part from every rank."""
        return len(wholes) == len(parts) and all(
            is_ordinary(whole)
            and is_ordinary(part)
            and (whole.dtype, whole.numel()) == (part.dtype, self.size() * part.numel())
            for whole, part in zip(wholes, parts)
        )

    def _are_shares(self, shares: Any, model: Any) -> bool:
        """Whether there is one tensor like `model` for every rank."""
        return (
            isinstance(shares, list)
            and len(shares) == self.size()
            and is_ordinary(model)
            and all(is_ordinary(share) and (share.dtype, share.shape) == (model.dtype, model.shape) for share in shares)
        )

    def _submit(self, steps: Sequence[Step], tensors: list[Tensor], options: Any) -> Work:
        try:
            return self._runner.submit(steps, tensors, options.asyncOp)
        except BaseException as error:
            # Some of the steps may have run, so this rank is no longer where the others think it is.
            self._channel.abandon(error)
            raise

    def _through_gloo(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self._channel.require_open()
        self._gloo_may_be_busy = True
        return getattr(self._gloo, name)(*arguments, **keywords)


def _is_one(tensors: object) -> bool:
    return isinstance(tensors, list) and len(tensors) == 1


def _close(channel: Channel, runner: Runner) -> None:
    channel.close()
    runner.stop()


def _create(options: Any, _: object) -> ProcessGroupRestride:
    global_ranks = options.global_ranks_in_group or range(options.group_size)
    return ProcessGroupRestride(options.store, options.group_rank, global_ranks, options.timeout)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
