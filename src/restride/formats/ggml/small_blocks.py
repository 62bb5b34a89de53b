"""The types with 32 values in a block, whose scale follows directly from the block's extremes."""

import math
from collections.abc import Sequence

from restride.formats.ggml.format import GgmlFormat, Peaks
from restride.formats.ggml.lanes import Lanes, Rows, absolute, any_lane, divide, to_integer
from restride.formats.packing import BitField, Packing
from restride.jit.code import Value, Variable
from restride.layout.core import Layout

# Code j shares a byte with code j + 16.
_NIBBLES, _IN_ORDER = Layout((16, 2), (2, 1)), Layout(32, 1)
# Adding 0.5 itself would round this very number up to 1.
_JUST_BELOW_HALF = 0.5 - 2.0**-25


def _reciprocal(scale: Value) -> tuple[Value, Value]:
    """1 / scale, or 0 if that is infinite; and whether it is finite. If it overflows, ggml on x86 writes codes of 0."""
    inverse = divide(1.0, scale)
    is_finite = absolute(inverse) < math.inf
    return is_finite.select(inverse, 0.0), is_finite


class Q8_0(GgmlFormat):
    """`x = scale * code`, with `scale = amax / 127`. Codes are signed, and ties round away from zero."""

    packing, halves = Packing(BitField(8, _IN_ORDER, 2)), (0,)

    def encode(self, lanes: Lanes, values: Rows, peaks: Peaks, codes: Rows) -> list[Value]:
        scale = divide(peaks.positive.maximum(peaks.negative), 127.0)
        inverse, _ = _reciprocal(scale)

        def code_at(at: Value) -> Value:
            scaled = values[at] * inverse
            return to_integer(scaled + scaled.like(_JUST_BELOW_HALF).intrinsic("copysign", scaled)) & 255

        for at, word in lanes.words(codes, code_at):
            codes[at] = word
        return [lanes.to_half(scale)]


class _Centred(GgmlFormat):
    """`x = scale * (code - zero)`. The value with the largest magnitude gets code 0."""

    halves = (0,)

    def encode(self, lanes: Lanes, values: Rows, peaks: Peaks, codes: Rows) -> list[Value]:
        extreme = Variable((peaks.negative > peaks.positive).select(-peaks.negative, peaks.positive))
        # In a tie, the sign is that of the value that comes first.
        with lanes.code.when(any_lane(peaks.negative.equals(peaks.positive))):
            extreme.set(lanes.extreme(values))
        scale = divide(extreme.get(), -self.zero)
        inverse, is_finite = _reciprocal(scale)
        shift = (is_finite | scale.equals(0.0)).select(scale.like(self.zero + 0.5), 0.0)
        for at, word in lanes.words(codes, lambda at: to_integer(values[at] * inverse + shift)):
            codes[at] = word.as_units(1).minimum(2 * self.zero - 1).as_units(4)
        return [lanes.to_half(scale)]


class _FromMinimum(GgmlFormat):
    """`x = scale * code + minimum`. The greatest value gets the code `highest`."""

    halves = (0, 2)
    highest: int

    def encode(self, lanes: Lanes, values: Rows, peaks: Peaks, codes: Rows) -> list[Value]:
        bounds = Variable(-peaks.negative), Variable(peaks.positive)
        # The peaks are the bounds only of a block with values of both signs.
        with lanes.code.when(any_lane(peaks.negative.minimum(peaks.positive).equals(0.0))):
            for bound, found in zip(bounds, lanes.bounds(values)):
                bound.set(found)
        least, greatest = (bound.get() for bound in bounds)
        scale = divide(greatest - least, self.highest)
        inverse, _ = _reciprocal(scale)
        # If the range overflows, every code is 0. Subtracting nothing then avoids infinity times 0.
        origin = (scale < math.inf).select(least, 0.0)
        for at, word in lanes.words(codes, lambda at: to_integer((values[at] - origin) * inverse + 0.5)):
            codes[at] = word
        return [lanes.to_half(scale), lanes.to_half(least)]

    def decode(self, level: Value, factors: Sequence[Value]) -> Value:
        return level * factors[0] + factors[1]


class Q4_0(_Centred):
    packing, zero = Packing(BitField(4, _NIBBLES, 2)), 8


class Q5_0(_Centred):
    packing, zero = Packing(BitField(4, _NIBBLES, 6), BitField(1, _IN_ORDER, 2)), 16


class Q4_1(_FromMinimum):
    packing, highest = Packing(BitField(4, _NIBBLES, 4)), 15


class Q5_1(_FromMinimum):
    packing, highest = Packing(BitField(4, _NIBBLES, 8), BitField(1, _IN_ORDER, 4)), 31
