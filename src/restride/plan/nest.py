"""A loop nest over any number of operands: the form in which every backend gets a copy.

    for i in range(4):          # Loop(4, (1, 30))
        for j in range(30):     # Loop(30, (4, 1))
            destination[i * 30 + j] = source[i + j * 4]

Each operand has an offset, and a stride in each loop. They count bytes for an array and rows for a table.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from restride.layout.core import span
from restride.layout.expression import evaluate, product

# An int, or an `Expression` in the plan of an exported kernel.
Number: TypeAlias = Any

# The operands of a copy. The third is its table of scales and biases.
SOURCE, DESTINATION, COEFFICIENT = range(3)


class Loop(NamedTuple):
    extent: Number
    strides: tuple[Number, ...]

    @property
    def source(self) -> Number:
        return self.strides[SOURCE]

    @property
    def destination(self) -> Number:
        return self.strides[DESTINATION]

    @property
    def coefficient(self) -> Number:
        return self.strides[COEFFICIENT]

    def stepped(self, extent: Number, step: Number) -> Loop:
        """The loop that takes `extent` steps, each as long as `step` of this one's."""
        return Loop(extent, tuple([stride * step for stride in self.strides]))

    def outside(self, inner: int) -> Loop:
        """The loop over whole runs of `inner` steps."""
        return self.stepped(self.extent // inner, inner)


# Stands in for a loop that a nest lacks.
ONCE = Loop(1, (0, 0, 0))


class Nest(NamedTuple):
    """`loops` run from innermost to outermost. `offsets` say where each operand's first element is."""

    loops: tuple[Loop, ...]
    offsets: tuple[Number, ...]

    @property
    def size(self) -> Number:
        return product(loop.extent for loop in self.loops)

    def span(self, operand: int) -> tuple[int, int]:
        """The lowest and the highest offset of an operand's elements."""
        low, high = span((loop.extent, loop.strides[operand]) for loop in self.loops)
        return self.offsets[operand] + low, self.offsets[operand] + high

    def replace(self, position: int, loops: Iterable[Loop], start: Number = 0) -> Nest:
        """Move `start` steps along one loop, then put `loops` in its place, less those that run once."""
        offsets = (offset + start * stride for offset, stride in zip(self.offsets, self.loops[position].strides))
        kept = (loop for loop in loops if loop.extent != 1)
        return Nest((*self.loops[:position], *kept, *self.loops[position + 1 :]), tuple(offsets))

    def part(self, position: int, indices: range) -> Nest:
        """Keep only `indices` of one loop."""
        return self.replace(position, [self.loops[position].stepped(len(indices), indices.step)], indices.start)

    def reversed(self, position: int) -> Nest:
        loop = self.loops[position]
        return self.replace(position, [loop.stepped(loop.extent, -1)], loop.extent - 1)

    def merged(self) -> Nest:
        """Join neighbouring loops wherever the outer one continues the inner one for every operand."""
        loops: list[Loop] = []
        for loop in self.loops:
            if loops and loop == loops[-1].stepped(loop.extent, loops[-1].extent):
                loops[-1] = Loop(loops[-1].extent * loop.extent, loops[-1].strides)
            elif loop.extent != 1:
                loops.append(loop)
        return Nest(tuple(loops), self.offsets)

    def in_units(self, itemsize: int, unit: int) -> Nest:
        """The same copy of `itemsize`-byte elements, in elements of `unit` bytes.

        `unit` may exceed `itemsize` where neighbouring elements are contiguous on both sides.
        """
        run, *outer = Nest((Loop(itemsize, (1, 1, 0)), *self.loops), self.offsets).merged().loops or (ONCE,)
        if run.strides != (1, 1, 0):  # single bytes that do not adjoin
            return self.merged()
        return Nest((run, *outer), self.offsets).replace(0, [run.outside(unit)])

    def normalised(self) -> Nest:
        """The same copy, walking forwards through the destination in as few loops as can do it."""
        # Reversed, so that the dims of a C-ordered result stay in order where dynamic strides tie.
        nest = Nest(tuple([loop for loop in self.loops[::-1] if loop.extent != 1]), self.offsets)
        for position, loop in enumerate(nest.loops):
            if evaluate(loop.destination) < 0:
                nest = nest.reversed(position)
        return Nest(tuple(sorted(nest.loops, key=lambda loop: evaluate(loop.destination))), nest.offsets).merged()
