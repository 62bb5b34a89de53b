"""Cutting the index space of a copy into equal boxes.

There are no ragged edges: the last box along a dim moves back and overlaps its neighbour, so some elements are copied
twice. The functions here choose sizes that keep that waste small.
"""

from restride.backends.cpu.draft import LINES, ROWS, TRANSPOSE, DimGroup, Draft, box_size, written_bytes
from restride.backends.cpu.hints import has_long_streams, leaves_rows_to_memcpy
from restride.backends.cpu.tuning import LINE
from restride.jit.native import NULL, divide_up, lowest_bit
from restride.jit.structs import Array

# How much waste, in parts of 1024, is worth taking to avoid a box of twice, or half, the wanted size.
_COST_OF_DOUBLING = 82
# A sweep is a block's length along the source. Each of its elements may take a carry slot, which should stay in L2.
_MAX_SWEEP = 1 << 11
# A smaller share of a copy that takes turns would not repay the call of its driver.
_LEAST_SHARE_BYTES = 4 * LINE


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
