"""Finite values that take ggml's quantisers down every path."""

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
