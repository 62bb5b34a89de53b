"""The dims of a copy through an index."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from restride.plan.view import View


class Indexed(NamedTuple):
    """An array of `shape` whose `dims` are indexed as if merged, in that order, into one dim where `dims[0]` is.

    With shape (A, B, C) and dims (2, 0), an entry chooses among C * A items, and a copy of n items has shape (B, n).
    """

    shape: tuple[Any, ...]
    dims: tuple[int, ...]

    @staticmethod
    def of(shape: Sequence[Any], dim: int | tuple[int, ...]) -> "Indexed":
        """As in torch, a 0-d array counts as having one dim."""
        view = View.whole(shape or (1,))
        dims = tuple(map(view.wrap, dim if isinstance(dim, tuple) else (dim,)))
        if not dims or len(set(dims)) < len(dims):
            raise ValueError(f"dim={dim} is empty or repeats a dim: expected one dim, or a tuple of different ones")
        return Indexed(view.extents, dims)

    @property
    def extent(self) -> Any:
        return math.prod([self.shape[dim] for dim in self.dims])  # a list, for Dynamo

    # Not a property, whose list torch 2.10's compiler cannot iterate over.
    def kept(self) -> list[int]:
        """For each dim of `copied_shape`, the array's dim. `dims[0]` stands for all of `dims`."""
        return [dim for dim in range(len(self.shape)) if dim not in self.dims[1:]]

    @property
    def place(self) -> int:
        """The dim of `copied_shape` along which the items lie."""
        return self.kept().index(self.dims[0])

    def copied_shape(self, count: Any) -> tuple[Any, ...]:
        return tuple(count if dim == self.dims[0] else self.shape[dim] for dim in self.kept())


def select_shape(shape: Sequence[Any], dim: int | tuple[int, ...], count: Any) -> tuple[Any, ...]:
    """The shape of `index_select`'s result."""
    copied = Indexed.of(shape, dim).copied_shape(count)
    if not shape and count != 1:
        raise ValueError(f"index has {count} entries: expected one, for a 0-d input")
    return copied if shape else ()


def scatter_source(written: Indexed, shape: Sequence[Any], count: Any, has_index: bool) -> Indexed:
    """How `index_copyto` reads a `src` of `shape`. With a `src_index` (`has_index`), it may have the rank of `dst`."""
    shape = tuple(shape) or (1,)
    merges = has_index and len(shape) == len(written.shape)
    read, wanted = Indexed(shape, written.dims if merges else (written.place,)), written.copied_shape(count)
    if len(read.kept()) != len(wanted) or read.copied_shape(count) != wanted or not (has_index or read.extent == count):
        free = f", with any extent along dim {written.place}" if has_index else ""
        raise ValueError(f"src has shape {shape}: expected {wanted}{free}, for {count} entries and dst {written.shape}")
    return read
