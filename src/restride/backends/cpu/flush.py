"""Writing a piece from scratch to the destination, one contiguous run after another.

It casts and streams for the kernels and the strides that cannot do so from registers. A streamed line must be written
whole: mixing ordinary and streaming stores on one line costs 3 to 13 times. So the part of a line that a run leaves
over waits in a carry slot, tagged with the address at which it ends, until the piece that continues the run completes
it. A piece that overlaps its neighbour resumes at that line too.
"""

from dataclasses import dataclass
from typing import Any

from restride.backends.cpu.batch import table_at
from restride.backends.cpu.tuning import LINE, PADDING
from restride.backends.cpu.vectors import first_bytes, masked_store
from restride.jit.casts import convert
from restride.jit.code import POINTER, Type, Value, Variable, integers
from restride.jit.structs import WORD, Table
from restride.jit.target import Target
from restride.plan.conversion import Conversion

_LINE_BYTES = integers(1, LINE)
_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Flush:
    """`scatter`: a run's elements are not adjacent in the destination. `varying`: scale and bias change along a run."""

    conversion: Conversion | None
    streaming: bool
    scatter: bool
    varying: bool

    def __str__(self) -> str:
        return "streaming stores" if self.streaming else "one store per element" if self.scatter else "aligned stores"


class Flusher:
    """Generates the flush. It counts in elements of the conversion, or in bytes if there is none."""

    def __init__(self, flush: Flush, schedule: Any, workspace: Value, coefficients: Value, target: Target) -> None:
        self._flush, self._schedule, self._target, self._code = flush, schedule, target, workspace.code
        conversion = flush.conversion
        self._read_size = conversion.source.itemsize if conversion else 1
        self._written_size = conversion.destination.itemsize if conversion else 1
        self._lanes = LINE // self._written_size
        self.scratch = workspace + PADDING
        self._carry: Value = workspace + schedule.carry
        self._tags: Value = workspace + schedule.tags
        self._coefficients = coefficients
        self._expanded = workspace + schedule.scales, workspace + schedule.biases
        self._expanded_for = Variable(self._code.word(-1))
        if flush.varying:
            self._takes_rows_in_turn = self._is_consecutive(table_at(schedule.pattern, 1))
        with self._code.loop(schedule.slots) as slot:
            (self._tags + slot * WORD).store(self._code.word(0))

    def prepare(self, destination: Value, first_slot: Value) -> None:
        """Prefetch the lines that will get ordinary stores: a miss on one would hold up all streaming behind it."""
        if not self._flush.streaming:
            return
        runs = table_at(self._schedule.runs, 2)
        with self._code.loop(runs.length) as run:
            start, end_of_carry = destination + runs.row(run)[0], self._tag(first_slot + run).load(POINTER)
            with self._code.when(~self._continues(end_of_carry.address() - start.address())):
                start.prefetch(write=True)
                with self._code.when(end_of_carry.differs(0)):
                    end_of_carry.prefetch(write=True)

    def write(self, destination: Value, coefficient: Value, first_slot: Value, ahead: Value) -> None:
        runs = table_at(self._schedule.runs, 2)
        with self._code.loop(runs.length) as run:
            destination_offset, coefficient_offset = runs.row(run)
            start = destination + destination_offset
            self._begin_run(self.scratch + run * self._schedule.pitch, coefficient + coefficient_offset)
            if self._flush.scatter:
                self._scatter(start)
            elif self._flush.streaming and self._written_size == 1:
                self._stream(start, first_slot + run)
            elif self._flush.streaming:
                # Lines of a misaligned array do not begin at an element.
                for aligned in self._code.cases((start.address() % self._written_size).equals(0)):
                    self._stream(start, first_slot + run) if aligned else self._store(start, ahead)
            else:
                self._store(start, ahead)

    def finish(self) -> None:
        if self._flush.streaming:
            with self._code.loop(self._schedule.slots) as slot:
                self._evict(slot)

    def _is_consecutive(self, pattern: Table) -> Value:
        """Whether a run takes consecutive rows of the table of scale and bias, and at least a vector of them."""
        is_so = Variable(pattern.length >= _ROWS_AT_ONCE)
        with self._code.loop(pattern.length) as element:
            is_so.set(is_so.get() & pattern.row(element)[0].equals(element))
        return is_so.get()

    def _begin_run(self, run: Value, coefficient: Value) -> None:
        self._run = run
        conversion = self._flush.conversion
        if not (conversion and conversion.affine):
            return
        size = conversion.working_dtype.itemsize
        self._working = Type("double" if size == 8 else "float")

        def scale_and_bias(index: Value) -> list[Value]:
            return [(self._coefficients + (index * 2 + which) * size).load(self._working) for which in range(2)]

        if not self._flush.varying:
            self._uniform = [number.splat(self._lanes) for number in scale_and_bias(coefficient)]
            return
        with self._code.when(coefficient.differs(self._expanded_for.get())):
            self._expanded_for.set(coefficient)
            pattern = table_at(self._schedule.pattern, 1)
            for in_turn in self._code.cases(self._takes_rows_in_turn):
                if in_turn:
                    with self._code.overlapping_loop(pattern.length, _ROWS_AT_ONCE) as element:
                        place = self._coefficients + (coefficient + element) * (2 * size)
                        rows = place.load(Type(self._working.element, 2 * _ROWS_AT_ONCE))
                        for which, table in enumerate(self._expanded):
                            (table + element * size).store(rows.shuffle(range(which, 2 * _ROWS_AT_ONCE, 2)))
                    continue
                with self._code.loop(pattern.length) as element:
                    for table, number in zip(self._expanded, scale_and_bias(coefficient + pattern.row(element)[0])):
                        (table + element * size).store(number)

    def _line(self, element: Value) -> Value:
        """A line of results, from `element` of the run onwards."""
        bits = (self._run + element * self._read_size).load(integers(self._read_size, self._lanes))
        conversion = self._flush.conversion
        if conversion is None:
            return bits
        if not conversion.affine:
            return convert(bits, conversion, self._target).as_units(1)
        if self._flush.varying:
            type = Type(self._working.element, self._lanes)
            scale, bias = ((table + element * self._working.nbytes).load(type) for table in self._expanded)
        else:
            scale, bias = self._uniform
        return convert(bits, conversion, self._target, (scale, bias)).as_units(1)

    def _store(self, start: Value, ahead: Value) -> None:
        code, length, size = self._code, self._schedule.run_length, self._written_size
        first = self._line(code.word(0))
        for long in code.cases(length >= self._lanes):
            if not long:
                self._store_part(start, first, code.word(0), length * size)
                continue
            (start + ahead).prefetch(write=True)
            start.store(first)
            last = length - self._lanes
            with code.loop(length, start=-(start.address() % LINE // size) + self._lanes, step=self._lanes) as element:
                (start + ahead + element * size).prefetch(write=True)
                element = element.minimum(last)
                (start + element * size).store(self._line(element))

    def _stream(self, start: Value, slot: Value) -> None:
        code, length, size = self._code, self._schedule.run_length, self._written_size
        skew = start.address() % LINE
        before = skew // size
        head, carry = self._line(-before), self._carry + slot * LINE
        overlap = self._tag(slot).load() - start.address()
        resume = Variable(-before + self._lanes)
        for continues in code.cases(self._continues(overlap)):
            if continues:
                for adjoins in code.cases(skew + overlap < LINE):
                    if adjoins:
                        (start - skew).stream(first_bytes(skew, LINE).select(carry.load(_LINE_BYTES, LINE), head))
                    else:
                        resume.set((skew + overlap) // LINE * self._lanes - before)
                continue
            self._evict(slot)
            for whole in code.cases(skew.equals(0)):
                start.stream(head) if whole else self._store_part(start - skew, head, skew, code.word(LINE))
        end = start + length * size
        tail = length - end.address() % LINE // size
        with code.loop(tail, start=resume.get(), step=self._lanes) as element:
            (start + element * size).stream(self._line(element))
        carry.store(self._line(tail), LINE)
        self._tag(slot).store(end)

    def _scatter(self, start: Value) -> None:
        code, length, size = self._code, self._schedule.run_length, self._written_size
        results = code.buffer(LINE)
        with code.loop(length, step=self._lanes) as first:
            results.store(self._line(first), LINE)
            with code.loop((length - first).minimum(self._lanes)) as lane:
                (start + (first + lane) * self._schedule.run_step).store((results + lane * size).load(integers(size)))

    def _continues(self, overlap: Value) -> Value:
        """Whether a run that begins `overlap` bytes before the end of its slot's carry takes that carry on."""
        length: Value = self._schedule.run_length
        return (overlap >= 0) & (overlap < length * self._written_size)

    def _tag(self, slot: Value) -> Value:
        return self._tags + slot * WORD

    def _evict(self, slot: Value) -> None:
        end = self._tag(slot).load(POINTER)
        count = end.address() % LINE
        with self._code.when(count.differs(0)):
            self._store_part(end - count, (self._carry + slot * LINE).load(_LINE_BYTES), self._code.word(0), count)

    def _store_part(self, line: Value, vector: Value, start: Value, stop: Value) -> None:
        if self._target.has_byte_masks:
            masked_store(line, vector, first_bytes(stop, LINE) & ~first_bytes(start, LINE))
            return
        spilled = self._code.buffer(LINE)
        spilled.store(vector, LINE)
        self._code.call("memcpy", POINTER, line + start, spilled + start, stop - start)
