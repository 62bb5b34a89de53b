"""The body of the copy: fill the table of loops, merging what is adjacent at run time, and choose a kernel.

A kernel that the plan rules out is left out, so the more of a layout is static, the less code there is.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from restride.export.blocks import Place, Strides
from restride.export.job import WORD32, ExportJob, Machine, Status
from restride.export.kernels import TABLE_LENGTH, Kernels
from restride.export.lanes import HAS_VECTORS
from restride.export.patterns import (
    SHORT,
    CellPattern,
    find_pattern,
    in_machine_elements,
    is_close,
    may_reach,
    within_one_run,
)
from restride.export.program import Program
from restride.export.sizes import Sizes
from restride.export.table import LoopTable
from restride.export.terms import (
    LOOPS,
    Term,
    all_of,
)
from restride.layout.expression import Size, known_divisor
from restride.plan.nest import COEFFICIENT, ONCE, SOURCE, Loop
from restride.plan.plan import Plan


def loop_capacity(job: ExportJob) -> int:
    """Room for every dim, for the parts of a wide element, and for the kernels to look one further."""
    return max(len(job.plan.loops), len(job.usual_plan.loops)) + 2


def write_copy(
    program: Program, job: ExportJob, machine: Machine, sizes: Sizes, usual: Term, source: Term, destination: Term
) -> None:
    """`usual` is true at run time if the input has `job.usual_strides`, so that `job.usual_plan` holds."""
    plan, usual_plan = in_machine_elements(job.plan), in_machine_elements(job.usual_plan)
    starts = source + sizes(plan.nest.offsets[SOURCE]), destination, sizes(plan.nest.offsets[COEFFICIENT])
    place = Place(*(program.let(name, start) for name, start in zip(Place._fields, starts)))
    loops, count = program.array("loops", LOOPS, loop_capacity(job)), program.variable("count", 0)
    kernels = Kernels(program, plan, machine, place, loops, count)
    dispatch = _Dispatch(program, kernels, sizes, LoopTable(program, loops, count, kernels.varying))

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


class _Dispatch:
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
                self._table.choose_partner()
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
        # What is inside a line is static, and so is its step through the coefficients.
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
                # Elements of one word that lie between those wanted are better taken by a transposition.
                shared = any(isinstance(d.source, int) and 0 < abs(d.source) < abs(spacing) for d in usual_plan.loops)
                if not shared or first.source == spacing == itemsize:
                    with branch(program, all_of() if is_long and first.source == spacing else all_of(*matches)):
                        kernels.line("_rows" if spacing == itemsize else "_line", [], step)

        if len(plan.loops) > 2 and not is_long and not kernels.varying:
            try_short_loops(program, kernels, self._table)

        if len(plan.loops) > 2:
            self._table.choose_partner()

        def may_cross(lanes: int) -> bool:
            partner = any(may_be(dim.source, itemsize) and may_reach(dim.extent, lanes) for dim in plan.loops[1:])
            return lanes > 0 and partner and first.source != itemsize

        if kernels.extended and may_cross(kernels.vector_tile_lanes):
            with program.only_with(HAS_VECTORS), branch(program, kernels.can_transpose(in_vectors=True)):
                kernels.transpose(in_vectors=True)
        if may_cross(kernels.tile_lanes):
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
    """Use the kernel for short loops if several together are long. Give `itemsize` if the destination may have gaps."""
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
