"""The ways in which a kernel steps through its table of loops: by counting, in strips, and in squares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from restride.export.blocks import Place, Strides
from restride.export.program import Program
from restride.export.terms import (
    DESTINATION_POINTER,
    INDEX,
    LOOPS,
    NOTHING,
    SOURCE_POINTER,
    Number,
    Term,
    all_of,
    as_index,
    constant,
)

# The side of a square that is finished before the next is begun. Its source and destination fit in 8 KB of cache.
TILE = 32


class Walks:
    """A base for kernels that are called at `place`, on the first `count` of `loops`."""

    def __init__(
        self, program: Program, place: Place, loops: Term, count: Term, varying: bool = False, label: str = ""
    ) -> None:
        """`varying` is whether the loops step through scales and biases. `label` goes into each kernel's name."""
        self._program, self._arguments, self.varying, self._label = program, (place, loops, count), varying, label

    def step(self, loops: Term, dim: Number) -> Strides:
        return Strides(
            loops.at(dim, "source"), loops.at(dim, "destination"), loops.at(dim, "coefficient") if self.varying else 0
        )

    def _call(
        self,
        suffix: str,
        purpose: str,
        write: Callable[..., None],
        extra: dict[str, Term] | None = None,
        needs: Term | None = None,
    ) -> None:
        place, loops, count = self._arguments
        passed = {**({"coefficient": place.coefficient} if self.varying else {}), **(extra or {})}

        def unpack(source: Term, destination: Term, loops: Term, count: Term, *rest: Term) -> None:
            write(
                Place(source, destination, rest[0] if self.varying else constant(0)),
                loops,
                count,
                *rest[self.varying :],
            )

        parameters = {"source": SOURCE_POINTER, "destination": DESTINATION_POINTER, "loops": LOOPS, "count": INDEX}
        parameters |= dict.fromkeys(passed, INDEX)
        kernel = self._program.define(self._label + suffix, purpose, NOTHING, parameters, unpack, needs=needs)
        self._program.run(kernel(*place[:2], loops, count, *passed.values()))

    @contextmanager
    def _each(self, place: Place, loops: Term, count: Term, first: Number) -> Iterator[None]:
        """Repeat the body, moving `place` through the loops from `first` on, and then return."""
        program = self._program
        with program.repeat(all_of()):
            yield
            program.comment("Count on through the outer loops.")
            dim = program.variable("dim", first)
            index, step = loops.at(dim, "index"), self.step(loops, dim)
            with program.repeat(all_of(dim < count, index.equals(loops.at(dim, "extent") - 1))):
                for position, stride in zip(place, step):
                    program.assign(position, position - index * stride)
                program.assign(index, 0)
                program.assign(dim, dim + 1)
            with program.when(dim >= count):
                program.finish()
            program.assign(index, index + 1)
            for position, stride in zip(place, step):
                program.assign(position, position + stride)

    @contextmanager
    def _rows_of_tiles(
        self, place: Place, loops: Term, count: Term, width: Term
    ) -> Iterator[tuple[Place, Strides, Term, Term]]:
        """Gives a row's start, the step along it, a counter at the tile's left edge, and its right edge."""
        program = self._program
        (columns, along), (rows, down) = self._plane(loops)
        with (
            self._each(place, loops, count, 2),
            self._strips("top", "bottom", rows, TILE) as (top, bottom),
            self._strips("left", "right", columns, width) as (left, right),
            program.loop("row", bottom, top) as row,
        ):
            yield place.moved(row, down).named(program, "row_"), along, program.variable("column", left), right

    def _plane(self, loops: Term) -> list[tuple[Term, Strides]]:
        let = self._program.let
        return [
            (
                let(f"{name}s", loops.at(dim, "extent")),
                Strides(
                    *(let(f"{name}_{side}", as_index(s)) for side, s in zip(Strides._fields, self.step(loops, dim)))
                ),
            )
            for dim, name in enumerate(("column", "row"))
        ]

    @contextmanager
    def _strips(self, first: str, last: str, extent: Term, width: Number) -> Iterator[tuple[Term, Term]]:
        program = self._program
        start = program.variable(first, 0)
        with program.repeat(start < extent):
            stop = program.let(last, (extent - start > width).select(start + width, extent))
            yield start, stop
            program.assign(start, stop)

    @contextmanager
    def _squares(self, name: str, start: Term, stop: Term, extent: Term, lanes: int) -> Iterator[Term]:
        """Whole squares: the last one moves back instead of running over."""
        with self._program.loop(f"next_{name}", stop, start, lanes) as index:
            yield self._program.let(name, index.minimum(extent - lanes))

    @contextmanager
    def _moving_back(self, index: Term, stop: Term, lanes: int) -> Iterator[None]:
        """Enter a loop of whole steps a second time, for one step that ends at `stop`."""
        program = self._program
        with program.when(stop >= lanes), program.repeat(index < stop):
            program.assign(index, index.minimum(stop - lanes))
            yield
