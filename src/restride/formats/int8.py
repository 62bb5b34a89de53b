"""Symmetric int8: `x = code * scale`, with `scale = amax / 127`."""

from collections.abc import Sequence

import numpy as np

from restride.formats.format import (
    FLOAT32,
    INFINITY,
    LEAST_AMAX,
    PORTABLE,
    Format,
    Plane,
    as_bits,
    as_float,
    round_to_byte,
    scale_and_reciprocal,
)
from restride.jit import casts
from restride.jit.code import Value
from restride.jit.target import Target

_LEAST_NORMAL = 2.0**-126
# The reciprocal of a subnormal scale may overflow. Such a scale and its block's values are first multiplied by this,
# which is exact. It is negative, so that `encode` can tell from the multiplier's sign.
_BOOST = -(2.0**32)


class Int8(Format):
    data_dtypes = (np.dtype(np.int8),)
    planes = (Plane(FLOAT32),)
    largest = 127.0

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        (amax,) = measured
        # The largest float's own scale rounds up, and would bring it back as infinity.
        reached = as_float(amax.differs(INFINITY - 1).select(amax, INFINITY - 2))
        # Any positive scale describes a block of zeros.
        scale = amax.differs(0).select(reached, LEAST_AMAX).binary("div", self.largest)
        # A subnormal scale has few digits. Round it up, or the amax could land far past the largest integer.
        is_short = (scale < _LEAST_NORMAL) & (scale * self.largest < reached)
        scale = as_float(as_bits(scale) + is_short.resize(32))
        return scale_and_reciprocal(amax, scale, (scale < _LEAST_NORMAL).select(scale * _BOOST, scale))

    def is_ordinary(self, measured: Sequence[Value]) -> Value:
        """Whether the block is finite and its scale is not subnormal."""
        (amax,), least = measured, np.float32(self.largest * _LEAST_NORMAL).view(np.int32).item()
        return (amax < INFINITY) & ((amax >= least) | amax.equals(0))

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        (multiplier,) = factors
        if ordinary:
            return round_to_byte(casts.decode(bits, dtype, target) * multiplier)
        value = casts.decode(bits, dtype, PORTABLE)
        product = (multiplier < 0.0).select(value * _BOOST, value) * multiplier
        return product.equals(product).select(round_to_byte(product), 0)

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return code.resize(32, signed=True).cast("sitofp", "float") * factors[0]
