"""The kernel that adds items up through an index, which is the gradient of a copy through that index.

It does not use the copy driver, whose last tile overlaps its neighbour and so would be added twice. One thread adds the
items in the order of the index, so the sums are the same on every CPU.
"""

from collections.abc import Callable

from restride.jit import compiler
from restride.jit.builtin import as_builtin
from restride.jit.code import I32, I64, POINTER, VOID, Code, Type, Value, Variable, integers
from restride.jit.structs import WORD
from restride.jit.target import Target, host_target

_NAME = "scatter_add"


def load_scatter_add(float_bytes: int, entry_bytes: int, level: str = "") -> Callable[..., int]:
    """The builtin `scatter_add(total, items, index, outer, extent, count, width, step)`, for float32 or float64.

    The first three are addresses. `total` has shape (outer, extent, width), `items` (outer, count, width) and `index`
    (count,), all in C order. `step` is the bytes from one element of `items` to the next: `float_bytes`, or 0.

    It sets `total` to zero, and then does `total[:, index[i]] += items[:, i]` for each i. A negative entry counts from
    the end. It gives 1, or stops and gives 0 at an entry that is out of range.
    """
    target, element = host_target(level), Type("float" if float_bytes == 4 else "double")
    identity = f"{_NAME} {float_bytes} {entry_bytes}"
    address = compiler.load_generated(identity, lambda: _generate(element, entry_bytes, target), target, _NAME)
    return as_builtin(address, _NAME)


def _generate(element: Type, entry_bytes: int, target: Target) -> str:
    code = Code()
    with code.function(_NAME, I64, I64, POINTER, I64) as (_, arguments, _):
        numbers = [code.call("PyLong_AsSsize_t", I64, (arguments + at * WORD).load()) for at in range(8)]
        total, items, index = (number.cast("inttoptr", "ptr") for number in numbers[:3])
        outer, extent, count, width, step = numbers[3:]
        row_bytes, thread = width * element.nbytes, code.call("PyEval_SaveThread", I64)

        def finish(status: int) -> None:
            code.call("PyEval_RestoreThread", VOID, thread)
            code.finish(code.call("PyLong_FromSsize_t", I64, code.word(status)))

        def add_items(add_row: Callable[[Value, Value], None]) -> None:
            with code.loop(outer) as plane:
                sums, added = total + plane * extent * row_bytes, items + plane * count * width * step
                code.call("memset", POINTER, sums, code.constant(I32, 0), extent * row_bytes)
                with code.loop(count) as position:
                    entry = (index + position * entry_bytes).load(integers(entry_bytes)).resize(64, signed=True)
                    place = (entry < 0).select(entry + extent, entry)
                    with code.when((place < 0) | (place >= extent)):
                        finish(0)
                    add_row(sums + place * row_bytes, added + position * width * step)
            finish(1)

        lanes = target.vector_bytes // element.nbytes
        with code.when(width.equals(1)):
            add_items(lambda row, item: row.store(row.load(element) + item.load(element)))
        for repeats in code.cases(step.equals(0)):
            add_items(lambda row, item: _add_row(row, item, row_bytes, element, lanes, repeats))  # noqa: B023
    return str(code)


def _add_row(row: Value, item: Value, nbytes: Value, element: Type, lanes: int, repeats: bool) -> None:
    """Add whole vectors, and then the rest in vectors of half the width, a quarter, and so on down to one lane."""
    code = row.code
    done = Variable(code.word(0))
    while lanes:
        vector = Type(element.element, lanes)
        end = nbytes & -vector.nbytes
        with code.loop(end, start=done.get(), step=vector.nbytes) as offset:
            added = item.load(element).splat(lanes) if repeats else (item + offset).load(vector)
            (row + offset).store((row + offset).load(vector) + added)
        done.set(end)
        lanes //= 2
