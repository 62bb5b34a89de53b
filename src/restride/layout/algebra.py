"""The core of the algebra of layouts. Results print as CuTe's do wherever CuTe is right."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, cast, overload

from restride.layout.compose import AnyLeaf, compose, compose_dynamic, from_leaves, merge
from restride.layout.core import (
    LaidOut,
    Layout,
    LayoutT,
    SwizzledLayout,
    from_modes,
    is_static,
    leaves,
    modes,
    plain_layout,
    require_layout,
    span,
    static_leaves,
    static_offset,
)
from restride.layout.expression import (
    Expression,
    Size,
    at_most,
    below,
    ceil_quotient,
    magnitude,
    product,
    quotient,
    same,
)
from restride.layout.notation import MAX_NESTING, integer
from restride.layout.swizzle import Swizzle, highest_offset

# A tuple applies its entries to the modes in turn. An integer n stands for n:1, and None leaves a mode alone.
Tiler: TypeAlias = "Layout | SupportsIndex | Expression | Sequence[Tiler] | None"


class PlacedLeaf(NamedTuple):
    stride: Size
    extent: Size
    # How far the layout's index moves for one step along this leaf.
    place: Size


def size(layout: LaidOut) -> int | Any:
    """The number of indices. It is an expression if an extent is dynamic."""
    return product(extent for extent, _ in leaves(plain_layout(layout)))


def cosize(layout: Layout | SwizzledLayout) -> int | Any:
    """The length of the shortest buffer that holds every offset: from the lowest, or if swizzled, from 0."""
    if not isinstance(layout, SwizzledLayout):
        require_layout(layout, "cosize")
        return 1 + sum((extent - 1) * magnitude(stride) for extent, stride in leaves(layout)) if size(layout) else 0
    start, pairs = static_offset(layout, "cosize under a swizzle"), static_leaves(layout.layout)
    if size(layout) == 0:
        return 0
    if start + span(pairs)[0] < 0:
        raise ValueError(f"{layout} reaches negative offsets, which no buffer holds")
    return highest_offset(layout.swizzle, start, pairs) + 1


def coalesce(layout: LayoutT) -> LayoutT:
    """The flat layout with the fewest modes for which `result(i) == layout(i)`."""
    merged = from_leaves(merge(leaves(plain_layout(layout))))
    return layout._through(merged, 0)


def filter(input: LayoutT) -> LayoutT:
    """`coalesce` without the modes of stride 0, which only repeat offsets.

    >>> print(restride.layout.filter(restride.Layout((4, 3, 2), (1, 0, 4))))
    8:1
    """
    plain = plain_layout(input)
    kept = [leaf for leaf in leaves(plain) if leaf[0] == 0 or not is_broadcast(plain, *leaf)]
    return input._through(from_leaves(merge(kept)), 0)


@overload
def composition(layout: Swizzle, tiler: Layout, *, extend: bool = False) -> SwizzledLayout: ...
@overload
def composition(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT: ...
def composition(layout: Any, tiler: Any, *, extend: bool = False) -> Any:
    """The layout for which `result(c) == layout(tiler(c))` at every coordinate `c` of `tiler`.

    With `extend`, `tiler` may reach past `size(layout)`, where the last mode of `coalesce(layout)` runs on.
    """
    if isinstance(layout, Swizzle):
        return SwizzledLayout(layout, 0, tiler)
    composed = by_mode(functools.partial(compose_whole, extend=extend), plain_layout(layout, grows=extend), tiler)
    return layout._through(composed, 0)


def complement(layout: Layout, cover: SupportsIndex | Expression = 1) -> Layout:
    """The increasing offsets at which copies of `layout` fill `[0, n)` exactly once, for the least `n >= cover`.

    Modes of stride 0 are ignored.
    """
    require_layout(layout, "complement")
    count = cover if isinstance(cover, Expression) else integer(cover, "cover")
    if not at_most(1, count):
        raise ValueError(f"cover={count} must be 1 or more")
    return complement_of(layout, count)


def as_tile(tiler: object) -> Layout:
    if isinstance(tiler, Layout):
        return tiler
    if isinstance(tiler, SupportsIndex | Expression):
        return Layout(tiler, 1)
    if isinstance(tiler, Swizzle | SwizzledLayout):
        raise TypeError(f"tiler={tiler} is swizzled: a swizzle can only come last, as in composition(swizzle, layout)")
    raise TypeError(f"tiler={reprlib.repr(tiler)} is not a Layout, an integer, None or a tuple of those")


def undecided(layout: Layout, question: str) -> ValueError:
    return ValueError(f"{layout} is dynamic, and {question} depends on the sizes; no one answer holds for them all")


def is_broadcast(layout: Layout, extent: Size, stride: Size) -> bool:
    """Whether this leaf of `layout` has stride 0. A dynamic stride that may be 0 is refused."""
    if stride != 0 and extent != 1 and not (below(0, stride) or below(stride, 0)):
        raise undecided(layout, "which of its strides are 0")
    return stride == 0


def placed_leaves(layout: Layout) -> list[PlacedLeaf]:
    found, place = [], cast(Size, 1)
    for extent, stride in leaves(layout):
        found.append(PlacedLeaf(stride, extent, place))
        place *= extent
    return found


def by_stride(layout: Layout) -> list[PlacedLeaf]:
    """The leaves that may be longer than 1, by increasing stride."""

    def compare(first: tuple[Size, ...], second: tuple[Size, ...]) -> int:
        for left, right in zip(first, second):
            if not same(left, right):
                if not (at_most(left, right) or at_most(right, left)):
                    raise undecided(layout, "the order of its strides")
                return -1 if at_most(left, right) else 1
        return 0

    return sorted((leaf for leaf in placed_leaves(layout) if leaf.extent != 1), key=functools.cmp_to_key(compare))


def compose_whole(outer: Layout, inner: Layout, extend: bool) -> Layout:
    return (compose if is_static(outer) and is_static(inner) else compose_dynamic)(outer, inner, extend)


def complement_of(layout: Layout, cover: Size) -> Layout:
    if size(layout) == 0:
        raise ValueError(f"{layout} has no complement: it is empty, so its copies fill nothing")
    gaps: list[AnyLeaf] = []
    filled: Size = 1
    # If a dynamic extent is 1 at run time, its mode vanishes. So does the gap below it, unless a later mode follows.
    is_gap_in_doubt = False
    for stride, extent, _ in by_stride(layout):
        if stride == 0:
            continue
        gap = quotient(stride, filled)
        if gap is None or not at_most(1, gap):
            if not is_static(layout):
                raise undecided(layout, "whether its copies overlap or leave holes")
            raise ValueError(
                f"{layout} has no complement: stride {stride} is not a positive multiple of {filled}, "
                "so its copies would overlap or leave holes"
            )
        gaps.append((gap, filled))
        filled = extent * stride
        is_gap_in_doubt = not below(1, extent) and (is_gap_in_doubt or gap != 1)
    if is_gap_in_doubt and quotient(cover, filled) is None:
        raise undecided(layout, "whether it has a gap to fill")
    return from_leaves(merge([*gaps, (ceil_quotient(cover, filled), filled)]))


def by_mode(operation: Callable[[Layout, Layout], Layout], whole: Layout, whole_tiler: Tiler) -> Layout:
    def apply(layout: Layout, tiler: Tiler, depth: int) -> Layout:
        if tiler is None:
            return layout
        if not isinstance(tiler, tuple | list):
            return operation(layout, as_tile(tiler))
        parts = modes(layout)
        if len(tiler) > len(parts):
            raise ValueError(
                f"the tiler has {len(tiler)} entries, but {layout} takes at most {len(parts)}, one per mode"
            )
        if depth == MAX_NESTING:
            raise ValueError(f"the tiler is nested more than {MAX_NESTING} deep, which is the limit")
        return from_modes([apply(part, entry, depth + 1) for part, entry in zip(parts, tiler)] + parts[len(tiler) :])

    return apply(whole, whole_tiler, 0)
