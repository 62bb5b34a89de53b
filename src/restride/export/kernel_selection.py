"""The body of the copy: fill the table of loops, merging what is adjacent at run time, and choose a kernel.

A kernel that the plan rules out is left out, so the more of a layout is static, the less code there is.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

from restride.export.ir import INDEX, LOOPS, NOTHING, UNSIGNED, Number, Program, Term, all_of, any_of, constant
from restride.export.job import WORD32, ExportJob, Machine, Status
from restride.export.kernels import TABLE_LENGTH, TILE, Kernels
from restride.export.moves import HAS_VECTORS, Pointers, Strides
from restride.export.sizes import Sizes
from restride.layout.expression import Size, known_divisor
from restride.plan.nest import COEFFICIENT, ONCE, SOURCE, Loop
from restride.plan.plan import Plan

# --- Finding a plan's cell: a few elements whose arrangement can be compiled in, such as the channels of a pixel.

# A cell is written out element by element, so larger ones cost more code and more registers than they save.
_MAX_CELL = 12
_MAX_FOLDED_BYTES = 32
# If cells are more than this many elements apart, most of a loaded word or vector would be thrown away.
_MAX_SPACING = 4
# A line of fewer elements than this is not worth setting up.
SHORT = 8
_WIDEST_ELEMENT = 8


class CellPattern(NamedTuple):
    """A plan's dims, split into a cell's and the others. If `in_line`, cells lie close together along `others[0]`."""

    cell: list[Loop]
    others: list[Loop]
    in_line: bool


def in_machine_elements(plan: Plan) -> Plan:
    """The same copy with elements of 1, 2, 4 or 8 bytes, and its dims in the order of the C-ordered result."""
    size = plan.destination_itemsize
    unit = math.gcd(size, _WIDEST_ELEMENT)
    dims, rest = [Loop(size // unit, (unit, unit, 0))] * (unit != size), list(plan.loops)
    # The planner orders dynamic dims by their examples, which tie in an empty one.
    stride: Size = size
    while rest:
        dims.append(next(dim for dim in rest if dim.destination == stride))
        rest.remove(dims[-1])
        stride *= dims[-1].extent
    source_itemsize = plan.source_itemsize if plan.conversion else unit
    nest = plan.nest._replace(loops=tuple(dims))
    return Plan(nest._replace(loops=nest.merged().loops or nest.loops), source_itemsize, unit, plan.conversion)


def is_close(stride: Size, itemsize: int, cell_size: int = 1) -> bool:
    return isinstance(stride, int) and abs(stride) <= max(_MAX_SPACING, cell_size) * itemsize


def may_reach(extent: Size, least: int) -> bool:
    return not isinstance(extent, int) or extent >= least


def find_pattern(plan: Plan) -> CellPattern | None:
    dims, itemsize = list(plan.loops), plan.source_itemsize
    for position in reversed(range(len(dims))):
        line, outer = dims[position], dims[position + 1 :]
        if not isinstance(line.source, int) or not may_reach(line.extent, 2 * SHORT):
            continue
        between = [dim for dim in outer if isinstance(dim.source, int) and 0 < abs(dim.source) < abs(line.source)]
        cell = dims[:position] + between
        if cell and all(isinstance(dim.extent, int) for dim in cell):
            size = math.prod(dim.extent for dim in cell)
            if size <= _MAX_CELL and is_close(line.source, itemsize, size):
                return CellPattern(cell, [line, *(dim for dim in outer if dim not in between)], True)
    first = dims[0]
    most = _MAX_CELL if plan.conversion else min(_MAX_FOLDED_BYTES // itemsize, 2 * SHORT)
    if len(dims) > 1 and first.source == itemsize and isinstance(first.extent, int) and first.extent <= most:
        return CellPattern([first], dims[1:], False)
    return None


def within_one_run(cell: list[Loop], spacing: int, itemsize: int) -> list[Loop]:
    """The dims of a cell whose source elements all lie within the `spacing` from one cell to the next."""
    near, span = [], itemsize
    for dim in sorted((dim for dim in cell if isinstance(dim.source, int)), key=lambda dim: abs(dim.source)):
        reach = (dim.extent - 1) * abs(dim.source)
        if span + reach <= max(abs(spacing), itemsize):
            near.append(dim)
            span += reach
    return near


# --- The table of loops that exported code makes at run time, and puts in the order that a kernel wants.


class LoopTable:
    """The first `count` of `loops`, innermost first. `varying` says whether they step through scales and biases."""

    def __init__(self, program: Program, loops: Term, count: Term, varying: bool = False) -> None:
        self._program, self.loops, self.count = program, loops, count
        self._fields = ("extent", *Pointers._fields)[: 4 if varying else 3]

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

    def choose_second_loop(self) -> None:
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


# --- Choosing the kernel.


def loop_capacity(job: ExportJob) -> int:
    """Room for every dim, for the parts of a wide element, and for the kernels to look one further."""
    return max(len(job.plan.loops), len(job.usual_plan.loops)) + 2


def write_copy(
    program: Program, job: ExportJob, machine: Machine, sizes: Sizes, usual: Term, source: Term, destination: Term
) -> None:
    """`usual` is true at run time if the input has `job.usual_strides`, so that `job.usual_plan` holds."""
    plan, usual_plan = in_machine_elements(job.plan), in_machine_elements(job.usual_plan)
    starts = source + sizes(plan.nest.offsets[SOURCE]), destination, sizes(plan.nest.offsets[COEFFICIENT])
    place = Pointers(*(program.let(name, start) for name, start in zip(Pointers._fields, starts)))
    loops, count = program.array("loops", LOOPS, loop_capacity(job)), program.variable("count", 0)
    kernels = Kernels(program, plan, machine, place, loops, count)
    dispatch = _KernelSelector(program, kernels, sizes, LoopTable(program, loops, count, kernels.varying))

    if plan.conversion:
        aligned = all_of(*map(machine.aligned, (plan.source_itemsize, plan.destination_itemsize), place[:2]))
        with program.when(aligned.negated()):
            program.finish(Status.ERROR_ALIGNMENT.term)
    aligned = all_of() if plan.conversion else machine.aligned(min(plan.source_itemsize, WORD32), *place[:2])
    if pattern := find_pattern(usual_plan):
        with program.when(all_of(usual, aligned)):
            dispatch.specialised(usual_plan, pattern)
    dispatch.fill(plan.loops)
    with branch(program, aligned.negated()):
        kernels.bytewise()
    if not (pattern and pattern.in_line and usual.value):
        dispatch.general(plan, usual_plan)
    program.finish(Status.OK.term)


class _KernelSelector:
    def __init__(self, program: Program, kernels: Kernels, sizes: Sizes, table: LoopTable) -> None:
        self._program, self._kernels, self._sizes, self._table = program, kernels, sizes, table

    def specialised(self, plan: Plan, pattern: CellPattern) -> None:
        sizes, kernels, itemsize = self._sizes, self._kernels, plan.source_itemsize
        self.fill(pattern.others, keep_first=pattern.in_line)
        if not pattern.in_line:
            (run,) = pattern.cell
            extent = run.extent
            unit = 0 if plan.conversion else math.gcd(extent * itemsize, WORD32)
            with branch(self._program, kernels.can_move_words(unit) if unit > itemsize else all_of()):
                step = Strides(itemsize, plan.destination_itemsize, run.coefficient)
                self._table.choose_second_loop()
                kernels.strided("_cells", [(extent, step)], unit, self._table.orient())
            return
        line = pattern.others[0]
        spacing, cell_bytes = line.source, line.destination
        near = within_one_run(pattern.cell, spacing, itemsize)
        cell = [
            (
                dim.extent,
                Strides(
                    dim.source if dim in near else sizes(dim.source),
                    dim.destination if not may_reach(dim.destination, cell_bytes) else sizes(dim.destination),
                    sizes(dim.coefficient),
                ),
            )
            for dim in pattern.cell
        ]
        # `find_pattern` has made sure that the line's strides are constants.
        kernels.line("_shuffle", cell, Strides(spacing, cell_bytes, line.coefficient))
        self._program.finish(Status.OK.term)

    def general(self, plan: Plan, usual_plan: Plan) -> None:
        program, kernels, loops = self._program, self._kernels, self._table.loops
        first, itemsize, extent = plan.loops[0], plan.source_itemsize, loops.at(0, "extent")
        is_long = isinstance(first.extent, int) and first.extent >= SHORT

        def may_be(stride: Size, value: int) -> bool:
            return stride == value if isinstance(stride, int) else value % known_divisor(stride) == 0

        for stride in dict.fromkeys([usual_plan.loops[0].source, itemsize]):
            if is_close(stride, itemsize) and may_be(first.source, spacing := cast(int, stride)):
                step = Strides(spacing, plan.destination_itemsize, first.coefficient)
                matches = [loops.at(0, "source").equals(spacing), extent >= SHORT]
                matches += [loops.at(0, "coefficient").equals(step.coefficient)] * kernels.varying
                # If another loop reads the elements in this line's gaps, a transposition loads each word only once.
                shared = any(isinstance(d.source, int) and 0 < abs(d.source) < abs(spacing) for d in usual_plan.loops)
                if not shared or first.source == spacing == itemsize:
                    with branch(program, all_of() if is_long and first.source == spacing else all_of(*matches)):
                        kernels.line("_rows" if spacing == itemsize else "_line", [], step)

        if len(plan.loops) > 2 and not is_long and not kernels.varying:
            try_short_loops(program, kernels, self._table)

        if len(plan.loops) > 2:
            self._table.choose_second_loop()

        def may_transpose(lanes: int) -> bool:
            partner = any(may_be(dim.source, itemsize) and may_reach(dim.extent, lanes) for dim in plan.loops[1:])
            return lanes > 0 and partner and first.source != itemsize

        if kernels.extended and may_transpose(kernels.vector_tile_lanes):
            with program.only_with(HAS_VECTORS), branch(program, kernels.can_transpose(in_vectors=True)):
                kernels.transpose(in_vectors=True)
        if may_transpose(kernels.tile_lanes):
            with branch(program, kernels.can_transpose()):
                kernels.transpose()
        kernels.strided("_strided", [], 0, self._table.orient())

    def fill(self, dims: Sequence[Loop], keep_first: bool = False) -> None:
        def values(dim: Loop) -> list[Term]:
            return [self._sizes(size) for size in (dim.extent, *dim.strides)]

        self._program.comment(
            "The loops, innermost first: an extent, and strides in bytes. There are always at least two."
        )
        self._table.set(0, values(dims[0] if keep_first else ONCE))
        self._table.set(1, values(ONCE))
        if not dims[keep_first:]:
            self._program.assign(self._table.count, int(keep_first))
        for position, dim in enumerate(dims[keep_first:]):
            self._table.append(values(dim), None if position else int(keep_first))


def try_short_loops(program: Program, kernels: Kernels, table: LoopTable, itemsize: int | None = None) -> None:
    """Use the kernel for short loops if their product is long. Give `itemsize` if the destination may have gaps."""
    loops = table.loops
    program.comment("Short loops are taken together, if that makes a long one.")
    inner, length = program.variable("inner", 0), program.variable("length", 1)
    following = loops.at(inner, "extent")
    fits = [inner < table.count, following < TABLE_LENGTH, length * following <= TABLE_LENGTH]
    fits += [loops.at(inner, "destination").equals(length * itemsize)] if itemsize else []
    with program.repeat(all_of(*fits)):
        program.assign(length, length * following)
        program.assign(inner, inner + 1)
    with branch(program, all_of(loops.at(0, "extent") < SHORT, length >= 2 * SHORT)):
        kernels.short_loops(inner)


@contextmanager
def branch(program: Program, condition: Term) -> Iterator[None]:
    """If `condition` holds, run the body, which calls a kernel, and return OK."""
    with program.when(condition):
        yield
        program.finish(Status.OK.term)
