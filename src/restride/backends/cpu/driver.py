"""The loop that a thread runs on one copy: hand each piece of its blocks to a kernel, and then to the flush."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from restride.backends.cpu.flush import Flush, Flusher
from restride.backends.cpu.records import Claim, Copy, Schedule, table_at
from restride.jit.code import POINTER, VOID, Code, Value, Variable
from restride.jit.native import pointer
from restride.jit.record import Table
from restride.jit.target import Target


def generate_driver(code: Code, flush: Flush | None, target: Target) -> None:
    with driving(code, flush, target) as (copy, schedule, block, flusher, _):
        copy_block(copy, schedule, block_origin(schedule, block), block_origin(schedule, block + 1), flusher)


@contextmanager
def driving(code: Code, flush: Flush | None, target: Target) -> Iterator[tuple[Any, Any, Value, Flusher | None, Value]]:
    """Define `drive(copy, claim, workspace)`. It renews the claim for as long as that stays within the copy.

    The body of the `with` generates the code for one block. It gets the copy, its schedule, the block's number within
    the copy, the `Flusher` and the workspace.
    """
    with code.function("drive", VOID, POINTER, POINTER, POINTER) as (copy_address, claim, workspace):
        copy = Copy.load(copy_address)
        schedule = Schedule.load(copy.schedule)
        flusher = Flusher(flush, schedule, workspace, pointer(copy.table), target) if flush else None
        with code.forever() as done:
            held = Claim.load(claim)
            stop = held.end_block.minimum(copy.end_block)
            done.when(held.block >= stop)
            with code.loop(stop, start=held.block) as block:
                yield copy, schedule, block - copy.first_block, flusher, workspace
            Claim.place(claim, "block").store(stop)
            with code.when(stop.equals(held.end_block) & held.renew.differs(0)):
                code.call(pointer(held.renew), VOID, claim)
        if flusher:
            flusher.finish()
        if target.is_x86:
            # Streaming stores are not ordered with others, such as the one that tells a thread that this one is done.
            with code.when(schedule.streams_lines.differs(0) | int(bool(flush and flush.streaming))):
                code.call("llvm.x86.sse.sfence", VOID)


def copy_block(
    copy: Any, schedule: Any, origin: list[Value], next_origin: list[Value], flusher: Flusher | None
) -> None:
    """The last pieces prefetch the first of the block at `next_origin`."""
    code, pieces, kernel = origin[0].code, table_at(schedule.pieces, 4), pointer(schedule.kernel)
    source, destination = pointer(copy.source), pointer(copy.destination)
    with code.loop(pieces.length) as piece:
        *offsets, first_slot = pieces.row(piece)
        read, written, coefficient = (base + offset for base, offset in zip(origin, offsets))
        later = piece + schedule.lookahead
        wraps = later >= pieces.length
        later_read, later_written = (
            wraps.select(next_base, base) + offset
            for base, next_base, offset in zip(
                origin[:2], next_origin, pieces.row(wraps.select(later - pieces.length, later))
            )
        )
        ahead = schedule.ahead.equals(0).select(later_read - read, schedule.ahead)
        arguments = schedule.piece, ahead, pointer(copy.table), copy.coefficient + coefficient, later_written - written
        if flusher is None:
            code.call(kernel, VOID, source + read, destination + written, *arguments)
        else:
            flusher.prepare(destination + written, first_slot)
            code.call(kernel, VOID, source + read, flusher.scratch, *arguments)
            flusher.write(destination + written, copy.coefficient + coefficient, first_slot, later_written - written)


def block_origin(schedule: Any, block: Value) -> list[Value]:
    return box_origin(table_at(schedule.blocks, 6), block)


def box_origin(dims: Table, box: Value) -> list[Value]:
    """Each operand's offset at box number `box`.

    A row of `dims` has the number of boxes along a dim, their extent, where the last begins, and the strides.
    """
    rest = Variable(box)
    origin = [Variable(box.like(0)) for _ in range(dims.columns - 3)]
    with dims.each() as (count, extent, last_start, *strides):
        start = (rest.get() % count * extent).minimum(last_start)
        rest.set(rest.get() // count)
        for offset, stride in zip(origin, strides):
            offset.set(offset.get() + start * stride)
    return [offset.get() for offset in origin]
