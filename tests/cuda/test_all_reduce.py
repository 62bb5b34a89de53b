"""All-reduce in real processes: emulated kernels over shared memory, or two ranks sharing a real GPU."""

import math
import os
import zlib
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from collectives.quantized_norm import OPTIONS, check_quantized
from collectives.ranks import run_ranks
from collectives.reference import check_norm, contributions, norm_inputs, reduced
from collectives.test_results import guarded as guarded_copy

import restride
from restride.collectives.cuda import kernels as cuda_kernel

from support.gpu.arrays import fake_cupy
from support.gpu.driver import installed
from support.guarded import Placement, assert_same_bits

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def folder(is_real, tmp_path):
    """Where the mock driver keeps the memory that ranks share. None stands for a real GPU."""
    return None if is_real else tmp_path


@contextmanager
def gpu_in(folder, **options):
    if folder is None:
        with fake_cupy() as cupy:
            yield cupy
    else:
        with installed(folder=folder, **options) as driver, fake_cupy(driver) as cupy:
            yield cupy


def check(me, group, gpu, count, dtype=FLOAT32, op="sum", algorithm="auto", step=1, slack=0):
    rows = contributions(count, me.world_size, count, dtype)
    host, _ = Placement((count,), (step * dtype.itemsize,), slack == 0, slack).build(dtype)
    host[:], on_cpu = rows[me.rank], rows[me.rank].copy()
    array = gpu.ndarray(host)
    group.all_reduce(array, op, algorithm)
    assert_same_bits(array.get(), reduced(rows, op))
    group.all_reduce(on_cpu, op)
    assert_same_bits(host, on_cpu)


def sums(me, folder, dtypes):
    with gpu_in(folder) as gpu, me.group() as group:
        for dtype in map(np.dtype, dtypes):
            for algorithm in ("one_shot", "two_shot"):
                for count in (0, 1, 9, 2048, 20_001):
                    check(me, group, gpu, count, dtype, algorithm=algorithm)
                check(me, group, gpu, 1000, dtype, algorithm=algorithm, slack=dtype.itemsize)


@pytest.mark.parametrize(
    ("world_size", "dtypes"),
    [(1, ["float32"]), (2, ["float32", "float16", "bfloat16"]), (3, ["bfloat16"]), (8, ["float32"])],
)
def test_sums_have_the_bits_of_the_cpu(folder, world_size, dtypes):
    if folder is None and world_size > 3:
        pytest.skip("so many ranks take too long to take turns on one GPU")
    run_ranks(sums, world_size, folder, dtypes)


def other_calls(me, folder):
    with gpu_in(folder) as gpu, me.group() as group:
        for dtype, op in [("f2", "avg"), ("f8", "min"), ("i1", "max"), ("u8", "product")]:
            check(me, group, gpu, 777, np.dtype(dtype), op)
        check(me, group, gpu, 500, step=-3)
        check(me, group, gpu, 500, slack=1)
        # More than the inboxes hold at once.
        count = cuda_kernel.BLOCKS * cuda_kernel.INBOX_BYTES * me.world_size // 4 + 70_001
        for algorithm in ("one_shot", "two_shot"):
            check(me, group, gpu, count, algorithm=algorithm)


def test_other_operations_layouts_and_long_arrays(folder):
    run_ranks(other_calls, 2, folder)


def replays(me, folder):
    with gpu_in(folder) as gpu, me.group() as group:
        array, gpu.streams[0] = gpu.ndarray(np.zeros(5000, np.float32)), 5
        with gpu.driver.capture(5), pytest.raises(RuntimeError, match="first CUDA all_reduce cannot be captured"):
            group.all_reduce(array)
        check(me, group, gpu, 10)
        with gpu.driver.capture(5) as replay:
            group.all_reduce(array, algorithm="two_shot")
        for seed in range(5):
            rows = contributions(seed, me.world_size, 5000, FLOAT32)
            array.host[:] = rows[me.rank]
            replay()
            assert_same_bits(array.get(), reduced(rows, "sum"))
            if seed == 2:
                check(me, group, gpu, 3000)

        gpu.streams[0] = 6
        gpu.driver.calls.clear()
        check(me, group, gpu, 10)
        assert gpu.driver.waits[-1][:2] == (5, 6) and "cuCtxSynchronize" not in gpu.driver.calls


def test_a_graph_replays_between_other_calls(tmp_path):
    run_ranks(replays, 3, tmp_path)


def loses_a_peer(me, folder, way, then):
    with gpu_in(folder) as gpu, me.group(timeout=3 if way == "stalls" else 100) as group:
        array = gpu.ndarray(np.ones(20_000, np.float32))
        group.all_reduce(array)
        array.get()
        if me.rank == 1:
            me.meet()
            if way == "dies":
                os._exit(9)
            return me.meet() if way == "stalls" else None
        with pytest.raises(restride.CollectiveError) as caught:
            if gpu.driver:
                # The emulator's launches return only when the kernel has, so this stands for one that is queued.
                with gpu.driver.capture(0) as finish:
                    group.all_reduce(array)
            else:
                group.all_reduce(array)
                finish = array.get
            me.meet()
            finish()
            group.barrier() if then == "barrier" else group.all_reduce(array)
        with pytest.raises(restride.CollectiveError, match="closed"):
            group.barrier()
        if way == "stalls":
            me.meet()
        return str(caught.value)


@pytest.mark.parametrize(
    ("way", "then", "complaint"),
    [
        ("dies", "barrier", "died"),
        ("dies", "all_reduce", "died"),
        ("leaves", "barrier", "left the group"),
        ("stalls", "barrier", "did not arrive within the timeout of 3 s"),
    ],
)
def test_a_lost_peer_releases_the_kernel_and_fails_the_next_call(folder, way, then, complaint):
    message, _ = run_ranks(loses_a_peer, 2, folder, way, then)
    assert message == f"rank 1 {complaint}"


def loads_behind_a_lost_peer(me, folder):
    with gpu_in(folder) as gpu, me.group(timeout=math.inf) as group:
        array = gpu.ndarray(np.ones(8, np.float32))
        group.all_reduce(array)
        if me.rank == 1:
            me.meet()
            os._exit(9)
        gpu.driver.is_lazy, finish = True, gpu.driver.finish
        group.all_reduce(array)
        # The peer dies while the next call, which holds the group's lock, waits to load its kernel.
        with mock.patch.object(gpu.driver, "finish", lambda: (me.meet(), finish())):
            group.all_reduce(array, "max")
        with pytest.raises(restride.CollectiveError, match="rank 1 died"):
            group.barrier()


def test_a_lost_peer_releases_a_call_that_waits_to_load_its_kernel(tmp_path):
    assert run_ranks(loads_behind_a_lost_peer, 2, tmp_path) == [None, 9]


def disagrees(me, folder):
    with gpu_in(folder) as gpu, me.group() as group:
        array = gpu.ndarray(np.ones(100 + 5000 * me.rank, np.float32))
        group.all_reduce(array)
        assert (array.get() == 1).all()
        me.meet()
        with pytest.raises(restride.CollectiveError, match=rf"disagree.*\({5100 - 5000 * me.rank} elements of float32"):
            group.barrier()


def test_ranks_that_disagree_are_told_how(folder):
    run_ranks(disagrees, 2, folder)


def is_refused(me, folder, kind):
    with gpu_in(folder) as gpu, me.group() as group:
        x, residual, weight = (gpu.ndarray(np.ones(8, np.float32)) for _ in range(3))

        def call(algorithm):
            if kind == "norm":
                return group.all_reduce_rms_norm(x, residual, weight, algorithm=algorithm)
            return group.all_reduce(residual, algorithm=algorithm)

        call("auto")
        with pytest.raises(ValueError, match="ring"):
            call("ring")
        call("auto")  # all were refused, so this works
        before = residual.get().copy()
        group.barrier()
        if me.rank == 1:
            with pytest.raises(ValueError, match="ring"):
                call("ring")
        call("auto")
        assert_same_bits(residual.get(), before)
        me.meet()
        with pytest.raises(restride.CollectiveError, match="out of step: a call that failed on rank 1"):
            group.close() if me.rank else group.barrier()
        return before[0]


@pytest.mark.parametrize(("kind", "total"), [("sum", 4), ("norm", 5)])
def test_a_call_refused_on_one_rank_fails_the_next_call_or_close(folder, kind, total):
    assert run_ranks(is_refused, 2, folder, kind) == [total] * 2


def lacks_peer_access(me, folder):
    with gpu_in(folder, peer_access=me.rank == 0) as gpu, me.group() as group:
        with pytest.raises(restride.CollectiveError, match=r"rank 1 cannot reach .* peer access"):
            group.all_reduce(gpu.ndarray(np.ones(4)))
        assert not gpu.driver.launches


def test_without_peer_access_every_rank_refuses(tmp_path):
    run_ranks(lacks_peer_access, 2, tmp_path)


def reopens(me, folder):
    with gpu_in(folder) as gpu:
        for turn in range(3):
            with me._replace(name=f"{me.name} {turn}").group() as group:
                check(me, group, gpu, 10)
                with pytest.raises(ValueError, match="expected cuda:0"):
                    group.all_reduce(gpu.ndarray(np.ones(4), ordinal=1))
            me.meet()
        return len(gpu.driver.allocations), len(gpu.driver.events)


def test_only_the_last_groups_buffer_outlives_it(tmp_path):
    assert run_ranks(reopens, 2, tmp_path) == [(1, 0), (1, 0)]


def norms(me, folder, cases):
    digests = []
    with gpu_in(folder) as gpu, me.group() as group:
        for shape, dtype in cases:
            inputs, results = norm_inputs(0, me.world_size, shape, np.dtype(dtype)), set()
            for algorithm, order in (("one_shot", "C"), ("two_shot", "F" if shape == (3, 1001) else "C")):
                x, residual, weight = (gpu.ndarray(each.copy(order)) for each in (inputs[0][me.rank], *inputs[1:]))
                result = group.all_reduce_rms_norm(x, residual, weight, algorithm=algorithm).get()
                check_norm(result, residual.get(), inputs)
                assert_same_bits(x.get(), inputs[0][me.rank])
                results.add(result.tobytes())
            assert len(results) == 1
            digests.append(zlib.crc32(result.tobytes()))
        group.barrier()
        me.meet()
        before = residual.get().copy()
        group.all_reduce_rms_norm(x, residual, weight, eps=me.rank)
        assert_same_bits(residual.get(), before)
        me.meet()
        # It names whichever peer it heard from first.
        with pytest.raises(restride.CollectiveError, match=r"disagree.*eps=(\d)\.0.*eps=(?!\1)"):
            group.barrier()
    return digests


@pytest.mark.parametrize(
    ("world_size", "cases"),
    [
        (2, [((0, 8), "f4"), ((1, 8192), "f4"), ((2, 9001), "f4"), ((3, 1001), "f2")]),
        (3, [((100, 1000), "bfloat16"), ((1, 4096), "bfloat16")]),
    ],
)
def test_the_fused_norm(folder, world_size, cases):
    first, *others = run_ranks(norms, world_size, folder, cases)
    assert all(other == first for other in others)


def quantized_norms(me, folder):
    with gpu_in(folder) as gpu, me.group() as group:
        ways = (lambda array: gpu.ndarray(guarded_copy(array))), lambda array: array.get()
        for options in OPTIONS[:2]:
            check_quantized(me, group, (3, 4112), "bfloat16", *options, *ways)
            check_quantized(me, group, (0, 16), "bfloat16", *options, *ways)
        check_quantized(me, group, (5, 301), "float16", *OPTIONS[0], *ways, "two_shot", special=True)
        check_quantized(me, group, (5, 48), "float16", *OPTIONS[2], *ways, "two_shot", special=True)
        check_quantized(me, group, (3, 32), "float32", *OPTIONS[3], *ways)


def test_the_quantised_norm_has_the_bits_of_the_two_calls(folder):
    run_ranks(quantized_norms, 2, folder)
