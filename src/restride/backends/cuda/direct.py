"""The kernel without shared memory: each thread loads a small box of elements, rearranges it and stores it.

Neighbouring threads take boxes that are neighbours in the destination. A box is grown until both of its sides are
whole aligned vectors: 16 bytes of a row, or 16 RGB pixels that become three vectors in three planes. Where alignment
does not allow that, a side takes narrower accesses, down to single bytes.

Where a box has several vectors in a row, one access by a warp would touch only part of each line. The L1 cache makes up
for that in loads. Stores go through shared memory instead, so that a warp writes adjoining vectors.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from restride.backends.cuda import registers, tuning
from restride.backends.cuda.kernel import Block, locate, loop_words
from restride.backends.cuda.problem import ElementKind, Launch, Problem, alignment_of, make_launch
from restride.backends.cuda.registers import Byte
from restride.jit.code import I32, Value, integers
from restride.layout.rounding import ceil_div
from restride.plan.nest import COEFFICIENT, DESTINATION, ONCE, SOURCE, Loop

# Elements further apart than this share no access, so there is no point in a box of them.
_MAX_STATIC_STRIDE = 64

_Coordinates = tuple[int, ...]
# Where an element of a box lies: its coordinates along the dims whose strides come at run time, and the offset that the
# other dims add. Elements with the same such coordinates are a "run".
_Place = tuple[_Coordinates, int]


@dataclass(frozen=True)
class Direct:
    """In `box`, a stride of None is passed at run time, and is a multiple of `load_bytes` or `store_bytes`."""

    element: ElementKind
    box: tuple[Loop, ...]
    load_bytes: int
    store_bytes: int
    rank: int
    bits: int

    @property
    def name(self) -> str:
        in_order = len(self.box) <= 1 and all(dim.source == self.element.source_bytes for dim in self.box)
        return "restride_direct" if in_order else "restride_shuffle"

    @property
    def table_bytes(self) -> int:
        return self.element.table_bytes

    @property
    def boxes_per_thread(self) -> int:
        nbytes = math.prod(dim.extent for dim in self.box) * max(self.element[:2])
        return max(1, min(tuning.BYTES_IN_FLIGHT // nbytes, tuning.MAX_BOXES_PER_THREAD))

    def __str__(self) -> str:
        return (
            f"{self.name.removeprefix('restride_')}: {' x '.join(str(dim.extent) for dim in self.box) or 1} of "
            f"{self.element.source_bytes} bytes to a box, {self._widest(SOURCE)}-byte loads, "
            f"{self._widest(DESTINATION)}-byte stores, {self.bits}-bit offsets"
        )

    def generate(self, block: Block) -> None:
        count = block.word("count", integers(self.bits // 8))
        with block.each_share(count, self.boxes_per_thread) as firsts:
            indices = [first + block.thread.resize(self.bits) for first in firsts]
            # A thread past the end loads the last box again: without branches, all of its loads are in flight at once.
            origins = [locate(block, index.minimum(count - 1), "outer", self.rank) for index in indices]
            boxes = [self.load(block, origin[SOURCE]) for origin in origins]
            for first, origin, box in zip(firsts, origins, boxes):
                self.store(block, origin[DESTINATION], self.cast(block, origin[COEFFICIENT], box), count - first)

    def load(self, block: Block, origin: Value) -> dict[_Coordinates, Sequence[Byte]]:
        loaded: dict[_Place, Byte] = {}
        for run, spans in self._accesses(SOURCE).items():
            start = block.source + self._offset(block, SOURCE, origin, run)
            for span in spans:
                loaded.update(zip(((run, offset) for offset in span), registers.load(start + span.start, len(span))))
        return {
            coordinates: [loaded[run, offset + byte] for byte in range(self.element.source_bytes)]
            for coordinates, (run, offset) in self._places(SOURCE).items()
        }

    def cast(
        self, block: Block, origin: Value, box: dict[_Coordinates, Sequence[Byte]]
    ) -> dict[_Coordinates, Sequence[Byte]]:
        places, rows = self._places(COEFFICIENT), {}
        if self.table_bytes:
            first = origin + block.word("row", origin.type)
            rows = {place: self._offset(block, COEFFICIENT, first, place[0]) for place in sorted({*places.values()})}
        return {
            coordinates: registers.cast(block, element, self.element.conversion, rows.get(places[coordinates]))
            for coordinates, element in box.items()
        }

    def store(
        self,
        block: Block,
        origin: Value,
        box: dict[_Coordinates, Sequence[Byte]],
        left: Value,
        is_copied: Value | None = None,
    ) -> None:
        """Every thread takes part, but only the block's first `left` write their box, and only if it `is_copied`."""
        is_live = block.thread.resize(self.bits) < left
        data = {
            (run, offset + position): byte
            for coordinates, (run, offset) in self._places(DESTINATION).items()
            for position, byte in enumerate(box[coordinates])
        }
        for run, spans in self._accesses(DESTINATION).items():
            start = self._offset(block, DESTINATION, origin, run)
            pieces = [[data[run, offset] for offset in span] for span in spans]
            if len(spans) > 1 and [(span.start, len(span)) for span in spans] == _in_a_row(len(spans)):
                _store_coalesced(block, start, pieces, left, is_copied)
                continue
            with block.code.when(is_live if is_copied is None else is_live & is_copied):
                for span, piece in zip(spans, pieces):
                    registers.store(block.destination + start + span.start, piece)

    def clear(self, block: Block, origin: Value) -> None:
        """Write zeros where `store` would write this thread's box."""
        zeros = registers.split(block.code.constant(I32, 0)) * (tuning.VECTOR // 4)
        for run, spans in self._accesses(DESTINATION).items():
            start = block.destination + self._offset(block, DESTINATION, origin, run)
            for span in spans:
                registers.store(start + span.start, zeros[: len(span)])

    def _offset(self, block: Block, operand: int, origin: Value, run: _Coordinates) -> Value:
        for position, coordinate in enumerate(run):
            if coordinate:
                origin += block.word(f"box{position}.{operand}", origin.type) * coordinate
        return origin

    def _places(self, operand: int) -> dict[_Coordinates, _Place]:
        """The place of each element of a box, by its coordinates. Offsets count from the lowest address."""
        strides = [dim.strides[operand] for dim in self.box]
        lowest = _lowest(self.box, operand)
        return {
            coordinates: (
                tuple(index if stride is None else 0 for index, stride in zip(coordinates, strides)),
                sum(index * (stride or 0) for index, stride in zip(coordinates, strides)) - lowest,
            )
            for coordinates in itertools.product(*(range(dim.extent) for dim in self.box))
        }

    def _accesses(self, operand: int) -> dict[_Coordinates, list[range]]:
        """A load may take in the gaps between a box's elements, but nothing beyond them. A store may not."""
        reads = operand == SOURCE
        nbytes = self.element.source_bytes if reads else self.element.destination_bytes
        needed: dict[_Coordinates, set[int]] = {}
        for run, offset in self._places(operand).values():
            needed.setdefault(run, set()).update(range(offset, offset + nbytes))
        width = self.load_bytes if reads else self.store_bytes
        return {
            run: list(registers.accesses(offsets, width, range(max(offsets) + 1) if reads else offsets))
            for run, offsets in needed.items()
        }

    def _widest(self, operand: int) -> int:
        return max(len(span) for spans in self._accesses(operand).values() for span in spans)


def _in_a_row(vectors: int) -> list[tuple[int, int]]:
    return [(position * tuning.VECTOR, tuning.VECTOR) for position in range(vectors)]


def _store_coalesced(
    block: Block, start: Value, vectors: Sequence[Sequence[Byte]], left: Value, is_copied: Value | None
) -> None:
    """Store each thread's row of `vectors` at its offset `start`, with consecutive threads taking consecutive ones."""
    count, team, nbytes = len(vectors), tuning.LINE // tuning.VECTOR, start.type.nbytes
    slots, starts = (
        block.shared("slots", tuning.THREADS * count * tuning.VECTOR),
        block.shared("starts", tuning.THREADS * nbytes),
    )

    def slot(position: Value) -> Value:
        # Rotating each line of slots keeps threads that write an even number of slots apart in different banks.
        turned = (position + position // math.lcm(count, team)) % team if count % 2 == 0 else position % team
        return slots + (position - position % team + turned) * tuning.VECTOR

    # Marks a box that is not copied. No real offset is as low as this.
    nowhere = -(1 << 8 * nbytes - 1)
    (starts + block.thread * nbytes).store(start if is_copied is None else is_copied.select(start, nowhere), nbytes)
    for position, vector in enumerate(vectors):
        registers.store(slot(block.thread * count + position), vector)
    block.barrier()
    for ahead in range(0, count * tuning.THREADS, tuning.THREADS):
        taken = block.thread + ahead
        owner = taken // count
        with block.code.when(owner.resize(8 * nbytes) < left):
            offset = (starts + owner * nbytes).load(start.type, nbytes)
            with nullcontext() if is_copied is None else block.code.when(offset.differs(nowhere)):
                place = block.destination + offset
                registers.store(place + taken % count * tuning.VECTOR, registers.load(slot(taken), tuning.VECTOR))
    block.barrier()


class Boxes(NamedTuple):
    """The part `body` of a copy, cut into boxes. `inner` are the loops within a box, and `outer` those between.

    `source` and `destination` are the lowest addresses of the first box.
    """

    kernel: Direct
    body: Problem
    outer: list[Loop]
    inner: list[Loop]
    source: int
    destination: int

    def launch(self) -> Launch:
        launch = direct_launch(self.kernel, self.body, self.outer, self.inner)
        return launch._replace(source=self.source, destination=self.destination)


def fit_boxes(
    problem: Problem, whole: Sequence[int], most_loaded: int = tuning.VECTOR, most_stored: int = tuning.VECTOR
) -> tuple[Boxes, list[Problem]]:
    """The boxes with the widest accesses that hold the dims `whole` entirely, and the leftover ends of the copy."""
    for load_bytes, store_bytes in _widths(problem.element):
        if load_bytes > most_loaded or store_bytes > most_stored:
            continue
        sizes = [loop.extent if dim in whole else 1 for dim, loop in enumerate(problem.loops)]
        if not (_grow(sizes, problem, DESTINATION, store_bytes) and _grow(sizes, problem, SOURCE, load_bytes)):
            continue
        if math.prod(sizes) > tuning.MAX_BOX_ELEMENTS:
            continue
        sizes = list(map(operator.index, sizes))
        box = tuple(
            Loop(size, (_static(loop.source, load_bytes), _static(loop.destination, store_bytes), _row_step(loop)))
            for size, loop in zip(sizes, problem.loops)
            if size > 1
        )
        source, destination = (problem.nest.offsets[side] + _lowest(box, side) for side in (SOURCE, DESTINATION))
        if source % load_bytes == 0 == destination % store_bytes and _fits(sizes, problem, load_bytes, store_bytes):
            break
    else:
        raise AssertionError("single bytes suit every copy")

    body, ends = problem, []
    for dim, (size, loop) in reversed(list(enumerate(zip(sizes, problem.loops)))):
        if left := loop.extent % size:
            ends.append(body.part(dim, loop.extent - left, loop.extent))
            body = body.part(dim, 0, loop.extent - left)
    outer = [loop.outside(size) for size, loop in zip(sizes, problem.loops) if loop.extent > size]
    bits = problem.index_bits(math.prod(loop.extent for loop in outer))
    kernel = Direct(problem.element, box, load_bytes, store_bytes, len(outer), bits)
    inner = [loop for size, loop in zip(sizes, problem.loops) if size > 1]
    return Boxes(kernel, body, outer, inner, source, destination), ends


def direct_launch(kernel: Direct, problem: Problem, outer: Sequence[Loop], inner: Sequence[Loop] = ()) -> Launch:
    count = math.prod(loop.extent for loop in outer)
    padded = [*outer, *[ONCE] * (kernel.rank - len(outer))]
    words = {"count": count, **loop_words("outer", padded, kernel.bits)}
    words |= {
        f"box{at}.{operand}": stride for at, loop in enumerate(inner) for operand, stride in enumerate(loop.strides)
    }
    return make_launch(kernel, problem, ceil_div(count, tuning.THREADS * kernel.boxes_per_thread), words)


def _widths(element: ElementKind) -> Iterator[tuple[int, int]]:
    """Pairs of a load's and a store's width, cheapest first. A narrow store costs more than a narrow load."""
    loads = [1 << power for power in range(element.widest_load.bit_length())]
    stores = [1 << power for power in range(tuning.VECTOR.bit_length())]
    yield from sorted(
        itertools.product(loads, stores),
        key=lambda widths: element.source_bytes / widths[0] + 1.5 * element.destination_bytes / widths[1],
    )


def _grow(sizes: list[int], problem: Problem, operand: int, width: int) -> bool:
    """Enlarge the box until every step from one box to another is a multiple of `width` for `operand`, if it can be."""
    strides = [abs(loop.strides[operand]) for loop in problem.loops]
    is_split = False
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(strides) if stride % width):
        if is_split or stride > _MAX_STATIC_STRIDE:
            return False
        extent, needed = problem.loops[dim].extent, width // alignment_of(width, stride)
        if sizes[dim] == extent:
            continue
        if extent % needed == 0 or extent >= tuning.LEAST_BOXES_BEFORE_TAIL * needed:
            sizes[dim] = max(sizes[dim], needed)
        else:
            sizes[dim] = extent
        is_split = sizes[dim] < extent
    return True


def _fits(sizes: Sequence[int], problem: Problem, load_bytes: int, store_bytes: int) -> bool:
    count, (source_bytes, destination_bytes, _) = math.prod(sizes), problem.element
    run = math.prod(size for size, loop in zip(sizes, problem.loops) if loop.destination % store_bytes)
    return (
        run * destination_bytes <= tuning.MAX_RUN_BYTES
        and count * max(source_bytes, destination_bytes) <= tuning.MAX_BOX_BYTES
        and count * max(source_bytes / load_bytes, destination_bytes / store_bytes) <= tuning.MAX_BOX_ACCESSES
    )


def _static(stride: int, width: int) -> int | None:
    """The stride to build into the kernel, or None if it keeps accesses of `width` aligned and can be a parameter."""
    return operator.index(stride) if stride % width or stride == 0 else None


def _row_step(loop: Loop) -> int | None:
    return None if loop.coefficient else 0


def _lowest(box: Sequence[Loop], operand: int) -> int:
    return sum(min(0, (dim.extent - 1) * (dim.strides[operand] or 0)) for dim in box)
