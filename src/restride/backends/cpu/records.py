"""What the planner hands to the driver and the kernels."""

from typing import Annotated

from restride.backends.cpu.indexing import Indexing
from restride.backends.nest import Span
from restride.jit.code import Value
from restride.jit.record import Table
from restride.jit.structs import Inline, Struct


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
