"""The loop that a thread runs on a swizzled copy's tiles. To the pool they are the blocks of a copy."""

from typing import NamedTuple

from restride.backends.cpu.batch import Schedule
from restride.backends.cpu.copy_driver import box_origin, driving
from restride.backends.cpu.staging import run_copy
from restride.backends.cpu.tuning import LANE
from restride.backends.cpu.vectors import byte_range, concatenate
from restride.jit import cache, compiler
from restride.jit.code import BIT, VOID, Code, Value, integers
from restride.jit.native import pointer
from restride.jit.record import Fields, Record
from restride.jit.target import Target
from restride.layout.swizzle import Swizzle, apply
from restride.plan.swizzled import ARRAY, BUFFER

# Wider stores into NumPy's arrays, which are aligned to 16 bytes, would nearly all straddle two lines.
_STORE_BYTES = 32

# The driver's arguments, stored just after the `Schedule`.
JOB = Record(
    # Where the first tile begins: in the array in bytes, and in the buffer in elements, which are `step` bytes apart.
    *("array_start", "buffer_start", "step"),
    # The address and the size of the table of moves.
    *("moves", "moves_bytes"),
    # For a staged tile: the address of the `Copy` between the array and scratch, and scratch's place in the workspace.
    *("staging", "scratch"),
    # For each loop: the number of tiles, their extent, where the last begins, and the two strides.
    tiles=5,
)


class Mover(NamedTuple):
    """Code that follows a table of moves. A row has offsets: of one store, of its `loads`, and of lines to prefetch."""

    writes_buffer: bool
    is_staged: bool
    unit_bytes: int
    loads: int
    prefetches: int
    entry_bytes: int
    streams: bool
    # None if the table is swizzled already. Otherwise its offsets in the buffer are in elements, and the code swizzles.
    swizzle: Swizzle | None


def load_driver(mover: Mover, target: Target) -> int:
    def generate() -> str:
        code = Code()
        with driving(code, None, target) as (copy, _, tile, _, workspace):
            job, ends = JOB.read(copy.schedule + Schedule.NBYTES), (pointer(copy.source), pointer(copy.destination))
            array, buffer = ends if mover.writes_buffer else ends[::-1]
            _run_tile(mover, job, array, buffer, tile, workspace)
        return str(code)

    address = compiler.load_generated(repr(mover), generate, target, "drive")
    cache.loaded_kernels.add(address)
    return address


def _run_tile(mover: Mover, job: Fields, array: Value, buffer: Value, tile: Value, workspace: Value) -> None:
    def places(origin: list[Value]) -> list[Value]:
        return [array + job.array_start + origin[ARRAY], buffer + (job.buffer_start + origin[BUFFER]) * job.step]

    origin = box_origin(job["tiles"], tile)
    in_array, in_buffer = places(origin)
    unswizzled = workspace + job.scratch if mover.is_staged else in_array
    upcoming = places(box_origin(job["tiles"], tile + 1))[ARRAY if mover.writes_buffer else BUFFER]

    def swizzled(entry: Value) -> Value:
        if mover.swizzle is None:
            return in_buffer + entry
        offset: Value = apply(mover.swizzle, job.buffer_start + origin[BUFFER] + entry)
        return buffer + offset * job.step

    if mover.is_staged and mover.writes_buffer:
        run_copy(pointer(job.staging), in_array, unswizzled, workspace)
    columns, width = 1 + mover.loads + mover.prefetches, mover.entry_bytes
    with tile.code.loop(job.moves + job.moves_bytes, start=job.moves, step=columns * width) as row:
        entries = [(pointer(row) + at * width).load(integers(width)).resize(64, signed=True) for at in range(columns)]
        store, loads = entries[0], entries[1 : 1 + mover.loads]
        for line in entries[1 + mover.loads :]:
            (upcoming + line).prefetch(level=2)
        if mover.writes_buffer:
            _move(mover, [unswizzled + entry for entry in loads], swizzled(store))
        else:
            _move(mover, list(map(swizzled, loads)), unswizzled + store)
    if mover.is_staged and not mover.writes_buffer:
        run_copy(pointer(job.staging), unswizzled, in_array, workspace)


def _move(mover: Mover, sources: list[Value], destination: Value) -> None:
    code, size = destination.code, mover.unit_bytes
    if len(sources) == 1 and not mover.streams:
        code.call("llvm.memcpy.p0.p0.i64", VOID, destination, sources[0], code.word(size), code.constant(BIT, 0))
        return
    word = min(size, 8)
    vector = concatenate([source.load(integers(word, size // word)) for source in sources])
    part_bytes = min(vector.type.nbytes, LANE if mover.streams else _STORE_BYTES)
    for start in range(0, vector.type.nbytes, part_bytes):
        store = Value.stream if mover.streams else Value.store
        store(destination + start, byte_range(vector, start, part_bytes))
