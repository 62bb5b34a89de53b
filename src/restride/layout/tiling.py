"""The divisions and products that regroup the modes of `zipped_divide` and `logical_product`."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from restride.layout.algebra import Tiler, as_tile, logical_product, zipped_divide
from restride.layout.core import Layout, LayoutT, from_modes, modes, plain_layout
from restride.layout.slicing import Selection, slice_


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
