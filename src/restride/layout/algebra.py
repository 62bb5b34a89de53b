"""The algebra of layouts. Results print as CuTe's do wherever CuTe is right."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias, overload

from restride.layout.compose import AnyLeaf, compose, compose_dynamic, from_leaves, merge
from restride.layout.core import (
    Coordinate,
    LaidOut,
    Layout,
    LayoutT,
    Nested,
    NestedLike,
    SwizzledLayout,
    flatten,
    from_modes,
    is_static,
    leaves,
    modes,
    nested,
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
    floor_quotient,
    magnitude,
    product,
    quotient,
    same,
)
from restride.layout.notation import MAX_NESTING, format_nested, integer
from restride.layout.swizzle import Swizzle, highest_offset

# A tuple applies its entries to the modes in turn. An integer n stands for n:1, and None leaves a mode alone.
Tiler: TypeAlias = "Layout | SupportsIndex | Sequence[Tiler] | None"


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
    composed = _by_mode(functools.partial(_compose, extend=extend), plain_layout(layout, grows=extend), tiler)
    return layout._through(composed, 0)


def complement(layout: Layout, cover: SupportsIndex | Expression = 1) -> Layout:
    """The increasing offsets at which copies of `layout` fill `[0, n)` exactly once, for the least `n >= cover`.

    Modes of stride 0 are ignored.
    """
    require_layout(layout, "complement")
    count = cover if isinstance(cover, Expression) else integer(cover, "cover")
    if not at_most(1, count):
        raise ValueError(f"cover={count} must be 1 or more")
    _require_one_dynamic(layout, Layout(count, 1))
    return _complement(layout, count)


def logical_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`layout` as (within a tile, which tile): its composition with `(tiler, complement(tiler, size(layout)))`.

    With `extend`, the last tile may hang over the end of `layout`.
    """
    divided = _by_mode(functools.partial(_divide, extend=extend), plain_layout(layout, grows=extend), tiler)
    return layout._through(divided, 0)


def zipped_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`logical_divide` with the tiles of all modes gathered in mode 0, and the rest in mode 1."""
    divided = logical_divide(plain_layout(layout, grows=extend), tiler, extend=extend)
    return layout._through(from_modes(_unzip(divided, tiler)), 0)


def logical_product(layout: LayoutT, tiler: Tiler) -> LayoutT:
    """`layout` repeated in the pattern of `tiler`: `(layout, composition(complement(layout, ...), tiler))`."""
    repeated = _by_mode(_repeat, plain_layout(layout, grows=True), tiler)
    return layout._through(repeated, 0)


def right_inverse(layout: Layout) -> Layout:
    """A layout for which `layout(result(i)) == i`, made of the modes that count up from offset 0 without a gap."""
    require_layout(layout, "right_inverse")
    if size(layout) == 0:
        return Layout(0, 0)
    found: list[AnyLeaf] = []
    reached: Size = 1
    for stride, extent, place in _by_stride(layout):
        if same(stride, reached):
            found.append((extent, place))
            reached *= extent
        elif not (below(stride, reached) or below(reached, stride)):
            raise _undecided(layout, "whether its modes leave a gap")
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
    for stride, extent, place in _by_stride(coalesce(layout)):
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
            raise _undecided(layout, "whether two indices share an offset")
        if (spare := quotient(room, last_extent)) is None:
            found[-1] = (room, found[-1][1])
        else:
            found.append((spare, spare_place))
            spare_place *= spare
        found.append((extent, place))
        last_stride, last_extent = stride, extent
    return from_leaves(merge(found))


def as_tile(tiler: object) -> Layout:
    if isinstance(tiler, Layout):
        return tiler
    if isinstance(tiler, SupportsIndex | Expression):
        return Layout(tiler, 1)
    if isinstance(tiler, Swizzle | SwizzledLayout):
        raise TypeError(f"tiler={tiler} is swizzled: a swizzle can only come last, as in composition(swizzle, layout)")
    raise TypeError(f"tiler={reprlib.repr(tiler)} is not a Layout, an integer, None or a tuple of those")


def _undecided(layout: Layout, question: str) -> ValueError:
    return ValueError(f"{layout} is dynamic, and {question} depends on the sizes; no one answer holds for them all")


def _require_one_dynamic(first: Layout, second: Layout) -> None:
    # The marks of two arrays give their sizes the same names, which would pass for the same values.
    if not is_static(first) and not is_static(second):
        raise ValueError(f"{first} is dynamic, and so is {second}; one of the two must be static")


def _by_stride(layout: Layout) -> list[tuple[Size, Size, Size]]:
    """The stride, extent and step in the index of each leaf that may be longer than 1, by increasing stride."""

    def compare(first: tuple[Size, ...], second: tuple[Size, ...]) -> int:
        for left, right in zip(first, second):
            if not same(left, right):
                if not (at_most(left, right) or at_most(right, left)):
                    raise _undecided(layout, "the order of its strides")
                return -1 if at_most(left, right) else 1
        return 0

    found: list[tuple[Size, Size, Size]] = []
    place: Size = 1
    for extent, stride in leaves(layout):
        if extent != 1:
            found.append((stride, extent, place))
        place *= extent
    return sorted(found, key=functools.cmp_to_key(compare))


def _compose(outer: Layout, inner: Layout, extend: bool) -> Layout:
    return (compose if is_static(outer) and is_static(inner) else compose_dynamic)(outer, inner, extend)


def _complement(layout: Layout, cover: Size) -> Layout:
    if size(layout) == 0:
        raise ValueError(f"{layout} has no complement: it is empty, so its copies fill nothing")
    gaps: list[AnyLeaf] = []
    filled: Size = 1
    # If a dynamic extent is 1 at run time, its mode vanishes. So does the gap below it, unless a later mode follows.
    is_gap_in_doubt = False
    for stride, extent, _ in _by_stride(layout):
        if stride == 0:
            continue
        gap = quotient(stride, filled)
        if gap is None or not at_most(1, gap):
            if not is_static(layout):
                raise _undecided(layout, "whether its copies overlap or leave holes")
            raise ValueError(
                f"{layout} has no complement: stride {stride} is not a positive multiple of {filled}, "
                "so its copies would overlap or leave holes"
            )
        gaps.append((gap, filled))
        filled = extent * stride
        is_gap_in_doubt = not below(1, extent) and (is_gap_in_doubt or gap != 1)
    if is_gap_in_doubt and quotient(cover, filled) is None:
        raise _undecided(layout, "whether it has a gap to fill")
    return from_leaves(merge([*gaps, (ceil_quotient(cover, filled), filled)]))


def _divide(layout: Layout, tile: Layout, extend: bool) -> Layout:
    try:
        rest = _complement(tile, size(layout)) if size(layout) else Layout(0, 0)
        return _compose(layout, from_modes([tile, rest]), extend)
    except ValueError as error:
        raise ValueError(f"tile {tile} does not divide {layout}: {error}") from None


def _repeat(layout: Layout, pattern: Layout) -> Layout:
    try:
        places = _complement(layout, size(layout) * cosize(pattern) or 1)
        # There are always enough places, but `_compose` cannot prove that of a dynamic count that was rounded up.
        return from_modes([layout, _compose(places, pattern, extend=not is_static(places))])
    except ValueError as error:
        raise ValueError(f"cannot repeat {layout} in the pattern {pattern}: {error}") from None


def _by_mode(operation: Callable[[Layout, Layout], Layout], whole: Layout, whole_tiler: Tiler) -> Layout:
    def apply(layout: Layout, tiler: Tiler, depth: int) -> Layout:
        if tiler is None:
            return layout
        if not isinstance(tiler, tuple | list):
            _require_one_dynamic(whole, tile := as_tile(tiler))
            return operation(layout, tile)
        parts = modes(layout)
        if len(tiler) > len(parts):
            raise ValueError(
                f"the tiler has {len(tiler)} entries, but {layout} takes at most {len(parts)}, one per mode"
            )
        if depth == MAX_NESTING:
            raise ValueError(f"the tiler is nested more than {MAX_NESTING} deep, which is the limit")
        return from_modes([apply(part, entry, depth + 1) for part, entry in zip(parts, tiler)] + parts[len(tiler) :])

    return apply(whole, whole_tiler, 0)


def _unzip(divided: Layout, tiler: Tiler) -> list[Layout]:
    """The tile and the rest, from the result of `logical_divide` by `tiler`."""
    if tiler is None:
        return [Layout(1, 0), divided]
    parts = modes(divided)
    if not isinstance(tiler, tuple | list):
        return parts
    pairs = [_unzip(part, entry) for part, entry in zip(parts, tiler)]
    return [from_modes([tile for tile, _ in pairs]), from_modes([rest for _, rest in pairs] + parts[len(tiler) :])]


# --- Picking and grouping modes.

# A coordinate in which None keeps a mode, as `_` does in C++.
Selection: TypeAlias = "SupportsIndex | Sequence[Selection] | None"


def idx2crd(idx: Coordinate, shape: NestedLike) -> Any:
    """The coordinate, nested like `shape`, at which every layout of that shape has the offset that it has at `idx`.

    >>> restride.layout.idx2crd(16, (3, (2, 3)))
    (1, (1, 2))
    """
    return _coordinate(nested(idx, "idx"), Layout(shape).shape)


@overload
def slice_(src: LayoutT, coord: Selection) -> LayoutT: ...
@overload
def slice_(src: tuple[Any, ...], coord: Selection) -> tuple[Any, ...]: ...
def slice_(src: Any, coord: Selection) -> Any:
    """The modes at which `coord` has None, side by side. `src` may also be a tuple, such as a shape.

    A `Layout` has no offset, so its slice begins at 0. A swizzled layout's or a tensor's begins at `coord`.
    """
    if isinstance(src, tuple):
        return src if coord is None else tuple(_select_entries(src, coord, 0))
    whole = plain_layout(src)
    if coord is None:
        return src
    kept, offset = _select(whole, coord)
    return src._through(from_modes(kept), offset)


@overload
def group_modes(input: LayoutT, begin: SupportsIndex, end: SupportsIndex | None = None) -> LayoutT: ...
@overload
def group_modes(input: tuple[Any, ...], begin: SupportsIndex, end: SupportsIndex | None = None) -> tuple[Any, ...]: ...
def group_modes(input: Any, begin: SupportsIndex, end: SupportsIndex | None = None) -> Any:
    """The same layout or tuple, with modes `begin` to `end - 1` nested as one. They count as in a slice."""
    parts: Any = input if isinstance(input, tuple) else modes(plain_layout(input))
    first, stop, _ = slice(integer(begin, "begin"), None if end is None else integer(end, "end")).indices(len(parts))
    if first >= stop:
        raise ValueError(f"begin={begin} and end={end} take none of the {len(parts)} modes of {input}")
    if isinstance(input, tuple):
        return (*parts[:first], parts[first:stop], *parts[stop:])
    return input._through(from_modes([*parts[:first], from_modes(parts[first:stop]), *parts[stop:]]), 0)


def _select_entries(entries: object, selection: Selection, depth: int) -> list[Any]:
    if selection is None:
        return [entries]
    if not isinstance(selection, tuple | list):
        nested(selection, "coordinate")
        return []
    if not isinstance(entries, tuple) or len(entries) != len(selection):
        raise ValueError(f"coordinate {reprlib.repr(selection)} is not nested like {reprlib.repr(entries)}")
    if depth == MAX_NESTING:
        raise ValueError(f"the coordinate is nested more than {MAX_NESTING} deep, which is the limit")
    return [kept for entry, part in zip(entries, selection) for kept in _select_entries(entry, part, depth + 1)]


def _select(layout: Layout, selection: Selection) -> tuple[list[Layout], Size]:
    """The modes that are kept, and the offset of the entries that are fixed."""
    if selection is None:
        return [layout], 0
    if not isinstance(selection, tuple | list):
        digits = flatten(_coordinate(nested(selection, "coordinate"), layout.shape))
        return [], sum(digit * stride for digit, stride in zip(digits, flatten(layout.stride)))
    parts = modes(layout)
    if len(selection) != len(parts):
        raise ValueError(
            f"coordinate {reprlib.repr(selection)} has {len(selection)} entries where {layout} takes {len(parts)}, "
            "one index, or None"
        )
    if not isinstance(layout.shape, tuple) and isinstance(selection[0], tuple | list):
        raise ValueError(f"coordinate {reprlib.repr(selection)} is nested more deeply than {layout}")
    selected = list(map(_select, parts, selection))
    return [mode for kept, _ in selected for mode in kept], sum(offset for _, offset in selected)


def _coordinate(index: Nested, shape: Nested) -> Nested:
    if isinstance(index, tuple):
        if not isinstance(shape, tuple) or len(index) != len(shape):
            raise ValueError(f"index {format_nested(index)} is not nested like shape {format_nested(shape)}")
        return tuple(map(_coordinate, index, shape))
    count = product(flatten(shape))
    if below(index, 0) or at_most(count, index):
        raise IndexError(f"index {index} is outside shape {format_nested(shape)}: it is not in [0, {count})")
    if not isinstance(shape, tuple):
        return index
    parts = []
    for part in shape[:-1]:
        rest = floor_quotient(index, extent := product(flatten(part)))
        parts.append(_coordinate(index - rest * extent, part))
        index = rest
    return (*parts, _coordinate(index, shape[-1])) if shape else ()


# --- The divisions and products that regroup the modes of `zipped_divide` and `logical_product`.


def tiled_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`zipped_divide` with the modes that pick the tile side by side: `((tile modes), rest modes...)`."""
    zipped = zipped_divide(layout, tiler, extend=extend)
    return slice_(zipped, (None, _every_mode(modes(plain_layout(zipped))[1])))


def flat_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`zipped_divide` with all of its modes side by side: `(tile modes..., rest modes...)`."""
    zipped = zipped_divide(layout, tiler, extend=extend)
    return slice_(zipped, [_every_mode(half) for half in modes(plain_layout(zipped))])


def local_tile(
    input: LayoutT, tiler: Tiler, coord: Selection, proj: Sequence[int | None] | None = None, *, extend: bool = False
) -> LayoutT:
    """The tile at `coord`, as a `slice_` of `zipped_divide`.

    Where `coord` has None, or has ended, every tile along that mode is kept, as a further mode after the tile's own.
    Where `proj` has None, the entries of `tiler` and `coord` are dropped first.
    """
    if proj is not None:
        tiler, coord = _project(tiler, proj, "tiler"), _project(coord, proj, "coord")
    zipped = zipped_divide(input, tiler, extend=extend)
    tile, rest = modes(plain_layout(zipped))
    if isinstance(coord, tuple | list):
        coord = (*coord, *[None] * (len(modes(rest)) - len(coord)))
    return slice_(zipped, (_every_mode(tile), coord))


def blocked_product(block: LayoutT, tiler: Layout | int) -> LayoutT:
    """`logical_product` in which each mode is (within the block, which block), so that blocks stay whole."""
    pairs = _product_by_mode(block, tiler)
    return block._through(from_modes([from_modes(pair) for pair in pairs]), 0)


def raked_product(block: LayoutT, tiler: Layout | int) -> LayoutT:
    """`logical_product` in which each mode is (which block, within the block), so that blocks interleave."""
    pairs = _product_by_mode(block, tiler)
    return block._through(from_modes([from_modes(pair[::-1]) for pair in pairs]), 0)


def _every_mode(layout: Layout) -> Selection:
    """The coordinate with which `slice_` puts the modes side by side. As in CuTe, a lone mode keeps its parentheses."""
    rank = len(modes(layout))
    return None if rank == 1 else (None,) * rank


def _project(entries: object, proj: object, name: str) -> tuple[Any, ...]:
    if not isinstance(proj, tuple | list):
        raise TypeError(f"proj={reprlib.repr(proj)} is not a tuple such as (1, None, 1)")
    if not isinstance(entries, tuple | list) or len(entries) != len(proj):
        raise ValueError(f"{name}={reprlib.repr(entries)} must have {len(proj)} entries, one for each of proj's")
    return tuple([entry for entry, keeps in zip(entries, proj) if keeps is not None])


def _product_by_mode(block: object, tiler: object) -> list[tuple[Layout, Layout]]:
    if tiler is None or isinstance(tiler, tuple | list):
        raise TypeError(f"tiler={reprlib.repr(tiler)} is not a Layout; Layout(shape) makes a compact one")
    factors = modes(plain_layout(block, grows=True)), modes(as_tile(tiler))
    rank = max(map(len, factors))
    first, second = (from_modes(parts + [Layout(1, 0)] * (rank - len(parts))) for parts in factors)
    return list(zip(modes(first), modes(modes(logical_product(first, second))[1])))
