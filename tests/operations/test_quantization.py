"""`quantize` and `dequantize` on the CPU, against formulas in torch and against torchao."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import restride
from restride import formats
from restride.backends.cpu import quantization, tile_driver
from restride.backends.cpu.batch import Schedule
from restride.backends.cpu.launch import default_toolbox
from restride.cli.bench.quantize import measure_quantize
from restride.formats.quantization import Quantization, scale_shape

from support.casts import assert_same_values
from support.configure import configured, small_tiles
from support.guarded import assert_same_bits
from support.quantization import (
    FORMATS,
    as_numpy,
    check_extreme_int8_blocks,
    check_random_call,
    random_values,
    reference_dequantize,
    reference_quantize,
)
from support.strategies import generators

# Most examples compile kernels of their own.
few = settings(max_examples=max(1, settings().max_examples // 5))


@few
@given(generators)
def test_any_layout_and_block(random):
    check_random_call(random, 20_000, ["bfloat16", "bfloat16", "f2", "f4", "f8", ">f4"])


def test_many_tiles_threads_and_streaming(cpu_level):
    @few
    @given(generators)
    def calls(random):
        check_random_call(random, 20_000, ["bfloat16", "f2"])

    with small_tiles():
        calls()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_of_several_tiles(cpu_level, format, transposed):
    values = random_values(np.random.default_rng(0), (320, 1216), special=False).astype("bfloat16")
    values, block = values.T if transposed else values, None if "mx" in format else (128, 128)
    pair, expected = restride.quantize(values, format, block=block), reference_quantize(values, format, block)
    for result, array in zip(pair, expected):
        assert_same_bits(result, array)
    out = np.empty_like(values)
    assert restride.dequantize(*pair, format, block=block, out=out) is out
    assert_same_values(out, reference_dequantize(*expected, format, block, "bfloat16"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_the_bits_of_torchao(format, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
    generator = torch.Generator().manual_seed(0)
    # Every bfloat16: among its neighbours, among those of nearby exponents, and among any others.
    every = torch.arange(1 << 16).to(torch.int16)
    orders = (every, every.view(-1, 32, 64).mT.flatten(), every[torch.randperm(1 << 16, generator=generator)])
    values = torch.cat(orders).view(torch.bfloat16).to(dtype).view(-1, 128)
    if dtype == torch.float32:
        values = torch.cat([values, values * (1 + torch.rand(values.shape, generator=generator))])
    scale, data = mx.to_mx(values, element, 32)
    for ours, theirs in zip(restride.quantize(values, format), (data, scale)):
        assert_same_bits(as_numpy(ours), as_numpy(theirs))
    back = restride.dequantize(data, scale, format, dtype=dtype)
    assert_same_values(as_numpy(back), as_numpy(mx.to_dtype(data, scale, element, 32, dtype)))


NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("format", "first", "scale", "back"),
    [
        ("float8_e4m3fn", 0, np.float32(1e-4) / np.float32(448), [0, 0]),
        ("int8", 0, np.float32(1e-4) / np.float32(127), [0, 0]),
        *((format, 0, 2.0**-127, [0, 0]) for format in ("mxfp8", "mxfp4")),
        *((format, NAN, NAN, [NAN, NAN]) for format in FORMATS),
        *((format, INF, INF, [NAN, NAN]) for format in ("float8_e4m3fn", "int8")),
        ("mxfp8", -INF, 2.0**120, [-INF, 0]),
        ("mxfp4", INF, 2.0**126, [INF, 0]),
    ],
)
def test_a_block_of_zeros_or_with_nan_or_infinity(format, first, scale, back):
    values = np.ones((2, 32), np.float32)
    values[0] = [first, *[bool(first)] * 31]
    data, scales = restride.quantize(values, format, block=(1, 32))
    result = restride.dequantize(data, scales, format, block=(1, 32), dtype="float32")
    np.testing.assert_array_equal(scales[0].astype(np.float32), [scale])
    np.testing.assert_array_equal(result[0, :2], back)
    np.testing.assert_allclose(result[1], 1, 1e-6)


@pytest.mark.parametrize(
    ("shape", "block", "scales"),
    [((), None, ()), ((5, 7), None, (1, 1)), ((3, 5, 7), [-1, 4], (3, 1, 2)), ((0, 7), (2, 2), (0, 4))],
)
def test_the_scale_has_an_entry_for_each_block(shape, block, scales):
    data, scale = restride.quantize(torch.full(shape, 127.0), " INT8", block=block)
    assert torch.equal(scale, torch.ones(scales)) and torch.equal(data, torch.full(shape, 127, dtype=torch.int8))
    assert restride.dequantize(data, scale, "int8", block=block).equal(torch.full(shape, 127.0).bfloat16())


def test_scales_as_checkpoints_keep_them():
    values = torch.randn(4, 64)
    data, scale = restride.quantize(values, "mxfp4")
    packed, plain = data.view(torch.float4_e2m1fn_x2), scale.view(torch.uint8)
    assert restride.dequantize(packed, plain, "mxfp4").equal(restride.dequantize(data, scale, "mxfp4"))
    data, _ = restride.quantize(values, "int8")
    for single in (torch.tensor(0.5), torch.tensor([0.5], dtype=torch.bfloat16)):
        assert restride.dequantize(data, single, "int8", dtype=torch.float32).equal(data / 2)


def test_an_output_may_overlap_the_input_or_be_nested():
    values = np.random.default_rng(0).normal(size=(64, 64)).astype("f4")
    expected = reference_quantize(values, "int8", (1, 16))
    tiled = restride.view(np.empty(256, "f4"), restride.Layout(((8, 8), 4), ((1, 32), 8)))
    data = values.view("i1")[::-1, 64:128]
    restride.quantize(values, "int8", block=(1, 16), out=(data, tiled))
    assert_same_bits(data, expected[0])
    restride.dequantize(data, tiled, "int8", block=(1, 16), dtype="f4", out=values)
    assert_same_bits(values, reference_dequantize(*expected, "int8", (1, 16), "f4"))


@pytest.mark.parametrize("shape", [(4096, 7168), (1 << 16, 200), (200, 1 << 16), (64,) * 4])
def test_a_thread_needs_under_2_mb(shape):
    tools = default_toolbox()
    for block, orders, dtype in itertools.product([(128, 128), (-1, 1), (-1, -1)], ["CF", "FC"], ["bfloat16", "f8"]):
        block = (1,) * (len(shape) - 2) + block
        arrays = np.empty(shape, dtype, orders[0]), np.empty(shape, "i1", orders[1])
        strides = *(array.strides for array in arrays), np.empty(scale_shape(shape, block), "f4").strides
        job = Quantization(formats.FORMATS["int8"], True, np.dtype(dtype), shape, block, strides)
        with mock.patch.object(tile_driver, "_load_driver", return_value=0):
            plan = tile_driver._plan(quantization.plan_passes, job, 0, tools.target, tools.tuning)
        assert len(plan.launches) == 1 or -1 in block
        schedules = [address for launch in plan.launches for address in np.frombuffer(launch, np.int64)[1:].tolist()]
        assert schedules and all(Schedule(address).workspace < 2e6 for address in schedules)


def test_under_torch_compile():
    def round_trips(x, out):
        restride.quantize(x.t(), "float8_e4m3fn", block=(16, -1), out=out)
        data, scale = restride.quantize(x * 2, "mxfp4")
        return restride.dequantize(*out, "float8_e4m3fn", block=(16, -1)), restride.dequantize(data, scale, "mxfp4") + 1

    compiled = torch.compile(round_trips, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        x = torch.randn(rows, 70)
        outs = [(torch.empty(70, rows, dtype=torch.float8_e4m3fn), torch.empty(5, 1)) for _ in range(2)]
        for ours, eager in zip(compiled(x, outs[0]), round_trips(x, outs[1])):
            assert torch.equal(ours, eager)
        assert torch.equal(outs[0][1], outs[1][1])


X, DATA, SCALE = np.ones((4, 6), "f4"), np.ones((4, 6), "i1"), np.ones((4, 1), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: restride.quantize(X, "fp8"), ValueError, "expected one of float8_e4m3fn, int8"),
        (lambda: restride.quantize(DATA, "int8"), TypeError, "expected floats"),
        (lambda: restride.quantize(X, "int8", block=128), TypeError, "sequence of integers"),
        (lambda: restride.quantize(X, "int8", block=(0, 2)), ValueError, "below 1"),
        (lambda: restride.quantize(X, "int8", block=(1, 1, 2)), ValueError, "at most the array's rank"),
        (lambda: restride.quantize(X, "mxfp8", block=(2, 32)), ValueError, r"None or \(32,\)"),
        (lambda: restride.quantize(X[:, :5], "mxfp4"), ValueError, "multiple of 2"),
        (lambda: restride.quantize(np.ones((3,) * 9), "int8", block=(2,) * 9), ValueError, "at most 8"),
        (lambda: restride.quantize(X, "int8", out=DATA), TypeError, r"\(data, scale\)"),
        (lambda: restride.quantize(X, "int8", out=(DATA, SCALE)), ValueError, r"expected \(1, 1\)"),
        (lambda: restride.quantize(X, "int8", out=(DATA.T, SCALE[:1])), ValueError, "never resized"),
        (lambda: restride.quantize(X, "mxfp8", out=(DATA, SCALE)), TypeError, "expected float8_e4m3fn"),
        (lambda: restride.quantize(X, "int8", out=(DATA, DATA[:1, :4].view("f4"))), ValueError, "share memory"),
        (lambda: restride.quantize(torch.ones(3, requires_grad=True), "int8"), ValueError, "requires grad"),
        (lambda: restride.dequantize(DATA, SCALE, "int8", block=(2, 6)), ValueError, r"expected \(2, 1\)"),
        (lambda: restride.dequantize(DATA, SCALE, "mxfp4"), TypeError, "expected uint8"),
        (lambda: restride.dequantize(DATA, SCALE, "int8", block=(-1,), dtype="i4"), TypeError, "cannot hold"),
        (lambda: restride.dequantize(DATA, SCALE, "int8", block=(-1,), out=X), TypeError, "pass dtype="),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert all((array == 1).all() for array in (X, DATA, SCALE))


def test_the_benchmark_checks_its_rivals_and_runs():
    threads = torch.get_num_threads()
    with configured():
        figures = measure_quantize(quick=True)
    torch.set_num_threads(threads)
    assert {name.split(": ")[1] for name in figures} == {"restride over memcpy", "torch over memcpy"}


def test_tiny_and_huge_int8_blocks_keep_their_values(cpu_level):
    check_extreme_int8_blocks()
