"""The C function under every operator, against NumPy, with guard pages on both sides."""

import ctypes
import math
import os
import platform
from random import Random

import numpy as np
import pytest
from embedded.machines import WARNINGS, run

from restride.export.executorch import strided_copy

from support.guarded import Placement, bits

BUILDS = {"default": [], "aligned words": ["-DRESTRIDE_ALIGNED_ONLY"]}
if platform.machine() == "x86_64":
    BUILDS["byte shuffles"] = ["-mssse3"]


def strides_of(random, shape, itemsize, order, irregular):
    strides, stride = [0] * len(shape), itemsize
    for dim in order:
        step = random.choice([1, 1, 2, 3, -1, 0]) if irregular and random.random() < 0.3 else 1
        strides[dim] = stride * step
        stride *= max(shape[dim] * abs(step), 1) + (random.random() < 0.15)
    return tuple(strides)


@pytest.mark.parametrize("build", BUILDS)
def test_any_strides_and_widths(build, tmp_path):
    (tmp_path / "restride_copy.h").write_text(strided_copy.HEADER)
    (tmp_path / "copy.c").write_text(strided_copy.source_code(strided_copy.WIDTHS))
    flags = ["-std=c99", "-pedantic", *WARNINGS, "-fsanitize=alignment", "-fno-sanitize-recover=all", *BUILDS[build]]
    run(os.environ.get("CC", "gcc"), *flags, "-shared", "-fPIC", tmp_path / "copy.c", "-o", tmp_path / "copy.so")
    copy, random = ctypes.CDLL(str(tmp_path / "copy.so")).restride_copy, Random(build)
    for _ in range(int(os.environ.get("RESTRIDE_TEST_EXAMPLES", 2500))):
        shape = [
            random.choice([1, 2, 2, 3, 3, 4, 4, 5, 16, random.randint(6, 150)]) for _ in range(random.randrange(5))
        ]
        if math.prod(shape) > 50_000:
            continue
        itemsize, dims = random.choice([1, 1, 2, 4, 8, 3, 16]), range(len(shape))
        source_strides = strides_of(random, shape, itemsize, random.sample(dims, len(dims)), irregular=True)
        spread = random.choice([1] * 9 + [2])
        places = [
            Placement(tuple(shape), strides, random.random() < 0.5, random.choice([0, 0, 0, 1, 4]))
            for strides in (source_strides, strides_of(random, shape, itemsize * spread, dims, irregular=False))
        ]
        (source, _), (result, memory) = (place.build(f"V{itemsize}", seed) for seed, place in enumerate(places))
        expected, expected_memory = places[1].build(f"V{itemsize}", 1)
        bits(expected)[...] = source
        table = np.array([shape, source.strides, result.strides], np.int32).T.copy()
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in (source, result, table)]
        assert copy(*pointers[:2], itemsize, pointers[2], len(shape)) == 0
        assert memory.tobytes() == expected_memory.tobytes(), (itemsize, places)
