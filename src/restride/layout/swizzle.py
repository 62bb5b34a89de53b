"""CuTe's `Swizzle`, and how far it takes a set of offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from restride.layout.notation import integer

# Offsets stay within a signed 64-bit word.
_MAX_BITS = 62
# Finding the highest offset looks at this many offsets at most, in some tens of milliseconds.
_MAX_SEARCHED = 1 << 22


@dataclass(frozen=True, init=False, repr=False)
class Swizzle:
    """Permutes offsets: it XORs `bits` bits into those that are `shift` places lower, and keeps the lowest `base`.

    With a negative `shift`, the lower bits are XORed into the higher.

    >>> [restride.layout.Swizzle(1, 0, 2)(offset) for offset in range(8)]
    [0, 1, 2, 3, 5, 4, 7, 6]
    """

    bits: int
    base: int
    shift: int

    def __init__(self, bits: SupportsIndex, base: SupportsIndex, shift: SupportsIndex) -> None:
        self.__dict__.update(bits=integer(bits, "bits"), base=integer(base, "base"), shift=integer(shift, "shift"))
        if self.bits < 0 or self.base < 0:
            raise ValueError(f"{self!r} has a negative count of bits; bits and base are 0 or more")
        if abs(self.shift) < self.bits:
            raise ValueError(f"{self!r} would change the bits that it reads; abs(shift) must be {self.bits} or more")
        if self.bits + self.base + abs(self.shift) > _MAX_BITS:
            raise ValueError(f"{self!r} is too wide: the limit of bits + base + abs(shift) is {_MAX_BITS}")

    def __call__(self, offset: SupportsIndex) -> int:
        swizzled: int = apply(self, integer(offset, "offset"))
        return swizzled

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"

    def __repr__(self) -> str:
        return f"Swizzle({self.bits}, {self.base}, {self.shift})"


def apply(swizzle: Swizzle, offsets: Any) -> Any:
    """Swizzle anything that has the bitwise operators: an integer, an array, or a value in generated code."""
    read = offsets & ((1 << swizzle.bits) - 1 << swizzle.base + max(swizzle.shift, 0))
    return offsets ^ (read >> swizzle.shift if swizzle.shift > 0 else read << -swizzle.shift)


def period(swizzle: Swizzle) -> int:
    """`swizzle(offset + period) == swizzle(offset) + period`."""
    return 1 << swizzle.base + abs(swizzle.shift) + swizzle.bits if swizzle.bits else 1


def highest_offset(swizzle: Swizzle, start: int, leaves: Sequence[tuple[int, int]]) -> int:
    """The highest of `swizzle(start + offset)`, over the offsets of a layout's leaves, none of which is empty.

    A swizzle permutes offsets within aligned blocks. So only the block that holds the highest offset is searched.
    """
    top = start + sum(max(0, (extent - 1) * stride) for extent, stride in leaves)
    within = top % (period(swizzle) >> max(swizzle.shift, 0) or 1)
    count = min(within, sum((extent - 1) * abs(stride) for extent, stride in leaves)) + 1
    if count > _MAX_SEARCHED:
        raise ValueError(f"{swizzle} rearranges {count:,} offsets at the end of the layout; the limit is 2^22")
    is_below_top = np.zeros(count, bool)
    is_below_top[0] = True
    for extent, stride in leaves:
        covered = 1
        while covered < extent and 0 < covered * abs(stride) < count:
            steps = min(covered, extent - covered)
            is_below_top[steps * abs(stride) :] |= is_below_top[: -steps * abs(stride)]
            covered += steps
    block = top - within
    return block + int((apply(swizzle, within - np.flatnonzero(is_below_top)) ^ (swizzle(block) ^ block)).max())
