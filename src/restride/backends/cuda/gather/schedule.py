"""From a copy through an index, and its pointers' alignment, to the launches that carry it out: usually one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from restride.backends.cuda import tuning
from restride.backends.cuda.direct import Direct, fit_boxes
from restride.backends.cuda.gather.kernels import ITEM, EachItem, Items, Lookup, Lookups
from restride.backends.cuda.indexing import divisor_words, loop_words
from restride.backends.cuda.problem import Launch, Problem, alignment_of, reach_of
from restride.backends.cuda.schedule import as_problem, dims_passed_over, make_schedule
from restride.caches import cached
from restride.plan.index import Digit, Gather
from restride.plan.nest import DESTINATION, SOURCE, Loop
from restride.plan.plan import Plan

_SIDES = SOURCE, DESTINATION


class Places(NamedTuple):
    """Where one side's items lie. If `entry_bytes` is 0 it has no index, and they follow one another.

    If `ignores` is 1, items whose entry is `ignored` are skipped. They are two integers so that a recipe can trace
    them.
    """

    digits: Sequence[Digit]
    entry_bytes: int = 0
    entry_stride: int = 0
    ignores: int = 0
    ignored: int = 0

    @property
    def extent(self) -> int:
        return math.prod(digit.extent for digit in self.digits)


class ItemCopies(NamedTuple):
    """`plan` copies one item. `row_step` is the distance from one item to the next in the table of scales."""

    plan: Plan
    items: int
    sides: Sequence[Places]
    row_step: int = 0


@cached
def schedule_gather(job: Gather, source: int, destination: int) -> list[Launch]:
    (plan,), sides = job.item.plans(), []
    for side, (_, entries) in enumerate(job.walks):
        index = (entries.storage.dtype.itemsize, entries.stride) if entries else ()
        ignoring = (1, entries.ignored) if entries and entries.ignored is not None else ()
        sides.append(Places(job.digits(side), *index, *ignoring))
    if not (plan.nest.size and job.items and all(side.extent for side in sides)):
        return []
    return schedule_items(ItemCopies(plan, job.items, sides, job.row_step), source, destination)


def schedule_items(job: ItemCopies, source: int = 0, destination: int = 0) -> list[Launch]:
    """As `make_schedule`, but each launch takes the whole table of scales. The words lack the indices' addresses."""
    plan = job.plan
    alignments = [alignment_of(tuning.VECTOR, *(digit.stride for digit in side.digits)) for side in job.sides]
    nbytes, launches = plan.nest.size * max(plan.source_itemsize, plan.destination_itemsize), []
    if min(alignments) == tuning.VECTOR and not job.row_step and nbytes >= tuning.OWN_KERNEL_BYTES:
        own = make_schedule(plan, source, destination)
        is_worth_it = nbytes >= tuning.OWN_BLOCKS_BYTES or not isinstance(own[0].kernel, Direct)
        if is_worth_it and all(job.items * launch.blocks <= tuning.MAX_32_BIT_COUNT for launch in own):
            launches = [_each_item(job, launch) for launch in own]
    problem = as_problem(plan, source, destination).in_units(min(alignments))
    return [
        launch._replace(words=launch.words | {"row": launch.words["row"] + launch.first_row}, first_row=0)
        for launch in launches or _items(job, problem, alignments)
    ]


def _each_item(job: ItemCopies, launch: Launch) -> Launch:
    words = launch.words | divisor_words("blocks", launch.blocks, 32) | _index_words(job, 64)
    words |= {f"item.{side}": _item_loop(job).strides[side] for side in _SIDES}
    return launch._replace(kernel=EachItem(launch.kernel, _lookups(job)), blocks=job.items * launch.blocks, words=words)


def _items(job: ItemCopies, problem: Problem, alignments: list[int]) -> Iterator[Launch]:
    whole = dims_passed_over(problem)
    is_short = math.prod(problem.loops[dim].extent for dim in whole) <= tuning.SHORT_EXTENT
    boxes, ends = fit_boxes(problem, whole if is_short else [], *alignments)
    outer = [Loop(loop.extent, (*loop.strides, 0)) for loop in boxes.outer]
    outer.insert(_item_position(job, outer), _item_loop(job))
    # The offsets must reach every place that an entry may name.
    digits = [
        Loop(extent, (stride * (side == SOURCE), stride * (side == DESTINATION), 0))
        for side in _SIDES
        for extent, stride in job.sides[side].digits
    ]
    reach = problem._replace(nest=problem.nest._replace(loops=(*problem.loops, *digits)))
    bits = reach.index_bits(math.prod(loop.extent for loop in outer), *(side.extent for side in job.sides))
    direct = replace(boxes.kernel, rank=len(outer), bits=bits)
    launch = boxes._replace(kernel=direct, outer=outer).launch()
    yield launch._replace(kernel=Items(direct, _lookups(job)), words=launch.words | _index_words(job, bits))
    for end in ends:
        yield from _items(job, end, alignments)


def _item_loop(job: ItemCopies) -> Loop:
    steps = (0 if job.sides[side].entry_bytes else job.sides[side].digits[0].stride for side in _SIDES)
    strides = [*steps, job.row_step]
    strides.insert(ITEM, 1)
    return Loop(job.items, tuple(strides))


def _item_position(job: ItemCopies, outer: list[Loop]) -> int:
    """Where among `outer` the loop over items goes, by its stride on the side that has no index, if there is one.

    Only on that side are neighbouring items sure to be near each other in memory.
    """
    side = DESTINATION if job.sides[SOURCE].entry_bytes else SOURCE
    step = reach_of(job.sides[side].digits[0].stride)
    return max((at for at, loop in enumerate(outer, start=1) if abs(loop.strides[side]) <= step), default=0)


def _lookups(job: ItemCopies) -> Lookups:
    lookups = (Lookup(side.entry_bytes, len(side.digits)) if side.entry_bytes else None for side in job.sides)
    return cast(Lookups, tuple(lookups))


def _index_words(job: ItemCopies, bits: int) -> dict[str, int]:
    words: dict[str, int] = {}
    for at, side in enumerate(job.sides):
        if side.entry_bytes:
            name, digits = f"index{at}", [Loop(extent, (stride,)) for extent, stride in side.digits]
            words |= loop_words(f"{name}.digit", digits, bits)
            words |= {f"{name}.stride": side.entry_stride, f"{name}.extent": side.extent}
            words |= {f"{name}.ignored": side.ignored, f"{name}.ignores": side.ignores}
    return words
