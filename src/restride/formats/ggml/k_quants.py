"""The k-quants: blocks of 256 values, in sub-blocks whose factors are small multiples of the block's float16s.

fit each sub-block -> quantise the fits to multipliers -> round the values again, with the factors as they are stored
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from restride.formats.ggml.format import Bits, GgmlFormat, Peaks, Place, places
from restride.formats.ggml.lanes import Lanes, Rows, absolute, divide, nearest, to_float
from restride.formats.ggml.searches import NEGLIGIBLE, AffineSearch, fit_by_descent, fit_by_trials
from restride.formats.packing import BitField, Packing
from restride.jit.code import Value
from restride.layout.core import Layout

# Codes that share a byte are 32 apart.
_BITS, _BIT_PAIRS, _NIBBLES = Layout((32, 8), (8, 1)), Layout((32, 4, 2), (4, 1, 128)), Layout((32, 2, 4), (2, 1, 64))


class _KQuant(GgmlFormat):
    """`multipliers` has those of the first float16 for every sub-block, and then those of the second."""

    cost = 32

    @abstractmethod
    def fit(self, lanes: Lanes, values: Rows, codes: Rows) -> list[Value]:
        """A sub-block's ideal factors, one for each float16. It fills `codes` to match."""

    @abstractmethod
    def quantize_fits(
        self, lanes: Lanes, fits: Sequence[Rows], multipliers: Sequence[Rows], codes: Rows
    ) -> list[Value]:
        """Fill `multipliers`. Gives the float32s that are to be stored as float16s."""

    def encode(self, lanes: Lanes, values: Rows, peaks: Peaks, codes: Rows) -> Iterable[Value]:
        fits = [lanes.rows(self.sub_blocks) for _ in self.halves]
        multipliers = [lanes.rows(self.sub_blocks, "i32") for _ in self.halves]
        size, highest = self.sub_block, (1 << sum(field.bits for field in self.packing.fields)) - 1
        for sub in lanes.each(fits[0]):
            for rows, fitted in zip(fits, self.fit(lanes, values.part(sub, size), codes.part(sub, size // 4))):
                rows[sub] = fitted

        halves = [lanes.to_half(each) for each in self.quantize_fits(lanes, fits, multipliers, codes)]
        stored = [lanes.from_half(half) for half in halves]
        with lanes.code.loop(self.sub_blocks) as sub:
            step, *offset = self.factors(stored, [rows[sub] for rows in multipliers])
            own_values, own_codes = values.part(sub, size), codes.part(sub, size // 4)

            def code_at(at: Value) -> Value:
                level = nearest(divide(own_values[at] + offset[0] if offset else own_values[at], step))
                return (level + self.zero).maximum(0).minimum(highest)

            for at, word in lanes.words(own_codes, code_at):
                own_codes[at] = step.differs(0.0).select(word, own_codes[at])
        return itertools.chain(halves, (rows[sub] for rows in multipliers for sub in range(self.sub_blocks)))


class _Affine(_KQuant):
    """`x = scale * a * code - offset * b`, where a and b are the sub-block's multipliers, from 0 to `most`."""

    search: AffineSearch
    most: int

    def fit(self, lanes: Lanes, values: Rows, codes: Rows) -> list[Value]:
        return self.search.fit(lanes, values, codes)

    def quantize_fits(
        self, lanes: Lanes, fits: Sequence[Rows], multipliers: Sequence[Rows], codes: Rows
    ) -> list[Value]:
        largest = lanes.variables(0, 0)
        for sub in lanes.each(fits[0]):
            for so_far, rows in zip(largest, fits):
                so_far.set(rows[sub].maximum(so_far.get()))
        inverses = [(each.get() > 0.0).select(divide(self.most, each.get()), 0.0) for each in largest]
        for sub in lanes.each(fits[0]):
            rounded = (nearest(inverse * rows[sub]) & 255 for inverse, rows in zip(inverses, fits))
            multipliers[0][sub], multipliers[1][sub] = self.narrow(*rounded)
        return [divide(each.get(), self.most) for each in largest]

    def narrow(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The multipliers as they are stored, from their low bytes. One is too large if its fit was negative."""
        return a.minimum(self.most), b.minimum(self.most)

    def factors(self, halves: Sequence[Value], multipliers: Sequence[Value]) -> list[Value]:
        return [half * to_float(multiplier) for half, multiplier in zip(halves, multipliers)]

    def decode(self, level: Value, factors: Sequence[Value]) -> Value:
        return level * factors[0] - factors[1]


class Q2_K(_Affine):
    packing, halves, sub_block = Packing(BitField(2, _BIT_PAIRS, 16), nbytes=84), (80, 82), 16
    multipliers, most = places(32, BitField(4, Layout((16, 2), (2, 1)))), 15
    search = AffineSearch(highest=3, first_trial=-0.5, trials=16, is_squared=False)

    def narrow(self, a: Value, b: Value) -> tuple[Value, Value]:
        # The two share a byte, and ggml lets the first run into the second.
        return a & 15, (a >> 4 | b) & 15


def _six_bit_multipliers() -> list[Place]:
    """Bytes 4 to 15. Four sub-blocks have the low 6 bits of a byte; the others get a nibble, and the 2 bits left."""
    found: list[Place] = []
    for kind in range(2):
        starts = [8 * (4 + 4 * kind + sub) for sub in range(4)]
        found += [[Bits(start, 6)] for start in starts]
        found += [[Bits(8 * (12 + sub) + 4 * kind, 4), Bits(start + 6, 2)] for sub, start in enumerate(starts)]
    return found


class Q4_K(_Affine):
    packing, halves = Packing(BitField(4, _NIBBLES, 16)), (0, 2)
    multipliers, most = _six_bit_multipliers(), 63
    search = AffineSearch(highest=15, first_trial=-1.0, trials=21, is_squared=True)


class Q5_K(_Affine):
    packing, halves = Packing(BitField(4, _NIBBLES, 48), BitField(1, _BITS, 16)), (0, 2)
    multipliers, most = _six_bit_multipliers(), 63
    search = AffineSearch(highest=31, first_trial=-0.5, trials=16, is_squared=True)


class Q3_K(_KQuant):
    """`x = scale * (a - 32) * (code - 4)`, where a is the sub-block's multiplier."""

    packing, halves = Packing(BitField(2, _BIT_PAIRS, 32), BitField(1, _BITS), nbytes=110), (108,)
    multipliers = places(16, BitField(4, Layout((8, 2), (2, 1)), 96), BitField(2, Layout((4, 4), (4, 1)), 104))
    sub_block, zero = 16, 4
    # Each step of the descent waits for the previous one's division.
    chains = 4

    def fit(self, lanes: Lanes, values: Rows, codes: Rows) -> list[Value]:
        return fit_by_descent(lanes, values, codes, self.zero)

    def quantize_fits(
        self, lanes: Lanes, fits: Sequence[Rows], multipliers: Sequence[Rows], codes: Rows
    ) -> list[Value]:
        extreme = lanes.extreme(fits[0])
        inverse = divide(-32.0, extreme)
        for sub in lanes.each(fits[0]):
            rounded = _signed_byte(nearest(inverse * fits[0][sub])).maximum(-32).minimum(31)
            multipliers[0][sub] = extreme.differs(0.0).select(rounded + 32, 0)
        return [extreme.differs(0.0).select(divide(1.0, inverse), 0.0)]

    def factors(self, halves: Sequence[Value], multipliers: Sequence[Value]) -> list[Value]:
        return [halves[0] * to_float(multipliers[0] - 32)]


class Q6_K(_KQuant):
    """`x = scale * a * (code - 32)`, where a is the sub-block's multiplier, a signed byte."""

    packing = Packing(BitField(4, Layout((64, 2, 2), (2, 1, 128))), BitField(2, _BIT_PAIRS, 128), nbytes=210)
    halves, multipliers = (208,), places(16, BitField(8, Layout(16, 1), 192))
    sub_block, zero = 16, 32

    def fit(self, lanes: Lanes, values: Rows, codes: Rows) -> list[Value]:
        return fit_by_trials(lanes, values, codes, self.zero)

    def quantize_fits(
        self, lanes: Lanes, fits: Sequence[Rows], multipliers: Sequence[Rows], codes: Rows
    ) -> list[Value]:
        extreme = lanes.extreme(fits[0])
        inverse, counts = divide(-128.0, extreme), absolute(extreme) >= lanes.constant(NEGLIGIBLE)
        # A negligible block is all zero bytes.
        scale, mask = counts.select(divide(1.0, inverse), 0.0), counts.resize(32, signed=True)
        for sub in lanes.each(fits[0]):
            multipliers[0][sub] = nearest(inverse * fits[0][sub]).minimum(127) & mask
        for at in lanes.each(codes):
            codes[at] &= mask
        return [scale]

    def factors(self, halves: Sequence[Value], multipliers: Sequence[Value]) -> list[Value]:
        return [halves[0] * to_float(_signed_byte(multipliers[0]))]


def _signed_byte(word: Value) -> Value:
    return (word << 24).binary("ashr", 24)
