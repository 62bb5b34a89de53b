"""Finite values that take ggml's quantisers down every path."""

import hashlib

import numpy as np


def awkward_values(count, seed=0):
    """About `count` rows of 256 float32s for each kind of block. The same on every machine."""
    random, shape = np.random.default_rng(seed), (count, 256)

    def bell():
        return random.integers(-(1 << 22), 1 << 22, (3, *shape)).sum(0) / 2.0**22

    def powers(lowest, highest, run=256):
        return np.ldexp(1.0, random.integers(lowest, highest, (count, 256 // run))).repeat(run, 1)

    def constant(run):
        return bell()[:, ::run].repeat(run, 1)

    def sometimes(share, run=1):
        return (random.random((count, 256 // run)) < share).repeat(run, 1)

    kinds = [
        bell() / 50,
        bell() * powers(-6, 6, 1),
        bell() * powers(-12, 3, 16),
        bell() * powers(-149, 126, 32),
        bell() * powers(-149, 126, 1),
        # Tiny: float16 scales, then squares, and last reciprocals go out of range.
        *(bell() * powers(*exponents) for exponents in ((-30, -8), (-80, -30), (-149, -115))),
        # Huge, likewise.
        *(bell() * powers(*exponents) for exponents in ((12, 34), (34, 70), (118, 127))),
        np.copysign(np.finfo(np.float32).max, bell()) * sometimes(0.5),
        np.copysign(0, bell()) * sometimes(0.5, 256),
        bell() * sometimes(0.5, 32),
        bell() * sometimes(0.05),
        constant(256) * powers(-149, 126),
        constant(256),
        constant(16),
        constant(32) * (1 + bell() * powers(-24, -12)),
        abs(bell()),
        -abs(bell()) * sometimes(0.9),
        bell() + constant(32) * 8,
        # Ties, both in rounding and for the largest magnitude.
        np.rint(bell() * 3),
        random.integers(-254, 255, shape) / 2,
        random.integers(-32, 33, shape) / 4,
    ]
    return np.concatenate(kinds).astype(np.float32)


def digest(array):
    """Of the bytes, with every NaN made the same."""
    array = np.where(np.isnan(array), np.float32("nan"), array) if array.dtype == np.float32 else array
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


# What libggml gives for `awkward_values(RECORDED_COUNT)`, quantised and then dequantised, for systems that lack it.
RECORDED_COUNT = 8
RECORDED = {
    "q8_0": ("7fdcc65bd590186c", "6ce072187ff23cf2"),
    "q4_0": ("3084cf5965176243", "3f1bb5455845b0bd"),
    "q4_1": ("e1755c52fad34ad6", "eba2ca2d6b4d30c5"),
    "q5_0": ("590979be84e8f16a", "f1f824ac3fe791b1"),
    "q5_1": ("901220ce2028562b", "943434e776168a06"),
    "q2_k": ("8e3cd4edeac2e02b", "19227fef07ac5cd3"),
    "q3_k": ("29bb8dfc40e7fa37", "d6479385d23b25d8"),
    "q4_k": ("776776c2aff8918b", "92091fa070a36619"),
    "q5_k": ("c1a307d48927a927", "893f2ac2b81f5f17"),
    "q6_k": ("06c53c707bec2653", "17d3e69a9ad0cb92"),
}
