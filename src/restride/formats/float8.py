"""DeepSeek's float8: `x = code * scale`, with E4M3 codes and `scale = max(amax, 1e-4) / 448`."""

from collections.abc import Sequence

import numpy as np

from restride.dtype_names import dtype_named
from restride.formats.format import (
    FLOAT32,
    LEAST_AMAX,
    NAN,
    PORTABLE,
    Format,
    Plane,
    as_bits,
    as_float,
    magnitude,
    scale_and_reciprocal,
)
from restride.jit import casts
from restride.jit.casts import E4M3, Minifloat
from restride.jit.code import Value
from restride.jit.target import Target

FLOAT8 = dtype_named("float8_e4m3fn")


class Float8(Format):
    data_dtypes = (FLOAT8,)
    planes = (Plane(FLOAT32),)
    largest = 448.0

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        (amax,) = measured
        scale = as_float(amax).maximum(LEAST_AMAX).binary("div", self.largest)
        return scale_and_reciprocal(amax, scale, scale)

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        if not ordinary:
            return encode_any_minifloat(bits, dtype, factors[0], E4M3)
        product = casts.decode(magnitude(bits), dtype, target) * factors[0]
        return casts.round_magnitude(product, E4M3, target) | casts.sign_of(bits)

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return casts.decode(code, FLOAT8, target) * factors[0]


def encode_any_minifloat(bits: Value, dtype: np.dtype, multiplier: Value, kind: Minifloat) -> Value:
    """The code of a value times `multiplier`, where either may be infinite or NaN."""
    value = casts.decode(bits, dtype, PORTABLE)
    product = value * multiplier
    rounded = casts.round_magnitude(product.intrinsic("fabs").minimum(kind.ceiling), kind)
    number = rounded | casts.sign_of(as_bits(product), kind.bits)
    # The NaN that x86 gives, and so torch: an operand's, or a negative one for infinity times 0.
    made = multiplier.equals(multiplier).select(as_bits(value).like(NAN - (1 << 31)), NAN)
    nan = value.differs(value).select(as_bits(value) | NAN, made)
    # E2M1 has no NaN, and the block's scale says it instead. These are the bits that torchao leaves.
    payload = 0x7F if kind.bits == 8 else ((nan >> 21 & 1) + 3).resize(8)
    return product.equals(product).select(number, casts.sign_of(nan, kind.bits) | payload)
