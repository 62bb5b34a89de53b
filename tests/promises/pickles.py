"""The objects in pickles.bin, which the code of format version 1 wrote. They must open in every later release.

git archive 6c3ba3b | tar x -C DIR && PYTHONPATH=DIR/src python tests/promises/pickles.py
"""

import pickle
from pathlib import Path

import numpy as np

import restride
from restride.layout import Layout, Swizzle, composition

PATH = Path(__file__).with_name("pickles.bin")
IMAGE = np.arange(4 * 4 * 6, dtype=np.int16).reshape(4, 4, 6)
# An operation's name, its arguments and its keywords. A pickle names the function behind each operation.
CALLS = [
    ("contiguous", (), {}),
    ("permute_copy", ((2, 0, 1),), {"dtype": "bfloat16", "scale": 0.5, "bias": [[[1]], [[2]]] * 3}),
    ("select_copy", (1, -1), {}),
    ("slice_copy", (0, 1, None, 2), {"dtype": "float32"}),
    ("transpose_copy", (0, 2), {}),
    ("narrow_copy", (2, 1, 3), {}),
    ("expand_copy", ((2, -1, 4, 6),), {}),
    ("unfold_copy", (2, 3, 2), {}),
    ("diagonal_copy", (1, 1, 2), {}),
    ("flip", ((0, 2),), {}),
    ("pixel_shuffle", (2,), {}),
    ("pixel_unshuffle", (2,), {}),
    ("rearrange", ("c h (w p) -> (p c) w h",), {"p": 2}),
    ("repeat", ("c h w -> c (h r) w",), {"r": 2}),
]


def inputs():
    """Each way to give a kernel its layout: static, compact with a dynamic dim, all dynamic, and nested."""
    return [
        IMAGE,
        restride.from_dlpack(IMAGE, assumed_align=2).mark_compact_shape_dynamic(0, divisibility=4),
        restride.from_dlpack(IMAGE, use_32bit_stride=True).mark_layout_dynamic(),
        restride.view(IMAGE.reshape(-1), "(4,(2,2),6):(24,(12,6),1)"),
    ]


def kernels():
    calls = [(call, 1) for call in CALLS] + [(CALLS[4], position) for position in (0, 2, 3)]
    return [
        (call, position, restride.compile(getattr(restride, call[0]), inputs()[position], *call[1], **call[2]))
        for call, position in calls
    ]


def layouts():
    plain = Layout.parse("(8,64):(64,1)")
    return [
        plain,
        Layout.parse("((2,4),(3,5)):((3,6),(1,24))"),
        composition(Swizzle(3, 3, 3), plain),
        *(tensor.layout for tensor in inputs()[1:]),
    ]


if __name__ == "__main__":
    PATH.write_bytes(pickle.dumps({"kernels": kernels(), "layouts": layouts()}))
