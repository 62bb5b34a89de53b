"""`gather` on the CPU: every element has an entry of its own, so the index is the third operand of an ordinary nest.

A loop's `coefficient` is its stride in the index. The loop along the gathered dim does not move in the source: the
entry does that. Threads claim boxes of the innermost loops. A row along which the index repeats, as after `expand`,
moves whole.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, cast

from restride.backends.cpu.batch import Batch, Schedule, append_scheduled
from restride.backends.cpu.copy_driver import block_origin, driving
from restride.backends.cpu.indexing import Index
from restride.backends.cpu.kernels.moves import move_bytes
from restride.backends.nest import Loop, Nest, conversions
from restride.caches import Cache
from restride.jit import cache, compiler
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.casts import convert
from restride.jit.code import POINTER, Code, Value, Variable, integers
from restride.jit.native import (
    address,
    divide_up,
    floor_power_of_two,
    local,
    place_of,
    pointer,
    python_object,
)
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.jit.target import Target
from restride.plan.conversion import Conversion

_BOX_LOOPS, _UNROLLED = 4, 4
# A box's loops may run in any order, so its entries and its part of the result must stay in L1.
_BOX_BYTES = 32 << 10
# A shorter loop gives up the innermost place to the box's longest.
_SHORT_LOOP = 8
# Elements of this many bytes or more go to memcpy.
_MEMCPY_BYTES = 256


class _Box(Struct):
    """The gathered dim's extent and stride, the bytes of an element, and the address of the flag for a bad entry."""

    extent: int
    stride: int
    width: int
    flag: int
    loops: Annotated[Array[Loop], Inline(_BOX_LOOPS)]


class _BlockDim(Struct):
    """A row of `Schedule.blocks`."""

    count: int
    extent: int
    last_start: int
    source: int
    destination: int
    index: int


@dataclass(frozen=True)
class ElementDriver:
    """Moves elements of `chunk` bytes, or if not `exact`, of under twice that. With a `chunk` of 0 it only checks."""

    chunk: int
    exact: bool
    entry_bytes: int
    conversion: Conversion | None

    def generate(self, code: Code, target: Target) -> None:
        with driving(code, None, target) as (copy, schedule, block, _, _), ExitStack() as loops:
            box, origin = _Box.load(pointer(copy.table)), block_origin(schedule, block)
            places = [
                pointer(start) + at for start, at in zip((copy.source, copy.destination, copy.coefficient), origin)
            ]
            inner, *outer = (Loop.load(box.loops + at * Loop.NBYTES) for at in range(_BOX_LOOPS))
            for loop in reversed(outer):
                step = loops.enter_context(code.loop(loop.extent))
                places = [place + step * stride for place, stride in zip(places, _strides(loop))]
            cursors, left = list(map(Variable, places)), Variable(inner.extent)

            def entry_at(step: int) -> Value:
                place: Value = cursors[2].get() + inner.coefficient * step
                return place.load(integers(self.entry_bytes)).resize(64, signed=True)

            def move(entry: Value, step: int) -> None:
                if self.chunk:
                    start = cursors[0].get() + inner.source * step + entry * box.stride
                    self._move(start, cursors[1].get() + inner.destination * step, box.width, target)

            def advance(steps: int) -> None:
                for cursor, stride in zip(cursors, _strides(inner)):
                    cursor.set(cursor.get() + stride * steps)

            # The usual entry takes one comparison. The second loop takes over at one that is negative or too large.
            with code.forever() as done:
                done.when(left.get() < _UNROLLED)
                for position in range(_UNROLLED):
                    done.when((entry := entry_at(position)).compare("uge", "", box.extent))
                    move(entry, position)
                advance(_UNROLLED)
                left.set(left.get() - _UNROLLED)
            with code.loop(left.get()):
                entry = entry_at(0)
                entry = (entry < 0).select(entry + box.extent, entry)
                with code.when(entry.compare("uge", "", box.extent)):
                    pointer(box.flag).store(code.word(1))
                move(entry.intrinsic("umin", box.extent - 1), 0)
                advance(1)

    def _move(self, start: Value, end: Value, width: Value, target: Target) -> None:
        if self.conversion:
            end.store(convert(start.load(integers(self.chunk)), self.conversion, target))
        elif self.chunk == _MEMCPY_BYTES:
            start.code.call("memcpy", POINTER, end, start, width)
        else:
            move_bytes(start, end, width, self.chunk, self.exact)


def _strides(loop: Any) -> tuple[Value, Value, Value]:
    return loop.source, loop.destination, loop.coefficient


def _load(key: tuple[Target, int]) -> int:
    """The number holds the fields of an `ElementDriver`, as `add_elements` packs them."""
    target, digits = key
    driver = ElementDriver(digits >> 2 & 1023, bool(digits & 2), 4 << (digits & 1), conversions[digits >> 12])

    def generate() -> str:
        driver.generate(code := Code(), target)
        return str(code)

    cache.loaded_kernels.add(found := compiler.load_generated(repr(driver), generate, target, "drive"))
    return found


_DRIVERS = python_object("element_drivers", Cache(_load))
_TARGET = python_object("target", "target")


def add_elements(batch: Batch, nest: Nest, index: Index, only_checks: bool) -> bool:
    """Add a normalised nest, whose `coefficient` is the index's address. The gathered dim is not empty.

    An entry that is out of range sets `index.has_stray_entry`.
    """
    element, row = nest.element, nest.loops[0]
    is_row = not (row.coefficient or element.conversion) and row.source == row.destination == element.source_size
    width, rank = element.source_size * (row.extent if is_row else 1), nest.rank - is_row
    chunk = 0 if only_checks else min(floor_power_of_two(width), _MEMCPY_BYTES)
    digits = element.conversion << 12 | chunk << 2 | (chunk == width) << 1 | index.is_wide
    driver = _find_driver(batch, index.is_wide if only_checks else digits)
    nbytes = Schedule.NBYTES + _Box.NBYTES + rank * _BlockDim.NBYTES
    schedule = cast(Schedule, reserve(batch, nbytes) if driver else 0)
    if not schedule:
        return False
    c.memset(address(schedule), 0, nbytes)
    box = cast(_Box, address(schedule) + Schedule.NBYTES)
    box.extent, box.stride, box.width, box.flag = index.extent, index.strides[0], width, place_of(index.has_stray_entry)
    dims = cast(Array[_BlockDim], address(box) + _Box.NBYTES)
    schedule.blocks.distance, schedule.blocks.length = address(dims) - address(schedule.blocks), rank
    schedule.driver, schedule.block_count, schedule.work = driver, 1, max(width, element.destination_size) + WORD
    room, longest = max(_BOX_BYTES // schedule.work, 1), 0
    for position in range(_BOX_LOOPS):
        box.loops[position].extent = 1
    for position in range(rank):
        loop, dim = nest.loops[position + is_row], dims[position]
        dim.count = divide_up(loop.extent, room if position < _BOX_LOOPS else 1)
        dim.extent = divide_up(loop.extent, dim.count)
        dim.last_start, room = loop.extent - dim.extent, room // dim.extent
        dim.source, dim.destination, dim.index = loop.source, loop.destination, loop.coefficient
        schedule.block_count, schedule.work = schedule.block_count * dim.count, schedule.work * loop.extent
        if position < _BOX_LOOPS:
            box.loops[position] = loop
            box.loops[position].extent = dim.extent
            longest = position if dim.extent > box.loops[longest].extent else longest
    if longest and box.loops[0].extent < _SHORT_LOOP:
        short = local(Loop)
        c.memcpy(address(short), address(box.loops[0]), Loop.NBYTES)
        box.loops[0] = box.loops[longest]
        box.loops[longest] = short
    copy = append_scheduled(batch, schedule)
    if not copy:
        return False
    copy.source, copy.destination, copy.coefficient = nest.source, nest.destination, nest.coefficient
    copy.table = address(box)
    return True


def _find_driver(batch: Batch, digits: int) -> int:
    number, key = keep(batch, c.PyLong_FromSsize_t(digits)), keep(batch, c.PyTuple_New(2))
    target = keep(batch, c.PyObject_GetAttr(batch.toolbox, _TARGET)) if number and key else 0
    if not target:
        return 0
    c.Py_IncRef(target)
    c.Py_IncRef(number)
    cast(c.Tuple, key).items[0], cast(c.Tuple, key).items[1] = target, number
    driver = keep(batch, c.PyObject_GetItem(_DRIVERS, key))
    return c.PyLong_AsSsize_t(driver) if driver else 0
