"""OCP's MX formats: `x = code * 2^e` in blocks of 32, where 2^e gives the amax the exponent of the largest code."""

import math
from collections.abc import Sequence

import numpy as np

from restride.dtype_names import dtype_named
from restride.formats.float8 import FLOAT8, encode_any_minifloat
from restride.formats.format import INFINITY, NAN, Format, Plane, as_bits, as_float, magnitude
from restride.formats.packing import BitField, Packing
from restride.jit import casts
from restride.jit.casts import E2M1, E4M3, Minifloat
from restride.jit.code import Value
from restride.jit.target import Target
from restride.layout.core import Layout

# As the bits of a float32.
_ONE, _SIX = 0x3F800000, 0x40C00000


class _Microscaled(Format):
    element: Minifloat
    planes = (Plane(dtype_named("float8_e8m0fnu")),)
    block = 32

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        (amax,) = measured
        is_number, exponent = amax <= INFINITY, ((amax >> 23) - math.floor(math.log2(self.largest))).maximum(0)
        # As in torchao, the least scale divides by 2^-126 and not by 2^-127, and a NaN scale divides by infinity.
        multiplier = is_number.select((amax.like(254) - exponent.maximum(1)) << 23, 0)
        return [is_number.select(exponent, 255).resize(8)], [as_float(multiplier)]

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        if not ordinary:
            return encode_any_minifloat(bits, dtype, factors[0], self.element)
        # A scale that is a power of two can leave the amax past the largest code.
        product = casts.decode(magnitude(bits), dtype, target) * factors[0]
        if self.element is E2M1:
            return e2m1_code(product, (bits >> bits.type.element_bits - 4).resize(32) & 8)
        return casts.round_magnitude(product.minimum(self.largest), self.element, target) | casts.sign_of(
            bits, self.element.bits
        )

    def read(self, entries: Sequence[Value]) -> list[Value]:
        exponent = entries[0].resize(32)
        return [as_float(exponent.differs(255).select((exponent << 23).maximum(1 << 22), NAN))]


class Mxfp8(_Microscaled):
    data_dtypes = (FLOAT8,)
    element, largest = E4M3, E4M3.ceiling

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return casts.decode(code, FLOAT8, target) * factors[0]


class Mxfp4(_Microscaled):
    # The second is torch's type for two E2M1 values, as `from_torch` describes it.
    data_dtypes = (np.dtype(np.uint8), np.dtype([("float4_e2m1fn_x2", "V1")]))
    packing = Packing(BitField(4, Layout(2, 1)))
    element, largest = E2M1, E2M1.ceiling

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return e2m1_to_single(code, target) * factors[0]


def e2m1_code(size: Value, sign: Value) -> Value:
    """The byte for a float32 whose sign bit is clear, which saturates, and an int32 that is 8 or 0.

    As in `casts.round_magnitude`, adding a power of two rounds, and the sum's exponent and low bits give the code. The
    sign joins it before it is narrowed, and the bounds are on integers, which more of a core's units can compare.
    """
    clamped = as_bits(size).minimum(_SIX)
    power = (clamped & INFINITY).maximum(_ONE) + ((22 << 23) + -((127 + 22) << 1) % 256)
    total = as_bits(as_float(clamped) + as_float(power))
    return (total + (total >> 22) + sign).resize(8)


def e2m1_to_single(code: Value, target: Target) -> Value:
    # Placed in a half's fields, every value is 2^14 too small, subnormals included.
    # The mask is 0x8E00: the sign of the first shift, and the magnitude of the second.
    wide = code.resize(16)
    return casts.decode((wide << 12 | wide << 9) & -0x7200, np.dtype(np.float16), target) * 2.0**14
