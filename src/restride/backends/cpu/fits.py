"""Whether the transpose, rows or plain kernel suits a copy.

Each function fills in the draft's key and its smallest piece, or gives False.
"""

from restride.backends.cpu.boxes import cut
from restride.backends.cpu.draft import (
    DIRECT,
    LINES,
    PLAIN,
    ROWS,
    STREAMED,
    TRANSPOSE,
    DimGroup,
    Draft,
    start_fit,
    take_whole,
    written_bytes,
)
from restride.backends.cpu.tuning import L1_WAYS, LANE, LINE, PAGE
from restride.jit.native import divide_up, floor_power_of_two, round_up

# A source that skips more than this many widths per element is mostly gaps, and cheaper to copy by the plain loop.
_MAX_STEP = 4
# Wider stores straight to the destination nearly all straddle two lines. That pays only if the tile fits in registers.
_DIRECT_BYTES = 32
_L2_WAY_BYTES = 64 << 10


def fit_moves(draft: Draft) -> bool:
    """The rows kernel, or else the plain kernel. One of the two suits every copy."""
    is_row = written_bytes(draft, draft.width) >= LINE and (draft.folded or draft.width >= LINE)
    start_fit(draft, ROWS if is_row else PLAIN)
    # One kernel moves all widths between two powers of two.
    chunk = floor_power_of_two(draft.width)
    draft.key.width = 0 if is_row else chunk + (chunk != draft.width)
    return True


def fit_transpose(draft: Draft) -> bool:
    width, first, nearest = draft.width, draft.folded, -1
    for position in range(draft.source_order.count - 1, -1, -1):
        if draft.source_order.dims[position] >= first:
            nearest = draft.source_order.dims[position]
    if (width > 8 and width != LANE) or draft.contiguous <= first or nearest <= first:
        return False
    step = draft.loops[nearest].source
    if abs(step) > _MAX_STEP * width:
        return False

    start_fit(draft, TRANSPOSE)
    padded, vector_bytes = floor_power_of_two(2 * width - 1), draft.tuning.vector_bytes
    widest = (min(vector_bytes, _DIRECT_BYTES) if draft.key.stores == DIRECT else vector_bytes) // padded
    wanted_rows, wanted_columns = max(widest, draft.run_length * draft.source_size // width), LINE // padded
    if draft.key.stores == LINES:
        wanted_rows = min(max(draft.tuning.line_tiles, wanted_columns), 4 * wanted_columns)
    elif draft.key.stores == STREAMED and draft.loops[first].source % _L2_WAY_BYTES == 0:
        # One line of each row would fall into one set of L2, and evict the others before it is used.
        wanted_columns = 8 * LINE // max(padded, 2)

    # Extend both groups while they are too short and contiguous. A dim that suits both goes to the shorter.
    take_whole(draft, draft.reads, first)
    take_whole(draft, draft.writes, nearest)
    rows, columns = draft.piece[first], draft.piece[nearest]
    while True:
        row_dim, column_dim = first + draft.reads.count, -1
        if rows >= wanted_rows or row_dim >= draft.contiguous or draft.handled >> row_dim & 1:
            row_dim = -1
        for dim in range(draft.rank - 1, first, -1):
            if columns < wanted_columns and draft.loops[dim].source == step * columns and not draft.handled >> dim & 1:
                column_dim = dim
        if row_dim >= 0 and (column_dim < 0 or rows <= columns):
            take_whole(draft, draft.reads, row_dim)
            rows *= draft.piece[row_dim]
        elif column_dim >= 0:
            take_whole(draft, draft.writes, column_dim)
            columns *= draft.piece[column_dim]
        else:
            break

    is_near = draft.all_elements * draft.source_size < draft.tuning.far_bytes
    # Rows that share sets of L1 do not stay there until the next tile takes the rest of their lines.
    share_sets = (draft.loops[first].source | draft.loops[nearest].destination) % (4 * LINE) == 0
    wants_lines = width == padded >= 4 or (padded >= 4 and is_near) or (width == 1 and share_sets)
    if wants_lines and min(rows, columns) * width >= vector_bytes:
        widest = vector_bytes // padded
    tallest = widest
    if draft.key.stores == LINES:
        tallest = widest = LINE // padded
    elif draft.key.stores == STREAMED and vector_bytes < LINE and draft.loops[first].source % (PAGE >> 2) == 0:
        # A line takes two loads, and must stay in L1 between them, in a set that these rows share.
        tallest = max(LANE // padded, min(widest, L1_WAYS))
    draft.key.step = step
    draft.key.rows = _cut_group(draft, draft.reads, rows, wanted_rows, tallest, LANE // padded)
    draft.key.columns = _cut_group(draft, draft.writes, columns, wanted_columns, widest, LANE // padded)
    return True


def _cut_group(draft: Draft, group: DimGroup, length: int, wanted: int, widest: int, square: int) -> int:
    """Keep about `wanted` of the group's `length` elements in a piece. Gives the side of the tile along the group."""
    tile = length if length < square else min(widest, floor_power_of_two(length))
    # Half a tile is slower for each element, but a side of 33 fills three of 16 far better than two of 32.
    overlaps_much = length <= wanted and tile > square and 5 * round_up(length, tile >> 1) < 4 * round_up(length, tile)
    if overlaps_much and draft.key.stores != LINES:
        tile >>= 1
    if length > wanted:
        last = group.dims[group.count - 1]
        inner = length // draft.piece[last]
        draft.piece[last] = cut(draft.piece[last], divide_up(wanted, inner), inner, tile)
    return tile
