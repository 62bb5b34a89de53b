"""Casts by exact arithmetic on fractions, independent of NumPy's and ml_dtypes' rounding."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{width}" for width in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DESTINATIONS = ["bool", *INTEGERS, *FLOATS]
SOURCES = [*DESTINATIONS, "float8_e4m3fn", "float8_e5m2"]


def interesting_values(name):
    """Every value of an 8- or 16-bit type. For wider ones: random bits, limits, and ties of each narrower float."""
    dtype = np.dtype(name)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    generator, unsigned = np.random.default_rng(0), f"u{dtype.itemsize}"
    ties = [
        sign * (Fraction(2) ** exponent) * (1 + Fraction(odd, 2**precision))
        for sign in (1, -1)
        for exponent in (
            -150,
            -134,
            -133,
            -127,
            -26,
            -25,
            -24,
            -15,
            -1,
            0,
            7,
            8,
            15,
            16,
            24,
            30,
            31,
            32,
            53,
            55,
            62,
            63,
            64,
            127,
        )
        for precision in (1, 8, 11, 24, 53)
        for odd in (0, 1, 3, 2**precision - 1)
    ]
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            centres = np.array([*map(float, ties), 0.0, math.inf, -math.inf], dtype).view(unsigned)
        else:
            centres = np.array([int(tie) % 256**dtype.itemsize for tie in ties], unsigned)
    noise = np.frombuffer(generator.bytes(1000 * dtype.itemsize), unsigned)
    return np.concatenate([centres - 1, centres, centres + 1, noise]).view(dtype)


def reference_cast(values, name):
    source, dtype = values.dtype.newbyteorder("="), np.dtype(name)
    with np.errstate(all="ignore"):
        if source.kind == "b":
            values = (values.view(np.uint8) != 0).astype(np.uint8)
        whole = values.dtype.kind in "iu"
        if dtype.kind == "b":
            return (values if whole else values.astype(np.float64)) != 0
        if whole and dtype.kind in "iu":
            return values.astype(dtype)
        if whole and source.itemsize == 8:
            # Doubles cannot hold these, so they are rounded one by one.
            rounded = np.array([float(_round_integer(int(value), dtype)) for value in values.flat]).reshape(
                values.shape
            )
            return rounded.astype(dtype)
        exact = values.astype(np.float64)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            low, high = exact <= limits.min, exact >= float(limits.max)
            inside = np.where(np.isnan(exact) | low | high, 0, exact).astype(dtype)
            return np.where(low, dtype.type(limits.min), np.where(high, dtype.type(limits.max), inside))
        # Scaling by a power of two is exact, so rint does the only rounding.
        info = ml_dtypes.finfo(dtype)
        unit = np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant
        return np.ldexp(np.rint(np.ldexp(exact, -unit)), unit).astype(dtype)


def _round_integer(value, dtype):
    unit = 2 ** max(0, abs(value).bit_length() - 1 - int(ml_dtypes.finfo(dtype).nmant))
    return round(Fraction(value, unit)) * unit


def assert_same_values(actual, expected):
    """Bit for bit, except that any NaN stands for any other."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    unsigned = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        wrong = (actual.view(unsigned) != expected.view(unsigned)) & ~((actual != actual) & (expected != expected))
    assert not wrong.any(), f"at {np.argwhere(wrong)[:5].tolist()}: {actual[wrong][:5]}, expected {expected[wrong][:5]}"
