"""Turning a view of nested storage into plain loop nests.

A dim that is stored in tiles of 128 has the address `i % 128 * inner + i // 128 * outer`, which no stride describes.
But where `i % 128` does not wrap around, both terms move by a constant with each step. So the coordinate `i` joins the
nest as one more operand, and the nest is split until that holds. Indices 100 to 1000 give a part for the end of the
first tile, one for the whole tiles, and one for the start of the last.
"""

import math
from collections.abc import Iterator, Sequence

from restride.plan.nest import Loop, Nest

# Only a view that cuts across the tiles at many levels of nesting needs more parts. A copy through a temporary is then
# quicker than planning them.
MAX_PARTS = 4096


class TooManyPartsError(Exception):
    """A copy that has to go through a C-ordered temporary, because it would take too many launches."""


def resolve(nests: list[Nest], operand: int, leaves: Sequence[tuple[int, int]]) -> list[Nest]:
    """Add a nested dim's addresses to `operand`. Its coordinate is the nests' last operand, which is dropped.

    `leaves` are the dim's extents and byte strides, fastest first.
    """
    *lower, (_, top_stride) = leaves
    for extent, stride in lower:
        nests = [_take_digit(part, operand, extent, stride) for part in _without_carries(nests, extent)]

    def moved(column: tuple[int, ...]) -> tuple[int, ...]:
        return _added(column, operand, column[-1] * top_stride)[:-1]

    return [
        Nest(tuple(Loop(extent, moved(strides)) for extent, strides in loops), moved(offsets))
        for loops, offsets in nests
    ]


def _digit_step(loop: Loop, base: int) -> int:
    """How far one step moves `coordinate % base`, the short way round."""
    step: int = loop.strides[-1]
    forwards = step % base
    return forwards - base if 2 * forwards + (step < 0) > base else forwards


def _without_carries(nests: list[Nest], base: int) -> Iterator[Nest]:
    """Parts in which `coordinate % base` never wraps around."""
    pending, count = nests[::-1], 0
    while pending:
        nest = pending.pop()
        digit = Nest(
            tuple(Loop(loop.extent, (_digit_step(loop, base),)) for loop in nest.loops), (nest.offsets[-1] % base,)
        )
        low, high = digit.span(0)
        if low >= 0 and high < base:
            count += 1
            yield nest
        else:
            pending += _split(nest, digit, base)[::-1]
        if count + len(pending) > MAX_PARTS:
            raise TooManyPartsError(f"strides describe this view of nested storage only in over {MAX_PARTS} parts")


def _split(nest: Nest, digit: Nest, base: int) -> list[Nest]:
    """Cut `nest` towards parts that do not wrap around. `digit` has the same loops, over `coordinate % base`."""
    moving = sorted((extent, at, step) for at, (extent, (step,)) in enumerate(digit.loops) if step and extent > 1)
    for extent, position, step in moving:
        # After a whole period the digit is back where it was, so a loop over periods leaves it alone.
        if extent > (period := base // math.gcd(step, base)):
            loop, whole = nest.loops[position], extent // period * period
            periods = nest.replace(position, [Loop(period, loop.strides), loop.outside(period)])
            return [periods, nest.part(position, range(whole, extent))] if whole < extent else [periods]
    extent, position, step = moving[0]
    room = base - 1 - digit.offsets[0] if step > 0 else digit.offsets[0]
    cut = room // abs(step) + 1 if len(moving) == 1 else extent // 2
    return [nest.part(position, range(cut)), nest.part(position, range(cut, extent))]


def _take_digit(nest: Nest, operand: int, base: int, stride: int) -> Nest:
    """Move `coordinate % base` into the addresses, and leave `coordinate // base`."""

    def moved(column: tuple[int, ...], digit: int) -> tuple[int, ...]:
        return (*_added(column, operand, digit * stride)[:-1], (column[-1] - digit) // base)

    loops = (Loop(loop.extent, moved(loop.strides, _digit_step(loop, base))) for loop in nest.loops)
    return Nest(tuple(loops), moved(nest.offsets, nest.offsets[-1] % base))


def _added(column: tuple[int, ...], operand: int, amount: int) -> tuple[int, ...]:
    return (*column[:operand], column[operand] + amount, *column[operand + 1 :])
