"""From a nest to the CPU's decisions: which kernel, and how to cut the copy up. It runs natively, for every call.

The copy is cut into blocks, which threads claim, and each block into pieces that fit in L1. A piece is short along the
source and longer along the destination; the pieces of a block then follow the source. A kernel writes a piece either
straight to the destination, or to scratch, from where the flush casts it or streams it.
"""

from typing import cast

from restride.backends.cpu.batch import Batch, Claim, Copy, Schedule, append, earlier_schedule
from restride.backends.cpu.draft import (
    DIRECT,
    GENERIC,
    LINES,
    MEMCPY,
    ROWS,
    STAGED,
    STREAMED,
    TABLED,
    TRANSPOSE,
    Draft,
    Key,
    ShortDim,
    Tools,
    box_size,
    is_large,
    start_fit,
)
from restride.backends.cpu.planner.blocking import choose_hints, cut_boxes
from restride.backends.cpu.planner.indexed import fit_gather, pack_items
from restride.backends.cpu.planner.kernel_selection import (
    can_cast,
    can_stream_lines,
    destination_alignment,
    fit_moves,
    fit_shuffle,
    fit_transpose,
    pieces_keep_to_lines,
)
from restride.backends.cpu.planner.tables import pack_schedule
from restride.backends.cpu.tuning import L1_WAYS, LANE, LINE, PAGE
from restride.backends.nest import Loop, Nest
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.native import NULL, address, call, divide_up, local_words, lowest_bit, python_object

# Bounds the carry, at 72 bytes a slot.
_MAX_SLOTS = 1 << 13
_MAX_STAGED_ELEMENT = 64 << 10
# The choices of kernel, best first: a shuffle, a transposition and moves with the innermost dim folded, then without.
_FITS, _MOVES = 3, 2
KERNEL_CHOICES = 2 * _FITS
_FEW_ROWS = 16
# Source rows this far apart crowd even L3's sets, and take the wide pieces that only scratch allows.
_CROWDED_PITCH = 256 << 10
_KEY_BYTES = Key.FIELDS["short"].offset
_COMPILE = python_object("compile", "compile")
# Estimates for a copy by the generic kernel: the time to plan it, for each entry of an index and for each contiguous
# row, and the speed of memory. An element that moves alone takes 1 ns.
_PLANNING_NANOSECONDS, _ITEM_NANOSECONDS, _ROW_NANOSECONDS, _BYTES_PER_NANOSECOND = 4000, 10, 4, 4


def make_schedule(batch: Batch, nest: Nest, draft: Draft) -> Schedule:
    """Schedule a normalised nest that is not empty. `draft` is left with the decisions."""
    row, size = nest.loops[0], nest.element.source_size
    if nest.rank <= 2 and row.source == row.destination == size and not nest.element.conversion and not batch.indexing:
        rows = nest.loops[1].extent if nest.rank == 2 else 1
        if rows * row.extent * size <= batch.tuning.memcpy_bytes and (
            rows <= _FEW_ROWS or row.extent * size >= 4 * LINE
        ):
            draft.key.kind = MEMCPY
            return _schedule_memcpy(batch, nest.loops[nest.rank - 1], rows, row.extent * size)
    _survey(draft, batch, nest)
    is_tiny = batch.may_defer and draft.generic_nanoseconds < batch.tuning.tiny_nanoseconds and not nest.table
    tools = _choose_generic(batch, draft, False) if is_tiny else NULL
    if not tools and not c.PyErr_Occurred():
        tools = _choose(batch, draft)
    if draft.is_deferred:
        # Every later copy must be planned too, so that its time counts towards compiling the missing kernel.
        batch.planned.rank, batch.can_repeat = 0, False
        tools = _choose_generic(batch, draft, nest.table != 0)
    schedule = pack_schedule(batch, draft) if tools else NULL
    if schedule:
        schedule.driver, schedule.kernel = tools.driver, tools.kernel
    if schedule and draft.indexing:
        pack_items(schedule, draft)
    return schedule


def _schedule_memcpy(batch: Batch, outer: Loop, rows: int, width: int) -> Schedule:
    schedule = cast(Schedule, reserve(batch, Schedule.NBYTES))
    if schedule:
        schedule.nbytes, schedule.driver, schedule.block_count = Schedule.NBYTES, address(_drive_memcpy), 1
        schedule.work, schedule.workspace, schedule.streams_lines, piece = rows * width, 0, False, schedule.piece
        piece.width, piece.count, piece.source_step, piece.destination_step = (
            width,
            rows,
            outer.source,
            outer.destination,
        )
    return schedule


def _drive_memcpy(copy: Copy, claim: Claim, workspace: int) -> None:
    piece = copy.schedule.piece
    for row in range(piece.count):
        c.memcpy(copy.destination + row * piece.destination_step, copy.source + row * piece.source_step, piece.width)
    claim.block += 1
    if claim.block == claim.end_block and claim.renew:
        call(claim.renew, claim)


def _survey(draft: Draft, batch: Batch, nest: Nest) -> None:
    loops, element, order = nest.loops, nest.element, draft.source_order
    draft.tuning, draft.loops, draft.rank, draft.key.conversion = batch.tuning, loops, nest.rank, element.conversion
    draft.source_size, draft.destination_size = element.source_size, element.destination_size
    draft.elements, draft.destination, draft.turns, order.count = 1, nest.destination, batch.turns, 0
    draft.tabled = -1
    for dim in range(nest.rank):
        draft.elements *= loops[dim].extent
        if loops[dim].source == TABLED and batch.group:
            draft.tabled, draft.offsets = dim, batch.group.offsets
        if loops[dim].source:
            position = order.count
            while position and abs(loops[order.dims[position - 1]].source) > abs(loops[dim].source):
                order.dims[position] = order.dims[position - 1]
                position -= 1
            order.dims[position] = dim
            order.count += 1
    draft.indexing, draft.all_elements, draft.key.indexed = batch.indexing, draft.elements, 0
    if batch.indexing:
        written = batch.indexing.destination
        draft.all_elements, draft.key.indexed = draft.elements * batch.indexing.count, 2 if written.entries else 1
        # `draft.destination` is used only for its alignment, which must hold for every item.
        for dim in range(written.rank):
            draft.destination |= written.strides[dim]

    # A cast goes through scratch, which is dense even if the destination's elements are spaced out.
    following = loops[0].destination if element.conversion else element.destination_size
    dim = 0
    while dim < nest.rank and loops[dim].destination == following:
        # Between runs, a change of scale and bias is free.
        if loops[dim].coefficient and dim and following >= 4 * LINE:
            break
        following *= loops[dim].extent
        dim += 1
    draft.contiguous, draft.generic_nanoseconds, draft.is_deferred = dim, _time_generic(draft), False
    _describe_runs(draft)


def _choose(batch: Batch, draft: Draft) -> Tools:
    """Take the best candidate that the toolbox has."""
    tuning, tools = draft.tuning, cast(Tools, 0)
    if draft.indexing and fit_gather(draft):
        return _load(batch, draft, batch.may_defer)
    if tuning.forced >= 0:
        return _load(batch, draft, False) if fit_candidate(draft, tuning.forced) else NULL
    if is_large(draft):
        tools = _try_stores(batch, draft, LINES, True)
        if not tools:
            tools = _try_stores(batch, draft, STREAMED, True)
    if not tools:
        tools = _try_stores(batch, draft, DIRECT, True)
    if not tools:
        tools = _try_stores(batch, draft, STAGED, False)
    return tools if tools else _try_stores(batch, draft, DIRECT, False)


def _try_stores(batch: Batch, draft: Draft, stores: int, may_refuse: bool) -> Tools:
    """Null if the best kernel cannot write in this way, or with `may_refuse`, would be slow to."""
    for kernel in range(KERNEL_CHOICES):
        is_special = kernel % _FITS != _MOVES
        if draft.is_deferred or c.PyErr_Occurred():
            break
        if (is_special and draft.all_elements < draft.tuning.specialise_elements) or not _fit(draft, stores, kernel):
            continue
        if not _cut_and_check(draft) or (may_refuse and not _is_fast(draft)):
            break
        tools = _load(batch, draft, batch.may_defer)
        if tools:
            return tools
    return NULL


def _choose_generic(batch: Batch, draft: Draft, is_scaled: bool) -> Tools:
    """The kernel that stands in for all others. It leaves scale and bias to the flush."""
    key = draft.key
    _describe_runs(draft)
    key.stores, draft.folded = STAGED if is_scaled else DIRECT, _has_rows(draft)
    draft.width = draft.source_size * (draft.loops[0].extent if draft.folded else 1)
    draft.run_length = divide_up(draft.tuning.run_bytes, draft.destination_size)
    start_fit(draft, GENERIC)
    cut_boxes(draft)
    key.width = key.level = key.aligns = key.writes_ahead = draft.lookahead = draft.ahead = 0
    return _load(batch, draft, False)


def _has_rows(draft: Draft) -> bool:
    """Whether the innermost dim can move as one element."""
    return draft.loops[0].source == draft.loops[0].destination == draft.source_size and not draft.key.conversion


def _describe_runs(draft: Draft) -> None:
    draft.key.scatter, draft.key.varying = draft.loops[0].destination != draft.destination_size, False
    for dim in range(draft.contiguous):
        draft.key.varying |= draft.loops[dim].coefficient != 0


def _time_generic(draft: Draft) -> int:
    """Roughly how many nanoseconds the generic kernel would take."""
    moves = draft.all_elements // draft.loops[0].extent * _ROW_NANOSECONDS if _has_rows(draft) else draft.all_elements
    nbytes = draft.all_elements * max(draft.source_size, draft.destination_size)
    items = draft.indexing.count * _ITEM_NANOSECONDS if draft.indexing else 0
    return moves + items + nbytes // _BYTES_PER_NANOSECOND


def fit_candidate(draft: Draft, candidate: int) -> bool:
    """A candidate is a way to write the destination and a choice of kernel, as one number."""
    return _fit(draft, candidate // KERNEL_CHOICES, candidate % KERNEL_CHOICES) and _cut_and_check(draft)


def _fit(draft: Draft, stores: int, kernel: int) -> bool:
    tuning, first, fit = draft.tuning, draft.loops[0], kernel % _FITS
    draft.key.stores, draft.folded = stores, kernel < _FITS
    if draft.folded and not (draft.contiguous and first.source == draft.source_size):
        return False
    draft.width = draft.source_size * (first.extent if draft.folded else 1)
    if stores == STREAMED:
        draft.run_length = _streamed_run_length(draft)
    else:
        run_bytes = tuning.run_bytes if stores < STAGED else tuning.staged_run_bytes
        draft.run_length = divide_up(run_bytes, draft.destination_size)
    return fit_moves(draft) if fit == _MOVES else fit_transpose(draft) if fit else fit_shuffle(draft)


def _load(batch: Batch, draft: Draft, may_defer: int) -> Tools:
    """The code for the draft's key. Null if the toolbox refuses it, or if it is not yet worth compiling."""
    given, key_bytes = local_words(3), _KEY_BYTES + draft.key.short_count * ShortDim.NBYTES
    given[0], given[1] = batch.toolbox, keep(batch, c.PyBytes_FromStringAndSize(address(draft.key), key_bytes))
    found = keep(batch, c.PyObject_GetItem(batch.toolbox, given[1])) if given[1] else 0
    tools = cast(Tools, c.PyByteArray_AsString(found) if found and found != c.NONE else 0)
    if not tools or tools.driver:
        return tools
    tools.owed_nanoseconds += _PLANNING_NANOSECONDS + draft.generic_nanoseconds
    if not may_defer or tools.owed_nanoseconds >= draft.tuning.compile_nanoseconds:
        given[2] = c.TRUE if may_defer else c.FALSE
        found = keep(batch, c.PyObject_VectorcallMethod(_COMPILE, given, 3, NULL))
        tools = cast(Tools, c.PyByteArray_AsString(found) if found and found != c.NONE else 0)
    if not tools or tools.driver:
        return tools
    draft.is_deferred = True
    return NULL


def _cut_and_check(draft: Draft) -> bool:
    """Whether the kernel that was fitted can write in the chosen way."""
    stores = draft.key.stores
    if stores < STAGED and draft.key.conversion and not can_cast(draft):
        return False
    if stores == LINES and not can_stream_lines(draft):
        return False
    # Scratch holds at least one element.
    if stores >= STAGED and (
        draft.source_size > _MAX_STAGED_ELEMENT or (draft.key.scatter and not draft.key.conversion)
    ):
        return False
    cut_boxes(draft)
    choose_hints(draft)
    if stores == STREAMED:
        run_bytes = box_size(draft.piece, 0, draft.run_rank) * draft.destination_size
        return not draft.key.scatter and run_bytes >= LINE and _rows_in_flight(draft) <= _MAX_SLOTS
    return stores != LINES or pieces_keep_to_lines(draft)


def _is_fast(draft: Draft) -> bool:
    tuning, stores, longest_run = draft.tuning, draft.key.stores, draft.destination_size
    for dim in range(draft.contiguous):
        longest_run *= draft.loops[dim].extent
    if draft.indexing and stores != DIRECT and stores != STAGED:
        # Runs that are whole lines, or that go on in the next item, leave no line half written.
        joins = draft.key.indexed == 1 and draft.indexing.destination.strides[0] == longest_run
        is_whole = joins or min(destination_alignment(draft, draft.contiguous), lowest_bit(longest_run)) == LINE
        if not is_whole and longest_run < tuning.line_run_bytes:
            return False
        if is_whole and (stores == STREAMED or (draft.key.kind == ROWS and draft.key.step)):
            return tuning.stream_rows == 1
    if stores == STREAMED:
        # The rows kernel finishes one run before it begins the next.
        rows = 1 if draft.key.kind == ROWS else _rows_in_flight(draft)
        return longest_run >= 4 * LINE and rows >= tuning.stream_rows
    if stores == LINES and draft.key.kind == TRANSPOSE:
        return tuning.line_tiles > 0 and draft.loops[0].source % _CROWDED_PITCH != 0
    if stores == LINES:
        return tuning.stream_rows == 1 and _has_long_runs(draft)
    return longest_run < 2 * LINE or _spreads_over_l1(draft)


def _has_long_runs(draft: Draft) -> bool:
    """The ends of a run are not whole lines. Ends that get ordinary stores hold up the streaming for longer."""
    streams_ends = draft.key.kind == ROWS and draft.key.step
    run_bytes = (
        box_size(draft.piece, 0, draft.run_rank if streams_ends else max(draft.long, 0) + 1) * draft.destination_size
    )
    return run_bytes >= draft.tuning.line_run_bytes * (1 if streams_ends else 4)


def _rows_in_flight(draft: Draft) -> int:
    """How many separate runs of the destination a block writes."""
    rows = 1
    for dim in range(draft.run_rank, draft.rank):
        rows *= divide_up(draft.block[dim], draft.piece[dim]) * draft.piece[dim]
    return rows


def _spreads_over_l1(draft: Draft) -> bool:
    """False if the destination rows of a piece would evict each other before their lines are full."""
    way, in_one_set = draft.tuning.cache_way_bytes, 1
    for dim in range(draft.run_rank, draft.rank):
        in_one_set *= max(1, draft.piece[dim] * min(lowest_bit(draft.loops[dim].destination), way) // way)
    fills_lines = draft.key.vector_bytes and draft.width >= 4 and draft.key.rows * draft.width == LINE
    return draft.key.kind != TRANSPOSE or fills_lines or in_one_set <= L1_WAYS


def _streamed_run_length(draft: Draft) -> int:
    """As many elements as lie in few enough pages of the source, within the tuned bounds."""
    tuning, nearest = draft.tuning, draft.source_order.dims[0] if draft.source_order.count else 0
    most = divide_up(tuning.most_streamed_run_bytes, draft.destination_size)
    row = 1
    for dim in range(nearest):
        row *= draft.loops[dim].extent
    if nearest < draft.contiguous and row <= most:
        # Whole rows that follow each other make one long run. Cut, each would begin and end within a line.
        return most
    if draft.loops[0].extent <= 2 * most < 4 * draft.loops[0].extent:
        return max(draft.loops[0].extent, most)
    length, pages = 1, 1
    for dim in range(draft.contiguous):
        loop = draft.loops[dim]
        distance = min(max(abs(loop.source), 1), PAGE)
        count = min(loop.extent, max(1, tuning.source_pages * PAGE // (pages * distance)))
        length, pages = length * count, pages * max(1, count * distance // PAGE)
        if count < loop.extent:
            break
    return min(max(length, divide_up(tuning.least_streamed_run_bytes, draft.destination_size)), most)


def add_copy(batch: Batch, nest: Nest) -> bool:
    """Plan a normalised nest that is not empty, and add it to the batch. Peeling changes `nest` in place.

    A large transposition is peeled into a body on line boundaries, and its edges. When a pitch is a multiple of a line,
    all rows share one misalignment. Leaving out a few columns then lets each line of the source be loaded once, and
    leaving out a few rows lets each line of the destination be stored whole. The edges are a line wide, so they overlap
    the body, and take the same tiles.
    """
    size, written_size = nest.element.source_size, nest.element.destination_size
    tuning, nbytes, across = batch.tuning, written_size, 0
    for dim in range(nest.rank):
        nbytes *= nest.loops[dim].extent
        across = dim if nest.loops[dim].source == size else across
    is_transposition = across and nest.loops[0].destination == written_size and lowest_bit(size) == size <= LANE
    # The arrays of a group do not share one misalignment.
    if (
        is_transposition
        and nbytes >= max(tuning.far_bytes, tuning.cached_bytes)
        and not (batch.group and batch.group.count > 1)
    ):
        # Or-ed together, the pitches have a low bit set if any of them has.
        source_pitches, destination_pitches = 0, 0
        for dim in range(nest.rank):
            source_pitches |= nest.loops[dim].source if dim != across else 0
            destination_pitches |= nest.loops[dim].destination if dim else 0
        if source_pitches % LINE == 0 and not _peel(batch, nest, nest.loops[across], nest.source, size):
            return False
        # What is streamed through scratch needs no peeling of the destination: the carry aligns its stores.
        is_carried = nbytes >= tuning.stream_bytes and (nest.element.conversion or not tuning.line_tiles)
        if destination_pitches % LINE == 0 and not (
            is_carried or _peel(batch, nest, nest.loops[0], nest.destination, written_size)
        ):
            return False
    return _add_whole(batch, nest)


def _peel(batch: Batch, nest: Nest, loop: Loop, start: int, size: int) -> bool:
    """Leave `loop` with whole lines of the side that begins at `start`, and add the rest as copies of its own."""
    extent, line = loop.extent, LINE // size
    if start % size or extent * size < batch.tuning.peeled_bytes:
        return True
    head, batch.can_repeat = (-start & LINE - 1) // size, False
    tail = (extent - head) % line
    loop.extent = line
    if head and not _add_whole(batch, nest):
        return False
    _advance(nest, loop, extent - line)
    if tail and not _add_whole(batch, nest):
        return False
    _advance(nest, loop, head + line - extent)
    loop.extent = extent - head - tail
    return True


def _advance(nest: Nest, loop: Loop, steps: int) -> None:
    nest.source += steps * loop.source
    nest.destination += steps * loop.destination
    nest.coefficient += steps * loop.coefficient


def _add_whole(batch: Batch, nest: Nest) -> bool:
    schedule = earlier_schedule(batch, nest)
    if not schedule:
        schedule = make_schedule(batch, nest, batch.draft)
    return append(batch, nest, schedule) if schedule else False
