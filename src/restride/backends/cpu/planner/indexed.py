"""What the planner decides for a copy through an index: the driver, and how many items a thread takes at a time."""

from restride.backends.cpu.batch import Schedule
from restride.backends.cpu.copy_driver import LOOPED_BYTES
from restride.backends.cpu.draft import DIRECT, GATHER, Draft, box_size, is_large, start_fit
from restride.backends.cpu.indexing import MAX_CHUNK
from restride.backends.cpu.planner.blocking import cover
from restride.backends.cpu.tuning import LANE, LINE
from restride.jit.native import NULL, divide_up, floor_power_of_two
from restride.jit.structs import WORD

# From this size on, an item repays the call of a kernel.
_LEAST_ITEM_BYTES = 2 * LINE
# The elements of an item that the gather kernel moves with one chunk's offsets. With few items it takes more of them.
_PLACES, _MAX_PLACES, _BLOCK_MOVES = 32, 512, 4096
# Where neighbouring elements of an item share lines, a chunk's lines must stay in L1 from one element to the next.
_NEAR_CHUNK = 128
_MAX_ITEMS_AHEAD = 64
# From this width on, an element counts as a row.
_LEAST_ROW_BYTES = 32
# Narrower columns move a row of the array at a time. Item by item, each element would lie in another page.
_COLUMN_BYTES = 4 * LINE


def fit_gather(draft: Draft) -> bool:
    """The gather kernel suits small items, and items that share their lines with other items, as columns do."""
    first, source, destination = draft.loops[0], draft.indexing.source, draft.indexing.destination
    draft.folded = not draft.key.conversion and first.source == first.destination == draft.source_size
    draft.width = draft.source_size * (first.extent if draft.folded else 1)
    row = draft.loops[min(draft.folded, draft.rank - 1)]
    is_column = draft.rank > draft.folded and (
        _lie_between(source.strides[0], _nearest_source(draft)) or _lie_between(destination.strides[0], row.destination)
    )
    is_small = draft.elements * draft.source_size < _LEAST_ITEM_BYTES or (is_column and draft.width < _COLUMN_BYTES)
    if not (is_small or _has_few_rows(draft)):
        return False
    start_fit(draft, GATHER)
    key, chunk = draft.key, floor_power_of_two(draft.width)
    key.width, key.stores = min(chunk + (chunk != draft.width), LOOPED_BYTES), DIRECT
    key.scatter = key.varying = key.level = key.aligns = key.writes_ahead = draft.lookahead = draft.ahead = 0
    draft.piece[0] = first.extent if draft.folded else 1
    places = min(max(_PLACES, _BLOCK_MOVES // draft.indexing.count), _MAX_PLACES)
    if draft.width >= _LEAST_ROW_BYTES:
        places = divide_up(2 * draft.tuning.piece_bytes, draft.width * min(draft.indexing.count, _PLACES))
    cover(draft, draft.piece, NULL, draft.rank, places * draft.piece[0])
    for dim in range(draft.rank):
        draft.block[dim] = draft.piece[dim]
    return True


def _has_few_rows(draft: Draft) -> bool:
    """Whether the item is made of rows, and the result is too small to stream."""
    return not is_large(draft) and _LEAST_ROW_BYTES <= draft.width <= draft.tuning.block_bytes >> 2


def _lie_between(item_stride: int, element_stride: int) -> bool:
    """Whether other items lie close beside each of an item's elements."""
    return abs(item_stride) < min(element_stride, _COLUMN_BYTES)


def _nearest_source(draft: Draft) -> int:
    """The smallest stride in the source, leaving out a dim that is folded into the element."""
    for position in range(draft.source_order.count):
        if draft.source_order.dims[position] >= draft.folded:
            return abs(draft.loops[draft.source_order.dims[position]].source)
    return 0


def pack_items(schedule: Schedule, draft: Draft) -> None:
    """Extend the schedule of one item to cover every item of the index."""
    count, larger = draft.indexing.count, max(draft.source_size, draft.destination_size)
    block_bytes = box_size(draft.block, 0, draft.rank) * larger
    schedule.chunk = min(divide_up(draft.tuning.block_bytes, block_bytes), MAX_CHUNK - _MAX_ITEMS_AHEAD)
    schedule.items_ahead = min(divide_up(max(draft.lookahead, 1), schedule.pieces.length), _MAX_ITEMS_AHEAD)
    if draft.key.kind == GATHER:
        _pack_gather(schedule, draft)
    elif schedule.block_count > 1:
        schedule.chunk = schedule.items_ahead = 1
    schedule.offsets, schedule.workspace = schedule.workspace, schedule.workspace + 3 * MAX_CHUNK * WORD
    schedule.work *= count


def _pack_gather(schedule: Schedule, draft: Draft) -> None:
    indexing, row = draft.indexing, draft.loops[min(draft.folded, draft.rank - 1)]
    if draft.width >= _LEAST_ROW_BYTES:
        schedule.pitch = schedule.ahead = 0
        return
    if draft.rank > draft.folded and min(abs(row.source), row.destination) < LINE:
        schedule.chunk = _NEAR_CHUNK
    elif draft.rank > draft.folded:
        schedule.chunk = MAX_CHUNK
    # While the kernel works on one row, it prefetches the next from start to end, `pitch` bytes for each item.
    index = indexing.destination if indexing.destination.entries else indexing.source
    schedule.pitch = index.strides[0] * index.extent // min(indexing.count, schedule.chunk)
    is_near = draft.elements * index.extent * draft.source_size < draft.tuning.far_bytes
    schedule.ahead = row.destination if indexing.destination.entries else row.source
    if draft.rank == draft.folded or index.rank > 1 or abs(schedule.pitch) > LANE or is_near:
        schedule.pitch = schedule.ahead = 0
