"""The quantised formats. Each is a row of `FORMATS`, from which every backend generates its code."""

from typing import NamedTuple

import ml_dtypes
import numpy as np


class Minifloat(NamedTuple):
    """A float of a byte or less. Its smallest normal value is 2 ** `least_exponent`."""

    bits: int
    mantissa_bits: int
    least_exponent: int
    # Larger magnitudes become this one. For E5M2 it has the bits of infinity.
    ceiling: float


E4M3, E5M2, E2M1 = Minifloat(8, 3, -6, 448.0), Minifloat(8, 2, -14, 65536.0), Minifloat(4, 1, 0, 6.0)

FLOAT32, E8M0 = np.dtype(np.float32), np.dtype(ml_dtypes.float8_e8m0fnu)
# DeepSeek's floor: a float8 block with a float32 scale is scaled as if its amax were at least this. int8 takes it only
# for a block of zeros, which any positive scale describes.
LEAST_AMAX = 1e-4


class Format(NamedTuple):
    """How a block is stored, given its amax: the largest magnitude in it.

    A float32 scale maps the amax to `largest`. An E8M0 scale, a power of two, maps it to the same exponent as
    `largest`.
    """

    data_dtype: np.dtype
    # The type of a quantised value, or None for an integer.
    element: Minifloat | None
    largest: float
    scale_dtype: np.dtype
    # How many elements of the last dim share a scale, if the format fixes that.
    block: int | None = None

    @property
    def per_byte(self) -> int:
        return 8 // self.element.bits if self.element else 1


FORMATS = {
    "float8_e4m3fn": Format(np.dtype(ml_dtypes.float8_e4m3fn), E4M3, 448.0, FLOAT32),
    "int8": Format(np.dtype(np.int8), None, 127.0, FLOAT32),
    "mxfp8": Format(np.dtype(ml_dtypes.float8_e4m3fn), E4M3, 448.0, E8M0, block=32),
    "mxfp4": Format(np.dtype(np.uint8), E2M1, 6.0, E8M0, block=32),
}


def format_name(given: object) -> str:
    """The key in `FORMATS` of a name as it may be typed, or of a torch dtype that has such a name."""
    name = str(given).strip().lower().removeprefix("torch.")
    if name not in FORMATS:
        raise ValueError(f"format={given!r} is unknown: expected one of {', '.join(FORMATS)}")
    return name
