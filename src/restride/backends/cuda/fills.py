"""Filling with a constant, as members of a batch. The constant's bytes take the place of the source's pointer."""

import itertools
from collections.abc import Iterator

from restride.backends.cuda import tuning
from restride.backends.cuda.batch import PATTERN_BYTES, Member, Mover
from restride.backends.cuda.problem import ElementKind, Problem, alignment_of
from restride.plan.nest import DESTINATION, ONCE, Loop, Nest
from restride.plan.plan import Plan


def as_members(plan: Plan) -> Iterator[Member]:
    """The members that carry out a fill. The source offset of each is where in the constant its pattern begins."""
    # As a copy of the destination onto itself, the fill merges and widens as far as the destination allows.
    loops = tuple(Loop(loop.extent, (loop.destination, loop.destination, 0)) for loop in plan.loops)
    start, size = plan.nest.offsets[DESTINATION], plan.destination_itemsize
    for part in _at_vectors(Problem(Nest(loops, (start, start, 0)).merged(), ElementKind(size, size, None))):
        yield from _in_pieces(part)


def _at_vectors(problem: Problem) -> list[Problem]:
    """Cut long rows into their whole aligned vectors and their two ends. Other fills stay as they are."""
    (row, *outer), size = problem.loops or (ONCE,), problem.element.destination_bytes
    start = problem.nest.offsets[DESTINATION]
    is_regular = alignment_of(tuning.VECTOR, start) % size == 0 and all(
        loop.destination % tuning.VECTOR == 0 for loop in outer
    )
    if not is_regular or row.destination != size or row.extent * size < tuning.LONG_FILL_BYTES:
        return [problem]
    cuts = (
        0,
        -start % tuning.VECTOR // size,
        row.extent - (start + row.extent * size) % tuning.VECTOR // size,
        row.extent,
    )
    return [problem.part(0, first, end) for first, end in itertools.pairwise(cuts) if first < end]


def _in_pieces(problem: Problem) -> Iterator[Member]:
    """One member, unless the element is longer than a pattern or is misaligned: then one for each piece of it."""
    start, size = problem.nest.offsets[DESTINATION], problem.element.destination_bytes
    wide = problem.in_units(tuning.VECTOR)
    piece = min(wide.element.destination_bytes, PATTERN_BYTES)
    if piece % size == 0:
        yield from _members(wide.nest, wide.element.destination_bytes, 0)
        return
    piece = alignment_of(PATTERN_BYTES, size, problem.alignment(DESTINATION))
    for at in range(0, size, piece):
        yield from _members(problem.nest._replace(offsets=(0, start + at, 0)), piece, at)


def _members(nest: Nest, unit: int, at: int) -> Iterator[Member]:
    if nest.size > tuning.MAX_32_BIT_COUNT:
        extent = nest.loops[-1].extent
        for half in (range(extent // 2), range(extent // 2, extent)):
            yield from _members(nest.part(len(nest.loops) - 1, half), unit, at)
        return
    loops = tuple(Loop(loop.extent, (0, loop.destination, 0)) for loop in nest.loops)
    yield Member(Mover(ElementKind(unit, unit, None), fills=True), Nest(loops, (at, nest.offsets[DESTINATION], 0)))
