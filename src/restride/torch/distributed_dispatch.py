"""Taking collectives from torch's dispatcher, where all overloads, C++ callers, modes and tensor subclasses end up.

torch's kernel for a collective calls the group's `Backend`, a class that Python cannot extend. So `serve` puts a kernel
just before it, which offers the call to the group's `Routes`. Other groups' calls pass straight on.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

from restride.caches import cached
from restride.torch.distributed_routes import Options, Routes
from restride.torch.distributed_work import Work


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
# During `dispatch`, `_caller.works` collects the works that the kernels below start on this thread.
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
    for operator, method in MESSAGES.items():
        library.impl(operator, _message_kernel(operator, method), "BackendSelect", with_keyset=True)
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
