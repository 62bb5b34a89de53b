"""GGUF's block types have libggml's bytes on every instruction set."""

import numpy as np
import pytest

import restride

from support.ggml_blocks import RECORDED, RECORDED_COUNT, awkward_values, digest
from support.guarded import assert_same_bits


@pytest.mark.parametrize("name", RECORDED)
def test_the_bytes_are_those_of_libggml(name):
    data, _ = restride.quantize(awkward_values(RECORDED_COUNT), name)
    assert (digest(data), digest(restride.dequantize(data, None, name, dtype="float32"))) == RECORDED[name]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_values(dtype):
    values = awkward_values(2).clip(-1000, 1000).astype(dtype)
    data, _ = restride.quantize(values, "q5_0")
    assert_same_bits(data, restride.quantize(values.astype(np.float32), "q5_0")[0])
    expected = restride.dequantize(data, None, "q5_0", dtype="float32").astype(dtype)
    assert_same_bits(restride.dequantize(data, None, "q5_0", dtype=dtype), expected)
