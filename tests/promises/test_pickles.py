"""A `Kernel` or a `Layout` that the released version pickled still opens, and means the same."""

import pickle

import numpy as np
import pytest
from promises import pickles

import restride

from support.guarded import assert_same_bits


@pytest.fixture(scope="module")
def released():
    return pickle.loads(pickles.PATH.read_bytes())


def test_kernels_run(released):
    assert len(released["kernels"]) > len(pickles.CALLS)
    for (name, args, kwargs), position, kernel in released["kernels"]:
        input = pickles.inputs()[position]
        assert type(kernel) is restride.Kernel
        assert_same_bits(kernel(input), getattr(restride, name)(input, *args, **kwargs))
        with pytest.raises(ValueError, match="expected 3 dims"):
            kernel(pickles.IMAGE[0])


def test_a_dynamic_kernel_takes_other_sizes_and_exports(released, tmp_path):
    *_, kernel = released["kernels"][1]
    image = np.tile(pickles.IMAGE, (3, 1, 1))
    assert_same_bits(kernel(image), restride.permute_copy(image, (2, 0, 1), **pickles.CALLS[1][2]))
    assert all(path.stat().st_size for path in released["kernels"][3][2].export(tmp_path, "rows"))


def test_layouts_are_as_they_were(released):
    today = pickles.layouts()
    assert [(type(layout), str(layout)) for layout in released["layouts"]] == [(type(it), str(it)) for it in today]
    for old, new in zip(released["layouts"], today):
        if "?" not in str(new):
            assert (old, hash(old), old(13)) == (new, hash(new), new(13))
