"""The two routes that stage nothing: single copies, and arrays of `Group.empty`."""

import ctypes
import gc
import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from collectives.ranks import run_ranks
from collectives.reference import ALGORITHMS, FLOATS, contributions, reduced
from collectives.test_faults import die, failure_of, run_with_private_shm
from collectives.test_results import SMALL_CHUNK, check_all_collectives, guarded

from restride.collectives import tuning
from restride.collectives.host import single_copy, windows

from support.guarded import assert_same_bits

ROUTES = ["staged", "single copy", "window"]


def shrink(route):
    """Small chunks, and single copies at every size or at none."""
    tuning.CHUNK_BYTES = tuning.SINGLE_COPY_CHUNK_BYTES = SMALL_CHUNK
    tuning.TRIAL_TURNS = 0
    tuning.SINGLE_COPY_BYTES = tuning.SINGLE_COPY_MOVE_BYTES = 1 if route == "single copy" else tuning.NEVER


def placer(group, route, nbytes=1 << 20):
    """Gives a function that copies an array to where the route wants it. In a window, each rank has its own offset."""
    if route != "window":
        return guarded
    window = group.empty(nbytes + 1024, "uint8")[8 * group.rank :]

    def place(values):
        array = window[: values.nbytes].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    return place


def has_staged(group, value):
    return np.full(16, value).tobytes() in group._channel.segment.memory.tobytes()


def by_route(me, route):
    shrink(route)
    with me.group() as group:
        if route == "single copy" and not group._channel.has_single_copy:
            return "not allowed"
        place = placer(group, route)
        for count, dtype in itertools.product((0, 1, 9, 33, 511, 512, 513, 3001, 20_000), FLOATS[1:3]):
            check_all_collectives(me, group, count, dtype, "sum", place)
        x = place(np.full(600 * me.world_size, 0x0123456789ABCDEF))
        group.all_reduce(x, "max")
        group.all_gather(x)
        group.reduce_scatter(x, "min")
        group.broadcast(x)
        group.all_to_all(x)
        if me.rank < 2:
            group.recv(x, 0) if me.rank else group.send(x, 1)
        return has_staged(group, x[0])


@pytest.mark.parametrize(("route", "world_size"), [("staged", 2), *itertools.product(ROUTES[1:], (2, 5))])
def test_results_are_the_same_and_nothing_is_staged(route, world_size):
    results = run_ranks(by_route, world_size, route)
    if "not allowed" in results:
        pytest.skip("this system does not allow process_vm_readv")
    assert results == [route == "staged"] * world_size


def mixed(me):
    shrink("single copy")
    rows = contributions(0, 3, 3000, FLOATS[2])
    with me.group() as group:
        first, second = group.empty(6000, "float32"), group.empty(6000, "float32")
        places = [first[:3000], second[:3000], first[::2], np.empty(3000, np.float32)]
        for odd, algorithm in itertools.product(places, ALGORITHMS):
            x = odd if me.rank == 1 else first[3000:]
            x[:] = rows[me.rank]
            assert_same_bits(group.all_gather(x), rows)
            assert_same_bits(group.all_to_all(x), rows.reshape(3, 3, -1)[:, me.rank].ravel())
            group.all_reduce(x, algorithm=algorithm)
            assert_same_bits(x, reduced(rows, "sum"))


def test_each_rank_may_have_another_kind_of_array():
    assert run_ranks(mixed, 3) == [None] * 3


def refused(me):
    shrink("single copy")
    if me.rank == 1:
        single_copy._read_word = lambda pid, place: 0
    with me.group() as group:
        x = np.full(5000, 77)
        group.all_reduce(x, "max")
        return group._channel.has_single_copy, has_staged(group, 77)


def test_if_one_rank_cannot_read_the_others_all_stage():
    assert run_ranks(refused, 3) == [(False, True)] * 3


def slowed(me, slow_route):
    """On rank 1 alone, the clock runs fast while the trial takes `slow_route`."""
    ticks = itertools.count()

    def clock():
        is_staged = sys._getframe(1).f_locals["state"].single_copy_bytes == tuning.NEVER
        return next(ticks) * (10 if me.rank == 1 and is_staged == (slow_route == "staged") else 1)

    single_copy.perf_counter = clock
    with me.group() as group:
        x = np.full(1 << 17, 77)
        group.all_reduce(x, "max")
        return has_staged(group, 77) if group._channel.has_single_copy else "not allowed"


@pytest.mark.parametrize("slow_route", ROUTES[:2])
def test_all_ranks_take_the_route_that_was_faster_for_the_group(slow_route):
    results = run_ranks(slowed, 2, slow_route)
    if "not allowed" in results:
        pytest.skip("this system does not allow process_vm_readv")
    assert results == [slow_route != "staged"] * 2


def pid_changes_hands(me):
    """Rank 0 is made to hold the pid of rank 1's child, which has the same addresses."""
    shrink("single copy")
    x, (listen, tell) = np.full(5000, me.rank), os.pipe()
    with me.group() as group:
        if not group._channel.has_single_copy:
            return None
        if me.rank == 1 and (child := os.fork()) == 0:
            os.close(tell)
            os._exit(len(os.read(listen, 1)))
        pid = np.array(child if me.rank else 0)
        group._channel.state.update(single_copy_move_bytes=1000)
        group.broadcast(pid, 1)
        group._channel.state.peers[1].pid = int(pid)
        return failure_of(group, lambda: group.broadcast(x, 1))


def test_another_process_with_a_ranks_pid_is_refused():
    messages = run_ranks(pid_changes_hands, 2)
    if None in messages:
        pytest.skip("this system does not allow process_vm_readv")
    assert messages == ["rank 0 cannot read the array of rank 1: it is not all there"] * 2


def dies_after_offering(me):
    shrink("single copy")
    with me.group() as group:
        x = np.full(5000, me.rank)
        if me.rank == 1:
            group._mailbox.start(0, x, 0, 0, is_checked=True)
            die()
        while not group._channel.losses():
            os.sched_yield()
        # Were the pid read, this would now succeed: the process has the token and the array.
        ours = group._channel.state.peers[0]
        group._channel.state.peers[1].update(pid=ours.pid, token_at=ours.token_at, token=ours.token)
        return failure_of(group, lambda: group.recv(x, 1)), int(x.max())


def test_a_dead_ranks_pid_is_not_read():
    assert run_ranks(dies_after_offering, 2) == [("rank 1 died", 0), -signal.SIGKILL]


def kinds_of_array(me):
    before = ctypes.CDLL(None).prctl(3)  # PR_GET_DUMPABLE
    with me.group() as group:
        for shape, dtype in [(5, "float32"), ((2, 3), np.int8), ((), " BFloat16"), ([0, 4], np.dtype("i4,f8"))]:
            x = group.empty(shape, dtype)
            assert type(x) is np.ndarray and x.shape == np.empty(shape).shape and x.flags.c_contiguous
        for shape in ((), (0, 2), (100, 3)):
            tensor = group.empty(shape, torch.bfloat16).fill_(me.rank + 1)
            group.all_reduce(tensor)
            assert (tensor.dtype, tensor.shape) == (torch.bfloat16, shape) and (tensor == 3).all()
        view = group.empty(1 << 16, np.int64)[100:]
        view[:] = me.rank
        if os.fork() == 0:
            del view
            os._exit(0)
        os.wait()
    del group
    gc.collect()
    me.meet()
    assert ctypes.CDLL(None).prctl(3) == before
    return (view == me.rank).all() and bool((tensor == 3).all())


def test_empty_gives_arrays_and_tensors_that_outlive_the_group():
    assert run_ranks(kinds_of_array, 2) == [True, True]


def holdings():
    return Path("/proc/self/maps").read_text().count("/restride-"), len(os.listdir("/proc/self/fd"))


def dropped(me):
    windows.MAX_WINDOWS = 4
    before = holdings()
    with me.group() as group:
        for _ in range(20):
            group.empty(1 << 20, "uint8")[:] = 1
        group.barrier()
        assert os.fstat(group._channel.segment.descriptor).st_blocks * 512 < 2 << 20
        kept = [group.empty(1, "uint8") for _ in range(4)]
        assert "4 of the group's shared arrays are in use" in failure_of(group, lambda: group.empty(1, "uint8"))
    del kept
    gc.collect()
    return holdings() == before


def test_a_dropped_array_frees_its_memory():
    assert run_ranks(dropped, 2) == [True, True]


def forked_arrays(me, first_to_drop, closes):
    group = me.group()
    held = [group.empty(1 << 20, "uint8")]
    held[0][:] = 7
    file = os.dup(group._channel.segment.mappable)
    group.barrier()
    (hear_parent, tell_child), (hear_child, tell_parent) = os.pipe(), os.pipe()
    child = os.fork()
    hear, tell = (hear_child, tell_child) if child else (hear_parent, tell_parent)
    if closes:
        group.close()
    is_kept = True
    if (first_to_drop == "parent") == bool(child):
        held.clear()
        os.write(tell, b"!")
        os.read(hear, 1)
    else:
        os.read(hear, 1)
        is_kept = bool((held.pop() == 7).all())
        os.write(tell, b"!")
    if not child:
        os._exit(not is_kept)
    is_kept &= os.waitpid(child, 0)[1] == 0
    me.meet()
    # The last to drop it has freed it.
    return is_kept, os.fstat(file).st_blocks * 512 < group._channel.segment.rings.stop + (1 << 20)


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("first_to_drop", ["parent", "child"])
def test_an_array_keeps_its_values_when_a_forked_relative_drops_it(first_to_drop, closes):
    assert run_ranks(forked_arrays, 2, first_to_drop, closes) == [(True, True)] * 2


FILL_SHM = """
import multiprocessing, os, shutil, signal
from restride import CollectiveError, Group

def run(rank):
    with Group("full", rank, 2) as group:
        kept = group.empty(2 << 20, "uint8")
        try:
            group.empty(3 << 20, "uint8")
        except CollectiveError as error:
            kept[:] = 1
            os.write(1, f"{error}\\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(2)]
for step in ("start", "join"):
    for process in ranks:
        getattr(process, step)()
assert not os.listdir("/dev/shm") and shutil.disk_usage("/dev/shm").used == 0
"""


def test_a_full_dev_shm_is_an_error_and_killed_ranks_leave_nothing():
    messages = run_with_private_shm("9m", FILL_SHM)
    assert len(messages) == 2 and all("/dev/shm" in text and "No space left" in text for text in messages)
