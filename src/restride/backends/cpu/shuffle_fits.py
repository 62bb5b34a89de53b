"""Whether the shuffle kernel suits a copy, and with which dims compiled in."""

from restride.backends.cpu.draft import FAR, SHUFFLE, DimGroup, Draft, start_fit, take_whole, written_bytes
from restride.backends.cpu.tuning import LANE, LINE
from restride.jit.native import NULL, divide_up, lowest_bit

_MAX_WIDTH = 8
# Result vectors per iteration. Each adds a few milliseconds of compiling.
_MAX_VECTORS = 16
_LEAST_ITERATIONS = 8
# Past this size a small permutation has sides long enough for the transpose kernel.
_MAX_BATCHED_BYTES = 4 * LINE
# `_fit_box` compiles a box's exact shape in, which only a copy of this many boxes repays.
_LEAST_BOXES = 64
# What a transposition with a short side moves in 16 cycles.
_TRANSPOSED_BYTES = 72


def fit_shuffle(draft: Draft) -> bool:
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
    # A network pays only if all that it loads is wanted.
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
