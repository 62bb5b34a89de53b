import random

import ml_dtypes
import numpy as np
import pytest

from restride.backends.cpu.scatter_add import load_scatter_add

from support.configure import CPU_LEVELS
from support.guarded import assert_same_bits, guarded_bytes


def guarded(values, at_end):
    array = guarded_bytes(values.nbytes, at_end).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def scatter_add(level, total, items, index, step):
    (outer, extent, width), addresses = total.shape, [array.ctypes.data for array in (total, items, index)]
    kernel = load_scatter_add(total.dtype, index.itemsize, level)
    return kernel(*addresses, outer, extent, index.size, width, step)


@pytest.mark.parametrize("level", CPU_LEVELS)
@pytest.mark.parametrize(
    ("dtype", "entry"), [("f4", "i4"), ("f4", "i8"), ("f8", "i8"), ("f2", "i4"), (ml_dtypes.bfloat16, "i8")]
)
def test_items_are_added_once_and_in_order(level, dtype, entry):
    draw, generator = random.Random(0), np.random.default_rng(0)
    for width in range(1, 70):
        outer, extent, count = draw.randint(1, 3), draw.randint(1, 6), draw.randint(1, 12)
        at_end, repeats = draw.random() < 0.5, draw.random() < 0.3
        items = guarded(generator.standard_normal(1 if repeats else (outer, count, width)).astype(dtype), at_end)
        index = guarded(generator.integers(-extent, extent, count).astype(entry), at_end)
        total = guarded(np.full((outer, extent, width), np.nan, dtype), at_end)
        expected = np.zeros(total.shape, "f4" if total.itemsize == 2 else dtype)
        for position, place in enumerate(index):
            expected[:, place] += items if repeats else items[:, position]
        assert scatter_add(level, total, items, index, 0 if repeats else items.itemsize) == 1
        assert_same_bits(total, expected.astype(dtype))


@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("entry", [3, -4, 1 << 62, -(1 << 63)])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_an_entry_out_of_range_stops_it(width, entry, dtype):
    total, items = guarded(np.zeros((1, 3, width), dtype), entry > 0), np.ones((1, 2, width), dtype)
    assert scatter_add("host", total, items, np.array([1, entry]), items.itemsize) == 0
