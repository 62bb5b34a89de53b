"""The transpose kernel, for copies whose two sides are contiguous along different dims.

Its columns are a group of dims that is contiguous in the source, and its rows a group that is contiguous in the
destination. Tables give each row's source offset and each column's destination offset, so a tensor of many short dims
is the same kernel as a matrix.

A tile is a grid of squares, each 16 bytes a side. One phase transposes within the squares, a whole vector of them at
once; the other transposes the grid. Elements of odd width are padded to a power of two in registers.

Its weak spot is a group that is shorter than a square, which still pays for a whole one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from restride.backends.cpu.batch import table_at
from restride.backends.cpu.draft import DIRECT, LINES
from restride.backends.cpu.kernels.stores import Arguments, Stores
from restride.backends.cpu.tuning import LANE, LINE
from restride.backends.cpu.vectors import (
    Picker,
    Tap,
    byte_range,
    concatenate,
    load_halves,
    moves_in_halves,
    next_power_of_two,
    previous_power_of_two,
    store_bytes,
    store_halves,
)
from restride.jit.code import Code, Value, integers
from restride.jit.target import Target

# A tile of more vectors than this goes through the stack in loops, which compile far faster than spills.
_MAX_UNROLLED = 16

_Index: TypeAlias = Value | int
_Get = Callable[[_Index, _Index], Value]
_Put = Callable[[_Index, _Index, Value], None]


def interleave(first: Value, second: Value, unit: int, span: int) -> tuple[Value, Value]:
    """Zip the `unit`-byte elements of two vectors within every `span` bytes: the low halves, and the high halves."""
    part = min(unit, 8)
    first, second = first.as_units(part), second.as_units(part)
    size = first.type.nbytes

    def zipped(half: int) -> Value:
        positions = (
            vector + start + half + element + offset
            for start in range(0, size, span)
            for element in range(0, span // 2, unit)
            for vector in (0, size)
            for offset in range(0, unit, part)
        )
        return first.shuffle([position // part for position in positions], second)

    return zipped(0), zipped(span // 2)


def transpose_squares(rows: list[Value], unit: int) -> list[Value]:
    """Transpose each square of n by n elements in n vectors: log2(n) rounds, each interleaving the two halves."""
    half, span = len(rows) // 2, len(rows) * unit
    for _ in range(half.bit_length()):
        rows = [mixed for pair in zip(rows[:half], rows[half:]) for mixed in interleave(*pair, unit, span)]
    return rows


def transpose_lanes(rows: list[Value]) -> list[Value]:
    size = rows[0].type.nbytes
    if size != len(rows) * LANE:
        return [concatenate([byte_range(row, start, LANE) for row in rows]) for start in range(0, size, LANE)]
    # Taking even and odd lanes undoes an interleave. It transposes just as well, and needs no index vector.
    evens, odds = ([word for word in range(size // 4) if word // 2 % 2 == parity] for parity in range(2))
    rows = [row.as_units(8) for row in rows]
    for _ in range(len(rows).bit_length() - 1):
        rows = [low.shuffle(half, high).fenced() for half in (evens, odds) for low, high in zip(rows[::2], rows[1::2])]
    return rows


@dataclass(frozen=True)
class Transpose:
    """A tile of `rows` by `columns` elements of `width` bytes, which lie `step` bytes apart in the source."""

    width: int
    step: int
    rows: int
    columns: int
    # `DIRECT`, `LINES` or `STAGED`.
    stores: int
    kind = "transpose"

    @property
    def padded(self) -> int:
        return next_power_of_two(self.width)

    @property
    def side(self) -> int:
        """Elements along one side of a square."""
        return LANE // self.padded

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns} tiles of {self.width}-byte elements"

    def _positions(self, count: int, target: Target) -> list[int]:
        """The element that each position along a side of `count` holds. Where halves overlap, some come twice."""
        if self.step == self.width == self.padded and moves_in_halves(count * self.width, target):
            half = previous_power_of_two(count)
            return [*range(half), *range(count - half, count)]
        return list(range(count))

    def generate(self, given: Arguments, target: Target) -> None:
        source, destination, fields, ahead, *_ = given
        code = source.code
        reads, writes = table_at(fields.reads, 1), table_at(fields.writes, 1)
        row_in, column_in = self._positions(self.rows, target), self._positions(self.columns, target)
        with (
            table_at(fields.outer, 2).each() as (source_offset, destination_offset),
            code.overlapping_loop(reads.length, self.rows) as first_row,
            code.overlapping_loop(writes.length, self.columns) as first_column,
        ):
            corner = source + source_offset + first_column * self.step
            later_corner = corner + ahead
            written = destination + destination_offset + first_row * self.width
            rows, columns = reads.from_row(first_row), writes.from_row(first_column)

            def load(square: _Index, within: _Index) -> Value:
                row = square * self.side + within if isinstance(square, Value) else within + square * self.side
                if isinstance(row, int) and row >= len(row_in):
                    return Value(code, integers(1, max(LANE, self.columns * self.padded)), "poison")
                (offset,) = rows.row(row_in[row] if isinstance(row, int) else row)
                # Short rows share their lines, so every third is enough to ask for.
                if given.hints.level and (self.columns >= self.side or not isinstance(row, int) or row % 3 == 0):
                    for line in range(0, self.columns * self.step, LINE if self.step > 0 else -LINE):
                        (later_corner + offset + line).prefetch(level=given.hints.level)
                if len(column_in) > self.columns:
                    return load_halves(corner + offset, self.columns * self.width, LANE)
                return self._load_row(corner + offset, target)

            def store(square: _Index, within: _Index, vector: Value) -> None:
                column = square * self.side + within if isinstance(square, Value) else within + square * self.side
                if isinstance(column, int):
                    if column >= len(column_in) or column_in[column] in column_in[:column]:
                        return
                    column = column_in[column]
                place = written + columns.row(column)[0]
                if self.stores == DIRECT and given.hints.writes_ahead:
                    (place + given.write_ahead).prefetch(level=2)
                elif self.stores == DIRECT and given.hints.level:
                    # Stores miss one at a time, and these are too scattered for the hardware to see them coming.
                    (place + LINE).prefetch(write=True)
                if self.stores == LINES:
                    Stores().store(place, vector, LINE, None, True, target)
                elif len(row_in) > self.rows:
                    store_halves(place, vector, self.rows * self.width)
                else:
                    store_bytes(place, self._unpad(vector), self.rows * self.width, target)

            self._tile(code, load, store)

    def _tile(self, code: Code, load: _Get, store: _Put) -> None:
        down, across = math.ceil(self.rows / self.side), math.ceil(self.columns / self.side)
        between = integers(1, LANE * max(down, across))
        halfway = code.buffer(self.side * min(down, across) * between.nbytes)

        def repeat(count: int) -> Iterator[_Index]:
            if self.side * min(down, across) <= _MAX_UNROLLED:
                yield from range(count)
            else:
                with code.loop(count) as index:
                    yield index

        def slot(square: _Index, within: _Index) -> Value:
            return halfway + square * (self.side * between.nbytes) + within * between.nbytes

        def keep(square: _Index, within: _Index, vector: Value) -> None:
            slot(square, within).store(vector.as_units(1), align=between.nbytes)

        def kept(square: _Index, within: _Index) -> Value:
            return slot(square, within).load(between, align=between.nbytes)

        def within_squares(get: _Get, put: _Put) -> None:
            for square in repeat(min(down, across)):
                vectors = [get(square, within) for within in range(self.side)]
                for within, vector in enumerate(transpose_squares(vectors, self.padded)):
                    put(square, within, vector)

        def of_the_grid(get: _Get, put: _Put) -> None:
            for within in repeat(self.side):
                for square, vector in enumerate(transpose_lanes([get(square, within) for square in range(down)])):
                    put(square, within, vector)

        # The squares are the costly phase, so it runs on whichever side has the wider vectors.
        first, second = (within_squares, of_the_grid) if across >= down else (of_the_grid, within_squares)
        first(load, keep)
        second(kept, store)

    def _load_row(self, start: Value, target: Target) -> Value:
        unit = math.gcd(8, self.width, self.step)
        taps = [
            Tap(0, column * self.step + part) if column < self.columns and part < self.width else None
            for column in range(max(self.columns, self.side))
            for part in range(0, self.padded, unit)
        ]
        last = (self.columns - 1) * self.step
        return Picker([start], range(min(0, last), max(0, last) + self.width), unit, target).pick(taps).as_units(1)

    def _unpad(self, vector: Value) -> Value:
        """Close the gaps within each lane, and then between lanes: neither step needs a byte to cross lanes."""
        if self.width == self.padded:
            return vector
        size, used = vector.type.nbytes, self.side * self.width
        in_lane = [
            lane + byte // self.width * self.padded + byte % self.width if byte < used else None
            for lane in range(0, size, LANE)
            for byte in range(LANE)
        ]
        unit = math.gcd(used, 4)
        between: list[int | None] = [at // unit for at in range(0, size, unit) if at % LANE < used]
        between += [None] * (size // unit - len(between))
        return vector.as_units(1).shuffle(in_lane).fenced().as_units(unit).shuffle(between)


@dataclass(frozen=True)
class Interleave:
    """Transposes `count` rows of `width`-byte elements into one run without gaps, about a line of each row at a time.

    With the number of rows compiled in, a column needs no table, and takes one store for each 16 bytes. A shorter
    column is stored with whatever follows it in the vector, and the next store overwrites that.
    """

    width: int
    count: int
    vector_bytes: int
    kind = "transpose"

    def __str__(self) -> str:
        return f"{self.count} rows of {self.width}-byte elements, interleaved"

    @property
    def padded(self) -> int:
        return next_power_of_two(self.width)

    def generate(self, given: Arguments, target: Target) -> None:
        piece, period, step = given.piece, self.count * self.width, LINE // self.padded
        offsets = [table_at(piece.reads, 1).row(row)[0] for row in range(self.count)]
        # The rows of one square. The last square moves back to fit.
        height = min(LANE // self.padded, next_power_of_two(self.count))
        firsts = sorted({max(0, min(first, self.count - height)) for first in range(0, self.count, height)})
        with (
            table_at(piece.outer, 2).each() as (read, written),
            given.source.code.overlapping_loop(piece.count, step) as column,
        ):
            corner, run = given.source + read + column * self.width, given.destination + written + column * period
            for at in offsets:
                given.prefetch(corner + at)
            given.prefetch_for_writing(run, step * period)
            picker = Picker([corner + at for at in offsets], range(step * self.width), math.gcd(8, self.width), target)
            lanes = (
                (start * period + first * self.width + offset, lane, nbytes)
                for first in firsts
                for start in range(0, step, self.vector_bytes // self.padded)
                for offset, lane, nbytes in self._transposed(picker, range(first, first + height), start)
            )
            # Where a lane has bytes to spare, the stores must go in order of address, and the last ones be exact.
            if self.width != self.padded:
                lanes = (lane for lane in sorted(lanes, key=lambda lane: lane[0]))
            for offset, lane, nbytes in lanes:
                store_bytes(run + offset, lane, LANE if offset + LANE <= step * period else nbytes, target)

    def _transposed(self, picker: Picker, square: range, start: int) -> Iterator[tuple[int, Value, int]]:
        """Transposes one vector of each row, from column `start` on. Gives each lane with its offset and length."""
        width, padded, size, unit = self.width, self.padded, self.vector_bytes, math.gcd(8, self.width)
        rows = [
            picker.pick(
                [
                    Tap(row, column * width + part) if part < width else None
                    for column in range(start, start + size // padded)
                    for part in range(0, padded, unit)
                ]
            ).as_units(1)
            for row in square
            if row < self.count
        ]
        used, half = len(rows), len(square) // 2
        rows += [Value(rows[0].code, rows[0].type, "poison")] * (len(square) - used)
        for _ in range(half.bit_length()):
            rows = [mixed for pair in zip(rows[:half], rows[half:]) for mixed in interleave(*pair, padded, LANE)]
        columns = LANE // (len(square) * padded)
        kept: list[int | None] = [
            (column * len(square) + row) * padded + byte
            for column in range(columns)
            for row in range(used)
            for byte in range(width)
        ]
        if kept != list(range(len(kept))):
            spare = [None] * (LANE - len(kept))
            order = [at if at is None else lane + at for lane in range(0, size, LANE) for at in kept + spare]
            rows = [row.as_units(1).fenced().shuffle(order) for row in rows]
        lanes = (byte_range(row.fenced(), lane, LANE) for lane in range(0, size, LANE) for row in rows)
        for position, lane in enumerate(lanes):
            yield position * columns * self.count * width, lane, len(kept)
