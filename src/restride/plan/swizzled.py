"""A checked copy between a swizzled buffer and a strided array, as loop nests over the offsets before the swizzle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from restride.layout.swizzle import Swizzle
from restride.plan.conversion import find_conversion
from restride.plan.nest import Loop, Nest
from restride.plan.plan import Transfer

# The operands of a `SwizzledCopy`'s nests. The array's offsets count bytes, and the buffer's count elements.
ARRAY, BUFFER = range(2)


class SwizzledCopy(NamedTuple):
    """The element at the buffer's `offset` lies `swizzle(offset) * step` bytes into it."""

    nests: tuple[Nest, ...]
    swizzle: Swizzle
    step: int
    writes_buffer: bool
    # The array's and the buffer's.
    dtypes: tuple[np.dtype, np.dtype]

    @staticmethod
    def of(transfer: Transfer, swizzle: Swizzle, offset: int, step: int, writes_buffer: bool) -> SwizzledCopy:
        """In `transfer`, the buffer is dense and not swizzled. Its layout begins at element `offset`."""
        array, buffer = (0, 1) if writes_buffer else (1, 0)
        sides = transfer.source, transfer.destination
        dtypes = sides[array].storage.dtype, sides[buffer].storage.dtype

        def column(numbers: tuple[int, ...], start: int = 0) -> tuple[int, ...]:
            return numbers[array], start + numbers[buffer] // dtypes[BUFFER].itemsize, 0

        is_empty = 0 in transfer.shape or dtypes[BUFFER].itemsize == 0
        nests = [
            Nest(tuple(Loop(extent, column(strides)) for extent, strides in loops), column(offsets, offset))
            for loops, offsets in ([] if is_empty else transfer.nests())
        ]
        return SwizzledCopy(tuple(nest.normalised() for nest in nests), swizzle, step, writes_buffer, dtypes)

    @property
    def sides(self) -> tuple[int, int]:
        """The operand that is read, and the one that is written."""
        return (ARRAY, BUFFER) if self.writes_buffer else (BUFFER, ARRAY)

    @property
    def itemsize(self) -> int:
        return self.dtypes[BUFFER].itemsize

    @property
    def widest(self) -> int:
        return max(dtype.itemsize for dtype in self.dtypes)

    @property
    def is_cast(self) -> bool:
        return find_conversion(self.dtypes[self.sides[0]], self.dtypes[self.sides[1]]) is not None
