"""Copies through an index: two kernels, their planner, and the report of an entry that is out of range.

Both kernels leave the moving of data to those of a plain copy. `ManyItems` is the direct kernel with the items as one
more outer loop, so a block may hold many small ones. `EachItem` gives every item blocks of its own, which look its
place up once and then run any kernel unchanged.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from restride.backends.cuda import driver, registers, tuning
from restride.backends.cuda.direct import Direct, fit_boxes
from restride.backends.cuda.kernel import GLOBAL, Block, KernelSpec, divide, divisor_words, locate, loop_words
from restride.backends.cuda.planner import as_problem, make_schedule, uncoalesced_dims
from restride.backends.cuda.problem import Launch, Problem, alignment_of, reach_of
from restride.caches import cached
from restride.jit.code import BIT, I32, I64, Value, integers
from restride.jit.structs import WORD
from restride.plan.index import Digit, Gather, bad_entry_error
from restride.plan.nest import COEFFICIENT, DESTINATION, ONCE, SOURCE, Loop
from restride.plan.plan import Plan

# The operand of `ManyItems`' loops that counts the items.
ITEM = COEFFICIENT + 1
# A report is two int64s: an entry that is out of range, and the extent of its dim. An extent of 0 means no report.
REPORT_BYTES = 16


class Lookup(NamedTuple):
    """An index of `entry_bytes`-byte entries, each of which is split into `rank` digits."""

    entry_bytes: int
    rank: int


# For the source and the destination. None is a side without an index.
Lookups = tuple[Lookup | None, Lookup | None]


@dataclass(frozen=True)
class ManyItems:
    direct: Direct
    lookups: Lookups
    # Whether an item whose entry is out of range is written as zeros, and not skipped.
    clears: bool
    name = "restride_items"

    @property
    def table_bytes(self) -> int:
        return self.direct.table_bytes

    def generate(self, block: Block) -> None:
        direct = self.direct
        count = block.word("count", integers(direct.bits // 8))
        with block.each_share(count, direct.boxes_per_thread) as firsts:
            indices = [first + block.thread.resize(direct.bits) for first in firsts]
            origins = [locate(block, index.minimum(count - 1), "outer", direct.rank, ITEM + 1) for index in indices]
            # A skipped item loads from the first place: without branches, a thread's loads are all in flight at once.
            places = [_look_up(block, self.lookups, origin[ITEM]) for origin in origins]
            boxes = [direct.load(block, at[SOURCE] + place.offsets[SOURCE]) for at, place in zip(origins, places)]
            for first, origin, place, box in zip(firsts, origins, places, boxes):
                start, box = (
                    origin[DESTINATION] + place.offsets[DESTINATION],
                    direct.cast(block, origin[COEFFICIENT], box),
                )
                direct.store(block, start, box, count - first, place.is_copied)
                _report(block, place)
                if self.clears:
                    with block.code.when(place.is_bad & (first + block.thread.resize(direct.bits) < count)):
                        direct.clear(block, start)


@dataclass(frozen=True)
class EachItem:
    """Runs `kernel` on each item. The distances between items must keep the alignment for which it was chosen."""

    kernel: KernelSpec
    lookups: Lookups
    # If not 0, an item whose entry is out of range is written as zeros, by this many loops.
    clearing_rank: int
    name = "restride_each_item"

    @property
    def table_bytes(self) -> int:
        return self.kernel.table_bytes

    def generate(self, block: Block) -> None:
        item, block.index = divide(block, block.index, "blocks")
        block.count, item = block.word("blocks.extent", I32), item.resize(64)
        place = _look_up(block, self.lookups, item)
        _report(block, place)
        block.source += place.offsets[SOURCE] + item * block.word(f"item.{SOURCE}")
        block.destination += place.offsets[DESTINATION] + item * block.word(f"item.{DESTINATION}")
        # All of a block's threads take the same branch, so they still meet at the kernel's barriers.
        with block.code.when(place.is_copied):
            self.kernel.generate(block)
        if self.clearing_rank:
            with block.code.when(place.is_bad):
                self._clear(block, block.destination + block.word("clear.start"), self.clearing_rank - 1)

    def _clear(self, block: Block, start: Value, loop: int) -> None:
        """Byte by byte, since this is rare. The item's threads share the innermost loop."""
        code, first, step = block.code, block.code.word(0), block.code.word(1)
        if loop == 0:
            first = block.index.resize(64) * tuning.THREADS + block.thread.resize(64)
            step = block.count.resize(64) * tuning.THREADS
        with code.loop(block.word(f"clear{loop}.extent"), start=first, step=step) as index:
            place = start + index * block.word(f"clear{loop}.stride")
            if loop:
                self._clear(block, place, loop - 1)
                return
            with code.loop(block.word("clear.itemsize")) as byte:
                (place + byte).store(code.constant(integers(1), 0))


class _ItemPlace(NamedTuple):
    """What the indices add to an item's two offsets. If it `is_bad`, then `entry` is out of range for `extent`."""

    offsets: list[Value]
    is_copied: Value
    is_bad: Value
    entry: Value
    extent: Value


def _look_up(block: Block, lookups: Lookups, item: Value) -> _ItemPlace:
    code, offsets = block.code, [item.like(0)] * 2
    is_ignored = is_bad = code.constant(BIT, 0)
    bad_entry = bad_extent = code.word(0)
    for side, lookup in enumerate(lookups):
        if lookup is None:
            continue
        name, nbytes = f"index{side}", lookup.entry_bytes
        address = block.word(name, GLOBAL) + item.resize(64) * block.word(f"{name}.stride")
        entry, extent = address.load(integers(nbytes), nbytes).resize(64, signed=True), block.word(f"{name}.extent")
        is_ignored |= entry.equals(block.word(f"{name}.ignored")) & block.word(f"{name}.ignores", I32).differs(0)
        wrapped = (entry < 0).select(entry + extent, entry)
        fits = wrapped.compare("ult", "olt", extent)
        is_bad, bad_entry, bad_extent = is_bad | ~fits, fits.select(bad_entry, entry), fits.select(bad_extent, extent)
        position = fits.select(wrapped, 0).resize(item.type.element_bits)
        (offsets[side],) = locate(block, position, f"{name}.digit", lookup.rank, 1)
    return _ItemPlace(offsets, ~(is_ignored | is_bad), is_bad & ~is_ignored, bad_entry, bad_extent)


def _report(block: Block, place: _ItemPlace) -> None:
    """Report a bad entry, in one store, so that the host sees both words or neither."""
    with block.code.when(place.is_bad):
        registers.store(block.word("report", GLOBAL), registers.split(place.entry) + registers.split(place.extent))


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
    # As in `Gather`.
    clears: bool = False


@cached
def schedule_gather(job: Gather, source: int, destination: int) -> list[Launch]:
    sides = []
    for side, (_, entries) in enumerate(job.walks):
        index = (entries.storage.dtype.itemsize, entries.stride) if entries else ()
        ignoring = (1, entries.ignored) if entries and entries.ignored is not None else ()
        sides.append(Places(job.digits(side), *index, *ignoring))
    if not (job.items and all(side.extent for side in sides)):
        return []
    plans = (plan for plan in job.item.plans() if plan.nest.size)
    parts = (ItemCopies(plan, job.items, sides, job.row_step, job.clears) for plan in plans)
    return [launch for part in parts for launch in schedule_items(part, source, destination)]


def schedule_items(job: ItemCopies, source: int = 0, destination: int = 0) -> list[Launch]:
    """As `make_schedule`, but each launch takes the whole table of scales. The words lack the indices' addresses."""
    plan = job.plan
    alignments = [alignment_of(tuning.VECTOR, *(digit.stride for digit in side.digits)) for side in job.sides]
    nbytes, launches = plan.nest.size * max(plan.source_itemsize, plan.destination_itemsize), []
    if min(alignments) == tuning.VECTOR and not job.row_step and nbytes >= tuning.OWN_KERNEL_BYTES:
        own = make_schedule(plan, source, destination)
        is_worth_it = nbytes >= tuning.OWN_BLOCKS_BYTES or not isinstance(own[0].kernel, Direct)
        if is_worth_it and all(job.items * launch.blocks <= tuning.MAX_32_BIT_COUNT for launch in own):
            launches = [_each_item(job, launch, destination) for launch in own]
    problem = as_problem(plan, source, destination).in_units(min(alignments))
    return [
        launch._replace(words=launch.words | {"row": launch.words["row"] + launch.first_row}, first_row=0)
        for launch in launches or _items(job, problem, alignments)
    ]


def _each_item(job: ItemCopies, launch: Launch, destination: int) -> Launch:
    words = launch.words | divisor_words("blocks", launch.blocks, 32) | _index_words(job, 64)
    words |= {f"item.{side}": _item_loop(job).strides[side] for side in _SIDES}
    cleared = (job.plan.loops or (ONCE,)) if job.clears else ()
    if cleared:
        start = destination + job.plan.nest.offsets[DESTINATION] - launch.destination
        words |= {"clear.start": start, "clear.itemsize": job.plan.destination_itemsize}
    for at, loop in enumerate(cleared):
        words |= {f"clear{at}.extent": loop.extent, f"clear{at}.stride": loop.destination}
    kernel = EachItem(launch.kernel, _lookups(job), len(cleared))
    return launch._replace(kernel=kernel, blocks=job.items * launch.blocks, words=words)


def _items(job: ItemCopies, problem: Problem, alignments: list[int]) -> Iterator[Launch]:
    whole = uncoalesced_dims(problem)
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
    kernel = ManyItems(direct, _lookups(job), job.clears)
    yield launch._replace(kernel=kernel, words=launch.words | _index_words(job, bits))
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


class BadEntryReport:
    """Where kernels note an entry that is out of range. It is host memory, so reading it never waits for the GPU."""

    def __init__(self, gpu: driver.CudaDevice) -> None:
        address, self.on_device = gpu.allocate_pinned(REPORT_BYTES)
        self._words = (ctypes.c_int64 * 2).from_address(address)
        self._words[:] = [0, 0]
        # The address of a word that is 0 unless there is something to report.
        self.flag = address + WORD

    def raise_any(self, device: str) -> None:
        if extent := self._words[1]:
            entry, self._words[1] = self._words[0], 0
            raise bad_entry_error(entry, extent, device, "gather, index_select or index_copyto")


report_of = cached(BadEntryReport)


@dataclass(frozen=True)
class Upload:
    """Writes its table to the destination. Unlike the driver's copy it never waits, and a graph keeps the data."""

    name = "restride_upload"
    table_bytes = tuning.UPLOAD_BYTES

    def generate(self, block: Block) -> None:
        with block.code.loop(block.word("bytes", I32), start=block.thread * WORD, step=tuning.THREADS * WORD) as at:
            (block.destination + at).store((block.table + at).load(I64, WORD), WORD)
