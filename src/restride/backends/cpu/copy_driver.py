"""The loops that a thread runs on one copy: they hand each piece of its blocks to a kernel, and then to the flush.

With an index, a block is one block of the item, for a chunk of items. An item with whole lines goes to the usual
kernels. For a smaller one the call would cost more than the copy, so `GatherDriver` moves its elements itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add
from typing import Any

from restride.backends.cpu.batch import Claim, Copy, Piece, Schedule, table_at
from restride.backends.cpu.flush import Flush, Flusher
from restride.backends.cpu.indexing import MAX_CHUNK, Index, Indexing
from restride.backends.cpu.kernels.moves import move_bytes, move_row
from restride.backends.cpu.kernels.stores import load_factors
from restride.backends.cpu.tuning import LINE
from restride.jit.casts import convert
from restride.jit.code import I64, POINTER, VOID, Code, Value, Variable, integers
from restride.jit.native import pointer
from restride.jit.structs import WORD, Table
from restride.jit.target import Target
from restride.plan.conversion import Conversion

# How many elements the gather kernel moves in one iteration, and how many lines of the next row it asks for.
_UNROLLED, _PREFETCHED = 8, 2
# A scatter asks for its lines this many items ahead. A core looks ahead for loads by itself, but hardly for stores.
_STORES_AHEAD = 32
# The gather kernel moves elements of this many bytes or more in a loop, and so one kernel serves them all.
LOOPED_BYTES = 2 * LINE


def generate_driver(code: Code, flush: Flush | None, target: Target) -> None:
    with driving(code, flush, target) as (copy, schedule, block, flusher, _):
        copy_block(copy, schedule, block_origin(schedule, block), block_origin(schedule, block + 1), flusher)


@contextmanager
def driving(code: Code, flush: Flush | None, target: Target) -> Iterator[tuple[Any, Any, Value, Flusher | None, Value]]:
    """Define `drive(copy, claim, workspace)`. It renews the claim for as long as that stays within the copy.

    The body of the `with` generates the code for one block. It gets the copy, its schedule, the block's number within
    the copy, the `Flusher` and the workspace.
    """
    with code.function("drive", VOID, POINTER, POINTER, POINTER) as (copy_address, claim, workspace):
        copy = Copy.load(copy_address)
        schedule = Schedule.load(copy.schedule)
        flusher = Flusher(flush, schedule, workspace, pointer(copy.table), target) if flush else None
        with code.forever() as done:
            held = Claim.load(claim)
            stop = held.end_block.minimum(copy.end_block)
            done.when(held.block >= stop)
            with code.loop(stop, start=held.block) as block:
                yield copy, schedule, block - copy.first_block, flusher, workspace
            Claim.place(claim, "block").store(stop)
            with code.when(stop.equals(held.end_block) & held.renew.differs(0)):
                code.call(pointer(held.renew), VOID, claim)
        if flusher:
            flusher.finish()
        if target.is_x86:
            # Streaming stores are not ordered with others, such as the one that tells a thread that this one is done.
            with code.when(schedule.streams_lines.differs(0) | int(bool(flush and flush.streaming))):
                code.call("llvm.x86.sse.sfence", VOID)


def copy_block(
    copy: Any, schedule: Any, origin: list[Value], next_origin: list[Value], flusher: Flusher | None
) -> None:
    """The last pieces prefetch the first of the block at `next_origin`."""
    code, pieces, kernel = origin[0].code, table_at(schedule.pieces, 4), pointer(schedule.kernel)
    source, destination = pointer(copy.source), pointer(copy.destination)
    with code.loop(pieces.length) as piece:
        *offsets, first_slot = pieces.row(piece)
        read, written, coefficient = (base + offset for base, offset in zip(origin, offsets))
        later = piece + schedule.lookahead
        wraps = later >= pieces.length
        later_read, later_written = (
            wraps.select(next_base, base) + offset
            for base, next_base, offset in zip(
                origin[:2], next_origin, pieces.row(wraps.select(later - pieces.length, later))
            )
        )
        ahead = schedule.ahead.equals(0).select(later_read - read, schedule.ahead)
        arguments = schedule.piece, ahead, pointer(copy.table), copy.coefficient + coefficient, later_written - written
        if flusher is None:
            code.call(kernel, VOID, source + read, destination + written, *arguments)
        else:
            flusher.prepare(destination + written, first_slot)
            code.call(kernel, VOID, source + read, flusher.scratch, *arguments)
            flusher.write(destination + written, copy.coefficient + coefficient, first_slot, later_written - written)


def block_origin(schedule: Any, block: Value) -> list[Value]:
    return box_origin(table_at(schedule.blocks, 6), block)


def box_origin(dims: Table, box: Value) -> list[Value]:
    """Each operand's offset at box number `box`.

    A row of `dims` has the number of boxes along a dim, their extent, where the last begins, and the strides.
    """
    rest = Variable(box)
    origin = [Variable(box.like(0)) for _ in range(dims.columns - 3)]
    with dims.each() as (count, extent, last_start, *strides):
        start = (rest.get() % count * extent).minimum(last_start)
        rest.set(rest.get() // count)
        for offset, stride in zip(origin, strides):
            offset.set(offset.get() + start * stride)
    return [offset.get() for offset in origin]


class _Chunk:
    """The offsets of a chunk of items, and of up to `extra` items after it."""

    def __init__(
        self, copy: Any, schedule: Any, workspace: Value, number: Value, scatters: bool, extra: Value | None = None
    ) -> None:
        self._indexing, self._scatters = Indexing.load(copy.indexing), scatters
        self._first = number * schedule.chunk
        self._offsets: Value = workspace + schedule.offsets
        self._step = Index.load(self._indexing.destination).strides.load()

        def find(first: Value, count: Value, offsets: Value) -> Value:
            return number.code.call(pointer(self._indexing.find_offsets), I64, copy.indexing, first, count, offsets)

        self.count = find(self._first, schedule.chunk, self._offsets)
        self.last = self.count - 1
        if extra is not None:
            self.last += find(self._first + schedule.chunk, extra, self._offsets + self.count * WORD)

    def offsets(self, item: Value) -> list[Value]:
        """An item's offset in the source, in the destination, and among the rows of scale and bias."""
        place, position = self._offsets + item * WORD, self._first + item
        if self._scatters:
            return [(place + column * MAX_CHUNK * WORD).load() for column in range(3)]
        return [place.load(), position * self._step, position * self._indexing.row_step]

    def guess_destination(self, item: Value) -> Value:
        """For prefetching in a scatter. Past the last item it reads other words of the workspace."""
        return (self._offsets + (item + MAX_CHUNK) * WORD).load()


@dataclass(frozen=True)
class IndexedDriver:
    """The driver that calls one of the usual kernels for each item. `scatters`: the destination has an index."""

    flush: Flush | None
    scatters: bool

    def generate(self, code: Code, target: Target) -> None:
        with driving(code, self.flush, target) as (copy, schedule, block, flusher, workspace):
            within, following = block % schedule.block_count, (block + 1) % schedule.block_count
            origin, next_origin = block_origin(schedule, within), block_origin(schedule, following)
            chunk = _Chunk(
                copy, schedule, workspace, block // schedule.block_count, self.scatters, schedule.items_ahead
            )
            ahead = following.equals(0).select(schedule.items_ahead, 0)
            with code.loop(chunk.count) as item:
                here, later = chunk.offsets(item), chunk.offsets((item + ahead).minimum(chunk.last))
                copy_block(copy, schedule, [*map(add, origin, here)], [*map(add, next_origin, later)], flusher)


@dataclass(frozen=True)
class GatherDriver:
    """Moves elements of `chunk` bytes, or if not `exact`, of under twice that. `LOOPED_BYTES` stands for all longer."""

    chunk: int
    exact: bool
    conversion: Conversion | None
    scatters: bool

    def generate(self, code: Code, target: Target) -> None:
        with driving(code, None, target) as (copy, schedule, block, _, workspace):
            chunks = (Indexing.load(copy.indexing).count + schedule.chunk - 1) // schedule.chunk
            chunk = _Chunk(copy, schedule, workspace, block % chunks, self.scatters)
            read, written, row = block_origin(schedule, block // chunks)
            piece = Piece.load(schedule.piece)
            places, whole = table_at(piece.outer, 2), chunk.count & -_UNROLLED
            origin = (pointer(copy.source) + read, pointer(copy.destination) + written, copy.coefficient + row)
            rows = table_at(piece.outer_rows, 1)

            def locate(place: Value) -> list[Value]:
                return [*map(add, origin, (*places.row(place), *rows.row(place)))]

            def move(place: list[Value], item: list[Value]) -> None:
                start, end, factor_row = map(add, place, item)
                self._move(start, end, piece.width, pointer(copy.table), factor_row, target)

            with code.when(whole > 0), code.loop(places.length) as place:
                here = locate(place)
                # The entries of a row come in no order that the hardware could follow.
                next_row = here[self.scatters] + schedule.ahead
                with code.loop(whole, step=_UNROLLED) as first:
                    for line in range(_PREFETCHED):
                        (next_row + first * schedule.pitch + line * LINE).prefetch(level=2)
                    for item in range(_UNROLLED):
                        if self.scatters:
                            (here[1] + chunk.guess_destination(first + item + _STORES_AHEAD)).prefetch(write=True)
                        move(here, chunk.offsets(first + item))
            # Few items, such as the channels of an image, would make too short an inner loop.
            with code.loop(chunk.count, start=whole) as last:
                offsets, whole_places = chunk.offsets(last), places.length & -_UNROLLED
                with code.loop(whole_places, step=_UNROLLED) as first:
                    for step in range(_UNROLLED):
                        move(locate(first + step), offsets)
                with code.loop(places.length, start=whole_places) as place:
                    move(locate(place), offsets)

    def _move(self, start: Value, end: Value, width: Value, table: Value, row: Value, target: Target) -> None:
        if self.chunk == LOOPED_BYTES:
            move_row(start, end, width)
            return
        if not self.conversion:
            move_bytes(start, end, width, self.chunk, self.exact)
            return
        factors = load_factors(table, row, self.conversion) if self.conversion.affine else None
        end.store(convert(start.load(integers(self.chunk)), self.conversion, target, factors))
