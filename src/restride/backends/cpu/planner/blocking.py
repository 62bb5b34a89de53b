"""Cutting the index space of a copy into equal boxes, and choosing how far ahead its kernel prefetches.

There are no ragged edges: the last box along a dim moves back and overlaps its neighbour, so some elements are copied
twice. The functions here choose sizes that keep that waste small.
"""

from restride.backends.cpu.draft import (
    DIRECT,
    LINES,
    ROWS,
    SHUFFLE,
    STAGED,
    TRANSPOSE,
    DimGroup,
    Draft,
    box_size,
    group_size,
    is_cached,
    written_bytes,
)
from restride.backends.cpu.tuning import LINE
from restride.jit.native import NULL, divide_up, lowest_bit
from restride.jit.structs import Array

# How much waste, in parts of 1024, is worth taking to avoid a box of twice, or half, the wanted size.
_COST_OF_DOUBLING = 82
# A sweep is a block's length along the source. Each of its elements may take a carry slot, which should stay in L2.
_MAX_SWEEP = 1 << 11
# A smaller share of a copy that takes turns would not repay the call of its driver.
_LEAST_SHARE_BYTES = 4 * LINE
# Aligning a run's stores takes one more step, which a run shorter than this would not repay.
_ALIGNED_RUN_BYTES = 16 * LINE
_LEAST_ALIGNED_STRIPS = 8
# How far along its streams a shuffle prefetches, into L1 and into L2.
_NEAR_BYTES, _FAR_BYTES = 1024, 8192
# A tile's rows end in the lines of the next piece, unless they are aligned.
_LEAST_TILES_AHEAD = 3


def cut_boxes(draft: Draft) -> None:
    """Grow the kernel's smallest piece to its full size, and that to a block."""
    tuning, order, piece, block, key = draft.tuning, draft.source_order, draft.piece, draft.block, draft.key
    larger_item, first = max(draft.source_size, draft.destination_size), draft.loops[0]
    piece_bytes, run_length = tuning.piece_bytes, draft.run_length
    if has_long_streams(draft) or leaves_rows_to_memcpy(draft) or (key.stores == LINES and key.kind != TRANSPOSE):
        piece_bytes = 2 * tuning.line_run_bytes if key.kind == ROWS and key.step else tuning.block_bytes
        run_length = divide_up(piece_bytes, draft.destination_size)
    share = max(draft.elements * larger_item // draft.turns, _LEAST_SHARE_BYTES) if draft.turns > 1 else 1 << 62
    piece_bytes = min(piece_bytes, share)
    if draft.elements * larger_item <= piece_bytes:
        for dim in range(draft.rank):
            piece[dim] = block[dim] = draft.loops[dim].extent
        draft.run_rank = draft.contiguous
        return

    if draft.folded:
        # A row may be cut, but the kernel needs a line of it.
        is_cut = key.kind == ROWS and not key.step
        piece[0] = divide_up(LINE, written_bytes(draft, draft.source_size)) if is_cut else first.extent
    source_item = max(draft.source_size, abs(draft.loops[order.dims[0]].source) if order.count else 0)
    if key.stores != LINES or key.kind != TRANSPOSE:
        cover(draft, piece, NULL, max(draft.contiguous, 1), run_length)
        cover(draft, piece, order, order.count, divide_up(LINE, source_item))
        enlarge(draft, piece, divide_up(piece_bytes, larger_item))
    for dim in range(draft.rank):
        block[dim] = piece[dim]
    sweep = min(divide_up(tuning.sweep_bytes, source_item), _MAX_SWEEP, share // larger_item)
    cover(draft, block, order, order.count, sweep)
    enlarge(draft, block, divide_up(min(tuning.block_bytes, share), larger_item))
    draft.run_rank = draft.contiguous
    for dim in range(draft.contiguous - 1, -1, -1):
        if piece[dim] < draft.loops[dim].extent:
            draft.run_rank = dim + 1


def cut(extent: int, wanted: int, inner: int, tile: int) -> int:
    """How much of a dim a box takes: about `wanted`.

    Each index stands for `inner` elements, which are handled `tile` at a time. A box holds a tile if the dim does.
    """
    least = min(extent, max((wanted + 1) >> 1, divide_up(tile, inner)))
    most = min(extent, max(2 * wanted, least))
    if extent <= max(wanted, least):
        return extent
    whole_tiles = tile // min(tile, lowest_bit(inner)) if lowest_bit(tile) == tile else 1
    best, lowest_cost = most, 1 << 62
    # Try four sizes that divide the extent evenly, and each rounded up to whole tiles. A short range is tried in full.
    for attempt in range(most - least + 1 if most - least < 8 else 8):
        size = least + attempt
        if most - least >= 8:
            size = least if attempt < 2 else wanted if attempt < 4 else wanted * 5 >> 2 if attempt < 6 else most
            size = divide_up(extent, divide_up(extent, size))
            size = min(max(divide_up(size, whole_tiles) * whole_tiles if attempt & 1 else size, least), most)
        work = divide_up(extent, size) * divide_up(size * inner, tile) * tile
        cost = (work << 10) // (extent * inner) + _COST_OF_DOUBLING * abs(size - wanted) // min(size, wanted)
        if cost < lowest_cost:
            best, lowest_cost = size, cost
    return best


def cover(draft: Draft, box: Array[int], order: DimGroup, count: int, wanted: int) -> None:
    """Grow `box` along `count` dims, each whole before the next, until it spans about `wanted` along them.

    The dims are the first `count` of `order`, or if `order` is null, the nest's innermost.
    """
    spanned = 1
    for position in range(count):
        if 4 * spanned >= 3 * wanted:
            return
        dim = order.dims[position] if order else position
        extent = draft.loops[dim].extent
        box[dim] = grow(box[dim], extent, divide_up(wanted, spanned))
        if box[dim] < extent:
            return
        spanned *= extent


def enlarge(draft: Draft, box: Array[int], wanted: int) -> None:
    """Grow `box`, innermost dim first, until it holds about `wanted` elements."""
    for dim in range(draft.rank):
        size = box_size(box, 0, draft.rank)
        if 4 * size >= 3 * wanted:
            return
        box[dim] = grow(box[dim], draft.loops[dim].extent, divide_up(wanted * box[dim], size))
        if box[dim] < draft.loops[dim].extent:
            return


def grow(size: int, extent: int, wanted: int) -> int:
    """A multiple of `size` near `wanted`, or the whole `extent`."""
    if 4 * size >= 3 * wanted or size == extent:
        return size
    return (
        extent if extent <= wanted else min(extent, size * cut(divide_up(extent, size), divide_up(wanted, size), 1, 1))
    )


def has_long_streams(draft: Draft) -> bool:
    """Whether a shuffle reads on and on along its long dim, so that it can prefetch there, whatever the piece."""
    key = draft.key
    is_direct_shuffle = key.kind == SHUFFLE and key.stores < STAGED and draft.long >= 0
    return is_direct_shuffle and draft.loops[draft.long].extent * abs(key.step) >= draft.tuning.block_bytes


def leaves_rows_to_memcpy(draft: Draft) -> bool:
    """Long rows are best left to memcpy while they are in the caches. From memory, the kernel's prefetches win."""
    key, tuning, size = draft.key, draft.tuning, draft.source_size
    is_plain = key.kind == ROWS and key.stores == DIRECT and not key.conversion
    # No hardware foresees where the next item begins.
    least = tuning.piece_bytes if key.indexed else min(tuning.memcpy_row_bytes, tuning.piece_bytes)
    return is_plain and draft.loops[0].extent * size >= least and draft.all_elements * size < tuning.stream_bytes


def choose_hints(draft: Draft) -> None:
    """For a draft whose pieces have been cut."""
    key, tuning = draft.key, draft.tuning
    nbytes = draft.all_elements * max(draft.source_size, draft.destination_size)
    is_near, is_far = is_cached(draft) and nbytes < tuning.prefetch_bytes, nbytes >= tuning.far_bytes
    draft.lookahead, draft.ahead = 1, 0
    if key.kind == TRANSPOSE and is_cached(draft):
        tile_bytes, first = key.rows * draft.width, draft.writes.dims[0]
        is_long = group_size(draft, draft.reads) >= _LEAST_ALIGNED_STRIPS * key.rows
        key.aligns = key.vector_bytes and is_long and draft.loops[first].destination % tile_bytes == 0
        key.level, key.writes_ahead = not is_near, 0
        return
    if has_long_streams(draft):
        # The hardware prefetcher brings long streams into L2, unless ordinary stores keep it busy.
        is_far &= key.stores != LINES
        draft.ahead = (_FAR_BYTES if is_far else _NEAR_BYTES) * (1 if key.step > 0 else -1)
    elif leaves_rows_to_memcpy(draft):
        is_far, draft.lookahead = False, 0
    elif key.kind == ROWS and not key.indexed and (key.stores == DIRECT or draft.width >= _NEAR_BYTES):
        # The hardware follows long rows.
        is_far, draft.ahead = False, 2 * _NEAR_BYTES if draft.width >= _FAR_BYTES else 0
    elif is_far:
        nearest = abs(draft.loops[draft.source_order.dims[0]].source) if draft.source_order.count else 0
        piece_bytes = box_size(draft.piece, 0, draft.rank) * max(draft.source_size, min(nearest, LINE))
        is_narrow = key.kind == TRANSPOSE and group_size(draft, draft.writes) * draft.width < 4 * LINE
        draft.lookahead = max(tuning.far_ahead_bytes // piece_bytes, _LEAST_TILES_AHEAD if is_narrow else 1)
    needs_no_prefetch = key.kind == ROWS and not key.indexed and is_near
    key.level, along = 0 if needs_no_prefetch else 1 + is_far, max(draft.long, 0)
    takes_steps = (key.kind == SHUFFLE and draft.long >= 0) or (key.kind == ROWS and key.conversion)
    run_bytes = draft.piece[along] * draft.loops[along].destination
    key.aligns = takes_steps and key.stores == DIRECT and run_bytes >= _ALIGNED_RUN_BYTES
    is_one_run = box_size(draft.piece, draft.run_rank, draft.rank) == 1
    key.writes_ahead = is_far and key.stores == DIRECT and (key.indexed == 2 or (key.kind == TRANSPOSE and is_one_run))
