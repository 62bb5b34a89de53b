"""The same memory in elements of another width."""

from __future__ import annotations

import math
from typing import SupportsIndex, TypeVar, cast

from restride.layout.compose import AnyLeaf, replace_leaves
from restride.layout.core import Layout, SwizzledLayout, leaves, require_layout
from restride.layout.expression import ceil_quotient, quotient
from restride.layout.notation import integer
from restride.layout.swizzle import Swizzle

_Recast = TypeVar("_Recast", bound=Layout | SwizzledLayout | Swizzle)


def recast_layout(new_type_bits: SupportsIndex, old_type_bits: SupportsIndex, src_layout: _Recast) -> _Recast:
    """The layout, nested alike, whose elements of `new_type_bits` cover the bits that those of `src_layout` cover.

    >>> print(restride.layout.recast_layout(32, 8, restride.Layout((4, 8), (8, 1))))
    (4,2):(2,1)
    """
    new, old = integer(new_type_bits, "new_type_bits"), integer(old_type_bits, "old_type_bits")
    if min(new, old) < 1:
        raise ValueError(f"new_type_bits={new} and old_type_bits={old} must both be 1 or more")
    joined, parts = new // math.gcd(new, old), old // math.gcd(new, old)
    try:
        return cast(_Recast, _recast(src_layout, joined, parts))
    except ValueError as error:
        raise ValueError(f"cannot recast {src_layout} from {old} bits to {new}: {error}") from None


def _recast(layout: Layout | SwizzledLayout | Swizzle, joined: int, parts: int) -> Layout | SwizzledLayout | Swizzle:
    """`joined` old elements have the bits of `parts` new ones: from 16 bits to 24, that is 3 and 2."""
    if isinstance(layout, Swizzle):
        return _recast_swizzle(layout, joined, parts)
    if isinstance(layout, SwizzledLayout):
        swizzle, offset = _recast_swizzle(layout.swizzle, joined, parts), quotient(layout.offset, joined)
        if offset is None:
            raise ValueError(f"its offset is not a multiple of {joined}")
        return SwizzledLayout(swizzle, offset * parts, _split(_join(layout.layout, joined), parts))
    require_layout(layout, "recast_layout")
    return _split(_join(layout, joined), parts)


def _recast_swizzle(swizzle: Swizzle, joined: int, parts: int) -> Swizzle:
    base = swizzle.base + parts.bit_length() - joined.bit_length()
    if swizzle.bits and (joined * parts).bit_count() > 1:
        raise ValueError("under a swizzle, one width must be the other times a power of two")
    if swizzle.bits and base < 0:
        raise ValueError(f"the swizzle keeps only {1 << swizzle.base} elements together, and a new one takes {joined}")
    return Swizzle(swizzle.bits, max(base, 0), swizzle.shift)


def _join(layout: Layout, count: int) -> Layout:
    """Join every `count` neighbours in memory into one element: with 4, (4,8):(8,1) becomes (4,2):(2,1)."""
    if count == 1:
        return layout
    old, filled = leaves(layout), 1
    shortened: dict[int, AnyLeaf] = {}
    while filled < count:
        position = next((at for at, (extent, stride) in enumerate(old) if stride == filled and extent != 1), None)
        if position is None:
            raise ValueError(f"a new element takes {count} neighbours, and no mode goes on at stride {filled}")
        extent, wanted = old[position][0], count // filled
        taken = extent if isinstance(extent, int) and extent and wanted % extent == 0 else wanted
        left = quotient(extent, taken)
        if left is None:
            raise ValueError(f"the extent at stride {filled} must be a multiple of {wanted}, and it is {extent}")
        shortened[position], filled = (left, 1), filled * taken

    def scaled(position: int) -> list[AnyLeaf]:
        extent, stride = old[position]
        if position not in shortened and extent != 1 and quotient(stride, count) is None:
            raise ValueError(f"the stride of {Layout(extent, stride)} must be a multiple of {count}")
        return [shortened.get(position, (extent, ceil_quotient(stride, count)))]

    return replace_leaves(layout.shape, map(scaled, range(len(old))))


def _split(layout: Layout, count: int) -> Layout:
    """Split each element into `count`, along the first leaf of stride 1: if possible, a leaf longer than 1."""
    if count == 1:
        return layout
    old = leaves(layout)
    adjacent = [(extent == 1, position) for position, (extent, stride) in enumerate(old) if stride == 1]
    if not adjacent:
        raise ValueError("no mode has stride 1, so none can take the parts of an element")
    _, chosen = min(adjacent)
    new = (
        [(extent * count, 1) if at == chosen else (extent, stride * count)] for at, (extent, stride) in enumerate(old)
    )
    return replace_leaves(layout.shape, new)
