"""The tile driver's body that measures, encodes or decodes one tile, for any format.

for each group:                 # blocks that the tile holds along its other loops
    work out the factors of `count` blocks
    for each row:               # the loops within a block, but for the first
        for each of `count` blocks:
            for `run` packs, a vector at a time
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from restride.backends.cpu.tile_driver import TileAddresses
from restride.backends.cpu.tuning import LINE
from restride.backends.cpu.vectors import store_or_stream
from restride.formats.format import FLOAT32, Format, Plane, Statistic
from restride.formats.quantization import DATA, FIRST_PLANE, KEY_BYTES, KEYS, VALUES, Stage
from restride.jit.code import BIT, I32, Type, Value, Variable, integers
from restride.jit.native import pointer
from restride.jit.structs import Struct, Table
from restride.jit.target import Target

# The blocks whose factors are worked out in one vector.
_BLOCK_LANES = 16


class QuantizeArguments(Struct):
    run: int
    count: int
    # Each operand's stride from one of `count` blocks to the next.
    steps: int
    # Tables of offsets: the values' and the data's for each row, and every operand's for each group.
    rows: int
    row_count: int
    groups: int
    group_count: int


@dataclass(frozen=True)
class QuantizeBody:
    format: Format
    stage: Stage
    dtype: np.dtype
    # The packs in one vector.
    step: int
    # Whether the lanes of a vector lie in different blocks. Then a run is one element.
    varying: bool
    # If not 0, results go past the caches, in stores of this many bytes.
    stream_bytes: int
    # Whether the tile has just one vector of each block. Loops over so little would cost more than the work in them.
    is_short: bool
    # How many such blocks, which adjoin, are encoded or decoded as one longer vector. It divides their count.
    blocks: int

    @property
    def operand_count(self) -> int:
        return 3 + len(self.format.planes)

    @property
    def sides(self) -> tuple[int, int]:
        return (DATA, VALUES) if self.stage == "dequantize" else (VALUES, DATA)

    def scratch_bytes(self, count: int) -> int:
        """Columns of a word for each of `count` blocks: first its statistics, and then in their place its factors."""
        return max(len(self.format.statistics), len(self.format.planes)) * (count + _BLOCK_LANES) * KEY_BYTES

    def generate(self, tile: TileAddresses, target: Target) -> None:
        _BodyWriter(self, tile, target).write()


class _BodyWriter:
    def __init__(self, body: QuantizeBody, tile: TileAddresses, target: Target) -> None:
        self._body, self._format, self._tile, self._target = body, body.format, tile, target
        self._code, self._packing = tile.scratch.code, body.format.packing
        self._lanes = body.step * self._packing.codes
        # The bytes of one pack's values.
        self._width = body.dtype.itemsize * self._packing.codes
        self._values_type = integers(body.dtype.itemsize, self._lanes)

        given = QuantizeArguments.load(tile.arguments)
        self._run: Value = self._code.word(body.step) if body.is_short else given.run
        self._count: Value = given.count
        self._steps = Table(pointer(given.steps), self._code.word(1), body.operand_count).row(0)
        self._rows = Table(pointer(given.rows), self._code.word(1) if body.is_short else given.row_count, 2)
        self._groups = Table(pointer(given.groups), given.group_count, body.operand_count)
        # An input that is staged is prefetched by its copy.
        self._ahead = tile.input.equals(tile.operands[body.sides[0]]).select(tile.ahead, 0)

    def write(self) -> None:
        stage = self._body.stage
        with self._groups.each() as offsets:
            self._group = [start + offset for start, offset in zip(self._tile.operands, offsets)]
            if stage == "dequantize":
                self._decode(self._read_planes())
                return
            if stage != "encode":
                self._measure_columns() if self._body.varying else self._measure_runs()
            if stage != "quantize":
                self._share_statistics()
            if stage != "measure":
                are_ordinary, factor_count = self._choose_factors()
                for ordinary in self._code.cases(are_ordinary) if self._format.has_codes else ():
                    self._encode(factor_count, ordinary)

    def _cell(self, column: int, block: Value) -> Value:
        return self._tile.scratch + ((self._count + _BLOCK_LANES) * column + block) * KEY_BYTES

    def _measure_columns(self) -> None:
        with self._code.overlapping_loop(self._count, self._lanes) as block:
            largest = self._start_measuring()
            with self._rows.each() as (row, _):
                self._take_in(largest, self._group[VALUES] + row + block * self._width)
            for column, (statistic, keys) in enumerate(largest):
                self._cell(column, block).store(statistic.widen(keys.get(), self._body.dtype, self._target))

    def _measure_runs(self) -> None:
        code, kind = self._code, self._values_type
        measured = self._measure_short_blocks() if self._body.is_short and self._lanes > 1 else 0
        with code.loop(self._count, start=measured) as block:
            start, largest = self._group[VALUES] + block * self._steps[VALUES], self._start_measuring()
            with self._rows.each() as (row, _), code.overlapping_loop(self._run, self._body.step) as index:
                self._take_in(largest, start + row + index * self._width)
            for column, (statistic, keys) in enumerate(largest):
                key = code.call(f"llvm.vector.reduce.smax.{kind.suffix}", Type(kind.element), keys.get())
                self._cell(column, block).store(statistic.widen(key, self._body.dtype, self._target))

    def _measure_short_blocks(self) -> Value:
        """Measures as many blocks at a time as a vector has lanes, and gives how many that covered."""
        lanes, count = self._lanes, self._count & -self._lanes
        with self._code.loop(count, step=lanes) as first:
            places = (self._group[VALUES] + (first + block) * self._steps[VALUES] for block in range(lanes))
            blocks = [place.load(self._values_type) for place in places]
            for column, statistic in enumerate(self._format.statistics):
                keys = largest_of_each(list(map(statistic.key, blocks)))
                self._cell(column, first).store(statistic.widen(keys, self._body.dtype, self._target))
        return count

    def _start_measuring(self) -> list[tuple[Statistic, Variable]]:
        kind = self._values_type
        return [(each, Variable(self._code.constant(kind, each.least(kind)))) for each in self._format.statistics]

    def _take_in(self, largest: list[tuple[Statistic, Variable]], place: Value) -> None:
        if self._body.stage == "measure":
            self._prefetch(place, self._values_type.nbytes)
        bits = place.load(self._values_type)
        for statistic, keys in largest:
            keys.set(keys.get().maximum(statistic.key(bits)))

    def _share_statistics(self) -> None:
        """For blocks that several tiles share: add this tile's keys to the temporary, or fetch the final ones."""
        code = self._code
        with code.loop(self._count) as block:
            for column in range(len(self._format.statistics)):
                shared = self._group[KEYS] + block * self._steps[KEYS] + column * KEY_BYTES
                own = self._cell(column, block)
                if self._body.stage == "encode":
                    own.store(shared.load(I32))
                    continue
                with code.when(own.load(I32) > code.emit(I32, f"load atomic i32, {shared} monotonic, align 4")):
                    code.emit(I32, f"atomicrmw max {shared}, {own.load(I32)} monotonic")

    def _planes(self) -> Iterator[tuple[Plane, Value, Value]]:
        """Each plane, the group's first entry in it, and the distance to the next block's."""
        for operand, plane in enumerate(self._format.planes, FIRST_PLANE):
            yield plane, self._group[operand], self._steps[operand]

    def _choose_factors(self) -> tuple[Value, int]:
        """Write the planes, and put the factors in scratch. Gives whether all blocks are ordinary, and the columns."""
        code, format, words = self._code, self._format, integers(KEY_BYTES, _BLOCK_LANES)
        for column in range(len(format.statistics)):
            self._cell(column, self._count).store(code.constant(words, 0))
        given = [_load_entries(plane, start, _BLOCK_LANES) for plane, start, _ in self._planes() if plane.is_per_tensor]
        written = [each for each in self._planes() if not each[0].is_per_tensor]
        ordinary = Variable(code.constant(BIT, 1))
        with code.loop(self._count, step=_BLOCK_LANES) as first:
            measured = [each.restore(self._cell(at, first).load(words)) for at, each in enumerate(format.statistics)]
            ordinary.set(ordinary.get() & (~format.is_ordinary(measured)).bitcast(Type(f"i{_BLOCK_LANES}")).equals(0))
            entries, factors = format.choose(measured, given)
            self._store_factors(first, factors)
            for (_, start, step), bits in zip(written, entries, strict=True):
                self._store_entries(start + first * step, step, bits, self._count - first)
        return ordinary.get(), len(factors)

    def _store_factors(self, block: Value, factors: list[Value]) -> None:
        assert len(factors) <= len(self._format.planes), "scratch has a column for each plane"
        for column, factor in enumerate(factors):
            self._cell(column, block).store(factor)

    def _store_entries(self, place: Value, step: Value, bits: Value, left: Value) -> None:
        code, size, spilled = self._code, bits.type.element_bits // 8, self._code.buffer(bits.type.nbytes)
        for is_whole in code.cases((left >= _BLOCK_LANES) & step.equals(size)):
            (place if is_whole else spilled).store(bits)
            if not is_whole:
                with code.loop(left.minimum(_BLOCK_LANES)) as lane:
                    (place + lane * step).store((spilled + lane * size).load(integers(size)))

    def _read_planes(self) -> int:
        """Put the factors in scratch. Gives the number of columns."""
        planes, are_dense = list(self._planes()), self._count >= _BLOCK_LANES
        for plane, _, step in planes:
            are_dense &= 1 if plane.is_per_tensor else step.equals(plane.dtype.itemsize)
        for is_dense in self._code.cases(are_dense):
            lanes = _BLOCK_LANES if is_dense else 1
            with self._code.overlapping_loop(self._count, lanes) as block:
                entries = [_load_entries(plane, start + block * step, lanes) for plane, start, step in planes]
                self._store_factors(block, factors := self._format.read(entries))
        return len(factors)

    def _vectors(self, factor_count: int) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Generates the loops over a group. Gives where a vector's values and data are, and each lane's factors."""
        code, step, nbytes, columns = self._code, self._body.step, self._packing.nbytes, range(factor_count)
        with self._rows.each() as offsets:
            values, data = self._group[VALUES] + offsets[VALUES], self._group[DATA] + offsets[DATA]
            if self._body.varying:
                with code.overlapping_loop(self._count, step) as block:
                    factors = [self._cell(column, block).load(Type("float", step)) for column in columns]
                    yield values + block * self._width, data + block * nbytes, factors
                return
            blocks = self._body.blocks
            owners = [lane // self._lanes for lane in range(blocks * self._lanes)]
            with code.loop(self._count, step=blocks) as block:
                factors = [self._cell(column, block).load(Type("float", blocks)).shuffle(owners) for column in columns]
                values, data = values + block * self._steps[VALUES], data + block * self._steps[DATA]
                with code.overlapping_loop(self._run, step) as index:
                    yield values + index * self._width, data + index * nbytes, factors

    def _encode(self, factor_count: int, ordinary: bool) -> None:
        kind = integers(self._body.dtype.itemsize, self._lanes * self._body.blocks)
        for values, data, factors in self._vectors(factor_count):
            self._prefetch(values, kind.nbytes)
            self._store(data, *self._packing.pack_vector(self._codes(values.load(kind), factors, ordinary)))

    def _codes(self, bits: Value, factors: list[Value], ordinary: bool) -> Value:
        if self._body.dtype.name != "bfloat16" or self._packing.codes % 2:
            return self._format.encode(bits, self._body.dtype, factors, ordinary, self._target)
        # Two neighbours in a pack share their factors. Each becomes a float32 within their word, and their codes are
        # joined there, so there is nothing to widen and half as much to narrow.
        words, factors = bits.as_units(4), [factor.shuffle(range(0, bits.type.lanes, 2)) for factor in factors]
        even, odd = (
            self._format.encode(single, FLOAT32, factors, ordinary, self._target).resize(32)
            for single in (words << 16, words & -0x10000)
        )
        return (even | odd << 8).resize(16).as_units(1)

    def _decode(self, factor_count: int) -> None:
        packing, step = self._packing, self._body.step * self._body.blocks
        for values, data, factors in self._vectors(factor_count):
            self._prefetch(data, step * packing.nbytes)
            codes = packing.unpack_vector([data.load(integers(1, step * packing.nbytes))])
            self._store(values, self._format.decode_as(self._body.dtype, codes, factors, self._target))

    def _prefetch(self, place: Value, nbytes: int) -> None:
        for offset in range(0, nbytes, LINE):
            (place + self._ahead + offset).prefetch(level=2)

    def _store(self, place: Value, vector: Value) -> None:
        store_or_stream(place, vector, self._body.stream_bytes)


def largest_of_each(vectors: list[Value]) -> Value:
    """Lane j is the maximum of vector j. Each round merges pairs, and halves the lanes that one vector has left."""
    lanes = len(vectors)
    while half := len(vectors) // 2:
        low = [lane + (lanes - half if lane & half else 0) for lane in range(lanes)]
        high = [index + half for index in low]
        vectors = [a.shuffle(low, b).maximum(a.shuffle(high, b)) for a, b in zip(vectors, vectors[half:])]
    return vectors[0]


def _load_entries(plane: Plane, place: Value, lanes: int) -> Value:
    if plane.is_per_tensor:
        return place.load(integers(plane.dtype.itemsize)).splat(lanes)
    return place.load(integers(plane.dtype.itemsize, lanes))
