"""A rank whose call is refused never has its next call paired with the others' current one."""

from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from collectives.ranks import PATIENCE, run_ranks
from collectives.test_distributed import move_to_host, start

from restride import CollectiveError


class Unreadable:
    def __array__(self, *arguments, **keywords):
        raise KeyboardInterrupt


def ones():
    return np.ones(4, np.float32)


def message(group, x):
    return group.send(x, 1) if group.rank == 0 else group.recv(x, 0)


# Each takes a group and an array, which is refused if it holds objects.
CALLS = {
    "all_reduce": lambda group, x: group.all_reduce(x),
    "all_reduce_rms_norm": lambda group, x: group.all_reduce_rms_norm(x, ones(), ones()),
    "all_gather": lambda group, x: group.all_gather(x),
    "reduce_scatter": lambda group, x: group.reduce_scatter(x),
    "broadcast": lambda group, x: group.broadcast(x),
    "all_to_all": lambda group, x: group.all_to_all(x),
    "empty": lambda group, x: group.empty(4, x.dtype),
    "message": message,
}


def one_is_refused(me, refused_rank):
    for name, call in CALLS.items():
        with me._replace(name=f"{me.name} {name}").group() as group:
            call(group, ones())
            with pytest.raises(TypeError):
                call(group, np.ones(4, object))
            call(group, ones())  # all were refused, so this works
            if me.rank == refused_rank:
                with pytest.raises(TypeError):
                    call(group, np.ones(4, object))
            x = ones() + me.rank
            with pytest.raises(CollectiveError, match=f"out of step: a call that failed on rank {refused_rank} "):
                call(group, x)
            assert (x == 1 + me.rank).all(), name


@pytest.mark.parametrize("refused_rank", [0, 1])
def test_every_call_of_a_group(refused_rank):
    run_ranks(one_is_refused, 2, refused_rank)


def other_ways(me):
    with me.group() as group:
        if me.rank == 1:
            for _ in range(256):
                with pytest.raises(KeyboardInterrupt):
                    group.all_gather(Unreadable())
        me.meet()
        with pytest.raises(CollectiveError, match="out of step"):
            group.all_reduce(ones())
    with me._replace(name=f"{me.name} idle").group() as group:
        # The others hear of it even if the rank makes no further call.
        with pytest.raises(ValueError if me.rank == 1 else CollectiveError):
            group.all_reduce(ones(), "mean" if me.rank == 1 else "sum")
        me.meet()
    with me._replace(name=f"{me.name} messages").group() as group:
        # Only the two ends of a message have to agree.
        if me.rank < 2:
            with pytest.raises(TypeError):
                message(group, [1.0])
            message(group, ones())
        group.barrier()
        if me.rank == 0:
            with pytest.raises(ValueError, match="dst=7"):
                group.send(ones(), 7)
        if me.rank < 2:
            with pytest.raises(CollectiveError, match="out of step"):
                message(group, ones())


def test_interrupts_idle_ranks_and_unknown_peers():
    run_ranks(other_ways, 3)


def overlapping():
    return torch.ones(1).expand(4)


def operator(group, x):
    torch.ops.c10d._allgather_base_(x, torch.ones(2), group.boxed(), False)[1].wait()


TORCH_CALLS = {
    "all_reduce": lambda group, x: dist.all_reduce(x, group=group),
    "async": lambda group, x: dist.all_reduce(x, group=group, async_op=True).wait(),
    "overload": lambda group, x: group.allreduce(x).wait(),
    "operator": operator,
    "all_gather": lambda group, x: dist.all_gather_single(x, torch.ones(2), group),
    "reduce_scatter": lambda group, x: dist.reduce_scatter_single(x, torch.ones(8), group=group),
    "all_to_all": lambda group, x: dist.all_to_all_single(x, torch.ones(4), group=group),
    "refused by gloo": lambda group, x: dist.all_gather_single(x[: 4 - (not x.is_contiguous())], torch.ones(2), group),
}


def torch_calls(me, folder):
    start(me, folder)
    for call in TORCH_CALLS.values():
        group = dist.new_group()
        call(group, torch.ones(4))
        with pytest.raises((ValueError, RuntimeError)):
            call(group, overlapping())
        call(group, torch.ones(4))
        if me.rank == 0:
            with pytest.raises((ValueError, RuntimeError)):
                call(group, overlapping())
        with pytest.raises(CollectiveError, match="out of step"):
            call(group, torch.ones(4))
        me.meet()

    group = dist.new_group()
    if me.rank == 0:
        with pytest.raises(ValueError, match="share memory"):
            dist.recv(overlapping(), 1, group)
    with pytest.raises(CollectiveError, match="out of step"):
        dist.recv(torch.ones(4), 1, group) if me.rank == 0 else dist.send(torch.ones(4), 0, group)

    # Rank 0's first call is still queued when its second is refused.
    x = torch.ones(4)
    if me.rank == 1:
        me.meet()
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(ValueError, match="share memory"):
        dist.all_reduce(overlapping(), async_op=True)
    if me.rank == 0:
        me.meet()
    work.wait()
    dist.all_reduce(x)
    return x.tolist()


def test_the_torch_backend(tmp_path):
    assert run_ranks(torch_calls, 2, tmp_path) == [[4] * 4] * 2


def through_gloo(me, folder, hosts):
    move_to_host(folder, hosts[me.rank])
    start(me, folder)
    op = dist.ReduceOp.BOR if hosts == "aa" else dist.ReduceOp.SUM
    group, x = dist.new_group(timeout=timedelta(seconds=PATIENCE)), torch.tensor([1 << me.rank])
    with pytest.raises(TypeError):
        group.allreduce("x")
    dist.all_reduce(x, op, group)
    assert x.item() == 3
    if me.rank == 0:
        with pytest.raises(TypeError):
            group.allreduce("x")
    options, x = dist.AllreduceOptions(), torch.tensor([1 << me.rank])
    options.reduceOp, options.timeout = op, timedelta(seconds=0.3)
    with pytest.raises(CollectiveError if me.rank == 0 else RuntimeError):
        group.allreduce([x], options).wait()
    me.meet()
    return x.item()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_calls_that_go_through_gloo(tmp_path, hosts):
    assert run_ranks(through_gloo, 2, tmp_path, hosts) == [1, 2]
