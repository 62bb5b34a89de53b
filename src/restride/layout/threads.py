"""Sharing a tile out among threads."""

from __future__ import annotations

from typing import Any, NamedTuple, SupportsIndex, cast

from restride.layout.algebra import composition, size
from restride.layout.core import (
    Layout,
    LayoutT,
    NestedLike,
    flatten,
    from_modes,
    is_static,
    modes,
    plain_layout,
    require_layout,
    require_static,
)
from restride.layout.drawing import picture
from restride.layout.expression import (
    Size,
    same,
)
from restride.layout.inverses import left_inverse, right_inverse
from restride.layout.notation import integer
from restride.layout.selection import Selection, dice, idx2crd, slice_
from restride.layout.tiling import every_mode, mode_sizes, raked_product, zipped_divide


class ThreadValues(NamedTuple):
    """A tile's shape, and the layout from (thread, value) to an index into it. In Jupyter it draws itself."""

    tiler_mn: tuple[Size, ...]
    layout_tv: Layout

    def _repr_svg_(self) -> str | None:
        return picture(self.layout_tv, self.tiler_mn)


def make_layout_tv(thr_layout: Layout, val_layout: Layout) -> ThreadValues:
    """The tile in which each thread has one block of values, and where in it each thread's values lie.

    `thr_layout` numbers the blocks, and `val_layout` the values within a block.

    >>> tile, layout = restride.layout.make_layout_tv(restride.Layout((2, 3), (3, 1)), restride.Layout((2, 2), (2, 1)))
    >>> print(tile, layout)
    (4, 6) ((3,2),(2,2)):((8,2),(4,1))
    """
    for name, layout in ("thr_layout", thr_layout), ("val_layout", val_layout):
        require_layout(layout, "make_layout_tv")
        if size(layout) == 0 or not _is_compact(layout):
            raise ValueError(f"{name}={layout} must give each number from 0 up exactly once, with no gap")
    owners = raked_product(thr_layout, val_layout)
    numbers = Layout((size(thr_layout), size(val_layout)))
    return ThreadValues(mode_sizes(owners), composition(right_inverse(owners), numbers))


def local_partition(
    target: LayoutT, tiler: Layout | NestedLike, index: SupportsIndex, proj: Selection = 1, *, extend: bool = False
) -> LayoutT:
    """The elements of thread `index`: from every tile of `tiler`'s shape, the one at which `tiler` gives `index`.

    Where `proj` has None, that mode of `tiler` is dropped, so threads that differ only there get the same elements.

    >>> matrix = restride.view(np.arange(16), "(4,4):(4,1)")
    >>> np.asarray(restride.layout.local_partition(matrix, restride.Layout((2, 2), (2, 1)), 1)).tolist()
    [[1, 3], [9, 11]]
    """
    threads = Layout(tiler) if isinstance(tiler, tuple | list | SupportsIndex) else cast(Layout, tiler)
    require_layout(threads, "local_partition's tiler")
    threads = from_modes(modes(threads))
    thread = integer(index, "index")
    if not is_static(threads) and isinstance(target, Layout) and _is_compact(threads) and thread >= 0:
        # A Layout has no offset, so every thread's part is the same.
        position = 0
    else:
        position = _position(threads, thread)
    kept = dice(threads, proj)
    zipped = zipped_divide(target, mode_sizes(kept), extend=extend)
    coordinate = dice(idx2crd(position, threads.shape), proj)
    return slice_(zipped, (_index_in_each_mode(coordinate, kept), every_mode(modes(plain_layout(zipped))[1])))


def _is_compact(layout: Layout) -> bool:
    return same(size(right_inverse(layout)), size(layout))


def _position(threads: Layout, thread: int) -> int:
    """The index at which `threads` gives `thread`."""
    require_static(threads, "finding a thread in it")
    inverse = left_inverse(threads)
    if 0 <= thread < size(inverse) and (position := inverse(thread)) < size(threads) and threads(position) == thread:
        return position
    raise IndexError(f"index={thread} is not a thread of {threads}: expected one of its offsets")


def _index_in_each_mode(coordinate: tuple[Any, ...], threads: Layout) -> tuple[int, ...]:
    """A tile's mode may be nested otherwise than that of `threads`, but one index fits both."""
    return tuple(
        Layout(mode.shape)(part) if any(flatten(part)) else 0 for part, mode in zip(coordinate, modes(threads))
    )
