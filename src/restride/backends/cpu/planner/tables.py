"""Writing a draft's decisions out as a schedule, with the tables of offsets that the driver and the kernel walk."""

from typing import cast

from restride.backends.cpu.batch import Batch, Offsets, Schedule
from restride.backends.cpu.draft import GATHER, GENERIC, LINES, ROWS, STAGED, STREAMED, Draft, box_size, group_size
from restride.backends.cpu.tuning import LINE, PADDING
from restride.backends.nest import MAX_LOOPS
from restride.jit.arena import reserve
from restride.jit.native import NULL, address, divide_up, local_words, round_up
from restride.jit.structs import WORD, Array

# A loop this long hides its own overhead, so the plain kernel need not loop over the piece's longest dim.
_LONG_LOOP = 8


def pack_schedule(batch: Batch, draft: Draft) -> Schedule:
    piece, staged = draft.piece, draft.key.stores >= STAGED
    casts = (draft.key.conversion and not staged and draft.key.kind != GENERIC) or draft.key.kind == GATHER
    # Choose the kernel's own loop. Streamed rows must keep to the destination's order. Rows that are cast get no such
    # loop, because scale and bias are looked up for each step of the outer loops.
    if draft.key.kind >= ROWS and not casts:
        for dim in range(draft.folded, min(draft.rank, 2) if draft.key.stores == LINES else draft.rank):
            if dim == draft.tabled:
                continue
            if draft.long < 0 or min(piece[dim], _LONG_LOOP) > min(piece[draft.long], _LONG_LOOP):
                draft.long = dim
    pieces, outer = 1, 1
    for dim in range(draft.rank):
        if draft.block[dim] != piece[dim]:
            pieces *= divide_up(draft.block[dim], piece[dim])
        if _is_outer(draft, dim):
            outer *= piece[dim]
    run_length = box_size(piece, 0, draft.run_rank) if staged else 0
    runs = box_size(piece, draft.run_rank, draft.rank) if staged else 0
    words = 6 * draft.rank + 4 * pieces + 2 * (outer + runs + 1) + (run_length if draft.key.varying else 0)
    words += group_size(draft, draft.reads) + 2 * group_size(draft, draft.writes) + (outer if casts else 0)
    schedule = cast(Schedule, reserve(batch, Schedule.NBYTES + words * WORD))
    if not schedule:
        return NULL
    schedule.nbytes, schedule.workspace, schedule.streams_lines = Schedule.NBYTES, 0, draft.key.stores == LINES
    schedule.work = draft.elements * max(draft.source_size, draft.destination_size)
    schedule.lookahead, schedule.ahead = min(draft.lookahead, pieces), draft.ahead

    # The strides with which the kernel writes.
    written = local_words(MAX_LOOPS)
    for dim in range(draft.rank):
        written[dim] = draft.loops[dim].destination
    _pack_blocks(schedule, draft)
    slots = _pack_pieces(schedule, draft, runs)
    if staged:
        _pack_flush(schedule, draft, written, run_length, slots if draft.key.stores == STREAMED else 0)
    _pack_piece(schedule, draft, written)
    if casts:
        _pack_rows(schedule, draft)
    return schedule


def _is_outer(draft: Draft, dim: int) -> bool:
    return not draft.handled >> dim & 1 and dim != draft.long


def _start_table(schedule: Schedule, table: Offsets, columns: int) -> Array[int]:
    """Begin a table at the schedule's end, with one row of zeros."""
    words = cast(Array[int], address(schedule) + schedule.nbytes)
    table.distance, table.length = address(words) - address(table), 1
    for column in range(columns):
        words[column] = 0
    schedule.nbytes += columns * WORD
    return words


def _repeat(schedule: Schedule, table: Offsets, columns: int, count: int, stride: int, second_stride: int) -> None:
    """Repeat the last table's rows for `count` steps of a loop, which has a stride for each of one or two columns."""
    words, length = cast(Array[int], address(table) + table.distance), table.length * columns
    for position in range(length, length * count):
        words[position] = words[position - length] + (second_stride if position & columns - 1 else stride)
    table.length *= count
    schedule.nbytes += length * (count - 1) * WORD


def _use_offsets(table: Offsets, columns: int, count: int, offsets: Array[int]) -> None:
    """After `_repeat` for the tabled dim: make its `count` steps in the first column go to `offsets`."""
    words, length = cast(Array[int], address(table) + table.distance), table.length // count
    for row in range(length, table.length):
        words[row * columns] = words[row % length * columns] + offsets[row // length]


def _pack_blocks(schedule: Schedule, draft: Draft) -> None:
    schedule.block_count = 1
    row = _start_table(schedule, schedule.blocks, 0)
    schedule.blocks.length = 0
    for dim in range(draft.rank):
        loop, extent = draft.loops[dim], draft.block[dim]
        if extent != loop.extent:
            row[0], row[1], row[2] = divide_up(loop.extent, extent), extent, loop.extent - extent
            row[3], row[4], row[5] = loop.source, loop.destination, loop.coefficient
            schedule.block_count *= row[0]
            schedule.blocks.length += 1
            schedule.nbytes += 6 * WORD
            row = cast(Array[int], address(row) + 6 * WORD)


def _pack_pieces(schedule: Schedule, draft: Draft, runs: int) -> int:
    """List a block's pieces in the source's order, and give the number of carry slots."""
    words, length, slots, order = _start_table(schedule, schedule.pieces, 4), 4, runs, draft.source_order
    # Dims that stay in place in the source come last.
    for position in range(order.count + draft.rank):
        dim = order.dims[position] if position < order.count else position - order.count
        loop, size, last = draft.loops[dim], draft.piece[dim], draft.block[dim] - draft.piece[dim]
        if last == 0 or (position >= order.count and loop.source):
            continue
        count = divide_up(last, size) + 1
        # A step along a run continues it, and so must find the same slots.
        slot_step = 0 if dim < draft.run_rank else slots
        for index in range(1, count):
            start, shift = min(index * size, last), index * length
            for row in range(0, length, 4):
                words[shift + row] = words[row] + start * loop.source
                words[shift + row + 1] = words[row + 1] + start * loop.destination
                words[shift + row + 2] = words[row + 2] + start * loop.coefficient
                words[shift + row + 3] = words[row + 3] + index * slot_step
        length, slots = length * count, slots * count if slot_step else slots
    schedule.pieces.length = length >> 2
    schedule.nbytes += (length - 4) * WORD
    return slots


def _pack_flush(schedule: Schedule, draft: Draft, written: Array[int], run_length: int, slots: int) -> None:
    run_bytes = run_length * draft.source_size
    # An odd number of lines, so that the runs of a piece spread over all the sets of L1.
    schedule.pitch = run_bytes if run_bytes < LINE else round_up(run_bytes, LINE) | LINE
    schedule.run_length = run_length if draft.key.conversion else run_bytes
    schedule.run_step, schedule.slots = draft.loops[0].destination, slots
    stride = draft.source_size
    for dim in range(draft.rank):
        written[dim] = schedule.pitch if dim == draft.run_rank else stride
        stride = written[dim] * draft.piece[dim]

    _start_table(schedule, schedule.runs, 2)
    for dim in range(draft.run_rank, draft.rank):
        _repeat(
            schedule, schedule.runs, 2, draft.piece[dim], draft.loops[dim].destination, draft.loops[dim].coefficient
        )
    _start_table(schedule, schedule.pattern, 1)
    for dim in range(draft.run_rank if draft.key.varying else 0):
        _repeat(schedule, schedule.pattern, 1, draft.piece[dim], draft.loops[dim].coefficient, 0)

    expanded = round_up(schedule.pattern.length * WORD + PADDING, LINE)
    schedule.carry = round_up(schedule.runs.length * schedule.pitch + 2 * PADDING, LINE)
    schedule.tags = schedule.carry + slots * LINE + PADDING
    schedule.scales = round_up(schedule.tags + slots * WORD + PADDING, LINE)
    schedule.biases = schedule.scales + expanded
    schedule.workspace = schedule.biases + expanded


def _pack_piece(schedule: Schedule, draft: Draft, written: Array[int]) -> None:
    packed, loops, piece = schedule.piece, draft.loops, draft.piece
    packed.width = draft.source_size * (piece[0] if draft.folded else 1)
    packed.count, packed.source_step, packed.destination_step = 1, 0, 0
    if draft.long >= 0:
        packed.count = piece[draft.long]
        packed.source_step, packed.destination_step = loops[draft.long].source, written[draft.long]
    _start_table(schedule, packed.reads, 1)
    for position in range(draft.reads.count):
        dim = draft.reads.dims[position]
        _repeat(schedule, packed.reads, 1, piece[dim], loops[dim].source, 0)
        if dim == draft.tabled:
            _use_offsets(packed.reads, 1, piece[dim], draft.offsets)
    _start_table(schedule, packed.writes, 1)
    for position in range(draft.writes.count):
        dim = draft.writes.dims[position]
        _repeat(schedule, packed.writes, 1, piece[dim], written[dim], 0)
    _start_table(schedule, packed.outer, 2)
    for dim in range(draft.rank):
        if _is_outer(draft, dim):
            _repeat(schedule, packed.outer, 2, piece[dim], loops[dim].source, written[dim])
            if dim == draft.tabled:
                _use_offsets(packed.outer, 2, piece[dim], draft.offsets)


def _pack_rows(schedule: Schedule, draft: Draft) -> None:
    packed = schedule.piece
    _start_table(schedule, packed.write_rows, 1)
    for position in range(draft.writes.count):
        dim = draft.writes.dims[position]
        _repeat(schedule, packed.write_rows, 1, draft.piece[dim], draft.loops[dim].coefficient, 0)
    _start_table(schedule, packed.outer_rows, 1)
    for dim in range(draft.rank):
        if _is_outer(draft, dim):
            _repeat(schedule, packed.outer_rows, 1, draft.piece[dim], draft.loops[dim].coefficient, 0)
