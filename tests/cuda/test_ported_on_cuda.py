"""The calls of `support/ported.py` on CUDA arrays."""

import numpy as np
import pytest
from hypothesis import given, settings

import restride

from support.ported import PORTED, Host, check_random_call
from support.strategies import generators


class OnGpu(Host):
    def __init__(self, gpu):
        self.put, self.get = gpu.ndarray, gpu.ndarray.get


@pytest.mark.parametrize("name", PORTED)
@settings(max_examples=max(1, settings().max_examples // 20))
@given(generators)
def test_any_strides(gpu, name, random):
    check_random_call(random, name, OnGpu(gpu), 600)


def test_gather_casts_and_reports_a_bad_entry_later(gpu):
    x, index = gpu.ndarray(np.arange(1, 5, dtype=np.uint8)), gpu.ndarray(np.array([3, 4, -4]))
    assert restride.gather(x, 0, index, dtype="float32").get().tolist() == [4, 0, 1]
    with pytest.raises(IndexError, match="entry 4"):
        restride.gather(x, 0, index)
