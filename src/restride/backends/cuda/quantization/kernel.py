"""The kernel that measures, encodes or decodes. A thread takes a few vectors along the values' innermost loop."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from restride.backends.cuda import registers, tuning
from restride.backends.cuda.block import GLOBAL, Block
from restride.backends.cuda.indexing import divide, locate
from restride.backends.cuda.registers import Byte
from restride.jit import quantization as arithmetic
from restride.jit.casts import convert
from restride.jit.code import I32, Value, Variable, integers
from restride.plan.conversion import Conversion, native
from restride.plan.formats import Format
from restride.plan.quantization import AMAX_BYTES, DATA, SCALE, VALUES, Stage, measured_dtype

# How many threads compare their amax between two barriers. More take fewer barriers, and more loads.
_RADIX = 8


class VectorLayout(NamedTuple):
    """How a vector lies in one operand: whether its elements adjoin, and the alignment of every access."""

    is_dense: bool
    alignment: int


class _Vector(NamedTuple):
    """Whether the block has this vector, where its data goes, and its values as they were loaded."""

    exists: Value
    place: Value
    loaded: list[Byte]


@dataclass(frozen=True)
class Quantizer:
    format: Format
    stage: Stage
    dtype: np.dtype
    # The bytes of quantised data in a vector, and whether each lies in a different block, and so has its own scale.
    lanes: int
    varying: bool
    sides: tuple[VectorLayout, VectorLayout, VectorLayout]
    # The threads that share a block, and the vectors that each holds at once.
    team: int
    held: int
    # The number of loops between blocks, and within one. To dequantise, all count as between.
    outer_rank: int
    inner_rank: int
    bits: int

    table_bytes = 0

    @property
    def name(self) -> str:
        return f"restride_{self.stage}"

    @property
    def scales(self) -> int:
        """The number of scales in one vector."""
        return self.lanes if self.varying else 1

    @property
    def teams(self) -> int:
        return tuning.THREADS // self.team

    def generate(self, block: Block) -> None:
        _Writer(self, block).write()


def _elements(data: Sequence[Byte], size: int) -> list[Value]:
    return [registers.join(data[at : at + size]).bitcast(integers(size)) for at in range(0, len(data), size)]


class _Writer:
    def __init__(self, kernel: Quantizer, block: Block) -> None:
        self._kernel, self._block, self._code = kernel, block, block.code
        self._measured = measured_dtype(kernel.dtype)
        self._starts = block.source, block.destination, block.word("scale", GLOBAL)
        # Neighbouring threads take neighbouring vectors, which lie either in one block or in neighbouring ones.
        thread = block.thread.resize(kernel.bits)
        self._member = thread // kernel.teams if kernel.varying else thread % kernel.team
        self._team = thread % kernel.teams if kernel.varying else thread // kernel.team

    def _word(self, name: str) -> Value:
        return self._block.word(name, integers(self._kernel.bits // 8))

    def write(self) -> None:
        kernel, block, code = self._kernel, self._block, self._code
        first, step = (blocks.resize(kernel.bits) for blocks in (block.index, block.count))
        with code.loop(self._word("items"), start=first, step=step) as item:
            is_split = kernel.stage in ("measure", "encode")
            group, part = divide(block, item, "parts") if is_split else (item, item.like(0))
            index = group * kernel.teams + self._team
            # A team past the end repeats the last one's loads, so that all of its threads reach the barriers.
            self._is_real, index = index < self._word("count"), index.minimum(self._word("count") - 1)
            self._origin = locate(block, index, "outer", kernel.outer_rank)
            if kernel.stage == "dequantize":
                self._decode()
            elif kernel.stage == "quantize":
                vectors = self._load_held(part)
                self._encode(self._reduce(self._measure(vectors)), part, vectors)
            elif kernel.stage == "measure":
                amaxes = self._largest(self._measure(self._load_held(first)) for first in self._chunks(part))
                with code.when(self._is_real & self._member.equals(0)):
                    for place, amax in zip(self._partials(index, part), amaxes):
                        place.store(amax, AMAX_BYTES)
            else:
                self._encode(self._largest(self._load_partials(index)), part, None)

    def _chunks(self, part: Value) -> Iterator[Value]:
        """Generates the loop over one part of a block. Gives the first vector that the team holds."""
        size = self._kernel.team * self._kernel.held
        with self._code.loop(self._word("vectors"), start=part * size, step=self._word("parts.extent") * size) as first:
            yield first

    def _partials(self, index: Value, part: Value) -> list[Value]:
        """Where the amaxes of one part of a team's blocks are kept between the two launches."""
        row = (index.resize(64) * self._word("parts.extent").resize(64) + part.resize(64)) * self._kernel.scales
        return [self._block.word("amax", GLOBAL) + (row + lane) * AMAX_BYTES for lane in range(self._kernel.scales)]

    def _load_partials(self, index: Value) -> Iterator[list[Value]]:
        with self._code.loop(self._word("parts.extent"), start=self._member, step=self._kernel.team) as part:
            yield [place.load(I32, AMAX_BYTES) for place in self._partials(index, part)]

    def _largest(self, loop: Iterator[list[Value]]) -> list[Value]:
        """The largest amaxes over all steps of a generated loop, and over the team."""
        largest = [Variable(self._code.constant(I32, 0)) for _ in range(self._kernel.scales)]
        for amaxes in loop:
            for kept, amax in zip(largest, amaxes):
                kept.set(kept.get().maximum(amax))
        return self._reduce([kept.get() for kept in largest])

    def _reduce(self, amaxes: list[Value]) -> list[Value]:
        """Give every thread its team's largest."""
        kernel, block, covered = self._kernel, self._block, 1
        while covered < kernel.team:
            radix, distance = min(_RADIX, kernel.team // covered), covered * (kernel.teams if kernel.varying else 1)
            rows = [block.shared(f"amax{covered}_{at}", tuning.THREADS * AMAX_BYTES) for at in range(kernel.scales)]
            for row, amax in zip(rows, amaxes):
                (row + block.thread * AMAX_BYTES).store(amax, AMAX_BYTES)
            block.barrier()
            for partner in range(1, radix):
                offset = block.thread.binary("xor", partner * distance) * AMAX_BYTES
                amaxes = [amax.maximum((row + offset).load(I32, AMAX_BYTES)) for row, amax in zip(rows, amaxes)]
            covered *= radix
        if 1 < kernel.team <= _RADIX:
            # The next item must not overwrite what is still to be read. With several rounds, the later barriers see to
            # that.
            block.barrier()
        return amaxes

    def _load_held(self, first: Value) -> list[_Vector]:
        return [self._load_vector(first + self._member + at * self._kernel.team) for at in range(self._kernel.held)]

    def _load_vector(self, index: Value) -> _Vector:
        count = self._word("vectors")
        offsets = locate(self._block, index.minimum(count - 1), "inner", self._kernel.inner_rank)
        loaded = self._load(VALUES, self._origin[VALUES] + offsets[VALUES])
        return _Vector(index < count, self._origin[DATA] + offsets[DATA], loaded)

    def _values(self, loaded: list[Byte]) -> list[Value]:
        conversion = Conversion(self._kernel.dtype, self._measured)
        return [convert(bits, conversion, self._block.target) for bits in _elements(loaded, conversion.source.itemsize)]

    def _measure(self, vectors: Sequence[_Vector]) -> list[Value]:
        loaded, scales = [byte for vector in vectors for byte in vector.loaded], self._kernel.scales
        in_pairs = self._measured.itemsize == 2 and len(loaded) % 4 == 0
        if in_pairs:
            # Two 16-bit values stay in one word, and each is compared in its top half. Unpacked, they would take twice
            # the registers until they are encoded.
            magnitudes = [
                half for word in _elements(loaded, 4) for both in [word & 0x7FFF7FFF] for half in (both << 16, both)
            ]
        else:
            magnitudes = list(map(arithmetic.magnitude, self._values(loaded)))
        amaxes = []
        for lane in range(scales):
            sharing = (
                each for at, each in enumerate(magnitudes) if at // self._kernel.format.per_byte % scales == lane
            )
            largest = functools.reduce(Value.maximum, sharing)
            largest = (largest >> 16).resize(16) if in_pairs else largest
            amaxes.append(arithmetic.as_amax(largest, self._measured, self._block.target))
        return amaxes

    def _encode(self, amaxes: list[Value], part: Value, held: list[_Vector] | None) -> None:
        kernel, code = self._kernel, self._code
        scales, multipliers = zip(*(arithmetic.choose_scale(amax, kernel.format) for amax in amaxes))
        with code.when(self._is_real):
            with code.when((self._member | part).equals(0)):
                self._store(SCALE, self._origin[SCALE], scales)
            are_ordinary = (arithmetic.is_ordinary(amax, kernel.format) for amax in amaxes)
            for ordinary in code.cases(functools.reduce(operator.and_, are_ordinary)):
                for first in [part] if held else self._chunks(part):
                    if ordinary:
                        for vector in held or self._load_held(first):
                            self._encode_vector(vector, multipliers, True)
                        continue
                    # Blocks that are not ordinary are rare and their code is long, so it is not unrolled. The loop
                    # cannot index registers, and loads the values again.
                    with code.loop(first.like(kernel.held)) as at:
                        self._encode_vector(
                            self._load_vector(first + self._member + at * kernel.team), multipliers, False
                        )

    def _encode_vector(self, vector: _Vector, multipliers: Sequence[Value], ordinary: bool) -> None:
        (exists, place, loaded), format = vector, self._kernel.format
        with self._code.when(exists):
            codes = [
                arithmetic.encode(bits, multiplier, self._measured, format, self._block.target, ordinary)
                for bits, multiplier in zip(self._values(loaded), self._for_each_value(multipliers))
            ]
            packed = codes if format.per_byte == 1 else [low | high << 4 for low, high in zip(codes[::2], codes[1::2])]
            self._store(DATA, place, packed)

    def _decode(self) -> None:
        kernel, target = self._kernel, self._block.target
        data, dtype = _elements(self._load(DATA, self._origin[DATA]), 1), native(kernel.dtype)
        scale_bits = _elements(self._load(SCALE, self._origin[SCALE]), kernel.format.scale_dtype.itemsize)
        scales = [arithmetic.read_scale(bits, kernel.format) for bits in scale_bits]
        codes = data if kernel.format.per_byte == 1 else [half for byte in data for half in (byte & 15, byte >> 4)]
        values = (
            arithmetic.decode(code, scale, dtype, kernel.format, target)
            for code, scale in zip(codes, self._for_each_value(scales))
        )
        with self._code.when(self._is_real):
            in_order = [convert(bits, Conversion(dtype, kernel.dtype), target) for bits in values]
            self._store(VALUES, self._origin[VALUES], in_order)

    def _for_each_value(self, numbers: Sequence[Value]) -> list[Value]:
        repeats = self._kernel.lanes * self._kernel.format.per_byte // len(numbers)
        return [number for number in numbers for _ in range(repeats)]

    def _accesses(self, operand: int, offset: Value) -> list[tuple[Value, int]]:
        """The place and width of each access to a vector."""
        kernel, start = self._kernel, self._starts[operand] + offset
        size = (kernel.dtype.itemsize, 1, kernel.format.scale_dtype.itemsize)[operand]
        count, packed = (kernel.scales if operand == SCALE else kernel.lanes), 1
        if operand == VALUES:
            packed = kernel.format.per_byte
        is_dense, alignment = kernel.sides[operand]
        runs, nbytes = [start], count * packed * size
        if not is_dense:
            steps = [start + self._word(f"lane.{operand}") * lane for lane in range(count)]
            runs, nbytes = [step + self._word("packed") * at for step in steps for at in range(packed)], size
        width = min(alignment, nbytes)
        return [(run + at, width) for run in runs for at in range(0, nbytes, width)]

    def _load(self, operand: int, offset: Value) -> list[Byte]:
        return [byte for place, width in self._accesses(operand, offset) for byte in registers.load(place, width)]

    def _store(self, operand: int, offset: Value, elements: Sequence[Value]) -> None:
        data: list[Byte] = [byte for element in elements for byte in registers.split(element)]
        for at, (place, width) in enumerate(self._accesses(operand, offset)):
            registers.store(place, data[at * width : (at + 1) * width])
