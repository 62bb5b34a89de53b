"""Where an array's logical coordinates lie in memory, and how a view fuses with that."""

from typing import NamedTuple

import numpy as np

from restride.layout.core import Layout, leaves, modes, row_major
from restride.layout.expression import Size, product
from restride.plan.view import View

Leaf = tuple[Size, Size]


class NotALayoutError(Exception):
    """A view of nested storage that no strides describe, such as a stepped slice of a packed dim."""


class Storage(NamedTuple):
    """`layout` has one mode for each dim of `shape`, with strides in bytes. A mode may be nested, and padded."""

    shape: tuple[Size, ...]
    layout: Layout
    dtype: np.dtype

    @staticmethod
    def compact(shape: tuple[Size, ...], dtype: np.dtype) -> "Storage":
        return Storage(shape, row_major(shape, dtype.itemsize), dtype)


class Access(NamedTuple):
    """One side of a copy: the elements of `storage` that `view` names."""

    view: View
    storage: Storage

    def fuse(self) -> tuple[list[list[Leaf]], Size]:
        """The extents and byte strides that make each axis, fastest first, and the offset of the first element."""
        storage_leaves = [[leaf for leaf in leaves(mode) if leaf[0] != 1] for mode in modes(self.storage.layout)]

        def stride_of(dim: int) -> Size:
            if len(storage_leaves[dim]) > 1:
                raise NotALayoutError(f"dim {dim} of {self.storage.layout} is nested, and the view takes part of it")
            return storage_leaves[dim][0][1] if storage_leaves[dim] else 0

        fused = []
        for extent, steps in self.view.axes:
            nested = storage_leaves[steps[0][0]] if len(steps) == 1 and steps[0][1] == 1 else []
            if len(nested) > 1 and extent == product(size for size, _ in nested):
                fused.append(nested)
            else:
                fused.append([(extent, sum(step * stride_of(dim) for dim, step in steps))])
        return fused, sum(start * stride_of(dim) for dim, start in enumerate(self.view.origin) if start != 0)
