"""The kernel for many copies at once. Each block finds its copy in a table among the parameters.

The table starts with an entry for each copy: its two pointers, its first block, and where its form is. A form holds
the copy's loops and says which mover to use. Copies that differ only in their pointers share one.

Threads follow the destination, and use no shared memory. So a transposition reads scattered elements, which is why a
large one keeps a launch of its own.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from restride.backends.cuda import registers, tuning
from restride.backends.cuda.kernel import GLOBAL, Block, divide_by
from restride.backends.cuda.problem import ElementKind, Problem, alignment_of
from restride.jit.code import BIT, I32, I64, Type, Value, Variable
from restride.jit.structs import Int32, Struct
from restride.plan.nest import DESTINATION, ONCE, SOURCE, Loop, Nest
from restride.plan.plan import Plan

PATTERN_BYTES = 8
_MOVES_PER_THREAD = tuning.BYTES_IN_FLIGHT // tuning.VECTOR
MOVES_PER_BLOCK = _MOVES_PER_THREAD * tuning.THREADS


class BatchEntry(Struct):
    source: int
    destination: int
    first_block: Int32
    # The offset in the table of the form: a `FormHead`, and then a `FormLoop` for each loop.
    form: Int32


class FormHead(Struct):
    moves: Int32
    # The low 16 bits are the mover's position in `BatchKernel.movers`, and the high 16 the size of the `FormLoop`s in
    # bytes.
    mover_and_length: Int32


class FormLoop(Struct):
    source: int
    destination: int
    extent: Int32
    multiplier: Int32


class Mover(NamedTuple):
    """Code that moves `lanes` adjoining elements: in one access on each side if `is_aligned`, or else byte by byte."""

    element: ElementKind
    lanes: int = 1
    is_aligned: bool = True
    # Whether the entry holds, in place of a source pointer, `PATTERN_BYTES` of data to write again and again.
    fills: bool = False

    def load(self, pointer: Value) -> list[registers.Byte]:
        nbytes = self.lanes * self.element.source_bytes
        if self.fills:
            return (2 * registers.split(pointer.address()))[:nbytes]
        width = nbytes if self.is_aligned else 1
        return [byte for start in range(0, nbytes, width) for byte in registers.load(pointer + start, width)]

    def store(self, block: Block, pointer: Value, loaded: Sequence[registers.Byte]) -> None:
        size, _, conversion = self.element
        elements = (loaded[start : start + size] for start in range(0, len(loaded), size))
        data = [byte for element in elements for byte in registers.cast(block, element, conversion, None)]
        width = len(data) if self.is_aligned else 1
        for start in range(0, len(data), width):
            registers.store(pointer + start, data[start : start + width])


PLAIN_MOVERS = [
    Mover(ElementKind(1 << power, 1 << power, None), fills=fills)
    for power in range(tuning.VECTOR.bit_length())
    for fills in (False, True)
]
MOVERS_PER_CAST = 3


class Member(NamedTuple):
    """A copy as a batch takes it."""

    mover: Mover
    nest: Nest


@dataclass(frozen=True)
class BatchKernel:
    """No size, stride or alignment changes the kernel: only the casts that its copies need."""

    casts: tuple[ElementKind, ...]
    name = "restride_batch"
    table_bytes = tuning.BATCH_TABLE_BYTES

    @property
    def movers(self) -> list[Mover]:
        return [*PLAIN_MOVERS, *(mover for cast in self.casts for mover in _casting_movers(cast))]

    def generate(self, block: Block) -> None:
        source, destination, first_block, form = _read(block, _find_entry(block), GLOBAL, GLOBAL, I32, I32)
        moves, chosen, loop_bytes = (field.resize(32) for field in _read(block, form, I32, Type("i16"), Type("i16")))
        first = (block.index - first_block) * MOVES_PER_BLOCK + block.thread
        indices = [first + ahead for ahead in range(0, MOVES_PER_BLOCK, tuning.THREADS)]
        # A thread past the end loads the last elements again: without branches, all of its loads are in flight at once.
        places = _locate(block, [index.minimum(moves - 1) for index in indices], form + FormHead.NBYTES, loop_bytes)
        for position, mover in enumerate(self.movers):
            with block.code.when(chosen.equals(position)):
                loaded = [mover.load(source + offsets[SOURCE]) for offsets in places]
                for index, offsets, data in zip(indices, places, loaded):
                    with block.code.when(index < moves):
                        mover.store(block, destination + offsets[DESTINATION], data)


def as_member(problem: Problem) -> Member | None:
    """None if the copy is better off with launches of its own."""
    problem = problem.in_units(tuning.VECTOR)
    nest, element = problem
    mover = Mover(element)
    if element.conversion:
        mover = next(mover for mover in _casting_movers(element) if _suits(mover, problem))
    if mover.lanes > 1:
        nest = nest.replace(0, [nest.loops[0].outside(mover.lanes)])
    width = mover.lanes * max(element.source_bytes, element.destination_bytes)
    if nest.size > tuning.MAX_32_BIT_COUNT or (width < tuning.VECTOR and nest.size * width >= tuning.OWN_LAUNCH_BYTES):
        return None
    return Member(mover, nest)


def position_of(mover: Mover) -> int:
    """The mover's position among `PLAIN_MOVERS`, or if it casts, among the movers of that cast."""
    return (_casting_movers(mover.element) if mover.element.conversion else PLAIN_MOVERS).index(mover)


def _casting_movers(element: ElementKind) -> list[Mover]:
    """From the fastest to the one that suits every copy."""
    lanes = tuning.VECTOR // max(element.source_bytes, element.destination_bytes)
    return [Mover(element, lanes), Mover(element), Mover(element, is_aligned=False)]


def _suits(mover: Mover, problem: Problem) -> bool:
    sizes, nest = mover.element[:2], problem.nest
    if mover.lanes > 1:
        row = nest.loops[0] if nest.loops else ONCE
        if (row.source, row.destination) != sizes or row.extent % mover.lanes:
            return False
        problem = problem._replace(nest=nest.replace(0, []))
    return not mover.is_aligned or all(
        problem.alignment(side) >= mover.lanes * sizes[side] for side in (SOURCE, DESTINATION)
    )


def _read(block: Block, offset: Value, *types: Type) -> list[Value]:
    """The fields of a record in the table."""
    fields = []
    for type in types:
        nbytes = 8 if type.is_pointer else type.nbytes
        fields.append((block.table + offset).load(type, nbytes))
        offset += nbytes
    return fields


def _find_entry(block: Block) -> Value:
    """The offset of the last entry that starts at or before this block, by bisection."""
    last, found = block.word("entries", I32) - 1, block.index.like(0)
    for power in reversed(range((tuning.BATCH_TABLE_BYTES // BatchEntry.NBYTES).bit_length())):
        tried = (found + (1 << power)).minimum(last)
        (first_block,) = _read(block, tried * BatchEntry.NBYTES + BatchEntry.FIELDS["first_block"].offset, I32)
        found = (first_block <= block.index).select(tried, found)
    return found * BatchEntry.NBYTES


def _locate(block: Block, indices: Sequence[Value], start: Value, nbytes: Value) -> list[list[Value]]:
    """The source's and the destination's offset at each flat index into the `nbytes` of loops from `start` on."""
    rests = [Variable(index) for index in indices]
    places = [[Variable(block.code.word(0)) for _ in (SOURCE, DESTINATION)] for _ in indices]
    with block.code.loop(start + nbytes, start=start, step=FormLoop.NBYTES) as offset:
        *strides, extent, multiplier = _read(block, offset, I64, I64, I32, I32)
        # The divisor's shift is computed here and not stored, which leaves room in the table for more copies.
        shift = extent.like(32) - (extent - 1).intrinsic("ctlz", block.code.constant(BIT, 0))
        for rest, place in zip(rests, places):
            quotient, steps = divide_by(rest.get(), extent, multiplier, shift)
            rest.set(quotient)
            for total, stride in zip(place, strides):
                total.set(total.get() + steps.resize(64) * stride)
    return [[total.get() for total in place] for place in places]


def fill_members(plan: Plan) -> Iterator[Member]:
    """The members that fill with a constant, whose bytes take the place of the source's pointer.

    The source offset of each is where in the constant its pattern begins.
    """
    # As a copy of the destination onto itself, the fill merges and widens as far as the destination allows.
    loops = tuple(Loop(loop.extent, (loop.destination, loop.destination, 0)) for loop in plan.loops)
    start, size = plan.nest.offsets[DESTINATION], plan.destination_itemsize
    for part in _at_vectors(Problem(Nest(loops, (start, start, 0)).merged(), ElementKind(size, size, None))):
        yield from _in_pieces(part)


def _at_vectors(problem: Problem) -> list[Problem]:
    """Cut long rows into their whole aligned vectors and their two ends. Other fills stay as they are."""
    (row, *outer), size = problem.loops or (ONCE,), problem.element.destination_bytes
    start = problem.nest.offsets[DESTINATION]
    is_regular = alignment_of(tuning.VECTOR, start) % size == 0 and all(
        loop.destination % tuning.VECTOR == 0 for loop in outer
    )
    if not is_regular or row.destination != size or row.extent * size < tuning.LONG_FILL_BYTES:
        return [problem]
    cuts = (
        0,
        -start % tuning.VECTOR // size,
        row.extent - (start + row.extent * size) % tuning.VECTOR // size,
        row.extent,
    )
    return [problem.part(0, first, end) for first, end in itertools.pairwise(cuts) if first < end]


def _in_pieces(problem: Problem) -> Iterator[Member]:
    """One member, unless the element is longer than a pattern or is misaligned: then one for each piece of it."""
    start, size = problem.nest.offsets[DESTINATION], problem.element.destination_bytes
    wide = problem.in_units(tuning.VECTOR)
    piece = min(wide.element.destination_bytes, PATTERN_BYTES)
    if piece % size == 0:
        yield from _members(wide.nest, wide.element.destination_bytes, 0)
        return
    piece = alignment_of(PATTERN_BYTES, size, problem.alignment(DESTINATION))
    for at in range(0, size, piece):
        yield from _members(problem.nest._replace(offsets=(0, start + at, 0)), piece, at)


def _members(nest: Nest, unit: int, at: int) -> Iterator[Member]:
    if nest.size > tuning.MAX_32_BIT_COUNT:
        extent = nest.loops[-1].extent
        for half in (range(extent // 2), range(extent // 2, extent)):
            yield from _members(nest.part(len(nest.loops) - 1, half), unit, at)
        return
    loops = tuple(Loop(loop.extent, (0, loop.destination, 0)) for loop in nest.loops)
    yield Member(Mover(ElementKind(unit, unit, None), fills=True), Nest(loops, (at, nest.offsets[DESTINATION], 0)))
