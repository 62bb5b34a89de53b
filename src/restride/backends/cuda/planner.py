"""From a plan and its pointers' alignment to the launches that carry it out: usually one."""

import math
from collections.abc import Collection, Iterator

from restride.backends.cuda import tuning
from restride.backends.cuda.direct import Direct, direct_launch, fit_boxes
from restride.backends.cuda.kernel import KernelSpec
from restride.backends.cuda.problem import ElementKind, Launch, Problem
from restride.backends.cuda.rows import fit_rows
from restride.backends.cuda.tile import fit_tile
from restride.plan.nest import COEFFICIENT, DESTINATION, SOURCE, Nest
from restride.plan.nesting import TooManyPartsError
from restride.plan.plan import Plan

# The parameters for more dims would not fit beside a table of scales, and no GPU holds 2^40 elements.
_MAX_RANK = 40


def make_schedule(
    plan: Plan, source: int = 0, destination: int = 0, available: Collection[KernelSpec] | None = None
) -> list[Launch]:
    """The launches for `plan`, with `source` and `destination` added to its offsets.

    With `available`, only those kernels are used.
    """
    if plan.nest.size == 0:
        return []
    problem = as_problem(plan, source, destination)
    launches = [launch for part in _by_table(problem.in_units(tuning.VECTOR)) for launch in _fit(part)]
    if available is None or all(launch.kernel in available for launch in launches):
        return launches
    spare = [kernel for kernel in available if isinstance(kernel, Direct) and not kernel.box and kernel.bits == 64]
    for kernel in sorted(spare, key=lambda kernel: (-kernel.load_bytes - kernel.store_bytes, kernel.rank)):
        units = problem.in_units(kernel.element.source_bytes)
        aligned = units.alignment(SOURCE) >= kernel.load_bytes and units.alignment(DESTINATION) >= kernel.store_bytes
        if aligned and units.element == kernel.element and len(units.loops) <= kernel.rank:
            return [direct_launch(kernel, part, part.loops) for part in _by_table(units)]
    raise TooManyPartsError("no compiled kernel takes so many dims")


def fallback_kernels(plan: Plan, rank: int) -> list[KernelSpec]:
    """Kernels that between them take any copy of this plan's elements in `rank` dims, however it is aligned."""
    rank = min(rank + 1, _MAX_RANK)
    if plan.conversion:
        element = ElementKind(plan.source_itemsize, plan.destination_itemsize, plan.conversion)
        return [Direct(element, (), *widths, rank, 64) for widths in (element[:2], (1, 1))]
    units = {1, math.gcd(plan.source_itemsize, tuning.VECTOR)}
    return [Direct(ElementKind(unit, unit, None), (), unit, unit, rank, 64) for unit in units]


def as_problem(plan: Plan, source: int = 0, destination: int = 0) -> Problem:
    read, written, row = plan.nest.offsets
    nest = Nest(plan.loops, (source + read, destination + written, row)).merged()
    return Problem(nest, ElementKind(plan.source_itemsize, plan.destination_itemsize, plan.conversion))


def _by_table(problem: Problem) -> Iterator[Problem]:
    """Parts whose scales and biases fit among one launch's parameters."""
    conversion, (low, high) = problem.element.conversion, problem.nest.span(COEFFICIENT)
    rows = tuning.TABLE_BYTES // (2 * conversion.working_dtype.itemsize) if conversion else 1
    if not conversion or conversion.table_on_device or high - low < rows:
        yield problem
        return
    dim, loop = max(enumerate(problem.loops), key=lambda pair: abs(pair[1].coefficient))
    length = max(1, min(rows // abs(loop.coefficient), loop.extent - 1))
    for start in range(0, loop.extent, length):
        yield from _by_table(problem.part(dim, start, min(start + length, loop.extent)))


def _fit(problem: Problem) -> Iterator[Launch]:
    if _has_misaligned_rows(problem):
        yield fit_rows(problem)
        return
    uncoalesced = uncoalesced_dims(problem)
    if math.prod(problem.loops[dim].extent for dim in uncoalesced) > tuning.SHORT_EXTENT:
        source_bytes, destination_bytes, _ = problem.element
        if problem.alignment(SOURCE) >= source_bytes and problem.alignment(DESTINATION) >= destination_bytes:
            yield fit_tile(problem)
            return
        uncoalesced = []
    boxes, ends = fit_boxes(problem, uncoalesced)
    yield boxes.launch()
    for end in ends:
        yield from _fit(end)


def _has_misaligned_rows(problem: Problem) -> bool:
    unit, _, conversion = problem.element
    if conversion or unit > 4 or not problem.loops:
        return False
    row = problem.loops[0]
    return bool(row.source == row.destination == unit and row.extent >= tuning.LONG_ROW)


def uncoalesced_dims(problem: Problem) -> list[int]:
    """The dims that are near-contiguous in the source, but too far out in the destination for a warp to move along.

    Unless a box or a tile takes them in, each sector of the source is loaded for only a part of its bytes.
    """
    loops, (source_bytes, destination_bytes, _) = problem.loops, problem.element
    if not loops or (abs(loops[0].source) <= source_bytes and loops[0].extent * source_bytes >= tuning.SECTOR):
        return []
    uncoalesced, covered, enough = [], 1, min(tuning.LINE // destination_bytes, 2 * tuning.SHORT_EXTENT + 1)
    for dim, loop in enumerate(loops):
        if covered >= enough and 0 < abs(loop.source) < tuning.SECTOR:
            uncoalesced.append(dim)
        covered *= loop.extent
    return uncoalesced
