"""The tile driver's bodies for GGUF's block types. A tile is a table of blocks, each of which is contiguous.

    quantise:    transpose the values, so that each lane is a block -> the format's arithmetic -> move each bit to its
                 word of the block -> transpose the words back
    dequantise:  transpose the words with the scales, and work out the factors -> decode each block, 16 codes at a time

Transposing moves windows of 16 bytes, which needs no shuffle across the 16-byte lanes of a register.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from restride.backends.cpu.tile_driver import TileAddresses
from restride.backends.cpu.tuning import LANE, LINE
from restride.backends.cpu.vectors import byte_range, concatenate, store_or_stream
from restride.formats.format import INFINITY, as_bits, as_float, magnitude
from restride.formats.ggml.format import Bits, GgmlFormat, Peaks, Place, places
from restride.formats.ggml.lanes import Lanes, Rows, any_lane, to_float
from restride.formats.quantization import DATA, VALUES
from restride.jit import casts
from restride.jit.code import I32, Type, Value, Variable, integers
from restride.jit.native import pointer
from restride.jit.structs import WORD, Struct
from restride.jit.target import Target

_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00
_SIGN = -(1 << 31)
# Dequantising takes this many values for each lane of a register at once. Storing the next batch's factors makes an
# Intel core write out a streamed line that is unfinished, which costs as much as 500 values.
_LEAST_LANE_VALUES = 128


class GgmlArguments(Struct):
    # Each block's offset in the values and in the data. The last block is repeated, to fill the last vector's lanes.
    offsets: int
    count: int


@dataclass(frozen=True)
class GgmlBody:
    format: GgmlFormat
    # False to dequantise.
    encodes: bool
    dtype: np.dtype
    # The 32-bit lanes of a register.
    width: int
    # If not 0, dequantised values go past the caches, in stores of this many bytes.
    stream_bytes: int

    @property
    def operand_count(self) -> int:
        return 2

    @property
    def sides(self) -> tuple[int, int]:
        return (VALUES, DATA) if self.encodes else (DATA, VALUES)

    @property
    def batch(self) -> int:
        """How many blocks are worked on at once."""
        return self.width * (self.format.chains if self.encodes else max(_LEAST_LANE_VALUES // self.format.block, 1))

    @property
    def scratch_rows(self) -> int:
        """Vectors of a word for each block of a batch: the values, and as much again for all else, or 128."""
        return self.format.block + max(self.format.block, 128)

    def generate(self, tile: TileAddresses, target: Target) -> None:
        writer = (_Quantizer if self.encodes else _Dequantizer)(self, tile, target)
        with tile.scratch.code.loop(writer.given.count, step=self.batch) as first:
            writer.write_batch(first)


class _Writer:
    def __init__(self, body: GgmlBody, tile: TileAddresses, target: Target) -> None:
        self._body, self._format, self._tile, self._target = body, body.format, tile, target
        self._code, self.given = tile.scratch.code, GgmlArguments.load(tile.arguments)
        self._lanes = Lanes(body.batch, tile.scratch, body.scratch_rows, target)
        self._register = integers(4, body.width)
        # An input that is staged is prefetched by its copy.
        self._ahead = tile.input.equals(tile.operands[body.sides[0]]).select(tile.ahead, 0)
        # The numbers beside the codes, in the order in which `encode` gives them.
        self._header: list[Place] = [*([Bits(8 * at, 16)] for at in self._format.halves), *self._format.multipliers]
        self._code_places = places(self._format.block, *self._format.packing.fields)

    def _blocks(self, side: int, first: Value, count: int) -> list[Value]:
        row = pointer(self.given.offsets) + first * (2 * WORD)
        return [self._tile.operands[side] + (row + (2 * at + side) * WORD).load() for at in range(count)]

    def _load_window(self, blocks: Sequence[Value], start: Value | int) -> list[Value]:
        """The four words from byte `start` of each block, with a block in each lane."""
        windows = [(block + start).load(integers(4, 4)) for block in blocks]
        return _transpose_words([concatenate(windows[row::4]) for row in range(4)])


class _Quantizer(_Writer):
    def write_batch(self, first: Value) -> None:
        lanes, format, width = self._lanes, self._format, self._body.width
        values, peaks, codes = lanes.rows(format.block), lanes.rows(2), lanes.rows(format.block // 4, "i32")
        with self._code.loop(lanes.count, step=width) as lane:
            self._read_values(self._blocks(VALUES, first + lane, width), values, peaks, lane * 4)

        header = lanes.rows(len(self._header), "i32")
        for at, number in enumerate(format.encode(lanes, values, Peaks(peaks[0], peaks[1]), codes)):
            header[at] = number
        with self._code.loop(lanes.count, step=width) as lane:
            self._write_blocks(self._blocks(DATA, first + lane, width), header, codes, lane * 4)
        self._mark_non_finite(first, peaks)

    def _read_values(self, blocks: Sequence[Value], values: Rows, peaks: Rows, column: Value) -> None:
        # As signed integers, the greatest bits are the positive peak's. As unsigned, they are the negative peak's.
        size, zero = self._body.dtype.itemsize, self._code.constant(self._register, 0)
        greatest = {"smax": Variable(zero), "umax": Variable(zero.like(_SIGN))}
        with self._code.loop(self._format.block * size, step=LINE) as line:
            for block in blocks:
                (block + line + self._ahead).prefetch(level=2)
            words = (word for start in range(0, LINE, LANE) for word in self._load_window(blocks, line + start))
            row = values.address(line // size) + column
            for at, value in enumerate(value for word in words for value in self._floats_in(word)):
                (row + at * 4 * self._lanes.count).store(value)
                for operation, so_far in greatest.items():
                    so_far.set(so_far.get().intrinsic(operation, as_bits(value)))
        for at, found in enumerate(greatest.values()):
            (peaks.address(at) + column).store(magnitude(found.get()))

    def _floats_in(self, word: Value) -> list[Value]:
        dtype, count = self._body.dtype, 2 * self._body.width
        if dtype.itemsize == 4:
            return [as_float(word)]
        if dtype.name == "bfloat16":
            return [as_float(word << 16), as_float(word & -(1 << 16))]
        halves = word.as_units(2).shuffle([*range(0, count, 2), *range(1, count, 2)]).fenced()
        parts = (halves.shuffle(range(start, start + count // 2)) for start in (0, count // 2))
        return [casts.decode(part, dtype, self._target) for part in parts]

    def _write_blocks(self, blocks: Sequence[Value], header: Rows, codes: Rows, column: Value) -> None:
        # For each byte of the block, the bits that begin in it: their rows and row, and the lowest bit there.
        sources: dict[int, list[tuple[Rows, int, int, Bits]]] = defaultdict(list)
        numbers = [(header, at, 0, place) for at, place in enumerate(self._header)]
        numbers += [(codes, at // 4, at % 4 * 8, place) for at, place in enumerate(self._code_places)]
        for rows, row, low_bit, place in numbers:
            for bits in place:
                sources[bits.position // 8].append((rows, row, low_bit, bits))
                low_bit += bits.width

        def word_at(start: int) -> Value:
            # Bits of one word that move the same distance share a mask and a shift.
            masks: dict[tuple[Rows, int, int], int] = defaultdict(int)
            for rows, row, low_bit, bits in (each for byte in range(start, start + 4) for each in sources[byte]):
                masks[rows, row, bits.position - 8 * start - low_bit] |= (1 << bits.width) - 1 << low_bit
            moved = (
                _shift((rows.address(row) + column).load(self._register) & mask, distance)
                for (rows, row, distance), mask in masks.items()
            )
            return functools.reduce(operator.or_, moved)

        for start, needed in self._windows():
            words = [word_at(start + 4 * at) for at in needed]
            words = [words[needed.index(at) if at in needed else 0] for at in range(4)]
            for row, windows in enumerate(_transpose_words(words)):
                for at, block in enumerate(blocks[row::4]):
                    (block + start).store(byte_range(windows, at * LANE, LANE))

    def _windows(self) -> Iterator[tuple[int, range]]:
        """Windows that cover a block, and which of their words matter.

        Most are aligned with the codes. Those at the ends come first, so that the others overwrite their spare words.
        """
        nbytes, front = self._format.nbytes, self._format.packing.fields[0].start % LANE
        if front:
            yield 0, range((front + 3) // 4)
        if back := (nbytes - front) % LANE:
            yield nbytes - LANE, range((LANE - back) // 4, 4)
        for start in range(front, nbytes - back, LANE):
            yield start, range(4)

    def _mark_non_finite(self, first: Value, peaks: Rows) -> None:
        """A block with an infinity or a NaN becomes zero bytes, but for a scale of NaN."""
        code = self._code

        def amax_of(lane: Value) -> Value:
            positive, negative = ((peaks.address(at) + lane * 4).load(I32) for at in range(2))
            return positive.maximum(negative)

        with (
            code.when(any_lane(as_bits(peaks[0]).maximum(as_bits(peaks[1])) >= INFINITY)),
            code.loop(self._lanes.count) as lane,
            code.when(amax_of(lane) >= INFINITY),
        ):
            (block,) = self._blocks(DATA, first + lane, 1)
            with code.loop(self._format.nbytes, step=2) as at:
                is_scale = at.equals(self._format.halves[0])
                (block + at).store(is_scale.select(code.constant(integers(2), _HALF_NAN), 0))


class _Dequantizer(_Writer):
    def write_batch(self, first: Value) -> None:
        format, factors = self._format, self._read_factors(self._blocks(DATA, first, self._lanes.count))
        with self._code.loop(self._lanes.count) as lane:
            (values,), (data,) = (self._blocks(side, first + lane, 1) for side in (VALUES, DATA))
            for start in range(0, format.nbytes, LINE):
                (data + self._ahead + start).prefetch(level=2)
            for start in range(0, format.block, LANE):
                own = ((rows.address(start // format.sub_block) + lane * 4).load(Type("float")) for rows in factors)
                level = to_float((self._read_codes(data, start) - format.zero).resize(32, signed=True))
                decoded = format.decode(level, [factor.splat(LANE) for factor in own])
                self._store(values + start * self._body.dtype.itemsize, decoded)

    def _read_factors(self, blocks: Sequence[Value]) -> list[Rows]:
        """For each float16, the factor of every sub-block."""
        format, window = self._format, functools.cache(functools.partial(self._load_window, blocks))

        def number_at(place: Place) -> Value:
            parts, low_bit = [], 0
            for position, width in place:
                start = min(position // 8 // LANE * LANE, format.nbytes - LANE)
                word, shift = divmod(position - 8 * start, 32)
                parts.append(_shift(window(start)[word], low_bit - shift) & (1 << width) - 1 << low_bit)
                low_bit += width
            return functools.reduce(operator.or_, parts)

        # A NaN's payload could carry into its sign when it is rounded to bfloat16.
        stored = [number_at(place) for place in self._header[: len(format.halves)]]
        halves = [self._lanes.from_half(((bits & 0x7FFF) <= _HALF_INFINITY).select(bits, _HALF_NAN)) for bits in stored]
        factors = [self._lanes.rows(format.sub_blocks) for _ in halves]
        for sub in range(format.sub_blocks):
            multipliers = [number_at(place) for place in format.multipliers[sub :: format.sub_blocks]]
            for rows, factor in zip(factors, format.factors(halves, multipliers), strict=True):
                rows[sub] = factor
        return factors

    def _read_codes(self, data: Value, start: int) -> Value:
        """16 codes. In each field they have the same bits of 16 bytes, or else a bit each of two bytes."""
        parts, low_bit = [], 0
        for field in zip(*self._code_places[start : start + LANE]):
            (first, shift), width = divmod(field[0].position, 8), field[0].width
            offsets = [bits.position // 8 - first for bits in field]
            packed = (data + first).load(integers(1, offsets[-1] + 1)).shuffle(offsets)
            if width == 1:
                masks = self._code.constant(packed.type, [1 << bits.position % 8 for bits in field])
                parts.append((packed & masks).equals(masks).select(packed.like(1 << low_bit), 0))
            else:
                parts.append(_shift(packed.as_units(2), low_bit - shift).as_units(1) & (1 << width) - 1 << low_bit)
            low_bit += width
        joined: Value = functools.reduce(Value.__or__, parts)
        return joined

    def _store(self, place: Value, decoded: Value) -> None:
        dtype = self._body.dtype
        bits = (
            casts.round_to_bfloat(decoded) if dtype.name == "bfloat16" else casts.encode(decoded, dtype, self._target)
        )
        store_or_stream(place, bits, self._body.stream_bytes)


def _transpose_words(rows: Sequence[Value]) -> list[Value]:
    """Transpose the 4 x 4 words in each 16-byte lane of four vectors."""
    count = rows[0].type.lanes

    def mix(low: Value, high: Value, picks: Sequence[int]) -> Value:
        return low.shuffle([lane + pick for lane in range(0, count, 4) for pick in picks], high)

    pairs = [
        [mix(low, high, (at, count + at, at + 1, count + at + 1)) for low, high in (rows[:2], rows[2:])]
        for at in (0, 2)
    ]
    return [mix(low, high, (at, at + 1, count + at, count + at + 1)) for low, high in pairs for at in (0, 2)]


def _shift(bits: Value, distance: int) -> Value:
    return bits << distance if distance >= 0 else bits >> -distance
