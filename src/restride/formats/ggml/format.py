"""What one of GGUF's block types declares: the place of each bit of a block, and its arithmetic.

A block holds its codes, one or two float16s, and in a k-quant small integer multipliers of those for each sub-block.
The methods generate code in which each lane is a block, so they read like the formulas for a single one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from restride.formats.ggml.lanes import Lanes, Rows
from restride.formats.packing import BitField, Packing
from restride.jit.code import Value


class Bits(NamedTuple):
    """`width` bits that begin `position` bits into a block."""

    position: int
    width: int


# Where a number lies, from its lowest bits up.
Place = Sequence[Bits]


def places(count: int, *fields: BitField) -> list[Place]:
    return [[Bits(8 * each.start + each.order(at) * each.bits, each.bits) for each in fields] for at in range(count)]


class Peaks(NamedTuple):
    """The largest magnitude among a block's positive values, and among its negative ones. 0 if there are none."""

    positive: Value
    negative: Value


class GgmlFormat(ABC):
    packing: Packing
    # The byte at which each float16 lies. The scale comes first.
    halves: tuple[int, ...]
    multipliers: Sequence[Place] = ()
    # How many values share their factors.
    sub_block = 32
    # The code that stands for level 0. Levels are signed bytes.
    zero = 0
    # How many vectors of blocks are quantised side by side. Each sum is a chain of additions in a fixed order, and
    # several chains hide one another's latency.
    chains = 2
    # Roughly how long quantising takes, over copying the values.
    cost = 2

    def __repr__(self) -> str:
        return type(self).__name__.lower()

    @property
    def block(self) -> int:
        return self.packing.codes

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes

    @property
    def sub_blocks(self) -> int:
        return self.block // self.sub_block

    @abstractmethod
    def encode(self, lanes: Lanes, values: Rows, peaks: Peaks, codes: Rows) -> Iterable[Value]:
        """Fill `codes`, four to a word. Gives the bits of each float16, and then each multiplier, as words.

        The result for a block with an infinity or a NaN is not used.
        """

    def factors(self, halves: Sequence[Value], multipliers: Sequence[Value]) -> list[Value]:
        """What `decode` takes for one sub-block, from the float16s as float32s and that sub-block's multipliers."""
        return list(halves)

    def decode(self, level: Value, factors: Sequence[Value]) -> Value:
        return level * factors[0]
