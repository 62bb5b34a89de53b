"""Quantising on CUDA. A team of threads holds a block in its registers, from measuring it to encoding it.

A block too large for that is shared among teams: one launch measures its parts, and a second encodes them.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from restride.arrays.cuda import DevicePointer
from restride.backends.cuda import driver, registers, tuning
from restride.backends.cuda.kernel import GLOBAL, Block, divide, divisor_words, locate, loop_words
from restride.backends.cuda.planner import make_schedule
from restride.backends.cuda.problem import Launch
from restride.backends.cuda.queue import queue_for
from restride.backends.cuda.registers import Byte
from restride.caches import cached
from restride.formats.format import AMAX, Format
from restride.formats.quantization import (
    DATA,
    FIRST_PLANE,
    KEY_BYTES,
    VALUES,
    Quantization,
    Stage,
    data_shape,
    measured_dtype,
    stays_in_block,
)
from restride.jit.casts import convert
from restride.jit.code import I32, Value, Variable, integers
from restride.layout.rounding import ceil_div
from restride.plan.conversion import Conversion, native
from restride.plan.nest import Loop, Nest
from restride.plan.plan import Plan

# How many threads compare their keys between two barriers. More take fewer barriers, and more loads.
_RADIX = 8
# How many vectors a thread usually holds, and at most. More hide more latency, and take more registers.
USUAL_HELD, MAX_HELD = 4, 8
# With this many threads side by side, one load covers a line.
LEAST_NEIGHBOURS = 8
# A large block is cut into at most this many parts. Each team that encodes one reads the keys of all.
MAX_PARTS = 1024
# From this size on, data whose innermost dim is not the values' goes through a temporary and a transposing copy.
TRANSPOSED_BYTES = 1 << 16


class VectorLayout(NamedTuple):
    """How a vector lies in one operand: as `elements` packs or entries, each of `items` items of `itemsize` bytes."""

    itemsize: int
    items: int
    elements: int
    # Whether all of those adjoin, and the alignment of every access.
    is_dense: bool
    alignment: int


class _LoadedVector(NamedTuple):
    """Whether the block has this vector, where its data goes, and its values as they were loaded."""

    exists: Value
    place: Value
    loaded: list[Byte]


@dataclass(frozen=True)
class Quantizer:
    format: Format
    stage: Stage
    dtype: np.dtype
    # The packs in a vector, and whether each lies in a different block, and so has its own scale.
    lanes: int
    varying: bool
    # For the values, the data and each plane.
    sides: tuple[VectorLayout, ...]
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
    def blocks(self) -> int:
        """The number of blocks that one vector lies in."""
        return self.lanes if self.varying else 1

    @property
    def keys(self) -> int:
        """A team keeps a key for each statistic of its first block, then for each of its second, and so on."""
        return self.blocks * len(self.format.statistics)

    @property
    def teams(self) -> int:
        return tuning.THREADS // self.team

    def generate(self, block: Block) -> None:
        _QuantizerWriter(self, block).write()


def _elements(data: Sequence[Byte], size: int) -> list[Value]:
    return [registers.join(data[at : at + size]).bitcast(integers(size)) for at in range(0, len(data), size)]


class _QuantizerWriter:
    def __init__(self, kernel: Quantizer, block: Block) -> None:
        self._kernel, self._block, self._code = kernel, block, block.code
        self._measured = measured_dtype(kernel.dtype)
        self._planes = dict(enumerate(kernel.format.planes, FIRST_PLANE))
        self._starts = block.source, block.destination, *(block.word(f"plane{at}", GLOBAL) for at in self._planes)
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
            self._origin = locate(block, index, "outer", kernel.outer_rank, len(kernel.sides))
            if kernel.stage == "dequantize":
                self._decode()
            elif kernel.stage == "quantize":
                vectors = self._load_held(part)
                self._encode(self._reduce(self._measure(vectors)), part, vectors)
            elif kernel.stage == "measure":
                keys = self._largest(self._measure(self._load_held(first)) for first in self._chunks(part))
                with code.when(self._is_real & self._member.equals(0)):
                    for place, key in zip(self._partials(index, part), keys):
                        place.store(key, KEY_BYTES)
            else:
                self._encode(self._largest(self._load_partials(index)), part, None)

    def _chunks(self, part: Value) -> Iterator[Value]:
        """Generates the loop over one part of a block. Gives the first vector that the team holds."""
        size = self._kernel.team * self._kernel.held
        with self._code.loop(self._word("vectors"), start=part * size, step=self._word("parts.extent") * size) as first:
            yield first

    def _partials(self, index: Value, part: Value) -> list[Value]:
        """Where the keys of one part of a team's blocks are kept between the two launches."""
        row = (index.resize(64) * self._word("parts.extent").resize(64) + part.resize(64)) * self._kernel.keys
        return [self._block.word("keys", GLOBAL) + (row + lane) * KEY_BYTES for lane in range(self._kernel.keys)]

    def _load_partials(self, index: Value) -> Iterator[list[Value]]:
        with self._code.loop(self._word("parts.extent"), start=self._member, step=self._kernel.team) as part:
            yield [place.load(I32, KEY_BYTES) for place in self._partials(index, part)]

    def _largest(self, loop: Iterator[list[Value]]) -> list[Value]:
        """The largest keys over all steps of a generated loop, and over the team."""
        statistics = self._kernel.format.statistics * self._kernel.blocks
        largest = [Variable(self._code.constant(I32, statistic.least(I32))) for statistic in statistics]
        for keys in loop:
            for kept, key in zip(largest, keys):
                kept.set(kept.get().maximum(key))
        return self._reduce([kept.get() for kept in largest])

    def _reduce(self, keys: list[Value]) -> list[Value]:
        """Give every thread its team's largest."""
        kernel, block, covered = self._kernel, self._block, 1
        while covered < kernel.team:
            radix, distance = min(_RADIX, kernel.team // covered), covered * (kernel.teams if kernel.varying else 1)
            rows = [block.shared(f"key{covered}_{at}", tuning.THREADS * KEY_BYTES) for at in range(kernel.keys)]
            for row, key in zip(rows, keys):
                (row + block.thread * KEY_BYTES).store(key, KEY_BYTES)
            block.barrier()
            for partner in range(1, radix):
                offset = block.thread.binary("xor", partner * distance) * KEY_BYTES
                keys = [key.maximum((row + offset).load(I32, KEY_BYTES)) for row, key in zip(rows, keys)]
            covered *= radix
        if 1 < kernel.team <= _RADIX:
            # The next item must not overwrite what is still to be read. With several rounds, the later barriers see to
            # that.
            block.barrier()
        return keys

    def _load_held(self, first: Value) -> list[_LoadedVector]:
        return [self._load_vector(first + self._member + at * self._kernel.team) for at in range(self._kernel.held)]

    def _load_vector(self, index: Value) -> _LoadedVector:
        count = self._word("vectors")
        offsets = locate(self._block, index.minimum(count - 1), "inner", self._kernel.inner_rank, 2)
        loaded = self._load(VALUES, self._origin[VALUES] + offsets[VALUES])
        return _LoadedVector(index < count, self._origin[DATA] + offsets[DATA], loaded)

    def _values(self, loaded: list[Byte]) -> list[Value]:
        conversion = Conversion(self._kernel.dtype, self._measured)
        return [convert(bits, conversion, self._block.target) for bits in _elements(loaded, conversion.source.itemsize)]

    def _measure(self, vectors: Sequence[_LoadedVector]) -> list[Value]:
        kernel, loaded = self._kernel, [byte for vector in vectors for byte in vector.loaded]
        statistics, codes = kernel.format.statistics, kernel.format.packing.codes
        in_pairs = statistics == (AMAX,) and self._measured.itemsize == 2 and len(loaded) % 4 == 0
        if in_pairs:
            # Two 16-bit values stay in one word, and each is compared in its top half. Unpacked, they would take twice
            # the registers until they are encoded.
            words = (word & 0x7FFF7FFF for word in _elements(loaded, 4))
            each_value = [[half for both in words for half in (both << 16, both)]]
        else:
            values = self._values(loaded)
            each_value = [list(map(statistic.key, values)) for statistic in statistics]
        found = []
        for lane in range(kernel.blocks):
            for statistic, keys in zip(statistics, each_value):
                in_block = (key for at, key in enumerate(keys) if at // codes % kernel.blocks == lane)
                largest = functools.reduce(Value.maximum, in_block)
                largest = (largest >> 16).resize(16) if in_pairs else largest
                found.append(statistic.widen(largest, self._measured, self._block.target))
        return found

    def _entries(self, operands: Iterable[int]) -> list[list[Value]]:
        """For each block of the vector, the bits of its entry in these planes."""
        planes = [_elements(self._load(at, self._origin[at]), self._planes[at].dtype.itemsize) for at in operands]
        return [[plane[lane] for plane in planes] for lane in range(self._kernel.blocks)]

    def _encode(self, keys: list[Value], part: Value, held: list[_LoadedVector] | None) -> None:
        kernel, code, format = self._kernel, self._code, self._kernel.format
        remaining = iter(keys)
        measured = [[each.restore(next(remaining)) for each in format.statistics] for _ in range(kernel.blocks)]
        given = self._entries(at for at, plane in self._planes.items() if plane.is_per_tensor)
        entries, factors = zip(*map(format.choose, measured, given))
        with code.when(self._is_real):
            with code.when((self._member | part).equals(0)):
                written = (at for at, plane in self._planes.items() if not plane.is_per_tensor)
                for operand, bits in zip(written, zip(*entries), strict=True):
                    self._store(operand, self._origin[operand], bits)
            if not format.has_codes:
                return
            are_ordinary = map(format.is_ordinary, measured)
            for ordinary in code.cases(functools.reduce(operator.and_, are_ordinary)):
                for first in [part] if held else self._chunks(part):
                    if ordinary:
                        for vector in held or self._load_held(first):
                            self._encode_vector(vector, factors, True)
                        continue
                    # Blocks that are not ordinary are rare and their code is long, so it is not unrolled. The loop
                    # cannot index registers, and loads the values again.
                    with code.loop(first.like(kernel.held)) as at:
                        self._encode_vector(self._load_vector(first + self._member + at * kernel.team), factors, False)

    def _encode_vector(self, vector: _LoadedVector, factors: Sequence[list[Value]], ordinary: bool) -> None:
        (exists, place, loaded), format = vector, self._kernel.format
        with self._code.when(exists):
            codes = [
                format.encode(bits, self._measured, its_factors, ordinary, self._block.target)
                for bits, its_factors in zip(self._values(loaded), self._for_each_value(factors))
            ]
            self._store(DATA, place, format.packing.pack_scalars(codes))

    def _decode(self) -> None:
        format, target, dtype = self._kernel.format, self._block.target, native(self._kernel.dtype)
        codes = format.packing.unpack_scalars(_elements(self._load(DATA, self._origin[DATA]), 1))
        factors = self._for_each_value(list(map(format.read, self._entries(self._planes))))
        with self._code.when(self._is_real):
            values = (format.decode_as(dtype, *each, target) for each in zip(codes, factors))
            in_order = [convert(bits, Conversion(dtype, self._kernel.dtype), target) for bits in values]
            self._store(VALUES, self._origin[VALUES], in_order)

    def _for_each_value(self, factors: Sequence[list[Value]]) -> list[list[Value]]:
        repeats = self._kernel.lanes * self._kernel.format.packing.codes // len(factors)
        return [of_block for of_block in factors for _ in range(repeats)]

    def _accesses(self, operand: int, offset: Value) -> list[tuple[Value, int]]:
        """The place and width of each access to a vector."""
        kernel, start = self._kernel, self._starts[operand] + offset
        size, items, count, is_dense, alignment = kernel.sides[operand]
        runs, nbytes = [start], count * items * size
        if not is_dense:
            steps = [start + self._word(f"lane.{operand}") * lane for lane in range(count)]
            runs, nbytes = [step + self._word(f"item.{operand}") * at for step in steps for at in range(items)], size
        width = min(alignment, nbytes)
        return [(run + at, width) for run in runs for at in range(0, nbytes, width)]

    def _load(self, operand: int, offset: Value) -> list[Byte]:
        return [byte for place, width in self._accesses(operand, offset) for byte in registers.load(place, width)]

    def _store(self, operand: int, offset: Value, elements: Sequence[Value]) -> None:
        data: list[Byte] = [byte for element in elements for byte in registers.split(element)]
        for at, (place, width) in enumerate(self._accesses(operand, offset)):
            registers.store(place, data[at * width : (at + 1) * width])


class _UnplacedLaunch(NamedTuple):
    """`offsets` count from each operand's address, rounded down to a vector. That of the keys is into a temporary."""

    kernel: Quantizer
    blocks: int
    words: dict[str, int]
    offsets: tuple[int, ...]


def run(
    job: Quantization, handles: Sequence[DevicePointer], device: str, allocate: Callable[[int], DevicePointer]
) -> None:
    gpu, pointers = driver.device_named(device), list(handles)
    addresses = [pointer.address for pointer in handles]
    job, transposition = _in_the_values_order(job)
    copies: list[Launch] = []
    if transposition:
        pointers.append(allocate(transposition.nest.size * transposition.source_itemsize))
        read, written = (pointers[-1].address, addresses[DATA])[:: 1 if job.encodes else -1]
        copies = make_schedule(transposition, read, written)
        addresses[DATA] = pointers[-1].address
    launches, key_bytes = plan_launches(job, tuple(address % tuning.VECTOR for address in addresses))
    if key_bytes:
        pointers.append(allocate(key_bytes))
    starts = [*(address - address % tuning.VECTOR for address in addresses), pointers[-1].address]
    own = []
    for kernel, blocks, words, offsets in launches:
        values, data, *planes, keys = (start + offset for start, offset in zip(starts, offsets))
        places = {"keys": keys} | {f"plane{at}": address for at, address in enumerate(planes, FIRST_PLANE)}
        own.append(Launch(kernel, blocks, words | places, values, data))
    with driver.in_order(gpu, pointers) as stream:
        queue_for(device, None).submit_planned(stream, [*own, *copies] if job.encodes else [*copies, *own])


@cached
def _in_the_values_order(job: Quantization) -> tuple[Quantization, Plan | None]:
    """The job to run, and a transposing copy to go with it or None.

    Threads follow the values' order. If that would scatter their accesses to the data, the job gets a temporary in that
    order, and the copy moves it to or from the data.
    """
    shape = data_shape(job.format, job.shape)
    values, data, *planes = job.strides
    dims = sorted((dim for dim, extent in enumerate(shape) if extent > 1), key=lambda dim: abs(values[dim]) or math.inf)
    if math.prod(shape) < TRANSPOSED_BYTES or abs(data[dims[0]]) < tuning.SECTOR:
        return job, None
    strides, itemsize = [0] * len(shape), job.format.data_dtype.itemsize
    size = itemsize
    for dim in dims:
        strides[dim], size = size, size * shape[dim]
    loops = (Loop(shape[dim], (*(strides[dim], data[dim])[:: 1 if job.encodes else -1], 0)) for dim in dims)
    plan = Plan(Nest(tuple(loops), (0, 0, 0)).normalised(), itemsize, itemsize, None)
    return job._replace(strides=(values, tuple(strides), *planes)), plan


@cached
def plan_launches(job: Quantization, phases: tuple[int, ...]) -> tuple[list[_UnplacedLaunch], int]:
    """For operands that begin `phases` bytes into a vector: the launches, and the bytes that they need for keys."""
    launches: list[_UnplacedLaunch] = []
    key_bytes = 0
    for nest in job.nests():
        loops = sorted(nest.merged().loops, key=lambda loop: abs(loop.strides[VALUES]) or math.inf)
        offsets = (*(phase + offset for phase, offset in zip(phases, nest.offsets)), key_bytes)
        found, needed = _fit(job, Nest(tuple(loops or [Loop(1, (0,) * len(offsets))]), offsets))
        launches, key_bytes = [*launches, *found], key_bytes + needed
    return launches, key_bytes


def _fit(job: Quantization, nest: Nest) -> tuple[list[_UnplacedLaunch], int]:
    first, size, format = nest.loops[0], job.dtype.itemsize, job.format
    width = size * format.packing.codes
    sizes = [size, format.data_dtype.itemsize, *(plane.dtype.itemsize for plane in format.planes)]
    packs = [job.within_pack(VALUES), job.within_pack(DATA), *[(1, 0)] * len(format.planes)]
    # Whether the items of one pack adjoin.
    are_whole = [items == 1 or stride == itemsize for (items, stride), itemsize in zip(packs, sizes)]
    # A vector is one load of values, or several if they are packed, so that it still has up to 8 bytes of data.
    most = max(tuning.VECTOR // max(size, 2) // format.packing.nbytes, 1)
    lanes = math.gcd(first.extent, most) if are_whole[VALUES] and first.strides[VALUES] == width else 1
    varying = not stays_in_block(first)
    loops = [loop for loop in (first.outside(lanes), *nest.loops[1:]) if loop.extent > 1]
    sides = []
    for operand, (itemsize, (items, item_stride)) in enumerate(zip(sizes, packs)):
        elements = lanes if operand < FIRST_PLANE or varying else 1
        is_dense = are_whole[operand] and (elements == 1 or first.strides[operand] == itemsize * items)
        steps = [loop.strides[operand] for loop in loops] + ([] if is_dense else [first.strides[operand], item_stride])
        alignment = math.gcd(tuning.VECTOR, itemsize * items * elements, nest.offsets[operand], *steps)
        sides.append(VectorLayout(itemsize, items, elements, is_dense, alignment))

    inner = [loop for loop in loops if job.encodes and stays_in_block(loop)]
    outer = [loop for loop in loops if not (job.encodes and stays_in_block(loop))]
    vectors, count = (math.prod(loop.extent for loop in group) for group in (inner, outer))
    team, held = _choose_team(vectors, count if varying else 1, varying, ceil_div(lanes * width, tuning.VECTOR))
    parts = min(ceil_div(vectors, team * held), MAX_PARTS)
    items = ceil_div(count, tuning.THREADS // team) * parts
    span = max(high - low for low, high in map(nest.span, range(len(sides))))
    bits = 32 if max(items, count, vectors) <= tuning.MAX_32_BIT_COUNT and span < tuning.MAX_32_BIT_SPAN // 2 else 64

    words = {"items": items, "count": count, "vectors": vectors}
    words |= {f"item.{operand}": stride for operand, (_, stride) in enumerate(packs)}
    words |= {f"lane.{operand}": stride for operand, stride in enumerate(first.strides)}
    words |= divisor_words("parts", parts, bits) | loop_words("outer", outer, bits) | loop_words("inner", inner, bits)
    stages: list[Stage] = ["dequantize"] if not job.encodes else ["measure", "encode"] if parts > 1 else ["quantize"]
    shape = lanes, varying, tuple(sides), team, held, len(outer), len(inner), bits
    kernels = [Quantizer(job.format, stage, job.dtype, *shape) for stage in stages]
    launches = [_UnplacedLaunch(kernel, min(items, tuning.MAX_BLOCKS), words, nest.offsets) for kernel in kernels]
    return launches, count * parts * kernels[0].keys * KEY_BYTES if parts > 1 else 0


def _choose_team(vectors: int, side_by_side: int, varying: bool, loads: int) -> tuple[int, int]:
    """How many threads share a block of `vectors`, and how many vectors each holds. A vector takes `loads` loads."""
    most = tuning.THREADS // min(LEAST_NEIGHBOURS, _power_of_two(side_by_side))
    least = 1 if varying else min(LEAST_NEIGHBOURS, _power_of_two(vectors))
    team = min(max(_power_of_two(ceil_div(vectors * loads, USUAL_HELD)), least), most, _power_of_two(vectors))
    held = ceil_div(vectors, team)
    return team, held if held * loads <= MAX_HELD else max(USUAL_HELD // loads, 1)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
