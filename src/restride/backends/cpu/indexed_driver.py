"""The drivers of copies through an index. A block that a thread claims is one block of the item, for a chunk of items.

An item with whole lines goes to the usual kernels. A smaller one would cost more to call for than to copy, so there
the loop over the chunk is innermost: that is the gather kernel, which is its own driver.
"""

from dataclasses import dataclass
from operator import add
from typing import Any

from restride.backends.cpu.driver import block_origin, copy_block, driving
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.indexing import MAX_CHUNK, Index, Indexing
from restride.backends.cpu.kernels.moves import move_bytes
from restride.backends.cpu.kernels.stores import load_factors
from restride.backends.cpu.records import Piece, table_at
from restride.backends.cpu.tuning import LINE
from restride.jit.casts import convert
from restride.jit.code import I64, Code, Value, integers
from restride.jit.native import pointer
from restride.jit.structs import WORD
from restride.jit.target import Target
from restride.plan.conversion import Conversion

# How many elements the gather kernel moves in one iteration, and how many lines of the next row it asks for.
_UNROLLED, _PREFETCHED = 8, 2


class _Chunk:
    """The offsets of a chunk of items, and of up to `extra` items after it."""

    def __init__(
        self, copy: Any, schedule: Any, workspace: Value, number: Value, scatters: bool, extra: Value | None = None
    ) -> None:
        self._indexing, self._scatters = Indexing.load(copy.indexing), scatters
        self._first, self._offsets = number * schedule.chunk, workspace + schedule.offsets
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


@dataclass(frozen=True)
class Items:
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
class Gather:
    """Moves elements of `chunk` bytes, or if not `exact`, of any width between that and twice that."""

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
        if not self.conversion:
            move_bytes(start, end, width, self.chunk, self.exact)
            return
        factors = load_factors(table, row, self.conversion) if self.conversion.affine else None
        end.store(convert(start.load(integers(self.chunk)), self.conversion, target, factors))
