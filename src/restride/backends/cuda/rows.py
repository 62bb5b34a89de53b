"""The kernel for long rows that are contiguous on both sides but not aligned, as a crop or a join leaves them.

Each thread stores one aligned vector of the destination. It loads the two aligned vectors of the source that hold
those bytes, and shifts them into place. Only a row's two ends go element by element.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from restride.backends.cuda import registers
from restride.backends.cuda.kernel import Block, divide, divisor_words, locate, loop_words
from restride.backends.cuda.problem import Launch, Problem, alignment_of, make_launch
from restride.backends.cuda.tuning import BYTES_IN_FLIGHT, THREADS, VECTOR
from restride.jit.code import I32, Value, integers
from restride.layout.rounding import ceil_div, round_up
from restride.plan.nest import DESTINATION, SOURCE

_VECTORS_PER_THREAD = BYTES_IN_FLIGHT // VECTOR


class _Slot(NamedTuple):
    """A vector of the destination, `start` bytes into the row that begins at `origin`."""

    origin: list[Value]
    start: Value
    loaded: list[registers.Byte]
    skew: Value
    is_loaded: Value


@dataclass(frozen=True)
class RealignedRows:
    """Every row starts and ends at a multiple of `unit` bytes."""

    unit: int
    rank: int
    bits: int
    name = "restride_rows"
    table_bytes = 0

    def __str__(self) -> str:
        return f"rows: realigned in registers, 16-byte loads, 16-byte stores, {self.bits}-bit offsets"

    def generate(self, block: Block) -> None:
        count = block.word("count", integers(self.bits // 8))
        with block.each_share(count, _VECTORS_PER_THREAD) as firsts:
            # A thread past the end repeats the last slot, and so writes what is there already.
            slots = [self._load(block, (first + block.thread.resize(self.bits)).minimum(count - 1)) for first in firsts]
            for slot in slots:
                self._store(block, slot)

    def _load(self, block: Block, index: Value) -> _Slot:
        row, position = divide(block, index, "slots")
        origin = locate(block, row, "outer", self.rank)
        start = position * VECTOR - (origin[DESTINATION] + block.word("destination.phase", index.type)) % VECTOR
        skew = (origin[SOURCE] + start + block.word("source.phase", index.type)) % VECTOR
        wanted = origin[SOURCE] + start - skew
        inside = wanted.maximum(block.word("lowest", index.type)).minimum(block.word("highest", index.type))
        loaded = [byte for ahead in (0, VECTOR) for byte in registers.load(block.source + inside + ahead, VECTOR)]
        return _Slot(origin, start, loaded, skew.resize(32), inside.equals(wanted))

    def _store(self, block: Block, slot: _Slot) -> None:
        length, start = block.word("length", slot.start.type), slot.start
        source, destination = block.source + slot.origin[SOURCE], block.destination + slot.origin[DESTINATION]
        for is_whole in block.code.cases(slot.is_loaded & (start >= 0) & (start + VECTOR <= length)):
            if is_whole:
                registers.store(destination + start, self._shifted(block, slot))
                continue
            with block.code.when(start < length):
                places = [
                    (start + ahead).maximum(0).minimum(length - self.unit) for ahead in range(0, VECTOR, self.unit)
                ]
                for place, data in zip(places, [registers.load(source + place, self.unit) for place in places]):
                    registers.store(destination + place, data)

    def _shifted(self, block: Block, slot: _Slot) -> list[registers.Byte]:
        words = [byte.word for byte in slot.loaded[::4]]
        for step in (2, 1):
            moves = (slot.skew & 4 * step).differs(0)
            words = [moves.select(later, word) for word, later in zip(words, words[step:])]
        if self.unit < 4:
            selector = (slot.skew & 3) * 0x1111 + 0x3210
            words = [block.code.call("llvm.nvvm.prmt", I32, *pair, selector) for pair in itertools.pairwise(words)]
        return [byte for word in words[: VECTOR // 4] for byte in registers.split(word)]


def fit_rows(problem: Problem) -> Launch:
    """For a problem without a cast, whose first dim is contiguous on both sides and at least three vectors long."""
    (row, *outer), unit = problem.loops, problem.element.source_bytes
    length, (low, high), (source, destination, _) = row.extent * unit, problem.nest.span(SOURCE), problem.nest.offsets
    pitch = alignment_of(VECTOR, *(loop.destination for loop in outer))
    latest_start = destination % pitch + VECTOR - pitch
    slots = ceil_div(latest_start + length, VECTOR)
    count = slots * math.prod(loop.extent for loop in outer)
    bits = problem.index_bits(count)
    words = {
        "count": count,
        "length": length,
        "source.phase": source % VECTOR,
        "destination.phase": destination % VECTOR,
        # Where the first and the last pair of aligned vectors within the source's span start.
        "lowest": round_up(low, VECTOR) - source,
        "highest": (high + unit) // VECTOR * VECTOR - 2 * VECTOR - source,
    }
    words |= divisor_words("slots", slots, bits) | loop_words("outer", outer, bits)
    return make_launch(
        RealignedRows(unit, len(outer), bits), problem, ceil_div(count, THREADS * _VECTORS_PER_THREAD), words
    )
