"""The table of loops that exported code makes at run time, and puts in the order that a kernel wants."""

from collections.abc import Sequence

from restride.export.blocks import Place
from restride.export.patterns import SHORT
from restride.export.program import Program
from restride.export.terms import INDEX, LOOPS, NOTHING, UNSIGNED, Number, Term, all_of, any_of, constant
from restride.export.walks import TILE


class LoopTable:
    """The first `count` of `loops`, innermost first. `varying` says whether they step through scales and biases."""

    def __init__(self, program: Program, loops: Term, count: Term, varying: bool = False) -> None:
        self._program, self.loops, self.count = program, loops, count
        self._fields = ("extent", *Place._fields)[: 4 if varying else 3]

    def set(self, dim: Number, values: Sequence[Number]) -> None:
        """`values` are an extent and its strides."""
        self._set(self.loops, dim, values[: len(self._fields)])

    def append(self, values: Sequence[Number], count: int | None = None) -> None:
        """Add a loop around the others. `count` is how many there are, if that is known while generating."""
        program = self._program

        def write(loops: Term, count: Term, extent: Term, *strides: Term) -> None:
            with program.when(extent.equals(1)):
                program.finish(count)
            last = loops.at(count - 1, "extent")
            adjacent = (
                (last.to(UNSIGNED) * loops.at(count - 1, field).to(UNSIGNED)).equals(stride.to(UNSIGNED))
                for field, stride in zip(self._fields[1:], strides)
            )
            with program.when(all_of(count > 0, *adjacent)):
                program.assign(last, last * extent)
                program.finish(count)
            self._set(loops, count, (extent, *strides))
            program.finish(count + 1)

        purpose = "Adds a loop around the others, or lengthens the last if the two are adjacent. Gives the new count."
        parameters = {"loops": LOOPS, "count": INDEX, **dict.fromkeys(self._fields, INDEX)}
        append = program.define("_append", purpose, INDEX, parameters, write)
        before = self.count if count is None else count
        program.assign(self.count, append(self.loops, before, *values[: len(self._fields)]))

    def choose_partner(self) -> None:
        """Choose the loop that is tiled together with the first, and move it to second place."""
        program = self._program

        def write(loops: Term, count: Term) -> None:
            best, short = program.variable("best", 1), program.let("narrow", loops.at(0, "extent") < SHORT)
            with program.loop("dim", count, 2) as dim:
                extent, longest = loops.at(dim, "extent"), loops.at(best, "extent")
                by_length = program.let("by_length", all_of(short, any_of(extent < SHORT, longest < SHORT)))
                distance = program.let("distance", loops.at(dim, "source").magnitude())
                nearest = program.let("nearest", loops.at(best, "source").magnitude())
                nearer = all_of(distance.differs(0), any_of(distance < nearest, nearest.equals(0)))
                with program.when(by_length.select(extent > longest, program.let("nearer", nearer))):
                    program.assign(best, dim)
            self._swap(loops, 1, best)

        purpose = "Makes the second loop the one that moves least in the source, but not a short one after a short one."
        choose = program.define("_pair", purpose, NOTHING, {"loops": LOOPS, "count": INDEX}, write)
        program.run(choose(self.loops, self.count))

    def orient(self) -> Term:
        """Put the longer of two loops inside if the first is short, and give the width of a strip."""
        program, loops = self._program, self.loops
        columns, rows = loops.at(0, "extent"), loops.at(1, "extent")
        program.comment("Tiles pay only if the source runs along the second loop. The longer loop goes inside.")
        along, down = (
            program.let(side, loops.at(dim, "source").magnitude()) for dim, side in enumerate(("along", "down"))
        )
        crosses = all_of(rows > 1, down < along)
        width = program.variable("width", crosses.select(constant(TILE), columns))
        with program.when(all_of(columns < SHORT, rows > columns)):
            self._swap(loops, 0, 1)
            program.assign(width, 4 * TILE)
        return width

    def _set(self, loops: Term, dim: Number, values: Sequence[Number]) -> None:
        program = self._program

        def write(loops: Term, dim: Term, *values: Term) -> None:
            for field, value in zip(("index", *self._fields), (constant(0), *values)):
                program.assign(loops.at(dim, field), value)

        parameters = {"loops": LOOPS, "dim": INDEX, **dict.fromkeys(self._fields, INDEX)}
        program.run(program.define("_set", "Sets one loop.", NOTHING, parameters, write)(loops, dim, *values))

    def _swap(self, loops: Term, first: Number, second: Number) -> None:
        program = self._program

        def write(loops: Term, first: Term, second: Term) -> None:
            for field in self._fields:
                held = program.let(field, loops.at(first, field))
                program.assign(loops.at(first, field), loops.at(second, field))
                program.assign(loops.at(second, field), held)

        parameters = {"loops": LOOPS, "first": INDEX, "second": INDEX}
        program.run(program.define("_swap", "Exchanges two loops.", NOTHING, parameters, write)(loops, first, second))
