"""The process group, and the two ways by which a call reaches its `Routes`. Importing this module registers it.

Any call can come through torch's dispatcher, where all overloads, C++ callers, modes and tensor subclasses end up.
torch's kernel for a collective calls the group's `Backend`, a class that Python cannot extend. So `serve` puts a kernel
just before it, which offers the call to the group's `Routes`. Other groups' calls pass straight on.

That is slow, so the group's methods go to `Routes` directly when the call is in its usual form and nothing is watching
the dispatcher.
"""

import inspect
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C import _len_torch_dispatch_stack as _count_modes
from torch._C._distributed_c10d import AllreduceOptions, AllToAllOptions
from torch._C._dynamo import eval_frame
from torch.autograd import profiler

from restride.caches import cached
from restride.collectives.host.channel import Channel, require_supported_system
from restride.torch.distributed import DEVICES, NAME
from restride.torch.distributed.routing import Options, RefusalLog, Routes
from restride.torch.distributed.shared_memory import Messages, MessageWork, Steps, find_hosts, is_ordinary
from restride.torch.distributed.work import Work, allows_inflight

# These functions of torch.distributed need no Work back from a synchronous call. See `_finished`.
_DIST_ALL_REDUCE, _DIST_ALL_TO_ALL = (
    inspect.unwrap(each).__code__ for each in (dist.all_reduce, dist.all_to_all_single)
)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Collective(NamedTuple):
    """An operator of `torch.ops.c10d`, and the methods of ProcessGroup that call it. `Routes` uses the first name."""

    operator: str
    methods: tuple[str, ...]
    # The first overload takes this many tensors or lists, and then options of this type.
    operands: int
    options: type


COLLECTIVES = (
    Collective("allreduce_", ("allreduce",), 1, c10d.AllreduceOptions),
    Collective("allreduce_coalesced_", ("allreduce_coalesced",), 1, c10d.AllreduceCoalescedOptions),
    Collective("broadcast_", ("broadcast",), 1, c10d.BroadcastOptions),
    Collective("allgather_", ("allgather",), 2, c10d.AllgatherOptions),
    Collective("allgather_coalesced_", ("allgather_coalesced",), 2, c10d.AllgatherOptions),
    Collective("_allgather_base_", ("all_gather_single", "_allgather_base"), 2, c10d.AllgatherOptions),
    Collective(
        "allgather_into_tensor_coalesced_",
        ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        2,
        c10d.AllgatherOptions,
    ),
    Collective("reduce_scatter_", ("reduce_scatter",), 2, c10d.ReduceScatterOptions),
    Collective(
        "_reduce_scatter_base_", ("reduce_scatter_single", "_reduce_scatter_base"), 2, c10d.ReduceScatterOptions
    ),
    Collective(
        "reduce_scatter_tensor_coalesced_",
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
        2,
        c10d.ReduceScatterOptions,
    ),
    Collective("reduce_", ("reduce",), 1, c10d.ReduceOptions),
    Collective("gather_", ("gather",), 2, c10d.GatherOptions),
    Collective("scatter_", ("scatter",), 2, c10d.ScatterOptions),
    Collective("alltoall_", ("alltoall",), 2, c10d.AllToAllOptions),
    Collective("alltoall_base_", ("all_to_all_single", "alltoall_base"), 4, c10d.AllToAllOptions),
    Collective("barrier", ("barrier",), 0, c10d.BarrierOptions),
)
# The operators for messages, and the methods of ProcessGroup and of `Messages` that take the same arguments.
MESSAGES = {"send": "send", "recv_": "recv", "recv_any_source_": "recv_anysource"}

_routes: "weakref.WeakKeyDictionary[dist.ProcessGroup, Routes]" = weakref.WeakKeyDictionary()
_installing = threading.Lock()
# During `dispatch`, `_caller.works` collects the works that the kernels start on this thread.
_caller = threading.local()


def serve(group: dist.ProcessGroup, routes: Routes) -> None:
    """From now on, `routes` is offered the group's collectives."""
    with _installing:
        _install_kernels()
    _routes[group] = routes


def dispatch(method: Callable[..., dist.Work], *arguments: Any, **keywords: Any) -> dist.Work:
    """Call one of torch's own methods. If it returns a `Work.handle`, which cannot be polled, give the `Work`."""
    outer, works = getattr(_caller, "works", None), list[Work]()
    _caller.works = works
    try:
        result = method(*arguments, **keywords)
    finally:
        _caller.works = outer
    return next((work for work in works if work.handle is result), result)


def hide_from_compiler(*functions: object) -> None:
    """Keep torch.compile out of `functions`, at no cost to a call.

    After a graph break it traces any Python that runs, and it fails on a process group.
    """
    skip = eval_frame._FrameAction.SKIP
    for function in filter(inspect.isfunction, functions):
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


@cached
def _install_kernels() -> object:
    """The kernels last as long as the library, which the cache keeps."""
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for collective in COLLECTIVES:
        # Not in place of the CPU kernel: Python can only call that with the GIL held, which deadlocks gloo's threads.
        library.impl(collective.operator, _kernel(collective), "BackendSelect", with_keyset=True)
    for name, method in MESSAGES.items():
        library.impl(name, _message_kernel(name, method), "BackendSelect", with_keyset=True)
    return library


def _kernel(collective: Collective) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, collective.operator).default
    names = [argument.name for argument in operator._schema.arguments]
    group_position, returns_outputs = names.index("process_group"), len(operator._schema.returns) == 2
    route = getattr(Routes, collective.methods[0], None)

    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        routes = _routes.get(dist.ProcessGroup.unbox(arguments[group_position]))
        onward = keys.remove(torch.DispatchKey.BackendSelect)
        if routes is None or keys.has(torch.DispatchKey.Meta):
            return operator.redispatch(onward, *arguments)
        try:
            operands = (*arguments[:group_position], *arguments[group_position + 1 :])[: collective.operands]
            options = _options(dict(zip(names, arguments)))
            if route and (work := route(routes, *operands, options)):
                return (arguments[0], _boxed(work)) if returns_outputs else _boxed(work)
            return routes.start_on_gloo(lambda: operator.redispatch(onward, *arguments), options)
        except BaseException:
            if not _is_in_a_method():
                routes.count_refusal()
            raise

    hide_from_compiler(kernel)
    return kernel


def _message_kernel(name: str, method: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default

    def kernel(keys: torch.DispatchKeySet, tensors: Any, group: Any, *numbers: int) -> Any:
        routes, onward = _routes.get(dist.ProcessGroup.unbox(group)), keys.remove(torch.DispatchKey.BackendSelect)
        if routes is None or keys.has(torch.DispatchKey.Meta):
            return operator.redispatch(onward, tensors, group, *numbers)
        peer = None if method == "recv_anysource" else numbers[0]
        try:
            if work := getattr(routes.messages, method)(tensors, *numbers):
                return _boxed(work)
            routes.before_message_on_gloo(peer)
            return operator.redispatch(onward, tensors, group, *numbers)
        except BaseException:
            if not _is_in_a_method():
                routes.count_refused_message(peer)
            raise

    hide_from_compiler(kernel)
    return kernel


def _is_in_a_method() -> bool:
    """Whether a kernel was reached through `dispatch`. The group's method then counts a refusal, so it must not."""
    return getattr(_caller, "works", None) is not None


def _boxed(work: Work) -> object:
    work = work.with_handle()
    if (works := getattr(_caller, "works", None)) is not None:
        works.append(work)
    return work.handle.boxed()


def _options(arguments: dict[str, Any]) -> Options:
    """From an operator's arguments, of which torch leaves out the last ones if they have their defaults."""
    return Options(
        timeout=timedelta(milliseconds=arguments.get("timeout", -1)),
        asyncOp=arguments.get("async_op", True),
        reduceOp=dist.ReduceOp.RedOpType(arguments["reduce_op"].op()) if "reduce_op" in arguments else None,
        rootRank=arguments.get("root_rank", 0),
        rootTensor=arguments.get("root_tensor", 0),
    )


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
