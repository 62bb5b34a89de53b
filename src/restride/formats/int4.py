"""compressed-tensors' int4: `x = (code - 8 - zero_point) * scale`, with eight codes in an int32, lowest nibble first.

That package computes in the type of the weights, so each step here is rounded to it, and the scale has it too.
"""

import math
from collections.abc import Sequence

import numpy as np

from restride.dtype_names import float_info
from restride.formats.format import (
    INFINITY,
    MAXIMUM,
    MINIMUM,
    PORTABLE,
    Plane,
    RoundedFormat,
    as_bits,
    as_float,
    magnitude,
    round_to_byte,
)
from restride.formats.packing import BitField, Packing
from restride.jit import casts
from restride.jit.code import Value
from restride.jit.target import Target
from restride.layout.core import Layout

ZERO_POINT = np.dtype(np.int8)


class Int4(RoundedFormat):
    """Symmetric: `scale = amax / 7.5`, and there is no zero point."""

    data_dtypes = (np.dtype(np.int32),)
    packing = Packing(BitField(4, Layout(8, 1)))
    usual_block = 128
    largest = 8.0

    def __init__(self, working: np.dtype) -> None:
        super().__init__(working)
        self.planes = (Plane(working),)

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        scale = self._usable(self.rounded(as_float(measured[0]).binary("div", 7.5)), measured[0] < INFINITY)
        return [casts.encode(scale, self.working, PORTABLE)], [scale]

    def _usable(self, scale: Value, is_finite: Value) -> Value:
        """A scale of 0 becomes the type's epsilon, and that of a block with an infinity or a NaN becomes NaN."""
        return is_finite.select(scale.differs(0.0).select(scale, float(float_info(self.working).eps)), math.nan)

    def is_ordinary(self, measured: Sequence[Value]) -> Value:
        # `encode` has one path: its clamp makes every NaN the largest code.
        return measured[0].equals(measured[0])

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        quotient = _clamped(casts.decode(bits, dtype, target).binary("div", factors[0]))
        if self.working.name == "bfloat16":
            # The quotient of two bfloat16s never lies halfway between two others, so no tie has to be broken.
            return round_to_byte(as_float(as_bits(quotient) + 0x8000 & -0x10000), 8)
        return round_to_byte(self.rounded(quotient, target), 8)

    def read(self, entries: Sequence[Value]) -> list[Value]:
        return [casts.decode(entries[0], self.working, PORTABLE)]

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return _to_float(code - 8) * factors[0]


class AsymmetricInt4(Int4):
    """The 16 codes span a block's range, widened to include 0: `scale = (max - min) / 15`."""

    statistics = (MINIMUM, MAXIMUM)

    def __init__(self, working: np.dtype) -> None:
        super().__init__(working)
        self.planes = (Plane(working), Plane(ZERO_POINT))

    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        low, high = as_float(measured[0]).minimum(0.0), as_float(measured[1]).maximum(0.0)
        scale = self.rounded(self.rounded(high - low).binary("div", 15.0))
        is_finite = (magnitude(measured[0]) < INFINITY) & (magnitude(measured[1]) < INFINITY) & (scale < math.inf)
        steps = low.binary("div", scale)
        zero = round_to_byte(_clamped(self.rounded(steps.like(-8.0) - self.rounded(steps))))
        zero = (is_finite & steps.equals(steps)).select(zero, 0)
        scale = self._usable(scale, is_finite)
        return [casts.encode(scale, self.working, PORTABLE), zero], [scale, _to_float(zero)]

    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        quotient = casts.decode(bits, dtype, target).binary("div", factors[0]).minimum(16.0)
        return round_to_byte(_clamped(self.rounded(self.rounded(quotient, target) + factors[1], target)), 8)

    def read(self, entries: Sequence[Value]) -> list[Value]:
        return [*super().read(entries), _to_float(entries[1])]

    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        return (_to_float(code - 8) - factors[1]) * factors[0]


def _clamped(number: Value) -> Value:
    return number.minimum(7.0).maximum(-8.0)


def _to_float(byte: Value) -> Value:
    return byte.resize(32, signed=True).cast("sitofp", "float")
