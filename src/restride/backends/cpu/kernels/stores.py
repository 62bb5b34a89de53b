"""How a kernel that writes straight to the destination stores what it has in registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from restride.backends.cpu.batch import table_at
from restride.backends.cpu.tuning import LINE, WRITE_AHEAD
from restride.backends.cpu.vectors import byte_range, store_bytes
from restride.jit.casts import convert
from restride.jit.code import Type, Value
from restride.jit.target import Target
from restride.plan.conversion import Conversion

Factors = tuple[Value, Value] | None


class Hints(NamedTuple):
    """Choices that change a kernel's speed, and never its result."""

    # The cache into which the source is prefetched, or 0. L1 can wait for too few lines to keep memory busy.
    level: int = 1
    # Whether to take one extra step at the start of a run, so that the later steps store whole lines.
    aligns: bool = False
    # Whether to prefetch a later piece's destination, and not the lines just after each store, which are not next.
    writes_ahead: bool = False


class Arguments(NamedTuple):
    """What a kernel is called with. `piece` has the fields of a `Piece`, and `row` is its first row of `table`.

    A later piece lies `ahead` bytes on in the source, and `write_ahead` in the destination.
    """

    source: Value
    destination: Value
    piece: Any
    ahead: Value
    table: Value
    row: Value
    write_ahead: Value
    hints: Hints

    def prefetch(self, place: Value) -> None:
        """Ask for the line that a later piece will load where this one loads `place`."""
        if self.hints.level:
            (place + self.ahead).prefetch(level=self.hints.level)

    def prefetch_for_writing(self, place: Value, nbytes: int) -> None:
        for offset in range(0, nbytes if self.hints.level else 0, LINE):
            if self.hints.writes_ahead:
                (place + offset + self.write_ahead).prefetch(level=2)
            else:
                (place + offset + WRITE_AHEAD).prefetch(write=True)


@dataclass(frozen=True)
class Stores:
    """`streams`: whole lines go past the caches."""

    conversion: Conversion | None = None
    streams: bool = False

    def written(self, nbytes: int) -> int:
        """The bytes that `nbytes` of the source become."""
        cast = self.conversion
        return nbytes // cast.source.itemsize * cast.destination.itemsize if cast else nbytes

    def factors(self, given: Arguments, step: Value, stream: int = 0) -> Factors:
        """The scale and the bias at one step of a piece's outer loops, for one of the places that it writes."""
        if not (self.conversion and self.conversion.affine):
            return None
        row = (
            given.row
            + table_at(given.piece.outer_rows, 1).row(step)[0]
            + table_at(given.piece.write_rows, 1).row(stream)[0]
        )
        return load_factors(given.table, row, self.conversion)

    def store(self, place: Value, vector: Value, nbytes: int, factors: Factors, streams: bool, target: Target) -> None:
        """Cast the first `nbytes` of a vector, and store them."""
        if self.conversion:
            vector = vector.as_units(self.conversion.source.itemsize)
            splats = factors and (factors[0].splat(vector.type.lanes), factors[1].splat(vector.type.lanes))
            vector, nbytes = convert(vector, self.conversion, target, splats), self.written(nbytes)
        size = min(vector.type.nbytes, target.vector_bytes)
        for offset in range(0, nbytes, size):
            part = byte_range(vector, offset, size)
            if streams:
                (place + offset).stream(part)
            else:
                store_bytes(place + offset, part, min(size, nbytes - offset), target)

    def steps(self, hints: Hints, place: Value, count: Value, step: int, spacing: int) -> Iterator[tuple[Value, bool]]:
        """Cover `count` indices, `step` at a time. Gives each loop's index, and whether its stores are streamed.

        An index takes `spacing` bytes of the destination, from `place` on. If a step writes whole lines, all but the
        first and the last are moved to line boundaries, and only those are streamed.
        """
        code, last, unit = count.code, count - step, math.gcd(spacing, LINE)
        if step * spacing % LINE or not (self.streams or hints.aligns):
            with code.overlapping_loop(count, step) as index:
                yield index, False
            return
        skew = (-place.address() // unit * pow(spacing // unit, -1, LINE // unit)) & (LINE // unit - 1)
        if not self.streams:
            with code.loop(count, start=skew.equals(0).select(skew, skew - step), step=step) as index:
                yield index.maximum(0).minimum(last), False
            return
        with code.loop(last + 1, start=skew, step=step) as index:
            yield index, True
        with code.loop(count.like(2)) as end:
            is_first = end.equals(0)
            with code.when(is_first.select(skew, (count - skew) % step).differs(0)):
                yield is_first.select(count.like(0), last), False


def load_factors(table: Value, row: Value, conversion: Conversion) -> tuple[Value, Value]:
    size = conversion.working_dtype.itemsize
    scale, bias = ((table + (row * 2 + at) * size).load(Type("double" if size == 8 else "float")) for at in (0, 1))
    return scale, bias
