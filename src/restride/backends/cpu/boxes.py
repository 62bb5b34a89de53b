"""Cutting the index space of a copy into equal boxes.

There are no ragged edges: the last box along a dim moves back and overlaps its neighbour, so some elements are copied
twice. The functions here choose sizes that keep that waste small.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# How much waste is worth taking to avoid a box of twice, or half, the wanted size.
_COST_OF_DOUBLING = 0.08


class Loop(NamedTuple):
    """A plan's `Dim` with every size known."""

    extent: int
    source: int
    destination: int
    coefficient: int = 0


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def starts(extent: int, size: int) -> list[int]:
    """Where boxes of `size` begin along a dim of `extent`."""
    return [*range(0, extent - size, size), extent - size]


def offsets(positions: Iterable[Iterable[int]]) -> list[int]:
    """Every sum of one position from each dim. The first dim varies fastest."""
    sums = [0]
    for dim in positions:
        sums = [position + inner for position in dim for inner in sums]
    return sums


def source_offsets(loops: Iterable[Loop]) -> list[int]:
    return offsets([index * loop.source for index in range(loop.extent)] for loop in loops if loop.extent > 1)


def destination_offsets(loops: Iterable[Loop]) -> list[int]:
    return offsets([index * loop.destination for index in range(loop.extent)] for loop in loops if loop.extent > 1)


@functools.lru_cache(maxsize=4096)
def cut(extent: int, wanted: int, inner: int = 1, tile: int = 1) -> int:
    """How much of a dim a box takes: about `wanted`.

    Each index stands for `inner` elements, which are handled `tile` at a time. A box holds a tile if the dim does.
    """
    least = min(extent, max(ceil_div(wanted, 2), ceil_div(tile, inner)))
    most = min(extent, max(2 * wanted, least))
    candidates: Iterable[int] = range(least, most + 1)
    if most - least > 16:
        multiple = tile // math.gcd(tile, inner)
        even = [ceil_div(extent, ceil_div(extent, size)) for size in (least, wanted, wanted * 5 // 4, most)]
        sizes = [*even, *(ceil_div(size, multiple) * multiple for size in even)]
        candidates = sorted({min(max(size, least), most) for size in sizes})

    def cost(size: int) -> float:
        work = ceil_div(extent, size) * ceil_div(size * inner, tile) * tile
        return work / (extent * inner) + _COST_OF_DOUBLING * abs(math.log2(size / wanted))

    return min(candidates, key=cost)


def cover(box: list[int], extents: Sequence[int], order: Iterable[int], wanted: int) -> None:
    """Grow `box` along the dims in `order`, each whole before the next, until it spans about `wanted` along them."""
    spanned = 1
    for dim in order:
        if 4 * spanned >= 3 * wanted:
            return
        box[dim] = grow(box[dim], extents[dim], ceil_div(wanted, spanned))
        if box[dim] < extents[dim]:
            return
        spanned *= extents[dim]


def enlarge(box: list[int], extents: Sequence[int], wanted: int) -> None:
    """Grow `box`, innermost dim first, until it holds about `wanted` elements."""
    for dim, extent in enumerate(extents):
        size = math.prod(box)
        if 4 * size >= 3 * wanted:
            return
        box[dim] = grow(box[dim], extent, ceil_div(wanted * box[dim], size))
        if box[dim] < extent:
            return


def grow(size: int, extent: int, wanted: int) -> int:
    """A multiple of `size` near `wanted`, or the whole `extent`."""
    if 4 * size >= 3 * wanted or size == extent:
        return size
    return min(extent, size * cut(ceil_div(extent, size), ceil_div(wanted, size)))
