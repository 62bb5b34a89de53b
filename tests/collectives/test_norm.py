"""`all_reduce_rms_norm` on the CPU."""

import ctypes
import hashlib
import itertools

import numpy as np
import pytest
import torch
from collectives.ranks import run_ranks
from collectives.reference import ALGORITHMS, FLOATS, check_norm, norm_inputs
from collectives.test_results import guarded
from collectives.test_routes import ROUTES, placer, shrink

from restride.collectives.host.norm_kernels import load_normaliser
from restride.jit.target import host_target

from support.configure import CPU_LEVELS
from support.guarded import assert_same_bits


def normalise(me, group, shape, dtype, place=guarded):
    """Gives a digest of the result, which every algorithm must agree on."""
    inputs, digests = norm_inputs(sum(shape), me.world_size, shape, dtype), set()
    for algorithm in ALGORITHMS:
        x, residual, out = place(inputs[0][me.rank]), guarded(inputs[1]), guarded(np.zeros(shape, dtype))
        assert group.all_reduce_rms_norm(x, residual, guarded(inputs[2]), 1e-3, out, algorithm=algorithm) is out
        assert_same_bits(x, inputs[0][me.rank])
        digests.add(hashlib.sha256(out.tobytes() + residual.tobytes()).digest())
    check_norm(out, residual, inputs, 1e-3)
    assert len(digests) == 1
    return digests.pop()


def small_chunks(me, route):
    shrink(route)
    shapes = [(0, 8), (3, 0), (1,), (5, 1), (2, 3, 17), (41, 63), (7, 130), (4, 1000), (2, 3001)]
    with me.group() as group:
        place = placer(group, route)
        return [normalise(me, group, *case, place) for case in itertools.product(shapes, FLOATS[:3])]


@pytest.mark.parametrize("world_size", [1, 3])
def test_every_rank_algorithm_and_route_gives_the_same_bits(world_size):
    first, *others = (result for route in ROUTES for result in run_ranks(small_chunks, world_size, route))
    assert all(other == first for other in others)


def model_sizes(me):
    cases = [((1, 8192), 2), ((7, 4096), 0), ((33, 5120), 1), ((70, 8192), 2), ((2048, 1000), 1)]
    with me.group() as group:
        return [normalise(me, group, shape, FLOATS[dtype]) for shape, dtype in cases]


def test_the_sizes_of_models():
    first, second = run_ranks(model_sizes, 2)
    assert first == second


def any_arrays(me):
    inputs = rows, before, weight = norm_inputs(0, 2, (6, 40), FLOATS[2])
    with me.group() as group:
        for _ in range(2):  # the second time by the shorter way
            residual = before.copy()
            expected = group.all_reduce_rms_norm(rows[me.rank], residual, weight)
            check_norm(expected, residual, inputs)

            x = rows[me.rank].copy()
            assert_same_bits(group.all_reduce_rms_norm(x, before.copy(), weight, out=x), expected)

            strided, out = np.asfortranarray(before), np.zeros((40, 6), np.float32).T
            group.all_reduce_rms_norm(np.asfortranarray(rows[me.rank]), strided, weight.astype(">f4"), out=out)
            check_norm(out, strided, inputs)

            x, tensor, scales = map(torch.tensor, (rows[me.rank], before, weight))
            with torch.no_grad():
                result = group.all_reduce_rms_norm(x, tensor, torch.nn.Parameter(scales))
            assert_same_bits(result.numpy(), expected)
            assert_same_bits(tensor.numpy(), residual)
            assert tensor._version > 0 and x._version == 0
            torch.testing.assert_close(result, torch.nn.functional.rms_norm(tensor, (40,), scales, 1e-6))


def test_new_results_overlap_strides_and_tensors():
    assert run_ranks(any_arrays, 2) == [None] * 2


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_every_instruction_set_gives_the_same_bits(dtype):
    signature, results = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5), set()
    _, row, weight = map(guarded, norm_inputs(0, 1, (1003,), dtype))
    for level in CPU_LEVELS:
        out = guarded(np.zeros_like(row))
        kernel = signature(load_normaliser(dtype, host_target(level)))
        kernel(out.ctypes.data, row.ctypes.data, weight.ctypes.data, len(row), 0)
        check_norm(out, row, ([np.zeros_like(row)], row, weight), eps=0)
        results.add(out.tobytes())
    assert len(results) == 1
