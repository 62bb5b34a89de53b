"""The loop that each thread runs: claim blocks, and hand each of their pieces to a kernel and then to the flush."""

from restride.backends.cpu.flush import Flush, Flusher
from restride.backends.cpu.tuning import LINE
from restride.jit.code import I64, POINTER, VOID, Code, Value, Variable
from restride.jit.record import Fields, Record
from restride.jit.target import Target

SCHEDULE = Record(
    # Addresses of generated code.
    "driver",
    "kernel",
    # The bytes that each side spans, relative to its array's pointer, for the overlap check.
    "source_low",
    "source_high",
    "destination_low",
    "destination_high",
    # Where the first block lies.
    "source_offset",
    "destination_offset",
    "coefficient_offset",
    "block_count",
    "threads",
    "release_gil",
    "lookahead",
    # One run of a piece: its length, its step in the destination, and the distance to the next in scratch.
    "run_length",
    "run_step",
    "pitch",
    # A thread's workspace: its size, where its parts begin, and its number of carry slots.
    "workspace",
    "carry",
    "tags",
    "scales",
    "biases",
    "slots",
    blocks=6,  # for each dim: the number of blocks, their extent, where the last begins, and the three strides
    pieces=4,  # within a block: the three offsets, and the first carry slot
    runs=2,  # within a piece: the destination's offset and the coefficient's
    pattern=1,  # within a run: the coefficient's offset, if it varies
    arguments=1,  # the kernel's own record
)

# A range of the blocks of one launch. Threads claim `share` at a time, from `next_block` up to `end_block`.
JOB = Record("schedule", "source", "destination", "coefficients", "share", "next_block", "end_block")


def generate_driver(code: Code, flush: Flush | None, target: Target) -> None:
    """Define `drive(job)`, which returns 0 if it could not allocate its workspace, having done nothing."""
    with code.function("drive", I64, POINTER) as (job,):
        schedule_address, source, destination, coefficients = (
            JOB.field(job, name).load(POINTER) for name in ("schedule", "source", "destination", "coefficients")
        )
        schedule = SCHEDULE.read(schedule_address)
        share, end = (JOB.field(job, name).load() for name in ("share", "end_block"))
        flusher = None
        if flush:
            allocation = code.call("malloc", POINTER, schedule.workspace + LINE)
            with code.when(allocation.equals(0)):
                code.finish(code.word(0))
            flusher = Flusher(flush, schedule, allocation + -allocation.address() % LINE, coefficients, target)

        with code.forever() as done:
            first = JOB.field(job, "next_block").atomic_update("add", share)
            done.when(first >= end)
            with code.loop((first + share).minimum(end), start=first) as block:
                _copy_block(schedule, block, source, destination, flusher)

        if flusher:
            flusher.finish()
            code.call("free", VOID, allocation)
        code.finish(code.word(1))


def _copy_block(schedule: Fields, block: Value, source: Value, destination: Value, flusher: Flusher | None) -> None:
    code, pieces = block.code, schedule["pieces"]
    kernel, arguments = schedule.kernel.cast("inttoptr", "ptr"), schedule["arguments"].start
    origin, next_origin = _block_origin(schedule, block), _block_origin(schedule, block + 1)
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
        if flusher is None:
            code.call(kernel, VOID, source + read, destination + written, arguments, later_read - read)
        else:
            flusher.prepare(destination + written, first_slot)
            code.call(kernel, VOID, source + read, flusher.scratch, arguments, later_read - read)
            flusher.write(destination + written, coefficient, first_slot, later_written - written)


def _block_origin(schedule: Fields, block: Value) -> list[Value]:
    rest = Variable(block)
    origin = [
        Variable(base) for base in (schedule.source_offset, schedule.destination_offset, schedule.coefficient_offset)
    ]
    with schedule["blocks"].each() as (count, extent, last_start, *strides):
        start = (rest.get() % count * extent).minimum(last_start)
        rest.set(rest.get() // count)
        for offset, stride in zip(origin, strides):
            offset.set(offset.get() + start * stride)
    return [offset.get() for offset in origin]
