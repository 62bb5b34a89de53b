"""Which kernels suit a copy, and whether they can cast or stream straight from their registers.

Each `fit_` function fills in the draft's key and its smallest piece, or gives False.
"""

from restride.backends.cpu.draft import (
    DIRECT,
    FAR,
    LINES,
    PLAIN,
    ROWS,
    SHUFFLE,
    STAGED,
    STREAMED,
    TRANSPOSE,
    DimGroup,
    Draft,
    is_cached,
    start_fit,
    take_whole,
    written_bytes,
)
from restride.backends.cpu.planner.blocking import cut
from restride.backends.cpu.tuning import L1_WAYS, LANE, LINE, PAGE
from restride.jit.native import NULL, divide_up, floor_power_of_two, lowest_bit, round_up

# A source that skips more than this many widths per element is mostly gaps, and cheaper to copy by the plain loop.
_MAX_STEP = 4
# Wider stores straight to the destination nearly all straddle two lines. That pays only if the tile fits in registers.
_DIRECT_BYTES = 32
_L2_WAY_BYTES = 64 << 10
_MAX_WIDTH = 8
# Result vectors per iteration. Each adds a few milliseconds of compiling.
_MAX_VECTORS = 16
_LEAST_ITERATIONS = 8
# For fewer planes than this, with at most this many bytes in a column, a shuffle from each beats transposing squares.
_LEAST_INTERLEAVED, _SHUFFLED_PERIOD_BYTES = 7, 12
# Past this size a small permutation has sides long enough for the transpose kernel.
_MAX_BATCHED_BYTES = 4 * LINE
# `_fit_box` compiles a box's exact shape in, which only a copy of this many boxes repays.
_LEAST_BOXES = 64
# What a transposition with a short side moves in 16 cycles.
_TRANSPOSED_BYTES = 72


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

    if _fit_strips(draft, step, rows, columns):
        return True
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


def _fit_strips(draft: Draft, step: int, rows: int, columns: int) -> bool:
    """For a transposition whose groups have been taken whole, with this many elements each."""
    width, tuning, key = draft.width, draft.tuning, draft.key
    side, vector_bytes = LANE // width, min(tuning.vector_bytes, floor_power_of_two(rows * width))
    if key.stores != DIRECT or not is_cached(draft) or step != width or lowest_bit(width) != width:
        return False
    # Narrower elements take more rows than there are registers for their addresses. Only bytes gain in spite of that.
    if vector_bytes < LANE or columns < side or not (width >= 4 or (width == 1 and vector_bytes < LINE)):
        return False
    # Where the result's rows share sets of L1, a line does not stay there until the next strip fills it.
    share_sets = draft.loops[draft.writes.dims[0]].destination % (8 * LINE) == 0
    tile_bytes = LINE if (share_sets or width == LANE) and rows * width >= LINE else vector_bytes
    wanted_rows = max(tuning.run_bytes // width, min(tuning.band_rows, 4 * tuning.run_bytes // width))
    key.step, key.columns = step, side
    key.rows = _cut_group(draft, draft.reads, rows, wanted_rows, tile_bytes // width, side)
    key.vector_bytes = min(vector_bytes, key.rows * width)
    _cut_group(draft, draft.writes, columns, (tuning.band_bytes >> share_sets) // width, side, side)
    return True


def _cut_group(draft: Draft, group: DimGroup, length: int, wanted: int, widest: int, square: int) -> int:
    """Keep about `wanted` of the group's `length` elements in a piece. Gives the side of the tile along the group."""
    tile = length if length < square else min(widest, floor_power_of_two(length))
    # Half a tile is slower for each element, but a side of 33 fills three of 16 far better than two of 32.
    overlaps_much = length <= wanted and tile > square and 5 * round_up(length, tile >> 1) < 4 * round_up(length, tile)
    if overlaps_much and draft.key.stores != LINES:
        tile >>= 1
    last = group.dims[group.count - 1]
    if length > wanted and last != draft.tabled:
        inner = length // draft.piece[last]
        draft.piece[last] = cut(draft.piece[last], divide_up(wanted, inner), inner, tile)
    return tile


def fit_shuffle(draft: Draft) -> bool:
    if draft.tabled == draft.folded and _fit_interleave(draft):
        return True
    long, period_bytes, fits = draft.folded, draft.width, False
    while draft.width <= _MAX_WIDTH and long < draft.contiguous and period_bytes <= 2 * LINE and not fits:
        fits = _fit_along(draft, long, period_bytes)
        long, period_bytes = long + 1, period_bytes * draft.loops[long].extent
    if fits and draft.key.vector_bytes == draft.tuning.vector_bytes:
        return True
    if (_has_wide_permutes(draft) and draft.width < LINE >> 1 and _fit_box(draft)) or fits:
        return True
    far = draft.folded
    while draft.width <= _MAX_WIDTH and far < draft.contiguous and not fits:
        far, fits = far + 1, _fit_batched(draft, far)
    return fits


def _fit_interleave(draft: Draft) -> bool:
    """Take the planes of a group as the rows of squares, where they are too many for one shuffle from each."""
    width, long, key = draft.width, draft.tabled + 1, draft.key
    count, padded = draft.loops[draft.tabled].extent, floor_power_of_two(2 * width - 1)
    # AVX-512 permutes whole lines, which is faster for few planes or narrow elements.
    has_lines, is_few = _has_wide_permutes(draft), count < _LEAST_INTERLEAVED
    if width > LANE or count > _MAX_VECTORS or (has_lines and width <= 4):
        return False
    if is_few and (count * width <= _SHUFFLED_PERIOD_BYTES or (has_lines and width <= _MAX_WIDTH)):
        return False
    # The kernel's stores overlap, so it can neither stream nor cast.
    if key.stores == LINES or (key.conversion and key.stores < STAGED):
        return False
    if long >= draft.contiguous or draft.loops[long].source != width or draft.loops[long].extent * padded < LINE:
        return False
    start_fit(draft, SHUFFLE)
    take_whole(draft, draft.reads, draft.tabled)
    key.rows, key.step, key.vector_bytes = count, width, min(draft.tuning.vector_bytes, _DIRECT_BYTES)
    draft.long, draft.piece[long] = long, LINE // padded
    return True


def _max_windows(draft: Draft) -> int:
    """Source windows per result vector. Each costs a shuffle, and a transposition costs about as much as this many."""
    return 7 if draft.width == 1 else 6


def _has_wide_permutes(draft: Draft) -> bool:
    """Whether a shuffle can be a `Network` of whole lines."""
    return draft.tuning.vector_bytes == LINE and draft.source_size % draft.tuning.two_source_unit == 0


def _compile_in(draft: Draft, group: DimGroup, dim: int, source: int) -> None:
    take_whole(draft, group, dim)
    short = draft.key.short[draft.key.short_count]
    short.extent, short.source = draft.loops[dim].extent, source
    draft.key.short_count += 1


def _fit_along(draft: Draft, long: int, period_bytes: int) -> bool:
    """Take dim `long` as the long one, and so the dims inside it in the destination as the period."""
    start_fit(draft, SHUFFLE)
    extent, step = draft.loops[long].extent, draft.loops[long].source
    streams, near_span = 1, 0
    for dim in range(draft.folded, long):
        loop = draft.loops[dim]
        if loop.source == 0 or abs(loop.source) < abs(step):
            near_span += (loop.extent - 1) * abs(loop.source)
            _compile_in(draft, NULL, dim, loop.source)
        else:
            streams *= loop.extent
            _compile_in(draft, draft.reads, dim, FAR)
    is_network = _has_wide_permutes(draft) and draft.width <= 4 and extent * lowest_bit(period_bytes) >= 4 * LINE
    windows = divide_up(streams * max(period_bytes, abs(step)), period_bytes)
    if near_span > 2 * LINE or windows > (_MAX_VECTORS if is_network else _max_windows(draft)):
        return False

    vector_bytes = draft.tuning.vector_bytes
    while extent * min(vector_bytes, lowest_bit(period_bytes)) < vector_bytes and vector_bytes > LANE:
        vector_bytes >>= 1
    indices = vector_bytes // min(vector_bytes, lowest_bit(period_bytes))
    # To merge rows, load a whole line of each. Fewer indices would fill the results too, but from short loads.
    if is_network and step == draft.width and period_bytes == streams * step and extent * step >= LINE:
        indices = LINE // draft.width
    vectors = indices * period_bytes // vector_bytes
    # A short flipped or repeated run that stands alone, like the edge of a padded row, suits no other vector kernel.
    is_edge = draft.contiguous == long + 1 and period_bytes == draft.width and -period_bytes <= step <= 0
    if extent < indices or vectors > _MAX_VECTORS or extent * period_bytes < (LANE if is_edge else LINE):
        return False

    key = draft.key
    key.step, key.vector_bytes, key.indices, key.inner = step, vector_bytes, indices, key.short_count
    # Dims that lie between two steps of the source share its loads.
    for dim in range(long + 1, draft.rank):
        loop = draft.loops[dim]
        if 0 < loop.extent * abs(loop.source) <= abs(step) and vectors * loop.extent <= _MAX_VECTORS:
            vectors *= loop.extent
            _compile_in(draft, draft.writes, dim, loop.source)
    # Use the permute network only if the source rows have no gaps: it loads whole vectors.
    if windows > _max_windows(draft) and streams * indices * abs(step) > vectors * vector_bytes:
        return False
    # Along a dim that is long enough, one iteration writes whole lines, and so prefetches or streams each once.
    spacing = written_bytes(draft, period_bytes)
    while key.indices * spacing % LINE and vectors <= _MAX_VECTORS >> 1 and extent >= _LEAST_ITERATIONS * key.indices:
        key.indices, vectors = 2 * key.indices, 2 * vectors
    draft.long, draft.piece[long] = long, key.indices
    return True


def _fit_batched(draft: Draft, far: int) -> bool:
    """Fit a shuffle with no long dim, whose whole pattern is compiled in.

    The dims below `far` are read as separate streams. As many further dims join as lie close together in the source.
    """
    streams, width = 1, draft.width
    for dim in range(draft.folded, far):
        streams *= draft.loops[dim].extent
    # From a lane on, the streams are rows enough for a transposition.
    if streams > _max_windows(draft) or streams * width >= LANE:
        return False
    end, period_bytes, stream_bytes, span = 0, 0, width, width
    for dim in range(far, draft.contiguous):
        stream_bytes *= draft.loops[dim].extent
        span += (draft.loops[dim].extent - 1) * abs(draft.loops[dim].source)
        if streams * stream_bytes <= _MAX_BATCHED_BYTES and span <= 2 * stream_bytes:
            end, period_bytes = dim + 1, streams * stream_bytes
    if 2 * period_bytes < LANE or end - draft.folded < 2:
        return False
    start_fit(draft, SHUFFLE)
    for dim in range(draft.folded, end):
        _compile_in(draft, draft.reads if dim < far else NULL, dim, FAR if dim < far else draft.loops[dim].source)
    draft.key.vector_bytes, draft.key.inner = draft.tuning.vector_bytes, draft.key.short_count
    return True


def _fit_box(draft: Draft) -> bool:
    """Take the first few dims of both sides whole, as a batch of small permutations, if that fills its vectors."""
    order, loops = draft.source_order, draft.loops
    best_rate, best_end, best_near = _TRANSPOSED_BYTES, 0, 0
    period_bytes = draft.width
    for end in range(draft.folded + 1, draft.contiguous + 1):
        period_bytes *= loops[end - 1].extent
        box_bytes, stream_bytes, near = period_bytes, draft.width, draft.folded
        for position in range(order.count):
            dim = order.dims[position]
            if dim < draft.folded:
                continue
            box_bytes *= loops[dim].extent if dim >= end else 1
            if loops[dim].source != stream_bytes or box_bytes > _MAX_VECTORS * LINE:
                break
            stream_bytes, near = stream_bytes * loops[dim].extent, near | 1 << dim
            loads = box_bytes // stream_bytes * divide_up(stream_bytes, LINE)
            stores = box_bytes // period_bytes * divide_up(period_bytes, LINE)
            if max(loads, stores) > _MAX_VECTORS or box_bytes * _LEAST_BOXES > draft.all_elements * draft.source_size:
                continue
            rounds = 1 + (loads > 2) + (loads > 3) + (loads > 4) + (loads > 8)
            cycles = loads + 2 * stores + rounds * max(loads, stores) + 4
            rate = 16 * box_bytes // cycles
            if rate > best_rate:
                best_rate, best_end, best_near = rate, end, near
        if period_bytes > _MAX_VECTORS * LINE:
            break
    if not best_end:
        return False
    start_fit(draft, SHUFFLE)
    for dim in range(draft.folded, draft.rank):
        is_near = best_near >> dim & 1
        if dim < best_end:
            _compile_in(draft, NULL if is_near else draft.reads, dim, loops[dim].source if is_near else FAR)
        elif is_near:
            _compile_in(draft, draft.writes, dim, loops[dim].source)
    draft.key.vector_bytes, draft.key.inner = LINE, best_end - draft.folded
    return True


def can_cast(draft: Draft) -> bool:
    """Whether the kernel can cast in registers. All lanes of a vector must then share one scale and one bias."""
    if draft.key.scatter or not (draft.key.kind == SHUFFLE or (draft.key.kind == ROWS and draft.folded)):
        return False
    # A vector holds the dims up to the long one, or else all that the kernel handles.
    dim = 0
    while dim < draft.rank and (dim <= draft.long if draft.long >= 0 else draft.handled >> dim & 1):
        if draft.loops[dim].coefficient:
            return False
        dim += 1
    return True


def can_stream_lines(draft: Draft) -> bool:
    """Whether every store can be aligned. For short rows, this also settles the size of the stores."""
    key = draft.key
    if key.kind == TRANSPOSE:
        is_whole = key.rows * draft.width == LINE and draft.loops[0].extent * draft.source_size % LINE == 0
        return is_whole and not draft.folded and destination_alignment(draft, 1) == LINE
    if key.kind == SHUFFLE:
        if draft.long < 0:
            return False
        for position in range(draft.writes.count):
            if draft.loops[draft.writes.dims[position]].destination % LINE:
                return False
        # Then some index of the long dim starts a line in all of the places that are written.
        spacing = draft.loops[draft.long].destination
        return key.indices * spacing % LINE == 0 and destination_alignment(draft, draft.long) >= min(
            lowest_bit(spacing), LINE
        )
    if key.kind != ROWS or not draft.folded:
        return False
    if written_bytes(draft, draft.width) >= 4 * draft.tuning.line_run_bytes or key.conversion:
        return not key.conversion or destination_alignment(draft, 0) >= draft.destination_size
    key.step = min(lowest_bit(draft.width), LINE)
    key.vector_bytes = min(key.step, destination_alignment(draft, 1), draft.tuning.vector_bytes)
    return key.vector_bytes >= LANE


def pieces_keep_to_lines(draft: Draft) -> bool:
    """A transposition's tiles do not align themselves, so each piece and block has to begin on a line."""
    return draft.key.kind != TRANSPOSE or (draft.piece[0] | draft.block[0]) * draft.source_size % LINE == 0


def destination_alignment(draft: Draft, first: int) -> int:
    """The alignment, at most a line, that the destination keeps at every step of the dims from `first` on."""
    bits = draft.destination | LINE
    for dim in range(first, draft.rank):
        bits |= draft.loops[dim].destination
    return lowest_bit(bits)
