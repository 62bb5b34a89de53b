"""NVFP4, as compressed-tensors computes it: `x = code * (scale / global_scale)`.

The codes are E2M1. Each 16 of them have an E4M3 scale, which the tensor's `global_scale` brings into E4M3's range.
"""

import math
from collections.abc import Sequence

import numpy as np

from restride.formats.float8 import FLOAT8
from restride.formats.format import FLOAT32, INFINITY, PORTABLE, Plane, RoundedFormat, as_bits, as_float, magnitude
from restride.formats.microscaling import Mxfp4, e2m1_code, e2m1_to_single
from restride.jit import casts
from restride.jit.casts import E2M1, E4M3
from restride.jit.code import Value
from restride.jit.target import Target

# The largest code times the largest scale.
LARGEST = E2M1.ceiling * E4M3.ceiling
# In place of a scale that rounds to 0: the E4M3 byte of 0.125.
_SCALE_OF_ZEROS = 0x20


class GlobalScale(RoundedFormat):
    """Only measures. Its one block is the tensor, and its scale is `448 * 6 / amax`, or 1 if that is 0 or no number."""

    data_dtypes = (np.dtype(np.uint8),)
    planes = (Plane(FLOAT32),)
    has_codes = False

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        amax = as_float(measured[0])
        reciprocal = amax.like(1.0).binary("div", amax)
        scale = self.rounded(self.rounded(reciprocal) * LARGEST)
        # float16 overflows for an amax below 0.042. There compressed-tensors takes 1, which turns many blocks to zeros.
        scale = (scale < math.inf).select(scale, reciprocal * LARGEST)
        return [as_bits(((measured[0] < INFINITY) & (scale < math.inf)).select(scale, 1.0))], []

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        raise TypeError("a global scale has no codes")

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        raise TypeError("a global scale has no codes")


class Nvfp4(RoundedFormat):
    data_dtypes, packing = Mxfp4.data_dtypes, Mxfp4.packing
    planes = (Plane(FLOAT8), Plane(FLOAT32, is_per_tensor=True))
    block = 16
    largest = E2M1.ceiling
    tensor_scale = GlobalScale(FLOAT32)

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        wanted = self.rounded(as_float(measured[0]).binary("div", self.largest)) * as_float(given[0])
        scale = casts.round_magnitude(wanted.minimum(E4M3.ceiling).maximum(0.0), E4M3)
        scale = (measured[0] < INFINITY).select(scale.differs(0).select(scale, _SCALE_OF_ZEROS), 0x7F)
        return [scale], self.read([scale, *given])

    def is_ordinary(self, measured: Sequence[Value]) -> Value:
        # `encode` has one path: its clamp makes every NaN the largest code.
        return measured[0].equals(measured[0])

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        quotient = casts.decode(bits, dtype, target).binary("div", factors[0])
        # The sign is not the sign bit: -0 becomes 0.
        sign = (quotient < 0.0).resize(32, signed=True) & 8
        return e2m1_code(as_float(magnitude(as_bits(quotient))), sign)

    def read(self, entries: Sequence[Value]) -> list[Value]:
        return [casts.decode(entries[0], FLOAT8, PORTABLE).binary("div", as_float(entries[1]))]

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return e2m1_to_single(code, target) * factors[0]


class ModelOptNvfp4(Nvfp4):
    """For reading. NVIDIA's ModelOpt stores the reciprocal of the global scale: `x = code * (scale * scale_2)`."""

    def read(self, entries: Sequence[Value]) -> list[Value]:
        return [casts.decode(entries[0], FLOAT8, PORTABLE) * as_float(entries[1])]
