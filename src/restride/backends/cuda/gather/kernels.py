"""Two kernels that read an index. Both leave the moving of data to the kernels of a plain copy.

`Items` is the direct kernel with the items as one more outer loop, so a block may hold many small ones. `EachItem`
gives every item blocks of its own, which look its place up once and then run any kernel unchanged.
"""

from dataclasses import dataclass
from typing import NamedTuple

from restride.backends.cuda import registers
from restride.backends.cuda.block import GLOBAL, Block, KernelSpec
from restride.backends.cuda.direct import Direct
from restride.backends.cuda.indexing import divide, locate
from restride.jit.code import BIT, I32, Value, integers
from restride.plan.nest import COEFFICIENT, DESTINATION, SOURCE

# The operand of `Items`' loops that counts the items.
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
class Items:
    direct: Direct
    lookups: Lookups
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


@dataclass(frozen=True)
class EachItem:
    """Runs `kernel` on each item. The distances between items must keep the alignment for which it was chosen."""

    kernel: KernelSpec
    lookups: Lookups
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


class _Place(NamedTuple):
    """What the indices add to an item's two offsets. If it `is_bad`, then `entry` is out of range for `extent`."""

    offsets: list[Value]
    is_copied: Value
    is_bad: Value
    entry: Value
    extent: Value


def _look_up(block: Block, lookups: Lookups, item: Value) -> _Place:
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
    return _Place(offsets, ~(is_ignored | is_bad), is_bad & ~is_ignored, bad_entry, bad_extent)


def _report(block: Block, place: _Place) -> None:
    """Report a bad entry, in one store, so that the host sees both words or neither."""
    with block.code.when(place.is_bad):
        registers.store(block.word("report", GLOBAL), registers.split(place.entry) + registers.split(place.extent))
