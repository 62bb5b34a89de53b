"""Casts by exact arithmetic on fractions, independent of NumPy's and ml_dtypes' rounding."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import torch

INTEGERS = [f"{sign}int{width}" for width in (8, 16, 32, 64) for sign in ("", "u")]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
SOURCES = DESTINATIONS = ["bool", *INTEGERS, *FLOATS, *FLOAT8S]


def to_float8(tensor, name):
    """torch 2.13's cast. Earlier releases give NaN for a value past the largest float8_e4m3fn."""
    if name == "float8_e4m3fn" and torch.__version__ < "2.13":
        tensor = torch.where(tensor.isnan(), tensor, tensor.clamp(-448, 448))
    return tensor.to(getattr(torch, name))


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
            -17,
            -15,
            -10,
            -7,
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
        for precision in (1, 3, 4, 8, 11, 24, 53)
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
        if dtype.name in FLOAT8S:
            # These are torch's by definition.
            single = torch.from_numpy(np.array(reference_cast(values, "float32")))
            return to_float8(single, dtype.name).view(torch.uint8).numpy().view(dtype)
        if dtype.kind == "c":
            return np.asarray(values if source.kind == "c" else reference_cast(values, dtype.char.lower())).astype(
                dtype
            )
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


def reference_scaled(values, scale, bias, name):
    dtype = np.dtype(name)
    wide = {"int32", "uint32", "int64", "uint64", "float64"} & {dtype.name, values.dtype.name}
    working = np.dtype("float64" if wide else "float32")
    with np.errstate(all="ignore"):
        exact = reference_cast(values, working)
        exact = exact if scale is None else exact * np.asarray(scale).astype(working)
        exact = exact if bias is None else exact + np.asarray(bias).astype(working)
        return np.asarray(reference_cast(np.asarray(np.rint(exact) if dtype.kind in "iu" else exact), dtype))


def random_factor(random, shape):
    """A scale or a bias that varies along any of the dims of `shape`."""
    extents = [random.choice([1, extent]) for extent in shape[random.randint(0, len(shape) // 2) :]]
    values = np.random.default_rng(random.randrange(100)).normal(size=extents)
    return np.array(values, random.choice(["f4", "f8", "f2"]), order=random.choice("CF"))


def _round_integer(value, dtype):
    unit = 2 ** max(0, abs(value).bit_length() - 1 - int(ml_dtypes.finfo(dtype).nmant))
    return round(Fraction(value, unit)) * unit


def assert_same_values(actual, expected):
    """Bit for bit, except that any NaN stands for any other."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind == "c":
        assert_same_values(actual.real, expected.real)
        return assert_same_values(actual.imag, expected.imag)
    unsigned = f"u{actual.itemsize}"
    with np.errstate(all="ignore"):
        wrong = (actual.view(unsigned) != expected.view(unsigned)) & ~((actual != actual) & (expected != expected))
    assert not wrong.any(), f"at {np.argwhere(wrong)[:5].tolist()}: {actual[wrong][:5]}, expected {expected[wrong][:5]}"
