"""What the planner hands to the drivers and the kernels: a schedule for each copy, and the copies of one launch."""

from typing import Annotated, cast

from restride.backends.cpu.draft import MAX_GROUP, Draft
from restride.backends.cpu.indexing import Indexing
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import FIRST_LOOP, GEOMETRY, Loop, Nest, Span, measure
from restride.jit import externs as c
from restride.jit.arena import Arena, clear_arena, keep, reserve
from restride.jit.code import Value
from restride.jit.externs import Object
from restride.jit.native import NULL, address, divide_up, python_object
from restride.jit.structs import Array, Inline, Struct, Table

_TUNING = python_object("tuning", "tuning")


class Offsets(Struct):
    """A table of `length` rows, which begins `distance` bytes after this struct."""

    distance: int
    length: int


def table_at(start: Value, columns: int) -> Table:
    distance, length = vars(Offsets.load(start)).values()
    return Table(start + distance, length, columns)


class Piece(Struct):
    """A kernel's arguments: the loops of one piece, less those that are compiled in."""

    width: int
    # The loop that the kernel runs itself.
    count: int
    source_step: int
    destination_step: int
    # The offsets of the places that the kernel reads side by side, such as a tile's rows, and of those it writes.
    reads: Annotated[Offsets, Inline()]
    writes: Annotated[Offsets, Inline()]
    # For each step of the other loops, the source's offset and the destination's.
    outer: Annotated[Offsets, Inline()]
    # For a kernel that casts with scale and bias: the row of the table for each of `writes`, and of `outer`.
    write_rows: Annotated[Offsets, Inline()]
    outer_rows: Annotated[Offsets, Inline()]


class Schedule(Struct):
    """How to run a copy, followed by its tables. It has no array's address, so copies of one geometry can share it."""

    nbytes: int
    # Addresses of generated code.
    driver: int
    kernel: int
    block_count: int
    # The bytes that the larger side moves.
    work: int
    # Whether the kernel streams lines, and so suits only a destination that is aligned as this one is.
    streams_lines: int
    # How many pieces ahead to prefetch; or if `ahead` is not 0, how many bytes.
    lookahead: int
    ahead: int
    # One run of a piece: its length, its step in the destination, and the distance to the next in scratch.
    run_length: int
    run_step: int
    pitch: int
    # With an index: the items of one block, how many ahead to prefetch, and where in the workspace their offsets go.
    chunk: int
    items_ahead: int
    offsets: int
    # A thread's workspace: its size, where its parts begin, and its number of carry slots.
    workspace: int
    carry: int
    tags: int
    scales: int
    biases: int
    slots: int
    # For each dim: the number of blocks, their extent, where the last begins, and the three strides.
    blocks: Annotated[Offsets, Inline()]
    # Within a block: the three offsets, and the first carry slot.
    pieces: Annotated[Offsets, Inline()]
    # Within a piece: the destination's offset and the coefficient's.
    runs: Annotated[Offsets, Inline()]
    # Within a run: the coefficient's offset, if it varies.
    pattern: Annotated[Offsets, Inline()]
    piece: Annotated[Piece, Inline()]


class Copy(Struct):
    """One copy of a batch. The blocks of all are numbered in one sequence, for the threads to share."""

    next: "Copy"
    schedule: Schedule
    source: int
    destination: int
    coefficient: int
    table: int
    # As in `Nest`.
    origin: int
    indexing: Indexing
    first_block: int
    end_block: int
    read: Annotated[Span, Inline()]
    written: Annotated[Span, Inline()]


class Claim(Struct):
    """The blocks that a thread has yet to copy. If `renew` is not 0, `renew(claim)` takes more from `job`."""

    block: int
    end_block: int
    renew: int
    job: int


class CopyGroup(Struct):
    """Copies that differ only in their addresses, and that follow one another at equal steps in the destination."""

    # The address of `interleave_copies.add_to_group`, which only the calls that need it compile.
    add: int
    count: int
    destination_step: int
    coefficient_step: int
    # How far each copy's source lies from the first one's.
    offsets: Annotated[Array[int], Inline(MAX_GROUP)]
    first: Annotated[Nest, Inline()]


class Batch(Arena):
    toolbox: Object
    tuning: Tuning
    # Null without an index. With one, each copy describes a single item, and is repeated for every entry.
    indexing: Indexing
    # Null unless copies are being grouped.
    group: CopyGroup
    first: Copy
    last: Copy
    count: int
    # Whether each copy's spans are worked out, to tell later if the copies can run together.
    needs_spans: int
    # Whether the generic kernel may stand in for one that is not compiled yet. Not so if the schedules will be kept.
    may_defer: int
    # Whether the copies would suit other arrays of the same shapes and strides, and will stay the best for them.
    can_repeat: int
    # Whether it is known that torch is not recording this call.
    is_unrecorded: int
    # Into how many shares each copy is cut: see `planner/interleave_copies.py`.
    turns: int
    # The bytes that all copies move, and the largest workspace that one needs.
    work: int
    workspace: int
    # The nest that the last schedule was made for, and the decisions that went into it.
    planned: Annotated[Nest, Inline()]
    draft: Annotated[Draft, Inline()]


def clear_batch(batch: Batch) -> None:
    clear_arena(batch)
    forget_copies(batch)
    batch.needs_spans = batch.can_repeat = True
    batch.may_defer = batch.is_unrecorded = False


def forget_copies(batch: Batch) -> None:
    batch.first, batch.last, batch.indexing, batch.group, batch.turns = NULL, NULL, NULL, NULL, 1
    batch.count = batch.work = batch.workspace = 0


def open_batch(batch: Batch, toolbox: Object) -> bool:
    clear_batch(batch)
    c.Py_IncRef(toolbox)
    return take_toolbox(batch, toolbox)


def take_toolbox(batch: Batch, toolbox: Object) -> bool:
    """Takes over a new reference, which may be 0."""
    batch.toolbox = keep(batch, toolbox)
    packed = keep(batch, c.PyObject_GetAttr(toolbox, _TUNING)) if batch.toolbox else 0
    if packed:
        batch.tuning = cast(Tuning, c.PyBytes_AsString(packed))
    return packed != 0


def earlier_schedule(batch: Batch, nest: Nest) -> Schedule:
    """The last copy's schedule if `nest` differs from it only in addresses, as a `stack`'s inputs do. Else null."""
    nbytes = FIRST_LOOP - GEOMETRY + nest.rank * Loop.NBYTES
    planned, given = address(batch.planned) + GEOMETRY, address(nest) + GEOMETRY
    if batch.last and not batch.last.schedule.streams_lines and c.memcmp(planned, given, nbytes) == 0:
        return batch.last.schedule
    c.memcpy(planned, given, nbytes)
    return cast(Schedule, 0)


def append(batch: Batch, nest: Nest, schedule: Schedule) -> bool:
    copy = append_scheduled(batch, schedule)
    if not copy:
        return False
    if batch.needs_spans:
        measure(nest, copy.read, copy.written)
    copy.source, copy.destination = nest.source, nest.destination
    copy.coefficient, copy.table, copy.origin = nest.coefficient, nest.table, nest.origin
    return True


def append_scheduled(batch: Batch, schedule: Schedule) -> Copy:
    """Add a copy that has a schedule already. The caller fills in the addresses that the schedule's driver reads."""
    copy = cast(Copy, reserve(batch, Copy.NBYTES))
    if not copy:
        return NULL
    copy.next, copy.schedule = NULL, schedule
    if batch.last:
        copy.first_block, batch.last.next = batch.last.end_block, copy
    else:
        copy.first_block, batch.first = 0, copy
    chunks = divide_up(batch.indexing.count, schedule.chunk) if batch.indexing else 1
    copy.indexing, copy.end_block = batch.indexing, copy.first_block + chunks * schedule.block_count
    batch.last, batch.count = copy, batch.count + 1
    batch.work, batch.workspace = batch.work + schedule.work, max(batch.workspace, schedule.workspace)
    return copy
