"""The torch.distributed backend. Gloo would hide an override that is never called, so the tests see which path ran."""

import contextlib
import copy
import functools
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collectives.ranks import PATIENCE, run_ranks
from torch import nn

from restride import CollectiveError
from restride.collectives.host import segment
from restride.collectives.host.channel import _channels
from restride.collectives.signature import KINDS
from restride.torch.distributed.shared_memory import partition

ROOT = Path(__file__).parents[2]


def start(me, folder):
    torch.set_num_threads(1)
    options = {"rank": me.rank, "world_size": me.world_size, "timeout": timedelta(seconds=PATIENCE)}
    dist.init_process_group("restride", init_method=(folder / "store").as_uri(), **options)


@contextlib.contextmanager
def initialised(me, folder):
    start(me, folder)
    yield
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def in_shared_memory(*kinds):
    """Exactly these kinds of collective must run in shared memory."""
    seen = set()

    def watch(channel, attempt, *arguments):
        result = attempt(*arguments)
        if result is not None and result is not False:
            seen.add(KINDS[channel._header(channel.rank).call & 0xFF])
        return result

    with contextlib.ExitStack() as patches:
        for channel in list(_channels):
            watched = functools.partial(watch, channel, channel.attempt)
            patches.enter_context(mock.patch.object(channel, "attempt", watched))
        yield
    assert seen == set(kinds)


def own(rank, dtype=torch.float32):
    return (torch.arange(12).reshape(6, 2) % 5 + rank + 1).to(dtype)


def everyone(ranks, dtype=torch.float32):
    return torch.stack([own(rank, dtype) for rank in ranks])


def finish(work):
    if work is not None:
        assert work.wait() and work.is_completed()


def check_reductions(rank, ranks, group=None, is_async=False):
    rows = everyone(ranks, torch.float64)
    ops = dist.ReduceOp
    answers = [(ops.SUM, rows.sum(0)), (ops.AVG, rows.mean(0)), (ops.MIN, rows.amin(0)), (ops.MAX, rows.amax(0))]
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        for op, expected in answers if dtype == torch.bfloat16 else [*answers, (ops.PRODUCT, rows.prod(0))]:
            # The ranks' strides differ, and must not send them down different paths.
            x = own(rank, dtype).T.contiguous().T if rank % 2 else own(rank, dtype)
            finish(dist.all_reduce(x, op, group, async_op=is_async))
            assert torch.equal(x, expected.to(dtype)), (op, dtype)


def fast_collectives(me, folder):
    rank, ranks = me.rank, range(me.world_size)
    rows = everyone(ranks)
    total = rows.sum(0)
    with initialised(me, folder):
        assert (dist.get_backend(), dist.group.WORLD.name()) == ("restride", "restride")
        for is_async in (False, True):
            with in_shared_memory("all_reduce"):
                check_reductions(rank, ranks, is_async=is_async)
                for x in (nn.Parameter(own(rank)), own(rank, torch.int16), own(rank, torch.complex64), torch.ones(0)):
                    finish(dist.all_reduce(x, async_op=is_async))
                    assert x.numel() == 0 or torch.equal(x, total.to(x.dtype))
                    assert x._version == 0
                with torch.inference_mode():
                    x = own(rank)[:, 0]
                    finish(dist.all_reduce(x, async_op=is_async))
                assert torch.equal(x, total[:, 0])
            with in_shared_memory("broadcast"):
                for x in (own(rank, torch.bool), own(rank), own(rank).T.contiguous().T):
                    finish(dist.broadcast(x, 1, async_op=is_async))
                    assert torch.equal(x, own(1, x.dtype))
            with in_shared_memory("all_gather"):
                listed, whole, in_place = [torch.zeros(2, 6).T for _ in ranks], torch.zeros(18, 2), rows * 0
                in_place[rank] = own(rank)
                finish(dist.all_gather(listed, own(rank), async_op=is_async))
                finish(dist.all_gather_single(whole, own(rank).T.contiguous().T, async_op=is_async))
                finish(dist.all_gather_single(in_place, in_place[rank], async_op=is_async))
                assert all(torch.equal(x.view_as(rows), rows) for x in (torch.stack(listed), whole, in_place))
            with in_shared_memory("reduce_scatter"):
                single, from_list, x = torch.zeros(2, 2), torch.zeros(2, 2).T, own(rank)
                finish(dist.reduce_scatter_single(single, own(rank), async_op=is_async))
                finish(dist.reduce_scatter(from_list, list(own(rank).chunk(3)), async_op=is_async))
                finish(dist.reduce_scatter_single(x[1:3], x, async_op=is_async))
                assert all(torch.equal(share, total.chunk(3)[rank]) for share in (single, from_list, x[1:3]))
            with in_shared_memory("barrier"):
                finish(dist.barrier(async_op=is_async))
        with in_shared_memory("all_gather", "broadcast"):
            objects, sent = [None] * 3, ["x" * rank]
            dist.all_gather_object(objects, {"rank": rank})
            dist.broadcast_object_list(sent, src=2)
            assert (objects, sent) == ([{"rank": rank} for rank in ranks], ["xx"])
        with in_shared_memory("all_reduce"), dist._coalescing_manager():
            pair = [own(rank), own(rank, torch.int64)]
            for x in pair:
                dist.all_reduce(x)
        assert all(torch.equal(x, total.to(x.dtype)) for x in pair)

        with pytest.raises(ValueError, match="share memory"):
            dist.all_reduce(torch.ones(1).expand(4))
        subgroup, alone = dist.new_group([0, 2]), dist.new_group([1])
        with in_shared_memory("all_reduce"):
            check_reductions(rank, [1] if rank == 1 else [0, 2], alone if rank == 1 else subgroup)


def test_collectives_with_a_fast_path(tmp_path):
    assert run_ranks(fast_collectives, 3, tmp_path) == [None] * 3


def other_collectives(me, folder):
    rank = me.rank
    with initialised(me, folder):
        with in_shared_memory():
            bits, flags, sparse = torch.tensor([1 << rank]), torch.tensor([rank == 0]), own(rank).to_sparse()
            dist.all_reduce(bits, dist.ReduceOp.BOR)
            dist.all_reduce(flags, dist.ReduceOp.MAX)
            dist.all_reduce(sparse)
            assert (bits.item(), flags.item()) == (3, True) and torch.equal(sparse.to_dense(), own(0) + own(1))
        unwaited = dist.reduce(torch.ones(1 << 20, dtype=torch.int32), 0, dist.ReduceOp.BOR, async_op=True)
        dist.barrier()
        assert unwaited.is_completed()
    # And the same process can start again.
    (folder / "again").mkdir(exist_ok=True)
    with initialised(me, folder / "again"):
        check_reductions(rank, [0, 1])


def test_the_rest_goes_to_gloo(tmp_path):
    assert run_ranks(other_collectives, 2, tmp_path) == [None] * 2


def asynchronous(me, folder):
    def and_again(future):
        x = future.value()[0]
        return dist.all_reduce(x, async_op=True).get_future().wait()[0]

    with initialised(me, folder):
        other = dist.new_group([0, 1])
        tensors = [torch.full((size,), me.rank + 1.0) for size in (3, 300_000, 5, 7)]
        # Rank 0 must get through its calls before rank 1 makes any.
        if me.rank == 1:
            me.meet()
        elsewhere = [] if me.rank else [dist.all_reduce(tensors[3], group=other, async_op=True)]
        chained = dist.all_reduce(tensors[0], async_op=True).get_future().then(and_again)
        work = dist.all_reduce(tensors[1], async_op=True)
        if me.rank == 0:
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="still running"):
                work.wait(timedelta(milliseconds=10))
            me.meet()
        chained.wait()
        dist.all_reduce(tensors[2])
        assert work.is_completed()
        finish(dist.all_reduce(tensors[3], group=other, async_op=True) if me.rank else elsewhere[0])
        return [x.unique().tolist() for x in tensors]


def test_asynchronous_calls_return_at_once_and_keep_their_order(tmp_path):
    assert run_ranks(asynchronous, 2, tmp_path) == [[[6], [3], [3], [3]]] * 2


def model_and_batches():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(3, 12, 8)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [getattr(parameter, "full_tensor", parameter.detach)() for parameter in model.parameters()]


def check_data_parallel(me, wrap):
    model, batches = model_and_batches()
    expected = train(copy.deepcopy(model), batches)
    torch.testing.assert_close(train(wrap(model), batches.chunk(me.world_size, 1)[me.rank]), expected)


def parallel_models(me, folder):
    import torch.distributed._functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    with initialised(me, folder):
        mesh, rows = init_device_mesh("cpu", (2,)), everyone([0, 1])
        with in_shared_memory("all_reduce", "all_gather", "broadcast"):
            check_data_parallel(me, nn.parallel.DistributedDataParallel)
            check_data_parallel(
                me, lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            )
        with in_shared_memory("all_gather", "reduce_scatter"):
            check_data_parallel(me, lambda model: fully_shard(model, mesh=mesh))

        model, batches = model_and_batches()
        expected = train(copy.deepcopy(model), batches)
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        with in_shared_memory("all_reduce", "all_gather"):
            torch.testing.assert_close(train(model, batches), expected)

        x = own(me.rank)
        with in_shared_memory("all_reduce"):
            assert torch.equal(functional.all_reduce(x, "avg", mesh), rows.mean(0))
            assert torch.equal(functional.all_reduce_coalesced([x, -x], "sum", mesh)[1], -rows.sum(0))
        with in_shared_memory("all_gather"):
            assert torch.equal(functional.all_gather_single(x, 0, mesh), rows.flatten(0, 1))
        with in_shared_memory("reduce_scatter"):
            assert torch.equal(functional.reduce_scatter_single(x, "sum", 0, mesh), rows.sum(0).chunk(2)[me.rank])
        swapped = functional.all_to_all_single(x, None, None, mesh)
        assert torch.equal(swapped, rows.chunk(2, 1)[me.rank].flatten(0, 1))


def test_ddp_fsdp2_tensor_parallelism_and_functional_collectives(tmp_path):
    assert run_ranks(parallel_models, 2, tmp_path) == [None] * 2


def move_to_host(folder, host):
    """The ranks all have one host name, but only those of one `host` see the same shared memory."""
    segment.FOLDER = folder / host
    segment.FOLDER.mkdir(exist_ok=True)


def several_hosts(me, folder, hosts):
    move_to_host(folder, hosts[me.rank])
    ranks = range(me.world_size)
    with initialised(me, folder):
        for is_async in (False, True):
            with in_shared_memory(*["all_reduce", "broadcast"] * (hosts.count(hosts[me.rank]) > 1)):
                check_reductions(me.rank, ranks, is_async=is_async)
                x, share = torch.arange(24.0) + me.rank, torch.empty(24 // me.world_size)
                finish(dist.reduce_scatter_single(share, x, async_op=is_async))
                assert torch.equal(x, torch.arange(24.0) + me.rank)
                assert torch.equal(share, (torch.arange(24.0) * len(ranks) + sum(ranks)).chunk(len(ranks))[me.rank])
        # Within one of the hosts, these add up to more than float16 holds.
        halves = [[6e4, -6e4, 6e4, -6e4], [-6e4, 6e4, 6e4]][len(ranks) == 3]
        dist.all_reduce(x := torch.tensor(halves[me.rank], dtype=torch.float16))
        assert x.item() == sum(halves)
        with in_shared_memory():
            gathered = torch.empty(6 * len(ranks), 2)
            dist.all_gather_single(gathered, own(me.rank))
            assert torch.equal(gathered, everyone(ranks).flatten(0, 1))
        check_data_parallel(me, nn.parallel.DistributedDataParallel)

        apart = dist.new_group([0, 1])
        if me.rank < 2:
            with in_shared_memory():
                check_reductions(me.rank, [0, 1], apart)
        assert not list(segment.FOLDER.iterdir())
        return dist.group.WORLD.hosts


@pytest.mark.parametrize(("hosts", "found"), [("abab", [[0, 2], [1, 3]]), ("abb", [[0], [1, 2]])])
def test_two_hosts(tmp_path, hosts, found):
    assert run_ranks(several_hosts, len(hosts), tmp_path, hosts) == [found] * len(hosts)


def under_a_meta_default(me, folder, hosts):
    move_to_host(folder, hosts[me.rank])
    x, listed, share = own(me.rank).T.contiguous().T, [torch.zeros(2, 6).T for _ in "ab"], torch.zeros(2, 3).T
    with (
        torch.device("meta"),
        initialised(me, folder),
        me.group() if hosts == "aa" else contextlib.nullcontext() as group,
    ):
        dist.all_gather(listed, x)
        dist.reduce_scatter(share, list(x.chunk(2)))
        dist.all_reduce(x)
        if group:
            assert torch.equal(group.all_gather(group.empty((6, 2), torch.float32).copy_(x))[1], x)
    rows = everyone([0, 1])
    torch.testing.assert_close((torch.stack(listed), share, x), (rows, rows.sum(0).chunk(2)[me.rank], rows.sum(0)))


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_the_default_device_plays_no_part(tmp_path, hosts):
    run_ranks(under_a_meta_default, 2, tmp_path, hosts)


def test_hosts_are_ranks_that_see_each_other_and_fit_in_a_group():
    assert partition([b"\1\1\1", b"\0\1\0", b"\1\0\1"]) == [[0, 2], [1]]
    assert partition([b"\1" * 18] * 18) == [list(range(9)), list(range(9, 18))]


def one_dies(me, folder, hosts):
    move_to_host(folder, hosts[me.rank])
    start(me, folder)
    group = dist.new_group([1, 2]) if hosts == "aaa" else None
    me.meet()
    if me.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if me.rank == 0 and hosts == "aaa":
        with pytest.raises(RuntimeError, match="rank 2 died"):
            dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()
    with pytest.raises(CollectiveError) as caught:
        dist.all_reduce(torch.ones(4), group=group if me.rank else None, async_op=True).wait()
    return str(caught.value)


def test_a_dead_rank_is_named_by_its_global_rank(tmp_path):
    expected = ["the group is closed: rank 2 died", "rank 2 died", -signal.SIGKILL]
    assert run_ranks(one_dies, 3, tmp_path, "aaa") == expected


def test_a_dead_rank_fails_the_other_hosts_too(tmp_path):
    messages = run_ranks(one_dies, 4, tmp_path, "abab")
    assert messages[0] == "rank 2 died"
    assert all("between hosts failed" in message for message in messages[1::2])


def run_program(*arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_under_torchrun(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, torch, torch.distributed as dist, restride.torch\n"
        "dist.init_process_group('restride')\n"
        "x = torch.ones(4)[::2]\n"
        "dist.all_reduce(x, async_op=True).wait()\n"
        "os.write(1, f'{dist.group.WORLD.hosts} {x.tolist()}\\n'.encode())\n"
    )
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert run_program("-m", "torch.distributed.run", *options, script).splitlines() == ["[[0, 1]] [2.0, 2.0]"] * 2


def test_the_tensor_parallel_example():
    lines = run_program(ROOT / "examples" / "tensor_parallel.py", "--width", "128", "--tokens", "8").splitlines()
    assert [line.split()[0] for line in lines if "tokens/s" in line and "matches" in line] == [
        "gloo",
        "restride",
        "fused",
    ]
