"""Copies through an index: their dims, and the job that a GPU is handed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from restride.plan.plan import Access, Affine, Storage, Transfer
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


def with_index_dims(shape: Sequence[Any], place: int, index_shape: Sequence[Any]) -> tuple[Any, ...]:
    """`shape`, with the dims of an index that has several in place of the dim of items."""
    return (*shape[:place], *index_shape, *shape[place + 1 :]) if len(index_shape) > 1 else tuple(shape)


def masked_dims(shape: Sequence[Any], dim: int | tuple[int, ...], mask_shape: Sequence[Any]) -> tuple[int, ...]:
    """The dims that a mask covers. One with several dims starts at `dim`, as in NumPy."""
    extents, dims = Indexed.of(shape, dim)
    if not isinstance(dim, tuple):
        dims = tuple(range(dims[0], min(dims[0] + max(len(mask_shape), 1), len(extents))))
    wanted = tuple([extents[each] for each in dims])
    if tuple(mask_shape) != wanted and tuple(mask_shape) != (Indexed(extents, dims).extent,):
        raise IndexError(f"the mask has shape {tuple(mask_shape)}: expected {wanted}, for dim {dim} of {tuple(shape)}")
    return dims


def gathered_dim(shape: Sequence[Any], dim: int, index_shape: Sequence[Any]) -> int:
    """`dim` counted from the front, once it is known that `gather` takes an index of this shape."""
    extents, (dim,) = Indexed.of(shape, dim)
    entries = tuple(index_shape) or (1,)
    is_larger = any(at != dim and given > extent for at, (given, extent) in enumerate(zip(entries, extents)))
    # As in torch, an empty index goes with any input.
    if (len(entries) != len(extents) or is_larger) and 0 not in entries:
        raise ValueError(
            f"index has shape {tuple(index_shape)}: expected as many dims as the input's {tuple(shape)}, and no larger "
            f"extents except along dim {dim}"
        )
    return dim


def scatter_source(written: Indexed, shape: Sequence[Any], count: Any, has_index: bool) -> Indexed:
    """How `index_copyto` reads a `src` of `shape`. With a `src_index` (`has_index`), it may have the rank of `dst`."""
    shape = tuple(shape) or (1,)
    merges = has_index and len(shape) == len(written.shape)
    read, wanted = Indexed(shape, written.dims if merges else (written.place,)), written.copied_shape(count)
    if len(read.kept()) != len(wanted) or read.copied_shape(count) != wanted or not (has_index or read.extent == count):
        free = f", with any extent along dim {written.place}" if has_index else ""
        raise ValueError(f"src has shape {shape}: expected {wanted}{free}, for {count} entries and dst {written.shape}")
    return read


class Entries(NamedTuple):
    """An index as it is stored: one dim of int32 or int64. An item whose entry is `ignored` is skipped."""

    storage: Storage
    ignored: int | None = None

    @staticmethod
    def of(array: np.ndarray, ignored: int | None = None) -> "Entries":
        return Entries(Storage.compact(array.shape, array.dtype), ignored)

    @property
    def stride(self) -> int:
        """In bytes, unless the storage is nested. A 0-d index has one entry."""
        return cast(int, self.storage.leaves_by_dim()[0][0][1]) if self.storage.shape else 0


class Walk(NamedTuple):
    """The items of one side lie along `dims` of its array: where `entries` say, or else one after another."""

    dims: tuple[int, ...]
    entries: Entries | None


class Digit(NamedTuple):
    """One of several dims that are indexed as if merged. With extents (4, 10), entry 23 has the digits 2 and 3."""

    extent: int
    stride: int


class Gather(NamedTuple):
    """`item` is the copy of one item, at entry 0 on both sides. `walks` are the source's and the destination's.

    `row_step` is the distance from one item to the next in the table of scales and biases.
    """

    item: Transfer
    items: int
    walks: tuple[Walk, Walk]
    row_step: int
    # Whether the destination is new memory, so that an item whose entry is out of range must be written as zeros.
    clears: bool = False

    def extent(self, side: int) -> int:
        """The product of the indexed dims' extents in the source (`side` 0) or the destination (1)."""
        return math.prod(digit.extent for digit in self.digits(side))

    def digits(self, side: int, storage: Storage | None = None) -> list[Digit]:
        """The indexed dims of a side, fastest first, and at least one.

        Dims that continue each other in memory become one digit, which saves a division.
        """
        storage = storage or (self.item.source, self.item.destination)[side].storage
        digits: list[Digit] = []
        for extent, stride in (leaf for dim in reversed(self.walks[side].dims) for leaf in _leaves_of(storage, dim)):
            if digits and stride == digits[-1].extent * digits[-1].stride:
                digits[-1] = Digit(digits[-1].extent * extent, digits[-1].stride)
            elif extent != 1:
                digits.append(Digit(extent, stride))
        return digits or [Digit(1, 0)]


def _leaves_of(storage: Storage, dim: int) -> list[tuple[int, int]]:
    """The extents and strides that make a dim, fastest first. A padded dim counts as one, with its first stride."""
    extent, leaves = cast(int, storage.shape[dim]), cast(list[tuple[int, int]], storage.leaves_by_dim()[dim])
    return leaves if math.prod(leaf[0] for leaf in leaves) == extent else [(extent, leaves[0][1])]


def make_gather(
    sides: list[tuple[Storage, Indexed, Entries | None]], count: int, affine: Affine | None = None
) -> Gather:
    """`sides` are the source's and the destination's. `affine` has a step for each dim of `Indexed.copied_shape`."""
    accesses, walks = [], []
    for storage, indexed, entries in sides:
        dims, whole = indexed.dims if storage.shape else (), View.whole(storage.shape)
        accesses.append(
            Access(whole.with_axes([axis for at, axis in enumerate(whole.axes) if at not in dims]), storage)
        )
        walks.append(Walk(dims, entries))
    storage, written, _ = sides[-1]
    row_step = 0
    if affine:
        steps = dict(zip(written.kept(), affine.row_steps))
        row_step = steps.pop(written.dims[0])
        affine = affine._replace(row_steps=tuple(steps.get(dim, 0) for dim in range(len(storage.shape))))
    return Gather(Transfer(accesses[0], accesses[1], affine), count, (walks[0], walks[1]), row_step)


def bad_entry_error(entry: int, extent: int, device: str, calls: str) -> IndexError:
    """`calls` names the functions whose index only that device checks."""
    return IndexError(
        f"an earlier {calls} on {device} had the entry {entry} in an index on that device, "
        f"and skipped its item: expected {-extent} to {extent - 1}"
    )
