"""GGUF's block types are for the CPU."""

import numpy as np
import pytest

import restride


def test_arrays_on_a_gpu_are_refused(gpu):
    with pytest.raises(TypeError, match=r"input is on cuda:0, and q4_k is only for the CPU"):
        restride.quantize(gpu.ndarray(np.zeros(256, np.float32)), "q4_k")
    with pytest.raises(TypeError, match=r"data is on cuda:0, and q8_0 is only for the CPU"):
        restride.dequantize(gpu.ndarray(np.zeros(34, np.uint8)), None, "q8_0")


def test_a_result_may_go_to_a_gpu(gpu):
    values, out = np.linspace(-1, 2, 64, dtype=np.float32), gpu.ndarray(np.zeros(68, np.uint8))
    restride.quantize(values, "q8_0", out=(out, None))
    assert np.array_equal(out.get(), restride.quantize(values, "q8_0")[0])
