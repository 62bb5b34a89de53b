"""The "restride" backend of torch.distributed. Importing this module registers it.

`Routes` decides between shared memory and gloo, and any call can reach it through torch's dispatcher. That is slow, so
the methods here go there directly when the call is in its usual form and nothing is watching the dispatcher.
"""

import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C import _len_torch_dispatch_stack as _count_modes
from torch._C._distributed_c10d import AllreduceOptions, AllToAllOptions
from torch.autograd import profiler

from restride.collectives.host.channel import Channel, require_supported_system
from restride.torch.distributed_dispatch import COLLECTIVES, MESSAGES, Collective, dispatch, hide_from_compiler, serve
from restride.torch.distributed_hosts import find_hosts
from restride.torch.distributed_messages import Messages, MessageWork
from restride.torch.distributed_refusals import RefusalLog
from restride.torch.distributed_routes import Routes
from restride.torch.distributed_steps import Steps, is_ordinary
from restride.torch.distributed_support import DEVICES, NAME
from restride.torch.distributed_work import Work, allows_inflight

# These functions of torch.distributed need no Work back from a synchronous call. See `_finished`.
_DIST_ALL_REDUCE, _DIST_ALL_TO_ALL = (
    inspect.unwrap(each).__code__ for each in (dist.all_reduce, dist.all_to_all_single)
)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class ProcessGroupRestride(dist.ProcessGroup):
    """`global_ranks` are the members' ranks in the default group, by which errors name them."""

    # The general forms of the two methods that have a fast path below. `_override` makes them, as it does the other
    # collectives.
    _any_allreduce: Callable[..., Any]
    _any_all_to_all_single: Callable[..., Any]

    def __init__(self, store: c10d.Store, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        require_supported_system()
        size = len(global_ranks)
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._global_ranks, self._splits = store, list(global_ranks), 0
        gloo = dist.ProcessGroupGloo(c10d.PrefixStore("gloo", store), rank, size, timeout)
        gloo.options.global_ranks_in_group = self._global_ranks

        hosts = find_hosts(gloo)
        self.hosts = [[global_ranks[member] for member in host.ranks] for host in hosts]
        index, host = next((index, host) for index, host in enumerate(hosts) if rank in host.ranks)
        channel = Channel(host.name, host.ranks.index(rank), self.hosts[index], timeout.total_seconds())
        leaders = None
        if len(hosts) > 1 and rank == host.ranks[0]:
            leaders = dist.ProcessGroupGloo(c10d.PrefixStore(hosts[0].name, store), index, len(hosts), timeout)
        refusals = RefusalLog(c10d.PrefixStore(hosts[0].name, store), channel, rank, self._global_ranks)
        self._routes = Routes(channel, Steps(channel, rank, size, leaders), gloo, refusals)
        self._close = weakref.finalize(self, self._routes.close)

        # A twin of this group that has torch's own methods. Calling those through `super()` would reach the overrides
        # again.
        self._plain = dist.ProcessGroup(store, rank, size)
        for group in (self, self._plain):
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            for device in DEVICES:
                group._register_backend(device, dist.ProcessGroup.BackendType.GLOO, gloo)
            serve(group, self._routes)

    def allreduce(self, *arguments: Any, **keywords: Any) -> Any:
        # The fast path: one plain tensor, with a dtype and an op that an earlier call has stored a call spec for.
        if len(arguments) == 2 and not (keywords or profiler._is_profiler_enabled or _count_modes()):
            tensors, options = arguments
            is_usual = type(options) is AllreduceOptions and type(tensors) is list and len(tensors) == 1
            if is_usual and type(tensor := tensors[0]) in _PLAIN_TYPES:
                routes, wanted = self._routes, options.reduceOp
                for op, call_spec in routes.call_specs.get(tensor.dtype, ()):
                    if wanted == op:
                        try:
                            if not options.asyncOp and routes.run_at_once(call_spec, tensor, tensor, options):
                                return _finished(tensors, _DIST_ALL_REDUCE)
                            if is_ordinary(tensor) and not allows_inflight():
                                return routes.repeat_allreduce(call_spec, tensors, options)
                        except BaseException:
                            routes.count_refusal()
                            raise
        return self._any_allreduce(*arguments, **keywords)

    def all_to_all_single(self, *arguments: Any, **keywords: Any) -> Any:
        # The fast path: a synchronous call on plain tensors, in equal shares.
        if len(arguments) == 5 and not (keywords or profiler._is_profiler_enabled or _count_modes()):
            output, input, received, sent, options = arguments
            is_usual = type(options) is AllToAllOptions and type(output) is type(input) is torch.Tensor
            is_simple = is_usual and type(received) is type(sent) is list and not (received or sent or options.asyncOp)
            try:
                if is_simple and self._routes.run_at_once("all_to_all", input, output, options):
                    return _finished([output], _DIST_ALL_TO_ALL)
            except BaseException:
                self._routes.count_refusal()
                raise
        return self._any_all_to_all_single(*arguments, **keywords)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ProcessGroupRestride | None":
        """The group of `ranks` in ascending order, or None on a rank that is not one of them."""
        members = sorted(map(operator.index, ranks))
        if not members or len(set(members)) < len(members) or not set(members) <= set(range(self.size())):
            raise RuntimeError(f"cannot split off ranks {members}: expected distinct ranks from 0 to {self.size() - 1}")
        kinds = {device.type for device in device_types or DEVICES}
        if "cpu" not in kinds or not kinds <= {device.type for device in DEVICES}:
            raise RuntimeError(f"cannot split for the devices {sorted(kinds)}: expected cpu, and perhaps cuda")
        if group_name is None:
            group_name = f"{self.group_name}:split:{members}"
        if group_desc is None:
            group_desc, self._splits = f"{self.group_desc}:split:{self._splits}", self._splits + 1
        if self.rank() not in members:
            return None
        if timeout is None:
            timeout = (opts or self._get_backend(DEVICES[0]).options)._timeout
        # The keys of an earlier split with the same name and ranks are still in the store.
        prefix = f"split/{group_name}/{members}"
        store = c10d.PrefixStore(f"{prefix}/{self._store.add(f'{prefix}/count/{self.rank()}', 1)}", self._store)
        global_ranks = [self._global_ranks[member] for member in members]
        group = ProcessGroupRestride(store, members.index(self.rank()), global_ranks, timeout)
        return group._named(group_name, group_desc)

    def merge_remote_group(
        self,
        store: c10d.Store,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroupRestride":
        """The group of the `size` processes that call this with one store, ranked in the order of their arrival."""
        group = ProcessGroupRestride(store, store.add("restride/merged", 1) - 1, range(size), timeout)
        return group._named(group_name or f"{self.group_name}:merge", group_desc or f"{self.group_desc}:merge")

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> c10d.Store:
        return self._store

    def shutdown(self) -> None:
        self._routes.runner.drain()
        self._close()
        self._plain.shutdown()

    def abort(self) -> None:
        self._close()
        self._plain.abort()

    def _named(self, name: str, description: str) -> "ProcessGroupRestride":
        self._set_group_name(name)  # type: ignore[arg-type]
        self._set_group_desc(description)
        return self


def _finished(tensors: list[torch.Tensor], needs_no_work: CodeType) -> Work | None:
    """A finished Work, or None if the method was called from the function `needs_no_work`.

    Making a Work costs more than a small all-reduce.
    """
    try:
        if sys._getframe(2).f_code is needs_no_work:
            return None
    except ValueError:  # called from a C++ thread
        pass
    return Work(tensors)


def _override(collective: Collective) -> Callable[..., Any]:
    name, route = collective.methods[0], getattr(Routes, collective.methods[0])

    def method(self: ProcessGroupRestride, *arguments: Any, **keywords: Any) -> Any:
        given = (*arguments, keywords["opts"]) if keywords.keys() == {"opts"} else () if keywords else arguments
        is_usual = len(given) == collective.operands + 1 and type(given[-1]) is collective.options
        is_watched = profiler._is_profiler_enabled or _count_modes() or allows_inflight()
        try:
            work = route(self._routes, *given) if is_usual and not is_watched else None
            return work or dispatch(getattr(self._plain, name), *arguments, **keywords)
        except BaseException:
            self._routes.count_refusal()
            raise

    return method


def _override_message(name: str) -> Callable[..., Any]:
    route, count = getattr(Messages, name), 2 if name == "recv_anysource" else 3

    def method(self: ProcessGroupRestride, *arguments: Any, **keywords: Any) -> Any:
        is_usual = len(arguments) == count and not (keywords or profiler._is_profiler_enabled or _count_modes())
        try:
            work = route(self._routes.messages, *arguments) if is_usual and not allows_inflight() else None
            return work or dispatch(getattr(self._plain, name), *arguments, **keywords)
        except BaseException:
            positional = arguments[1] if count == 3 and len(arguments) > 1 else None
            self._routes.count_refused_message(keywords.get("dstRank", keywords.get("srcRank", positional)))
            raise

    return method


for _name in MESSAGES.values():
    setattr(ProcessGroupRestride, _name, _override_message(_name))
for _collective in COLLECTIVES:
    if hasattr(Routes, _collective.methods[0]):
        for _name in _collective.methods:
            setattr(
                ProcessGroupRestride,
                f"_any_{_name}" if _name in vars(ProcessGroupRestride) else _name,
                _override(_collective),
            )
hide_from_compiler(*vars(ProcessGroupRestride).values(), *vars(Work).values(), *vars(MessageWork).values())


def _create(options: Any, _: object) -> ProcessGroupRestride:
    global_ranks = options.global_ranks_in_group or range(options.group_size)
    return ProcessGroupRestride(options.store, options.group_rank, global_ranks, options.timeout)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=[device.type for device in DEVICES])
