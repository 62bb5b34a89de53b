"""`all_reduce_rms_norm` with `bias` and `quantize`, on the CPU."""

import itertools
import uuid
from unittest import mock

import numpy as np
import pytest
import torch
from collectives.quantized_norm import OPTIONS, check_quantized, flat, two_calls
from collectives.ranks import Rank, run_ranks
from collectives.reference import FLOATS, norm_inputs
from collectives.test_results import guarded
from collectives.test_routes import ROUTES, shrink

import restride
from restride.collectives.arguments import NormArguments

from support.guarded import assert_same_bits


@pytest.fixture
def alone():
    me = Rank(0, 1, f"test {uuid.uuid4()}", None)
    with me.group() as group:
        yield me, group


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize(("format", "scale"), OPTIONS, ids=str)
def test_the_bits_of_the_two_calls(alone, dtype, format, scale):
    shapes = [(0, 16), (3, 0), (16,), (2, 3, 48), (5, 272), (3, 4096)]
    for shape in shapes if format == "nvfp4" else [*shapes, (5, 1), (7, 63), (2, 1001)]:
        check_quantized(*alone, shape, dtype, format, scale, guarded, np.asarray)
    check_quantized(*alone, (6, 304), dtype, format, scale, guarded, np.asarray, special=True)


def every_way(me):
    for number, route in enumerate(ROUTES):
        shrink(route)
        with me._replace(name=f"{me.name} {number}").group() as group:
            for shape, options, algorithm in itertools.product(
                [(41, 48), (2, 3008)], OPTIONS[:3], ("one_shot", "two_shot")
            ):
                check_quantized(me, group, shape, "bfloat16", *options, guarded, np.asarray, algorithm)


def test_several_ranks_on_every_route():
    run_ranks(every_way, 3)


@pytest.mark.parametrize(("format", "scale"), OPTIONS[:3], ids=str)
def test_tensors_take_the_builtin_from_the_second_call_on(alone, format, scale):
    _, group = alone
    (x,), residual, weight = (torch.tensor(each).bfloat16() for each in norm_inputs(0, 1, (4, 32), FLOATS[2]))
    expected = two_calls(group.all_reduce_rms_norm(x, residual.clone(), weight), format, scale)
    with mock.patch.object(NormArguments, "check", wraps=NormArguments.check) as check:
        for _ in range(2):
            out = group.all_reduce_rms_norm(x, residual.clone(), weight, quantize=format, global_scale=scale)
            for result, tensor in zip(flat(out), expected, strict=True):
                assert result.dtype == tensor.dtype and torch.equal(result.view(torch.uint8), tensor.view(torch.uint8))
        group.all_reduce_rms_norm(x, residual, weight, out=out, quantize=format, global_scale=scale)
    assert check.call_count == 1 and all(tensor._version for tensor in (residual, *flat(out)))


def test_strides_bytes_and_overlap(alone):
    _, group = alone
    (x,), residual, weight = norm_inputs(0, 1, (4, 32), FLOATS[2])
    expected = two_calls(group.all_reduce_rms_norm(x, residual.copy(), weight, bias=weight), "nvfp4", 3.0)
    for _ in range(2):
        source, scales, scale = x.copy(), np.zeros((2, 4), np.uint8).T, np.array(3, np.float32)
        data = source.reshape(-1).view(np.uint8)[-64:].reshape(4, 16)
        options = {"bias": weight.astype(">f4"), "quantize": " NVFP4", "global_scale": scale}
        group.all_reduce_rms_norm(source, np.asfortranarray(residual), weight, out=(data, (scales, scale)), **options)
        for result, array in zip((data, scales, scale[None]), expected):
            assert_same_bits(result.view(array.dtype), array)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int8"}, ValueError, "quantize='int8' is unknown: expected one of 'float8_e4m3fn', 'nvfp4'"),
        ({"quantize": "nvfp4"}, ValueError, "multiple of 16"),
        ({"quantize": "nvfp4", "global_scale": -1}, ValueError, "positive"),
        ({"global_scale": 2.0}, ValueError, "has no global_scale"),
        ({"quantize": "float8_e4m3fn", "global_scale": 2.0}, ValueError, "has no global_scale"),
        ({"quantize": "float8_e4m3fn", "out": np.ones((2, 8), "f4")}, TypeError, "not a pair"),
        ({"quantize": "float8_e4m3fn", "out": (None, None)}, TypeError, r"out\[0\]"),
        ({"bias": np.ones((2, 8), "f4")}, ValueError, r"bias has shape .*\(8,\)"),
        ({"bias": np.ones(8)}, TypeError, "bias has dtype float64"),
    ],
)
def test_refusals_change_nothing(alone, options, error, message):
    (_, group), (x, residual) = alone, np.ones((2, 2, 8), "f4")
    group.all_reduce_rms_norm(x, residual.copy(), x[0], quantize="float8_e4m3fn")
    with pytest.raises(error, match=message):
        group.all_reduce_rms_norm(x, residual, x[0], **options)
    assert (residual == 1).all()


def disagrees(me):
    x, residual = np.ones((2, 2, 16), "f4")
    cases = [
        ({}, {"bias": x[0]}, "a bias"),
        ({"quantize": "float8_e4m3fn"}, {"quantize": "nvfp4"}, "quantize='float8_e4m3fn'.*quantize='nvfp4'"),
        ({"quantize": "nvfp4"}, {"quantize": "nvfp4", "global_scale": 2.0}, "a given global_scale"),
    ]
    for number, (*options, message) in enumerate(cases):
        group = me._replace(name=f"{me.name} {number}").group()
        with pytest.raises(restride.CollectiveError, match=f"disagree.*{message}"):
            group.all_reduce_rms_norm(x, residual, x[0], **options[me.rank])
    assert (residual == 1).all()


def test_ranks_that_disagree_on_an_option_are_told_which():
    run_ranks(disagrees, 2)
