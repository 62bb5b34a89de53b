"""Finding a plan's cell: a few elements whose arrangement can be compiled in, such as the channels of a pixel."""

import math
from typing import NamedTuple

from restride.layout.expression import Size
from restride.plan.nest import Loop
from restride.plan.plan import Plan

# A cell is written out element by element, so larger ones cost more code and more registers than they save.
_MAX_CELL = 12
_MAX_FOLDED_BYTES = 32
# Past this many elements from one cell to the next, a word or a vector holds too little of what is wanted.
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
