"""A copy as the kernels' planners see it, and the launches that they make of it."""

import math
from typing import NamedTuple

from restride.backends.cuda import tuning
from restride.backends.cuda.block import Kernel
from restride.backends.cuda.indexing import Loop
from restride.plan.conversion import Conversion


class Element(NamedTuple):
    source_bytes: int
    destination_bytes: int
    conversion: Conversion | None

    @property
    def is_affine(self) -> bool:
        return self.conversion is not None and self.conversion.affine

    @property
    def widest_load(self) -> int:
        """A widening cast loads less, so that a thread stores one vector and its neighbour the next."""
        return min(tuning.VECTOR, tuning.VECTOR * self.source_bytes // self.destination_bytes)


class Problem(NamedTuple):
    """`source` and `destination` are the first element's addresses, of which only the alignment counts here."""

    loops: tuple[Loop, ...]
    element: Element
    source: int
    destination: int
    coefficient: int = 0

    def reach(self, side: str) -> tuple[int, int]:
        """The lowest and the highest place of an element."""
        steps = [(loop.extent - 1) * getattr(loop, side) for loop in self.loops]
        first: int = getattr(self, side)
        return first + sum(min(step, 0) for step in steps), first + sum(max(step, 0) for step in steps)

    def alignment(self, side: str) -> int:
        """Of every element."""
        return math.gcd(tuning.VECTOR, getattr(self, side), *(getattr(loop, side) for loop in self.loops))

    def part(self, dim: int, start: int, stop: int) -> "Problem":
        loop = self.loops[dim]
        kept = [loop._replace(extent=stop - start)] if stop - start > 1 else []
        return Problem(
            (*self.loops[:dim], *kept, *self.loops[dim + 1 :]),
            self.element,
            self.source + start * loop.source,
            self.destination + start * loop.destination,
            self.coefficient + start * loop.coefficient,
        )

    def index_bits(self, count: int) -> int:
        """The width for this copy's offsets, and for indices up to `count`."""
        span = max(high - low for low, high in map(self.reach, ("source", "destination")))
        return 32 if count <= tuning.MAX_32_BIT_COUNT and span + tuning.MAX_BOX_BYTES <= tuning.MAX_32_BIT_SPAN else 64


class Step(NamedTuple):
    """One launch. Its table of scales and biases starts at row `first_row` of the whole one."""

    kernel: Kernel
    blocks: int
    words: dict[str, int]
    source: int
    destination: int
    first_row: int


def make_step(kernel: Kernel, problem: Problem, blocks: int, words: dict[str, int]) -> Step:
    first_row = problem.reach("coefficient")[0]
    words = {**words, "row": problem.coefficient - first_row}
    return Step(kernel, min(blocks, tuning.MAX_BLOCKS), words, problem.source, problem.destination, first_row)
