"""From offsets back to indices: the inverses, the null space, and the run that two layouts share."""

from __future__ import annotations

from typing import Any

from restride.layout.algebra import PlacedLeaf, by_stride, coalesce, is_broadcast, placed_leaves, size, undecided
from restride.layout.compose import AnyLeaf, from_leaves, merge
from restride.layout.core import (
    LaidOut,
    Layout,
    SwizzledLayout,
    is_static,
    plain_layout,
    require_layout,
)
from restride.layout.expression import (
    Size,
    at_most,
    below,
    ceil_quotient,
    floor_quotient,
    quotient,
    same,
)


def right_inverse(layout: Layout) -> Layout:
    """A layout for which `layout(result(i)) == i`, made of the modes that count up from offset 0 without a gap."""
    require_layout(layout, "right_inverse")
    if size(layout) == 0:
        return Layout(0, 0)
    found: list[AnyLeaf] = []
    reached: Size = 1
    for stride, extent, place in by_stride(layout):
        if same(stride, reached):
            found.append((extent, place))
            reached *= extent
        elif not (below(stride, reached) or below(reached, stride)):
            raise undecided(layout, "whether its modes leave a gap")
    return from_leaves(merge(found))


def left_inverse(layout: Layout) -> Layout:
    """A layout for which `result(layout(i)) == i`. In increasing order, each stride must divide the next."""
    require_layout(layout, "left_inverse")
    if size(layout) == 0:
        return Layout(0, 0)
    found: list[AnyLeaf] = []
    # Offsets in the gaps may map anywhere. As in CuTe, they get the indices that follow the layout's own.
    spare_place = size(layout)
    last_stride: Size = 1
    last_extent: Size = 1
    for stride, extent, place in by_stride(coalesce(layout)):
        if below(stride, 0):
            raise ValueError(f"{layout} has no left inverse: it reaches negative offsets, which are not indices")
        room = quotient(stride, last_stride)
        if room is None:
            raise ValueError(
                f"cannot invert {layout}: left_inverse needs each stride to divide the next larger one, "
                f"and {last_stride} does not divide {stride}"
            )
        if below(room, last_extent):
            raise ValueError(f"{layout} has no left inverse: two indices share offset {stride}")
        if not at_most(last_extent, room):
            raise undecided(layout, "whether two indices share an offset")
        if (spare := quotient(room, last_extent)) is None:
            found[-1] = (room, found[-1][1])
        else:
            found.append((spare, spare_place))
            spare_place *= spare
        found.append((extent, place))
        last_stride, last_extent = stride, extent
    return from_leaves(merge(found))


def nullspace(layout: Layout) -> Layout:
    """The indices that move only along modes of stride 0, so that `layout(result(i)) == 0`.

    >>> print(restride.layout.nullspace(restride.Layout((4, 3, 2), (1, 0, 4))))
    3:4
    """
    require_layout(layout, "nullspace")
    if size(layout) == 0:
        return Layout(0, 0)
    found = [(extent, place) for stride, extent, place in placed_leaves(layout) if is_broadcast(layout, extent, stride)]
    return from_leaves(found or [(1, 0)])


def max_common_layout(a: LaidOut, b: LaidOut) -> Layout:
    """The longest run of offsets that both reach at the same indices: `a(result(i)) == b(result(i)) == i`.

    Under a swizzle the run starts at `a(0)` or `b(0)`, and ends with the elements that the swizzle keeps together.
    """
    (first, first_limits), (second, second_limits) = _unswizzled(a), _unswizzled(b)
    if size(first) == 0 or size(second) == 0:
        return Layout(0, 0)
    limit = min(first_limits + second_limits, default=None)
    ours, theirs = (placed_leaves(coalesce(layout)) for layout in (first, second))
    found: list[AnyLeaf] = []
    reached: Size = 1

    def shorter(left: Size, right: Size) -> Size:
        if not (at_most(left, right) or at_most(right, left)):
            raise in_doubt()
        return left if at_most(left, right) else right

    def in_doubt() -> ValueError:
        return ValueError(f"the run that {a} and {b} share depends on the dynamic sizes; no one answer holds for all")

    while limit is None or shorter(limit, 2 * reached - 1) != limit:
        # The leaves, one of each layout, that may take the run further for some sizes, and those that do for all.
        possible = [
            (one, other)
            for one in ours
            if one.extent != 1 and _may_equal(one.stride, reached)
            for other in theirs
            if other.extent != 1 and _may_equal(other.stride, reached) and _may_equal(one.place, other.place)
        ]
        if not possible:
            break
        certain = [
            (one, other)
            for one, other in possible
            if same(one.stride, reached) and same(other.stride, reached) and same(one.place, other.place)
        ]
        if not certain:
            raise in_doubt()
        one, other = certain[0]
        run = shorter(one.extent, other.extent)
        if limit is not None:
            run = shorter(run, floor_quotient(limit, reached))
        reached *= run
        rivals = [pair for pair in possible if pair != certain[0] and not at_most(reached, pair[0].stride)]
        if rivals and not (is_static(first) and is_static(second)):
            raise in_doubt()
        found.append((run, one.place))
        ours, theirs = _after_run(ours, one, run), _after_run(theirs, other, run)
    return from_leaves(merge(found))


def max_common_vector(a: LaidOut, b: LaidOut) -> int | Any:
    """How many elements, from the first, one vector can copy between the two: the size of `max_common_layout`.

    >>> restride.layout.max_common_vector(restride.Layout((4, 8), (1, 4)), restride.Layout((4, 8), (1, 5)))
    4
    """
    return size(max_common_layout(a, b))


def _unswizzled(given: LaidOut) -> tuple[Layout, list[int]]:
    """The layout under any swizzle, and the number of neighbours that each swizzle keeps together."""
    layout = given if isinstance(given, Layout | SwizzledLayout) else getattr(given, "layout", given)
    if not isinstance(layout, SwizzledLayout) or not layout.swizzle.bits:
        return plain_layout(layout if isinstance(layout, LaidOut) else given), []
    together = 1 << layout.swizzle.base
    if quotient(layout.offset, together) is None:
        raise ValueError(
            f"{layout} starts within a run that its swizzle moves: expected an offset that {together} divides"
        )
    return layout.layout, [together]


def _may_equal(left: Size, right: Size) -> bool:
    return not (below(left, right) or below(right, left))


def _after_run(unused: list[PlacedLeaf], leaf: PlacedLeaf, run: Size) -> list[PlacedLeaf]:
    """`unused`, once the first `run` steps of `leaf` are taken."""
    rest = PlacedLeaf(leaf.stride * run, ceil_quotient(leaf.extent, run), leaf.place * run)
    return [rest if other is leaf else other for other in unused]
