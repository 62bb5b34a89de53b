"""`quantize` and `dequantize` on CUDA arrays, against formulas in torch and the CPU's bits."""

import random

import numpy as np
import pytest
from hypothesis import given, settings

import restride

from support.configure import small_cuda_teams
from support.guarded import assert_same_bits, guarded_bytes
from support.quantization import check_extreme_int8_blocks, check_random_call, random_values
from support.strategies import generators

FOUR_BITS = ["int4", "int4_asymmetric", "nvfp4"]


@pytest.fixture
def small_limits():
    with small_cuda_teams():
        yield


# Nearly every example compiles kernels of its own.
@pytest.mark.parametrize("limits", ["usual", "small"])
def test_any_layout_and_block(gpu, limits, request):
    if limits == "small":
        request.getfixturevalue("small_limits")

    @settings(max_examples=max(1, settings().max_examples // 10))
    @given(generators)
    def calls(random):
        dtypes = ["bfloat16", "bfloat16", "f2", "f4", "f8", ">f4"]
        check_random_call(random, 6000, dtypes, gpu.ndarray, lambda array: array.get())

    calls()


CASES = [
    ("float8_e4m3fn", (128, 128), "bfloat16", "C"),
    ("float8_e4m3fn", (1, 128), "float16", "F"),
    ("int8", None, "float32", "C"),
    ("mxfp8", None, "bfloat16", "C"),
    ("mxfp4", None, "float16", "C"),
]


@pytest.mark.parametrize(("format", "block", "dtype", "order"), CASES)
def test_the_same_bits_as_the_cpu(gpu, format, block, dtype, order):
    generator = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        values = np.concatenate(
            [random_values(generator, (128, 256), special) for special in (False, bool(block) or "mx" in format)]
        )
        values = values.astype(dtype, order=order)
    expected, pair = (restride.quantize(array, format, block=block) for array in (values, gpu.ndarray(values)))
    for result, array in zip(pair, expected):
        assert_same_bits(result.get(), array)
    back = restride.dequantize(*pair, format, block=block, dtype=dtype)
    assert_same_bits(back.get(), restride.dequantize(*expected, format, block=block, dtype=dtype))


@pytest.mark.parametrize(("format", "block"), [("float8_e4m3fn", (128, 128)), ("int8", (1, 128)), ("mxfp4", None)])
def test_memory_is_read_once_in_whole_vectors(emulated, format, block):
    values = guarded_bytes(1 << 16, at_end=False).view("bfloat16").reshape(128, 256)
    data, scale = restride.quantize(emulated.ndarray(values), format, block=block)
    (traffic,) = emulated.driver.traffic
    assert traffic.vector_bytes == traffic.loaded_sector_bytes == values.nbytes
    assert traffic.stored_sector_bytes <= 1.25 * (data.host.nbytes + scale.host.nbytes)


def test_tiny_and_huge_int8_blocks_keep_their_values(gpu):
    check_extreme_int8_blocks(gpu.ndarray, lambda array: array.get())


@pytest.mark.parametrize("limits", ["usual", "small"])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_the_bits_of_compressed_tensors(gpu, format, limits, request):
    # A GPU's machine may lack the package. The comparison with the CPU, below, needs none.
    pytest.importorskip("compressed_tensors")
    from support.compressed import check_random_layout

    if limits == "small":
        request.getfixturevalue("small_limits")
    for seed in range(3):
        check_random_layout(random.Random(f"{seed} {limits}"), format, gpu.ndarray, lambda array: array.get())


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_the_cpus_bits_in_four(gpu, format, special):
    with np.errstate(all="ignore"):
        values = random_values(np.random.default_rng(0), (32, 256), special).astype("bfloat16")
    given = {"global_scale": 3.0} if format == "nvfp4" and special else {}
    expected, pair = (restride.quantize(array, format, **given) for array in (values, gpu.ndarray(values)))
    assert_same_bits(pair[0].get(), expected[0])
    assert_same_bits(restride.dequantize(*pair, format).get(), restride.dequantize(*expected, format))
