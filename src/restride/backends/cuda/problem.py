"""A copy as the kernels' planners see it, and the launches that they make of it.

The planners are traced into recipes (`jit/recipes.py`), so a size may be a `TracedInteger`. Whatever goes into a
kernel's description is first made an int with `operator.index`, and the recipe then has a branch for each value.
"""

from functools import reduce
from operator import index, or_
from typing import NamedTuple

from restride.backends.cuda import tuning
from restride.backends.cuda.kernel import KernelSpec
from restride.jit.recipes import smaller
from restride.jit.structs import WORD
from restride.plan.conversion import Conversion
from restride.plan.nest import COEFFICIENT, DESTINATION, ONCE, SOURCE, Loop, Nest


def alignment_of(widest: int, *numbers: int) -> int:
    """The largest power of two that divides all of `numbers`, up to `widest`, which is a power of two itself."""
    combined = reduce(or_, numbers, widest)
    return index(combined & -combined)


class ElementKind(NamedTuple):
    source_bytes: int
    destination_bytes: int
    conversion: Conversion | None

    @property
    def table_bytes(self) -> int:
        """The room for scales and biases among a kernel's parameters, or for their address."""
        if not (self.conversion and self.conversion.affine):
            return 0
        return WORD if self.conversion.table_on_device else tuning.TABLE_BYTES

    @property
    def widest_load(self) -> int:
        """The bytes of source that become one vector. Loading more would leave gaps between a warp's stores."""
        return min(tuning.VECTOR, tuning.VECTOR * self.source_bytes // self.destination_bytes)


class Problem(NamedTuple):
    """The nest's offsets are the first element's addresses, of which only the alignment counts here."""

    nest: Nest
    element: ElementKind

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.nest.loops

    def alignment(self, operand: int) -> int:
        """The alignment that every element of `operand` has, up to a vector's."""
        return alignment_of(tuning.VECTOR, self.nest.offsets[operand], *(loop.strides[operand] for loop in self.loops))

    def part(self, dim: int, start: int, stop: int) -> "Problem":
        return Problem(self.nest.replace(dim, [self.loops[dim]._replace(extent=stop - start)], start), self.element)

    def in_units(self, widest: int) -> "Problem":
        """Without a cast, elements are only bytes: take the widest unit that is whole and aligned on both sides."""
        if self.element.conversion:
            return self
        run, *outer = (in_bytes := self.nest.in_units(self.element.source_bytes, 1)).loops or (ONCE,)
        strides = (stride for loop in outer for stride in loop.strides)
        unit = alignment_of(widest, run.extent, *self.nest.offsets, *strides) if run.strides == (1, 1, 0) else 1
        return Problem(in_bytes.in_units(1, unit), ElementKind(unit, unit, None))

    def index_bits(self, *counts: int) -> int:
        """32 or 64: the bits needed for this copy's offsets, and for indices up to each of `counts`."""
        spans = (high - low + tuning.MAX_BOX_BYTES for low, high in map(self.nest.span, (SOURCE, DESTINATION)))
        are_few = all(count <= tuning.MAX_32_BIT_COUNT for count in counts)
        return 32 if are_few and all(span <= tuning.MAX_32_BIT_SPAN for span in spans) else 64


class Launch(NamedTuple):
    """One launch. Its table of scales and biases is `row_count` rows of the whole one, from `first_row` on."""

    kernel: KernelSpec
    blocks: int
    words: dict[str, int]
    source: int
    destination: int
    first_row: int = 0
    row_count: int = 0


def make_launch(kernel: KernelSpec, problem: Problem, blocks: int, words: dict[str, int]) -> Launch:
    source, destination, row = problem.nest.offsets
    first_row, last_row = problem.nest.span(COEFFICIENT)
    words = {**words, "row": row - first_row}
    blocks = smaller(blocks, tuning.MAX_BLOCKS)
    return Launch(kernel, blocks, words, source, destination, first_row, last_row + 1 - first_row)


def reach_of(stride: int) -> int:
    """For sorting: the size of a stride, with 0 as the largest."""
    return abs(stride) or 1 << 62
