"""The kernel that adds items up through an index, which is the gradient of a copy through that index.

It does not use the copy driver, whose last tile overlaps its neighbour and so would be added twice. One thread adds the
items in the order of the index, so the sums are the same on every CPU.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from restride.jit import casts, compiler
from restride.jit.builtin import as_builtin
from restride.jit.code import I32, I64, POINTER, VOID, Code, Type, Value, Variable, integers
from restride.jit.structs import WORD
from restride.jit.target import Target, host_target

_NAME = "scatter_add"


class _Sum(NamedTuple):
    """The builtin's arguments, and the bytes of an entry of the index."""

    total: Value
    items: Value
    entries: Value
    outer: Value
    extent: Value
    length: Value
    width: Value
    step: Value
    entry_bytes: int


def load_scatter_add(dtype: np.dtype, entry_bytes: int, level: str = "") -> Callable[..., int]:
    """The builtin `scatter_add(total, items, entries, outer, extent, length, width, step)`, for floats of `dtype`.

    The first three are addresses. `total` has shape (outer, extent, width), `items` (outer, length, width) and
    `entries` (length,), all in C order. `step` is the bytes from one element of `items` to the next: its size, or 0.

    It sets `total` to zero, and then does `total[:, entries[i]] += items[:, i]` for each i. A negative entry counts
    from the end. 16-bit floats are added in float32. It gives 1, or 0 if an entry is out of range or memory ran out.
    """
    target, identity = host_target(level), f"{_NAME} {dtype.name} {entry_bytes}"
    address = compiler.load_generated(identity, lambda: _generate(dtype, entry_bytes, target), target, _NAME)
    return as_builtin(address, _NAME)


def _generate(dtype: np.dtype, entry_bytes: int, target: Target) -> str:
    code = Code()
    with code.function(_NAME, I64, I64, POINTER, I64) as (_, arguments, _):
        numbers = [code.call("PyLong_AsSsize_t", I64, (arguments + at * WORD).load()) for at in range(8)]
        total, items, entries = (number.cast("inttoptr", "ptr") for number in numbers[:3])
        outer, extent, length, width, step = numbers[3:]
        given = _Sum(total, items, entries, outer, extent, length, width, step, entry_bytes)
        thread = code.call("PyEval_SaveThread", I64)

        def finish(status: int) -> None:
            code.call("PyEval_RestoreThread", VOID, thread)
            code.finish(code.call("PyLong_FromSsize_t", I64, code.word(status)))

        (_sum_each_place if dtype.itemsize == 2 else _add_each_item)(given, dtype, target, finish)
    return str(code)


def _add_each_item(given: _Sum, dtype: np.dtype, target: Target, finish: Callable[[int], None]) -> None:
    """Clear `total`, and add each item to its place there."""
    code, size, element = given.total.code, dtype.itemsize, "float" if dtype.itemsize == 4 else "double"

    def add_items(width: Value, lanes: int, repeats: bool) -> None:
        with code.loop(given.outer) as plane:
            sums = given.total + plane * given.extent * width * size
            code.call("memset", POINTER, sums, code.constant(I32, 0), given.extent * width * size)
            with code.loop(given.length) as position:
                row = sums + _place_of(given, position, lambda: finish(0)) * width * size
                item = given.items + (plane * given.length + position) * width * given.step
                for column, count in _vectors(width, lanes):
                    vector, place = Type(element, count), row + column * size
                    added = item.load(Type(element)).splat(count) if repeats else (item + column * size).load(vector)
                    place.store(place.load(vector) + added)
        finish(1)

    # With a constant width, LLVM drops the loops along a row.
    with code.when(given.width.equals(1)):
        add_items(code.word(1), 1, False)
    for repeats in code.cases(given.step.equals(0)):
        add_items(given.width, target.vector_bytes // size, repeats)


def _sum_each_place(given: _Sum, dtype: np.dtype, target: Target, finish: Callable[[int], None]) -> None:
    """Add up the items of each place in registers, so that the sum is rounded to 16 bits only once.

    The items of a place are a linked list of their positions plus 1, which ends with 0. `firsts` has the head for each
    place, and `nexts` the link for each position.
    """
    code, width = given.total.code, given.width
    firsts = code.call("calloc", POINTER, given.extent + given.length, code.word(WORD))
    with code.when(firsts.address().equals(0)):
        finish(0)
    nexts = firsts + given.extent * WORD

    def free_and_finish(status: int) -> None:
        code.call("free", VOID, firsts)
        finish(status)

    with code.loop(given.length) as from_end:
        position = given.length - 1 - from_end
        first = firsts + _place_of(given, position, lambda: free_and_finish(0)) * WORD
        (nexts + position * WORD).store(first.load())
        first.store(position + 1)
    for repeats in code.cases(given.step.equals(0)):
        with code.loop(given.outer) as plane, code.loop(given.extent) as place:
            row, head = given.total + (plane * given.extent + place) * width * 2, (firsts + place * WORD).load()
            for column, count in _vectors(width, target.vector_bytes // 4):
                total, link = Variable(code.constant(Type("float", count), 0.0)), Variable(head)
                with code.forever() as exit:
                    exit.when(link.get().equals(0))
                    position = link.get() - 1
                    item = given.items + ((plane * given.length + position) * width + column) * given.step
                    bits = item.load(integers(2)).splat(count) if repeats else item.load(integers(2, count))
                    total.set(total.get() + casts.decode(bits, dtype, target))
                    link.set((nexts + position * WORD).load())
                (row + column * 2).store(casts.encode(total.get(), dtype, target))
    free_and_finish(1)


def _place_of(given: _Sum, position: Value, refuse: Callable[[], None]) -> Value:
    """The entry at `position`, counted from the front. It is read only once, since another thread may change it."""
    entry = (given.entries + position * given.entry_bytes).load(integers(given.entry_bytes)).resize(64, signed=True)
    place = (entry < 0).select(entry + given.extent, entry)
    with place.code.when((place < 0) | (place >= given.extent)):
        refuse()
    return place


def _vectors(width: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Loops that cover a row exactly: whole vectors, then half a vector, a quarter, and so on down to one lane.

    The body of the `for` is generated once for each loop, with its first column and its number of lanes.
    """
    start = width.code.word(0)
    while lanes:
        end = width & -lanes
        with width.code.loop(end, start=start, step=lanes) as column:
            yield column, lanes
        start, lanes = end, lanes // 2
