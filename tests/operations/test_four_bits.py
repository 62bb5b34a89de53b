"""int4 and NVFP4 on the CPU, against the compressed-tensors package."""

import contextlib
import random

import numpy as np
import pytest
import torch

import restride
from restride.formats.packing import BitField, Packing

from support.compressed import FOUR_BITS, check_against_the_package, check_random_layout, compress, scheme_of
from support.configure import small_tiles


@pytest.mark.parametrize("tiles", [contextlib.nullcontext, small_tiles])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_any_layout(cpu_level, format, tiles):
    generator = random.Random(f"{cpu_level} {format} {tiles.__name__}")
    with tiles():
        for _ in range(2):
            check_random_layout(generator, format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_the_bits_of_compressed_tensors(format, dtype):
    """Rows of every size that the type has, from subnormal up, and enough of them for the rare double roundings."""
    generator, limits = torch.Generator().manual_seed(0), torch.finfo(dtype)
    least, most = (-20, 0) if format == "nvfp4" else (np.log2(limits.tiny * limits.eps), np.log2(limits.max) - 4)
    sizes = torch.logspace(least, most, 1200, 2, dtype=torch.float64)[:, None]
    check_against_the_package((torch.randn(1200, 512, generator=generator) * sizes).to(dtype), format, 32)


@pytest.mark.parametrize("special", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_nan_or_infinity_spoils_only_its_block(format, special):
    values = np.ones((2, 16), "bfloat16")
    values[0, 3] = special
    back = restride.dequantize(*restride.quantize(values, format), format, dtype="float32")
    assert np.isnan(back[0]).all() and abs(back[1] - 1).max() < 0.07


def test_groups_of_128_by_default_and_empty_arrays():
    data, scale = restride.quantize(np.ones((3, 2, 200), ">f2"), "int4")
    assert (data.shape, data.dtype, scale.shape, scale.dtype) == ((3, 2, 25), np.int32, (3, 2, 2), np.float16)
    for other in (scale.astype(">f2"), scale.astype("f8")):
        assert np.array_equal(restride.dequantize(data, other, "int4"), restride.dequantize(data, scale, "int4"))
    data, (scale, shared) = restride.quantize(np.ones((0, 32), "f4"), "nvfp4")
    assert (data.shape, scale.shape, shared.tolist()) == ((0, 16), (0, 2), [1])


@pytest.mark.parametrize("given", [100, np.float32(100), torch.tensor(100.0), torch.tensor([100.0]).bfloat16()])
def test_a_global_scale_that_is_given(given):
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    stored, _, _ = compress(weight, scheme_of("nvfp4"), torch.tensor([100.0]))
    data, (scale, shared) = restride.quantize(weight, "nvfp4", global_scale=given)
    assert data.equal(stored["weight_packed"]) and scale.float().equal(stored["weight_scale"].float())
    assert shared.equal(stored["weight_global_scale"])


def test_small_float16_weights_keep_their_values():
    values = np.linspace(-1e-3, 1e-3, 64, dtype="f2")
    back = restride.dequantize(*restride.quantize(values, "nvfp4"), "nvfp4", dtype="f2")
    assert abs(back - values).max() < 2e-4


def test_the_global_scale_may_overlap_the_input():
    values = np.linspace(-1, 1, 64, dtype="f4")
    data, (scale, shared) = restride.quantize(values, "nvfp4")
    found, _ = restride.quantize(values, "nvfp4", out=(np.empty_like(data), (np.empty_like(scale), values[:1])))
    assert np.array_equal(found, data) and values[0] == shared[0]


def test_under_torch_compile():
    def round_trips(x, out):
        restride.quantize(x, "nvfp4", out=out, global_scale=2)
        shared = restride.quantize(x * 3, "nvfp4")[1][1]
        pairs = [(restride.quantize(x, format), format) for format in FOUR_BITS]
        pairs += [(out, "nvfp4"), (restride.quantize(x, "nvfp4", global_scale=shared), "nvfp4")]
        return [restride.dequantize(*pair, format) for pair, format in pairs]

    compiled = torch.compile(round_trips, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        x = torch.randn(rows, 160).bfloat16()
        outs = [restride.quantize(torch.zeros_like(x), "nvfp4") for _ in range(2)]
        assert all(map(torch.equal, compiled(x, outs[0]), round_trips(x, outs[1])))


def test_an_order_must_place_every_code_once():
    with pytest.raises(ValueError, match="gaps or overlap"):
        Packing(BitField(4, restride.Layout((2, 4), (2, 1))))


X, WORDS, BYTES, ONE = np.ones((4, 16), "f4"), np.ones((4, 2), "i4"), np.ones((4, 8), "u1"), np.ones((4, 1), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: restride.quantize(X[:, :12], "int4"), ValueError, "multiple of 8"),
        (lambda: restride.quantize(X[0, 0, ...], "int4"), ValueError, "multiple of 8"),
        (lambda: restride.quantize(X, "int4", block=(4,)), ValueError, "split a pack"),
        (lambda: restride.quantize(X, "int4", global_scale=1), ValueError, "has no global_scale"),
        (lambda: restride.quantize(X, "nvfp4", global_scale=0), ValueError, "positive"),
        (lambda: restride.quantize(X, "nvfp4", global_scale=np.nan), ValueError, "positive"),
        (lambda: restride.quantize(X, "nvfp4", global_scale=ONE), ValueError, "one number"),
        (lambda: restride.quantize(X, "nvfp4", out=(BYTES, ONE)), TypeError, r"\(scale, global_scale\)"),
        (lambda: restride.dequantize(WORDS, (ONE, ONE), "int4"), TypeError, "int4_asymmetric"),
        (lambda: restride.dequantize(WORDS, (ONE, ONE), "int4_asymmetric"), TypeError, r"scale\[1\].*expected int8"),
        (lambda: restride.dequantize(BYTES, (BYTES[:, :1], ONE), "nvfp4"), ValueError, "one number"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
