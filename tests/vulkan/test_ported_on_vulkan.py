"""The calls of `support/ported.py` on buffers and on each packing."""

import numpy as np
import pytest
from hypothesis import given, settings

from support.ported import PORTED, Host, check_random_call
from support.strategies import generators
from support.vulkan import PACKINGS, fits, put


class OnVulkan(Host):
    dtypes = ("u1", "f4", "V6")

    def __init__(self, device, random):
        self.put = lambda array: put(
            np.array(array, order="C"), random.choice(PACKINGS) if fits(device, array.shape) else None
        )
        self.get = lambda tensor: tensor.numpy()


@pytest.mark.parametrize("name", PORTED)
@settings(max_examples=max(1, settings().max_examples // 20))
@given(generators)
def test_any_storage(device, name, random):
    check_random_call(random, name, OnVulkan(device, random), 300)
