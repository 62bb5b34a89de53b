"""The strips kernel, for transpositions that fit the caches. There, the limit is instructions and not memory.

A strip is a column of squares, each 16 bytes a side. A vector is loaded from the same row of each square, so the loads
do all the moving between lanes, and no load splits a line of an array that is aligned to 16 bytes. The squares are then
transposed within lanes. The tables are those of the transpose kernel.
"""

from dataclasses import dataclass

from restride.backends.cpu.batch import table_at
from restride.backends.cpu.draft import DIRECT
from restride.backends.cpu.kernels.stores import Arguments
from restride.backends.cpu.kernels.transpose import transpose_squares
from restride.backends.cpu.tuning import LANE, LINE
from restride.backends.cpu.vectors import concatenate
from restride.jit.code import integers
from restride.jit.target import Target


@dataclass(frozen=True)
class Strips:
    """A strip has `rows` elements of `width` bytes in each column, which make one or more vectors of `vector_bytes`."""

    width: int
    rows: int
    vector_bytes: int
    kind = "transpose"
    stores = DIRECT

    @property
    def step(self) -> int:
        return self.width

    @property
    def columns(self) -> int:
        return LANE // self.width

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns} strips of {self.width}-byte elements"

    def generate(self, given: Arguments, target: Target) -> None:
        code, piece, side, height = given.source.code, given.piece, self.columns, self.vector_bytes // self.width
        reads, writes = table_at(piece.reads, 1), table_at(piece.writes, 1)
        with table_at(piece.outer, 2).each() as (read, written):
            source, destination = given.source + read, given.destination + written
            # All strips but the first and the last then store at multiples of their own size.
            skew = -(destination.address() // self.width % self.rows) if given.hints.aligns else code.word(0)
            with code.loop(reads.length, start=skew, step=self.rows) as unclamped:
                first_row = unclamped.maximum(0).minimum(reads.length - self.rows)
                top = destination + first_row * self.width
                rows = [source + reads.from_row(first_row).row(row)[0] for row in range(self.rows)]
                with code.overlapping_loop(writes.length, side) as first_column:
                    left, columns = first_column * self.width, writes.from_row(first_column)
                    for start in range(0, self.rows, height):
                        lanes = [(row + left).load(integers(4, LANE // 4)) for row in rows[start : start + height]]
                        vectors = [concatenate(lanes[within::side]).fenced() for within in range(side)]
                        for column, vector in enumerate(transpose_squares(vectors, self.width)):
                            place = top + columns.row(column)[0] + start * self.width
                            if given.hints.level and not start:
                                # The next strip writes there.
                                (place + LINE).prefetch(write=True)
                            place.store(vector)
