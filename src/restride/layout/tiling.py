"""Cutting a layout into tiles, and repeating one: the divisions and the products."""

from __future__ import annotations

import functools
import itertools
import reprlib
from collections.abc import Sequence
from typing import Any

from restride.layout.algebra import Tiler, as_tile, by_mode, complement_of, compose_whole, cosize, size
from restride.layout.compose import replace_leaves
from restride.layout.core import (
    Layout,
    LayoutT,
    Nested,
    NestedLike,
    flatten,
    from_modes,
    is_static,
    leaves,
    modes,
    nested,
    plain_layout,
)
from restride.layout.expression import (
    Size,
    ceil_quotient,
    quotient,
)
from restride.layout.notation import format_nested, integer
from restride.layout.selection import Selection, slice_


def logical_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`layout` as (within a tile, which tile): its composition with `(tiler, complement(tiler, size(layout)))`.

    With `extend`, the last tile may hang over the end of `layout`.
    """
    divided = by_mode(functools.partial(_divide, extend=extend), plain_layout(layout, grows=extend), tiler)
    return layout._through(divided, 0)


def zipped_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`logical_divide` with the tiles of all modes gathered in mode 0, and the rest in mode 1."""
    divided = logical_divide(plain_layout(layout, grows=extend), tiler, extend=extend)
    return layout._through(from_modes(_unzip(divided, tiler)), 0)


def tiled_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`zipped_divide` with the modes that pick the tile side by side: `((tile modes), rest modes...)`."""
    return _tiled(zipped_divide(layout, tiler, extend=extend))


def flat_divide(layout: LayoutT, tiler: Tiler, *, extend: bool = False) -> LayoutT:
    """`zipped_divide` with all of its modes side by side: `(tile modes..., rest modes...)`."""
    return _flat(zipped_divide(layout, tiler, extend=extend))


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
    return slice_(zipped, (every_mode(tile), coord))


def logical_product(layout: LayoutT, tiler: Tiler) -> LayoutT:
    """`layout` repeated in the pattern of `tiler`: `(layout, composition(complement(layout, ...), tiler))`."""
    repeated = by_mode(_repeat, plain_layout(layout, grows=True), tiler)
    return layout._through(repeated, 0)


def zipped_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """`logical_product` with the block's modes gathered in mode 0, and those that pick a copy in mode 1."""
    repeated = logical_product(plain_layout(block, grows=True), tiler)
    return block._through(from_modes(_unzip(repeated, tiler)), 0)


def tiled_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """`zipped_product` with the modes that pick a copy side by side: `((block modes), copy modes...)`."""
    return _tiled(zipped_product(block, tiler))


def flat_product(block: LayoutT, tiler: Tiler) -> LayoutT:
    """`zipped_product` with all of its modes side by side: `(block modes..., copy modes...)`."""
    return _flat(zipped_product(block, tiler))


def blocked_product(block: LayoutT, tiler: Layout | int) -> LayoutT:
    """`logical_product` in which each mode is (within the block, which block), so that blocks stay whole."""
    pairs = _product_by_mode(block, tiler)
    return block._through(from_modes([from_modes(pair) for pair in pairs]), 0)


def raked_product(block: LayoutT, tiler: Layout | int) -> LayoutT:
    """`logical_product` in which each mode is (which block, within the block), so that blocks interleave."""
    pairs = _product_by_mode(block, tiler)
    return block._through(from_modes([from_modes(pair[::-1]) for pair in pairs]), 0)


def make_ordered_layout(shape: NestedLike, order: NestedLike | None = None) -> Layout:
    """The compact layout whose strides increase with the entries of `order`. The default is leftmost first.

    >>> print(restride.layout.make_ordered_layout((2, 3, 5), (2, 0, 1)))
    (2,3,5):(15,1,3)
    """
    whole = Layout(shape)
    given = 0 if order is None else nested(order, "order")

    def rank_of_each_leaf(part: Layout, entry: Nested) -> list[int]:
        if not isinstance(entry, tuple):
            return [integer(entry, "order")] * len(leaves(part))  # type: ignore[arg-type]
        if len(entry) != len(modes(part)):
            raise ValueError(f"order={format_nested(given)} is not nested like shape={format_nested(whole.shape)}")
        return [rank for pair in zip(modes(part), entry) for rank in rank_of_each_leaf(*pair)]

    ranks, entries = rank_of_each_leaf(whole, given), list(flatten(given))
    if len(set(entries)) < len(entries):
        raise ValueError(f"order={format_nested(given)} repeats an entry: expected a different one for each mode")
    ordered = leaves(whole)
    step: Size = 1
    for position in sorted(range(len(ranks)), key=ranks.__getitem__):
        extent = ordered[position][0]
        ordered[position] = extent, 0 if extent == 1 else step
        step *= extent
    return replace_leaves(whole.shape, ([leaf] for leaf in ordered))


def tile_to_shape(
    atom: LayoutT, trg_shape: NestedLike, order: NestedLike | None = None, *, extend: bool = False
) -> LayoutT:
    """The `blocked_product` that fills `trg_shape` with copies of `atom`, which follow one another in `order`.

    With `extend`, the last copies may hang over the edge.

    >>> print(restride.layout.tile_to_shape(restride.Layout((2, 4), (4, 1)), (6, 8)))
    ((2,3),(4,2)):((4,8),(1,24))
    """
    target = Layout(trg_shape)
    have, wanted = mode_sizes(plain_layout(atom, grows=True)), mode_sizes(target)
    refusal = f"cannot tile {atom} to shape {format_nested(target.shape)}"
    if len(have) > len(wanted):
        raise ValueError(f"{refusal}: it has {len(have)} modes, and the shape must have at least as many")
    if 0 in have:
        raise ValueError(f"{refusal}: it is empty, so its copies fill nothing")
    counts = []
    for extent, whole in itertools.zip_longest(have, wanted, fillvalue=1):
        if not extend and quotient(whole, extent) is None:
            raise ValueError(
                f"{refusal}: {format_nested(whole)} is not a multiple of {format_nested(extent)}; "
                "pass extend=True to round it up"
            )
        counts.append(ceil_quotient(whole, extent))
    return blocked_product(atom, make_ordered_layout(counts, order))


def mode_sizes(layout: Layout) -> tuple[Size, ...]:
    return tuple(map(size, modes(layout)))


def _divide(layout: Layout, tile: Layout, extend: bool) -> Layout:
    try:
        rest = complement_of(tile, size(layout)) if size(layout) else Layout(0, 0)
        return compose_whole(layout, from_modes([tile, rest]), extend)
    except ValueError as error:
        raise ValueError(f"tile {tile} does not divide {layout}: {error}") from None


def _repeat(layout: Layout, pattern: Layout) -> Layout:
    try:
        places = complement_of(layout, size(layout) * cosize(pattern) or 1)
        # There are always enough places, but `compose_whole` cannot prove that of a dynamic count that was rounded up.
        return from_modes([layout, compose_whole(places, pattern, extend=not is_static(places))])
    except ValueError as error:
        raise ValueError(f"cannot repeat {layout} in the pattern {pattern}: {error}") from None


def _unzip(divided: Layout, tiler: Tiler) -> list[Layout]:
    """The tile and the rest, from the result of `logical_divide` or `logical_product` by `tiler`."""
    if tiler is None:
        return [Layout(1, 0), divided]
    parts = modes(divided)
    if not isinstance(tiler, tuple | list):
        return parts
    pairs = [_unzip(part, entry) for part, entry in zip(parts, tiler)]
    return [from_modes([tile for tile, _ in pairs]), from_modes([rest for _, rest in pairs] + parts[len(tiler) :])]


def _tiled(zipped: LayoutT) -> LayoutT:
    return slice_(zipped, (None, every_mode(modes(plain_layout(zipped))[1])))


def _flat(zipped: LayoutT) -> LayoutT:
    return slice_(zipped, [every_mode(half) for half in modes(plain_layout(zipped))])


def every_mode(layout: Layout) -> Selection:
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
