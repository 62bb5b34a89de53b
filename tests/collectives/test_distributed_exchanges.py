"""The torch backend's all-to-all, gather, scatter, reduce and messages."""

import itertools
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from collectives.ranks import run_ranks, wait_until
from collectives.test_distributed import everyone, finish, in_shared_memory, initialised, move_to_host, own, start
from collectives.test_faults import die
from collectives.test_routes import ROUTES, shrink

from restride import CollectiveError
from restride.torch.distributed.shared_memory import MessageWork


def exchanges(me, folder, route):
    shrink(route)
    rank, ranks = me.rank, range(3)
    with initialised(me, folder):
        for is_async, width in itertools.product((False, True), (1, 400)):
            rows = everyone(ranks).repeat(1, 1, width)

            def like(values):
                """Rank 1's tensors are strided, and rank 2's have a lazy bit."""
                return [values.clone(), values.T.contiguous().T, torch._neg_view(-values)][rank]

            with in_shared_memory("all_to_all"):
                expected, out = rows.chunk(3, 1)[rank], like(rows[0] * 0)
                finish(dist.all_to_all_single(out, like(rows[rank]), async_op=is_async))
                assert torch.equal(out, expected.flatten(0, 1))
                outs = [like(piece * 0) for piece in expected]
                finish(dist.all_to_all(outs, list(like(rows[rank]).chunk(3)), async_op=is_async))
                assert torch.equal(torch.stack(outs), expected)
                sent = [0, 1, 5]
                out = torch.zeros(3 * sent[rank], 2 * width)
                finish(dist.all_to_all_single(out, like(rows[rank]), [sent[rank]] * 3, sent, async_op=is_async))
                assert torch.equal(out, rows.split(sent, 1)[rank].flatten(0, 1))
            for root in ranks:
                with in_shared_memory("gather", "scatter", "reduce"):
                    gathered, x = [like(row * 0) for row in rows] if rank == root else None, like(rows[rank])
                    finish(dist.gather(x, gathered, root, async_op=is_async))
                    assert rank != root or torch.equal(torch.stack(gathered), rows)
                    finish(dist.scatter(x, gathered and gathered[::-1], root, async_op=is_async))
                    assert torch.equal(x, rows[2 - rank])
                    finish(dist.reduce(x, root, async_op=is_async))
                    assert torch.equal(x, rows.sum(0) if rank == root else rows[2 - rank])
        with pytest.raises(RuntimeError, match="cannot split"):
            dist.all_to_all_single(own(0), own(0), [1, 1, 1], [2, 2, 2])


@pytest.mark.parametrize("route", ROUTES[:2])
def test_all_to_all_gather_scatter_and_reduce(tmp_path, route):
    assert run_ranks(exchanges, 3, tmp_path, route) == [None] * 3


def messages(me, folder, route):
    shrink(route)
    rank, following, previous = me.rank, (me.rank + 1) % 3, (me.rank - 1) % 3

    def values(sender, number):
        return torch.arange(number**2 * 6.0).reshape(-1, 2) + 1000 * sender + number

    with initialised(me, folder):
        # Many more than a ring holds, received in reverse by tag, and then in order under one tag.
        for tag_of, order in ((int, range(29, -1, -1)), (lambda number: 5, range(30))):
            outs = {n: torch.zeros(2, 3 * n**2).T if n % 3 else torch.zeros(3 * n**2, 2) for n in order}
            batch = [dist.P2POp(dist.isend, values(rank, n), following, tag=tag_of(n)) for n in range(30)]
            batch += [dist.P2POp(dist.irecv, out, previous, tag=tag_of(n)) for n, out in outs.items()]
            for work in reversed(dist.batch_isend_irecv(batch)):
                assert type(work) is MessageWork and work.wait() and work.is_completed()
            assert all(torch.equal(out, values(previous, n)) for n, out in outs.items())

        # A message moves on while its rank is in a collective, or does nothing.
        x = values(rank, 20)
        work = dist.irecv(x, 1) if rank == 0 else dist.isend(x, 1) if rank == 2 else None
        if rank == 1:
            dist.send(x, 0)
            dist.recv(x, 2)
        dist.barrier()
        if work:
            wait_until(work.is_completed)
        assert torch.equal(x, values(min(rank + 1, 2), 20))

        x = torch.nn.Parameter(torch.tensor([rank + 1j]).conj())
        if rank:
            dist.send(x.detach().resolve_conj(), 0, tag=9)
        else:
            y = torch.nn.Parameter(torch.zeros(1, dtype=x.dtype))
            assert {(dist.recv(y, tag=9), y.item()) for _ in range(2)} == {(1, 1 - 1j), (2, 2 - 1j)}
        objects = [rank]
        if rank < 2:
            dist.recv_object_list(objects, 0) if rank else dist.send_object_list(objects, 1)
        assert objects == [rank // 2 * 2]

        x = torch.tensor([rank])
        if rank == 0:
            work = dist.irecv(x, 1)
            with pytest.raises(RuntimeError, match="still running"):
                work.wait(timedelta(milliseconds=10))
            assert not work.is_completed()
        me.meet()
        if rank < 2:
            dist.send(x, 0) if rank else work.wait()
            assert x.item() == 1


@pytest.mark.parametrize("route", ROUTES[:2])
def test_tags_batches_and_any_source(tmp_path, route):
    assert run_ranks(messages, 3, tmp_path, route) == [None] * 3


def between_hosts(me, folder):
    move_to_host(folder, "ab"[me.rank])
    with initialised(me, folder):
        x = own(me.rank)
        work = dist.irecv(x, 0) if me.rank else dist.isend(x, 1)
        work.wait()
        return isinstance(work, MessageWork), torch.equal(x, own(0))


def test_messages_between_hosts_go_to_gloo(tmp_path):
    assert run_ranks(between_hosts, 2, tmp_path) == [(False, True)] * 2


FAULTY = [
    lambda g, x: dist.all_to_all_single(x, x + 1, group=g),
    lambda g, x: dist.gather(x + 1, None if g.rank() else [x, x.clone()], 0, g),
    lambda g, x: dist.scatter(x, None if g.rank() else [x + 1, x + 1], 0, g),
    lambda g, x: dist.reduce(x, 0, group=g),
    lambda g, x: dist.recv(x, 0, g) if g.rank() else dist.send(x, 1, g),
    lambda g, x: dist.send(x, 0, g) if g.rank() else dist.recv(x, group=g),
]


def faults(me, folder):
    start(me, folder)
    for call in FAULTY:
        x = torch.full((2 + 2 * me.rank,), me.rank + 1.0)
        with pytest.raises(CollectiveError, match="the ranks disagree"):
            call(dist.new_group(), x)
        assert (x == me.rank + 1).all()
    groups = [dist.new_group() for _ in FAULTY]
    me.meet()
    if me.rank:
        die()
    for call, group in zip(FAULTY, groups):
        since = time.monotonic()
        with pytest.raises(CollectiveError, match="rank 1 died"):
            call(group, x)
        assert time.monotonic() - since < 2


def test_disagreement_and_death(tmp_path):
    assert run_ranks(faults, 2, tmp_path) == [None, -signal.SIGKILL]
