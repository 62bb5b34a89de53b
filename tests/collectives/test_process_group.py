"""Every public method and overload of ProcessGroup, on this backend and on gloo, and what watches the dispatcher."""

import contextlib
import gc
import itertools
import re
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from collectives.ranks import PATIENCE, run_ranks
from collectives.test_distributed import in_shared_memory, initialised, model_and_batches, move_to_host, own, start
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

from restride import CollectiveError

LONG, SHORT = timedelta(seconds=PATIENCE), timedelta(milliseconds=50)
MAX = dist.ReduceOp.MAX
CPU = torch.device("cpu")


def options(kind, **fields):
    made = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


class Tensors:
    """The operands of any collective between two ranks."""

    def __init__(self, rank, dtype=torch.float32):
        self.x, self.y = own(rank, dtype), own(3 - rank, dtype)
        self.whole, self.other_whole = torch.cat([self.x, self.y]), torch.cat([self.y, self.x])
        self.shares, self.other_shares = [self.y.clone(), self.x.clone()], [self.x.clone(), self.y.clone()]
        self.on_root = self.shares if rank == 1 else []
        # gloo leaves partial results on the ranks that are not the root.
        self.reduced = self.x if rank == 1 else self.x.clone()

    def values(self):
        return [x.tolist() for x in (self.x, self.y, self.whole, self.other_whole, *self.shares, *self.other_shares)]


def operator(name, *arguments):
    boxed = [each.boxed() if isinstance(each, dist.ProcessGroup) else each for each in arguments]
    result = getattr(torch.ops.c10d, name)(*boxed)
    return dist.Work.unbox(result[1] if isinstance(result, tuple) else result)


def in_flight(tensor):
    """A tensor subclass, which the dispatcher unwraps."""
    return functional.AsyncCollectiveTensor(tensor)


def synchronous_allreduce(group, tensors):
    return group.allreduce([tensors.x], options("Allreduce", asyncOp=False))


# Each row: the kind of call that shared memory sees, if any, and ways of asking for one and the same collective.
SPELLINGS = [
    (
        "all_reduce",
        lambda g, t: g.allreduce([t.x]),
        lambda g, t: g.allreduce([t.x], options("Allreduce")),
        synchronous_allreduce,
        lambda g, t: g.allreduce(tensors=(t.x,), opts=options("Allreduce")),
        lambda g, t: g.allreduce(t.x),
        lambda g, t: g.allreduce(tensor=t.x, timeout=LONG),
        lambda g, t: g.allreduce([in_flight(t.x)]),
        lambda g, t: dist.ProcessGroup.allreduce(g, t.x),
        lambda g, t: dist.all_reduce(t.x, group=g),
    ),
    (
        "all_reduce",
        lambda g, t: g.allreduce([t.x], options("Allreduce", reduceOp=MAX)),
        lambda g, t: g.allreduce([t.x], MAX),
        lambda g, t: g.allreduce(t.x, MAX, LONG),
    ),
    (None, lambda g, t: g.allreduce([t.x, t.y]), lambda g, t: g.allreduce((t.x, t.y), timeout=LONG)),
    (
        "all_reduce",
        lambda g, t: g.allreduce_coalesced([t.x, t.y]),
        lambda g, t: g.allreduce_coalesced([t.x, t.y], options("AllreduceCoalesced")),
    ),
    (
        "broadcast",
        lambda g, t: g.broadcast([t.x], options("Broadcast", rootRank=1)),
        lambda g, t: g.broadcast(t.x, 1),
        lambda g, t: g.broadcast(tensor=t.x, root=1, timeout=LONG),
        lambda g, t: operator("broadcast_", [t.x], g, 1, 0),
    ),
    (
        "all_gather",
        lambda g, t: g.allgather([t.shares], [t.x], options("Allgather")),
        lambda g, t: g.allgather([tuple(t.shares)], input_tensors=[t.x]),
        lambda g, t: g.allgather(t.shares, t.x),
        lambda g, t: g.allgather(t.shares, t.x, LONG),
    ),
    (
        "all_gather",
        lambda g, t: g.all_gather_single(t.whole, t.x, options("Allgather")),
        lambda g, t: g.all_gather_single(output=t.whole, input=t.x),
        lambda g, t: g._allgather_base(t.whole, t.x),
        lambda g, t: operator("_allgather_base_", t.whole, t.x, g),
    ),
    (
        "all_gather",
        lambda g, t: g.all_gather_single_coalesced([t.whole, t.other_whole], [t.x, t.y], options("Allgather")),
        lambda g, t: g.allgather_into_tensor_coalesced((t.whole, t.other_whole), (t.x, t.y)),
    ),
    (None, lambda g, t: g.allgather_coalesced([[share] for share in t.shares], [t.x])),
    (
        "reduce_scatter",
        lambda g, t: g.reduce_scatter([t.x], [t.shares], options("ReduceScatter", reduceOp=MAX)),
        lambda g, t: g.reduce_scatter(t.x, t.shares, MAX),
        lambda g, t: g.reduce_scatter(output=t.x, input=t.shares, op=MAX, timeout=LONG),
    ),
    (
        "reduce_scatter",
        lambda g, t: g.reduce_scatter_single(t.x, t.whole, options("ReduceScatter")),
        lambda g, t: g.reduce_scatter_single(outputTensor=t.x, inputTensor=t.whole),
        lambda g, t: g._reduce_scatter_base(t.x, t.whole),
    ),
    (
        "reduce_scatter",
        lambda g, t: g.reduce_scatter_single_coalesced([t.x, t.y], [t.whole, t.other_whole], options("ReduceScatter")),
        lambda g, t: g.reduce_scatter_tensor_coalesced((t.x, t.y), (t.whole, t.other_whole)),
    ),
    (
        "reduce",
        lambda g, t: g.reduce([t.reduced], options("Reduce", rootRank=1, reduceOp=MAX)),
        lambda g, t: g.reduce(t.reduced, 1, MAX),
    ),
    (
        "gather",
        lambda g, t: g.gather([t.on_root] if t.on_root else [], [t.x], options("Gather", rootRank=1)),
        lambda g, t: g.gather(t.on_root, t.x, 1),
    ),
    (
        "scatter",
        lambda g, t: g.scatter([t.x], [t.on_root] if t.on_root else [], options("Scatter", rootRank=1)),
        lambda g, t: g.scatter(t.x, t.on_root, 1),
    ),
    (
        "all_to_all",
        lambda g, t: g.all_to_all_single(t.x, t.y, [], [], options("AllToAll")),
        lambda g, t: g.all_to_all_single(t.x, t.y, [3, 3], [3, 3], LONG),
        lambda g, t: g.alltoall_base(t.x, t.y, [], []),
        lambda g, t: g.alltoall_base(t.x, t.y, [], [], timeout=LONG),
        lambda g, t: operator("alltoall_base_", t.x, t.y, g, [], []),
    ),
    ("all_to_all", lambda g, t: g.alltoall(t.shares, t.other_shares)),
    (None, lambda g, t: g.recv([t.x], 0, 7) if g.rank() else g.send([t.x], 1, 7)),
    (None, lambda g, t: g.recv_anysource([t.x], 7) if g.rank() else g.send([t.x], 1, 7)),
    (None, lambda g, t: g.monitored_barrier(LONG), lambda g, t: g.monitored_barrier(LONG, wait_all_ranks=True)),
    (
        "barrier",
        lambda g, t: g.barrier(),
        lambda g, t: g.barrier(options("Barrier")),
        lambda g, t: g.barrier(LONG),
        lambda g, t: g.barrier(timeout=LONG),
        lambda g, t: operator("barrier", t.x, g, []),
        lambda g, t: dist.barrier(g),
    ),
]
# The methods that are not collectives, which `check_attributes` and `derived_groups` call.
OTHER_METHODS = {"rank", "size", "name", "get_group_store", "set_timeout", "boxed", "unbox", "abort", "shutdown"}
OTHER_METHODS |= {"split_group", "merge_remote_group"}


def test_every_public_method_is_covered():
    members = vars(dist.ProcessGroup).items()
    public = {name for name, member in members if callable(member) and re.fullmatch("[a-z][a-z_]*", name)}
    called = {name for _, *spellings in SPELLINGS for spelling in spellings for name in spelling.__code__.co_names}
    assert public - called <= OTHER_METHODS <= public


def outcome(spelling, group, dtype=torch.float32):
    tensors = Tensors(group.rank(), dtype)
    if work := spelling(group, tensors):
        assert work.wait()
    return tensors.values()


def spellings_agree(me, folder, hosts):
    move_to_host(folder, hosts[me.rank])
    with initialised(me, folder):
        ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
        for kind, *spellings in SPELLINGS:
            # Shared memory leaves the reductions of bool to gloo.
            for dtype in (torch.float32, torch.bool):
                is_shared = kind and hosts == "aa" and (dtype != torch.bool or "reduce" not in kind)
                expected = {spelling: outcome(spelling, gloo, dtype) for spelling in spellings}
                with in_shared_memory(*[kind] if is_shared else []):
                    for pair in itertools.product(spellings, repeat=2):
                        mine = pair[me.rank]
                        assert outcome(mine, ours, dtype) == expected[mine], mine.__code__.co_firstlineno
                # The ranks must also agree on whether a barrier has to wait for gloo.
                ours.barrier().wait()
                outcome(spellings[-me.rank], ours, dtype)
                ours.barrier().wait()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_any_two_overloads_meet_and_match_gloo(tmp_path, hosts):
    assert run_ranks(spellings_agree, 2, tmp_path, hosts) == [None] * 2


def gloo_threads(me, folder):
    with initialised(me, folder):
        # gloo's threads need the GIL to free these tensors, and hold a lock that the next call takes.
        group = dist.new_group(backend="gloo")
        for _ in range(500):
            dist.all_reduce(torch.ones(1), group=group, async_op=True)
        x = torch.ones(1)
        dist.all_reduce(x, group=group)
        dist.barrier(group)
        with FakeTensorMode(), in_shared_memory():
            dist.all_reduce(torch.ones(1))
            dist.barrier()
        return x.item()


def test_other_groups_and_fake_tensors_pass_through(tmp_path):
    assert run_ranks(gloo_threads, 2, tmp_path) == [2, 2]


def works(me, folder):
    with initialised(me, folder):
        ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
        for kind, *spellings in SPELLINGS:
            for spelling in spellings * 2 if kind else []:
                if {"operator", "dist"} & set(spelling.__code__.co_names):
                    continue
                work = spelling(ours, Tensors(me.rank))
                assert work.wait(LONG) and work.is_completed() and work.is_success()
                results = [x.tolist() for x in work.get_future().wait()]
                assert results == [x.tolist() for x in work.result()]
                theirs = spelling(gloo, Tensors(me.rank))
                theirs.wait()
                if kind in ("all_reduce", "broadcast"):
                    assert results == [x.tolist() for x in theirs.get_future().wait()]

        x = torch.ones(3)
        ours.allreduce(x).wait()
        reference = weakref.ref(x)
        del x
        ours.barrier().wait()
        gc.collect()
        assert reference() is None

        for group, bad in itertools.product((ours, gloo), ([], [None], [[torch.ones(1)], 3])):
            with pytest.raises(TypeError):
                group.allreduce(*bad)
            with pytest.raises((ValueError, RuntimeError)):
                group.broadcast([torch.ones(1)], options("Broadcast", rootTensor=1))


def test_every_overload_gives_a_whole_work_or_torchs_error(tmp_path):
    assert run_ranks(works, 2, tmp_path) == [None] * 2


def watched(me, folder):
    def profiled(spelling, group):
        with torch.profiler.profile(record_shapes=True) as profile:
            values = outcome(spelling, group)
        events = [(event.name, event.input_shapes) for event in profile.events()]
        return values, [event for event in events if event[0].startswith("c10d::")], dict(events)

    def counted(spelling, group):
        with CommDebugMode() as mode:
            return outcome(spelling, group), dict(mode.get_comm_counts())

    def reduce_functionally(group, tensors):
        tensors.x += functional.all_reduce(tensors.y, "sum", group)

    with initialised(me, folder):
        ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
        for kind, *spellings in [*SPELLINGS, ("all_reduce", reduce_functionally)]:
            for spelling in spellings:
                # Only one rank watches, which must not change its route.
                if me.rank:
                    for group in (ours, gloo) * 2:
                        outcome(spelling, group)
                    continue
                with in_shared_memory(*[kind] if kind else []):
                    counts = counted(spelling, ours)
                assert counts == counted(spelling, gloo)
                *seen, shapes = profiled(spelling, ours)
                assert seen == list(profiled(spelling, gloo)[:2]) and seen[1]
                assert not kind or f"restride:{kind}" in shapes
                assert kind != "broadcast" or shapes["restride:broadcast"] == [[6, 2]]


def test_the_profiler_and_comm_debug_mode_see_what_they_see_on_gloo(tmp_path):
    assert run_ranks(watched, 2, tmp_path) == [None] * 2


def profiled_on_the_worker(me, folder):
    with initialised(me, folder):
        if me.rank:
            me.meet()
            return dist.all_reduce(torch.ones(4))
        order, set_result = [], torch.futures.Future.set_result
        torch.futures.Future.set_result = lambda *given: (time.sleep(0.05), set_result(*given), order.append("span"))
        with torch.profiler.profile() as profile:
            work = dist.all_reduce(torch.ones(4), async_op=True)
            me.meet()
            work.wait()
            order.append("wait")
        return order[0], "restride:all_reduce" in [event.name for event in profile.events()]


def test_a_span_ends_before_the_wait_after_which_the_profiler_may_stop(tmp_path):
    assert run_ranks(profiled_on_the_worker, 2, tmp_path) == [("span", True), None]


def inflight(me, folder):
    with initialised(me, folder):
        group = dist.group.WORLD
        for kind, *spellings in SPELLINGS:
            # torch lists a work under its outputs, and a gather has none but on the root.
            for spelling in spellings if kind not in (None, "barrier", "gather") else []:
                is_unlisted = {"all_reduce", "in_flight", "operator"} & set(spelling.__code__.co_names)
                if is_unlisted or spelling is synchronous_allreduce:
                    continue
                expected, tensors = outcome(spelling, group), Tensors(me.rank)
                with functional.allow_inflight_collective_as_graph_input_ctx():
                    # Rank 1 starts only once rank 0 has dropped its unfinished work.
                    if me.rank:
                        me.meet()
                    spelling(group, tensors)
                    assert c10d._get_work_registry_size() > 0
                    if not me.rank:
                        me.meet()
                    wholes = (tensors.whole, tensors.other_whole)
                    for x in (tensors.x, tensors.y, tensors.reduced, *wholes, *tensors.shares):
                        functional.wait_tensor(x)
                    assert tensors.values() == expected and c10d._get_work_registry_size() == 0
        with functional.allow_inflight_collective_as_graph_input_ctx():
            x = torch.ones(2)
            dist.all_reduce(x, async_op=True).wait()
            dist.broadcast(x, 0)
            dist.barrier()
            assert c10d._get_work_registry_size() == 0


def test_wait_tensor_waits_for_a_collective_in_flight(tmp_path):
    assert run_ranks(inflight, 2, tmp_path) == [None] * 2


def late_under_the_profiler(me, folder):
    with initialised(me, folder):
        x = torch.ones(2)
        if me.rank:
            me.meet()
        with torch.profiler.profile() as profile:
            work = dist.all_reduce(x, async_op=True)
            if not me.rank:
                with torch.profiler.record_function("meanwhile"):
                    assert not work.is_completed()
                me.meet()
            work.wait()
            dist.barrier()
        ends = {event.name: event.time_range.end for event in profile.events()}
        return x.tolist(), ends["restride:all_reduce"] >= ends.get("meanwhile", 0)


def test_the_profiler_follows_a_collective_to_its_end(tmp_path):
    assert run_ranks(late_under_the_profiler, 2, tmp_path) == [([2, 2], True)] * 2


def graph_breaks(me, folder):
    def step(x, group):
        x = x + 1
        dist.barrier(group)
        dist.all_reduce(x, group=group, async_op=True).wait()
        dist.broadcast(x, 0, group)
        dist.all_reduce(x, group=group)
        return x * 2

    with initialised(me, folder):
        groups = (dist.group.WORLD, dist.new_group(backend="gloo"))
        return [torch.compile(step, backend="aot_eager")(torch.tensor([me.rank]), group).item() for group in groups]


def test_collectives_that_break_a_compiled_graph(tmp_path):
    assert run_ranks(graph_breaks, 2, tmp_path) == [[12, 12]] * 2


def uneven_inputs(me, folder):
    def train(group, **settings):
        model, batches = model_and_batches()
        if settings.get("find_unused_parameters"):
            model.unused = nn.Parameter(torch.ones(3))
        model = nn.parallel.DistributedDataParallel(model, process_group=group, **settings)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for batch in batches[: 1 + 2 * me.rank]:
                optimizer.zero_grad()
                model(batch + me.rank).square().mean().backward()
                optimizer.step()
        return list(model.parameters())

    with initialised(me, folder):
        gloo = dist.new_group(backend="gloo")
        for settings in ({}, {"find_unused_parameters": True}):
            torch.testing.assert_close(train(None, **settings), train(gloo, **settings))


def test_ddp_joins_on_uneven_inputs(tmp_path):
    assert run_ranks(uneven_inputs, 2, tmp_path) == [None] * 2


SETTERS = [
    lambda group, timeout: group.set_timeout(timeout),
    lambda group, timeout: dist.distributed_c10d._set_pg_timeout(timeout, group),
    lambda group, timeout: group._get_backend(CPU).set_timeout(timeout),
    lambda group, timeout: group._get_backend(CPU)._set_default_timeout(timeout),
    lambda group, timeout: setattr(group._get_backend(CPU).options, "_timeout", timeout),
]
SHORT_CALLS = [
    lambda g, t: g.allreduce([t.x], options("Allreduce", timeout=SHORT, asyncOp=False)),
    lambda g, t: g.allreduce([t.x], options("Allreduce", timeout=SHORT)),
    lambda g, t: g.allreduce(t.x.T, timeout=SHORT),
    lambda g, t: g.allreduce_coalesced([t.x], options("AllreduceCoalesced", timeout=SHORT)),
    lambda g, t: g.broadcast(t.x, 1, SHORT),
    lambda g, t: g.allgather(t.shares, t.x, SHORT),
    lambda g, t: g.all_gather_single(t.whole, t.x, options("Allgather", timeout=SHORT)),
    lambda g, t: g.reduce_scatter(t.x, t.shares, timeout=SHORT),
    lambda g, t: g.barrier(SHORT),
    lambda g, t: dist.barrier(g, timeout=SHORT),
]


def timeouts(me, folder, hosts):
    @contextlib.contextmanager
    def deserted():
        """A new group, to which rank 1 makes no more calls."""
        group = dist.new_group(timeout=LONG)
        dist.all_reduce(torch.ones(1), group=group)
        yield group
        me.meet()
        dist.destroy_process_group(group)

    def times_out(spelling, group):
        if me.rank == 0:
            with pytest.raises(RuntimeError, match=r"timeout of 0\.05 s|waiting 50ms"):
                outcome(spelling, group)

    move_to_host(folder, hosts[me.rank])
    with initialised(me, folder):
        for setter, is_async in itertools.product(SETTERS, (False, True)):
            with deserted() as group:
                setter(group, SHORT)
                times_out(lambda g, t, is_async=is_async: dist.all_reduce(t.x, group=g, async_op=is_async), group)
        # Between hosts the others are gloo's, timeout and all.
        for spelling in SHORT_CALLS if hosts == "aa" else SHORT_CALLS[:4]:
            with deserted() as group:
                times_out(spelling, group)

        # A call's own timeout may also be the longer one, and holds for that call alone.
        with deserted() as group:
            group.set_timeout(SHORT)
            if me.rank:
                me.meet()
            work = group.allreduce(torch.ones(1), timeout=LONG)
            if not me.rank:
                with pytest.raises(RuntimeError, match="still running"):
                    work.wait(10 * SHORT)
                me.meet()
            work.wait()
            times_out(lambda g, t: dist.all_reduce(t.x, group=g), group)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_every_way_of_setting_a_timeout(tmp_path, hosts):
    assert run_ranks(timeouts, 2, tmp_path, hosts) == [None] * 2


def check_attributes(group):
    """What can be compared with a gloo group, after a check of the rest."""
    assert dist.ProcessGroup.unbox(group.boxed()) is group
    group.get_group_store().set(f"key {group.rank()}", "value")
    assert group.get_group_store().get(f"key {group.rank()}") == b"value"
    x = torch.tensor([2.0 ** dist.get_rank()])
    group.allreduce(x).wait()
    description = group.group_desc.rstrip("-0123456789")  # torch's count of splits starts anywhere, even below 0
    return group.rank(), group.size(), x.item(), group.group_name, description, timeout_of(group)


def timeout_of(group):
    return group._get_backend(CPU).options._timeout


def derived_groups(me, folder, backend):
    # Gloo's split is only sound for one device: it forms a group for each, under the same keys.
    dist.init_process_group(
        "cpu:gloo" if backend == "gloo" else backend, (folder / backend).as_uri(), LONG, me.world_size, me.rank
    )
    world, seen = dist.group.WORLD, []
    for ranks in ([], [0, 0], [0, 1, 2, 3]):
        with pytest.raises(RuntimeError):
            world.split_group(ranks)
    splits = [([0, 1, 2], {}), ([2, 0], {}), ([1, 2], {"timeout": 2 * LONG, "group_name": "a", "group_desc": "b"})]
    for ranks, keywords in splits:
        # A new parent each time, because gloo's split changes the options of its parent.
        group = dist.new_group(timeout=LONG).split_group(ranks, **keywords)
        seen.append(group and check_attributes(group))
        assert group is None or group.name() == world.name()
    merged = world.merge_remote_group(dist.FileStore(str(folder / f"{backend} merged")), 3, LONG)
    seen.append(check_attributes(merged)[1:])
    me.meet()
    merged.shutdown()
    if group:
        group.abort()
    dist.destroy_process_group()
    return seen


def test_split_and_merged_groups_match_gloo(tmp_path):
    assert run_ranks(derived_groups, 3, tmp_path, "restride") == run_ranks(derived_groups, 3, tmp_path, "gloo")


def splits(me, folder):
    start(me, folder)
    world = dist.group.WORLD
    with pytest.raises(RuntimeError, match="from 0 to 2"):
        world.split_group([0, 3])
    with pytest.raises(RuntimeError, match="expected cpu"):
        world.split_group([0], device_types=[torch.device("cuda")])
    for _ in range(2):
        half = world.split_group([1, 2] if me.rank else [0], timeout=2 * LONG)
        with in_shared_memory("all_reduce"):
            assert check_attributes(half)[2] == (6 if me.rank else 1)
    assert (timeout_of(world), timeout_of(half)) == (LONG, 2 * LONG)
    assert half.split_group([half.rank()]).hosts == [[me.rank]]
    me.meet()
    if me.rank == 2:
        half.abort()
    if me.rank == 1:
        with pytest.raises(CollectiveError, match="rank 2 left"):
            half.allreduce(torch.ones(1)).wait()
    me.meet()


def test_a_split_uses_shared_memory_and_leaves_its_parent_alone(tmp_path):
    assert run_ranks(splits, 3, tmp_path) == [None] * 3
