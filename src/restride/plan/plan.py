"""From two views and their storage to the normalised loop nests that every backend starts from."""

from typing import Any, NamedTuple

import numpy as np

from restride.layout.core import Layout, leaves, modes, row_major
from restride.layout.expression import Size
from restride.plan.conversion import Conversion, find_conversion
from restride.plan.nest import DESTINATION, SOURCE, Loop, Nest
from restride.plan.nesting import resolve
from restride.plan.view import View


class Storage(NamedTuple):
    """`layout` has one mode for each dim of `shape`, with strides in bytes. A mode may be nested, and padded."""

    shape: tuple[Size, ...]
    layout: Layout
    dtype: np.dtype

    @staticmethod
    def compact(shape: tuple[Size, ...], dtype: np.dtype) -> "Storage":
        return Storage(shape, row_major(shape, dtype.itemsize), dtype)

    def leaves_by_dim(self) -> list[list[tuple[Size, Size]]]:
        """The extents and strides that make each dim, fastest first. A dim with several is nested."""
        return [[leaf for leaf in leaves(mode) if leaf[0] != 1] or [(1, 0)] for mode in modes(self.layout)]


class Access(NamedTuple):
    """One side of a copy: the elements of `storage` that `view` names."""

    view: View
    storage: Storage


class Affine(NamedTuple):
    """Asks for `x * scale + bias`, with the two taken from a table that has a row for each pair.

    `row_steps` say how many rows a step along each dim of the result moves.
    """

    row_steps: tuple[int, ...]
    on_device: bool = False


class Plan(NamedTuple):
    """A nest, and what it does to each element. It has at least one loop: of extent 0, if it is empty."""

    nest: Nest
    source_itemsize: int
    destination_itemsize: int
    conversion: Conversion | None

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.nest.loops

    def decisions(self) -> dict[str, str]:
        extents, strides = zip(*self.loops)
        source, destination, _ = (Layout(extents, column) for column in zip(*strides))
        return {
            "source": f"{source} bytes, innermost dim first",
            "destination": f"{destination} bytes",
            "element": str(self.conversion or f"{self.source_itemsize} bytes, moved unchanged"),
        }


def format_decisions(decisions: dict[str, str]) -> str:
    return "\n".join(f"{topic:<12} {decision}" for topic, decision in decisions.items())


class Transfer(NamedTuple):
    """What a backend is handed: a checked copy between two views with the same extents, each with its storage."""

    source: Access
    destination: Access
    affine: Affine | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the whole destination."""
        return self.destination.storage.shape

    def plans(self) -> list[Plan]:
        """One plan, or several if a view takes only part of a nested dim. They write different elements."""
        source_dtype, destination_dtype = self.source.storage.dtype, self.destination.storage.dtype
        conversion = find_conversion(source_dtype, destination_dtype, self.affine is not None)
        if conversion and self.affine:
            conversion = conversion._replace(table_on_device=self.affine.on_device)
        sizes = tuple(dtype.itemsize for dtype in (conversion or (source_dtype, destination_dtype))[:2])
        element = sizes[SOURCE], sizes[DESTINATION], conversion
        if source_dtype.itemsize == 0 or 0 in self.source.view.extents:
            return [Plan(Nest((Loop(0, (*sizes, 0)),), (0, 0, 0)), *element)]
        # A conversion may be narrower than the dtypes, such as that of each half of a complex number.
        parts = Loop(source_dtype.itemsize // sizes[SOURCE], (*sizes, 0))
        nests = (Nest((*loops, parts), offsets).normalised() for loops, offsets in self.nests())
        return [Plan(Nest(loops or (parts,), offsets), *element) for loops, offsets in nests]

    def nests(self) -> list[Nest]:
        """The nests that the plans start from: not normalised, and with complex numbers not yet cut in halves."""

        def along(access: Access, chosen: int | None) -> list[Size]:
            """The offset and strides of an operand that counts the coordinate along dim `chosen`. All 0 for None."""
            return access.view.addresses([int(dim == chosen) for dim in range(len(access.view.origin))])

        columns, coordinates, nested = [], [], []
        for operand, access in ((SOURCE, self.source), (DESTINATION, self.destination)):
            dims: Any = access.storage.leaves_by_dim()
            columns.append(access.view.addresses([leaves[0][1] if len(leaves) == 1 else 0 for leaves in dims]))
            coordinates += [along(access, dim) for dim, leaves in enumerate(dims) if len(leaves) > 1]
            nested += [(operand, leaves) for leaves in dims if len(leaves) > 1]
        rows = self.destination.view.addresses(self.affine.row_steps) if self.affine else along(self.destination, None)
        offsets, *strides = zip(*columns, rows, *coordinates)
        nests = [Nest(tuple(map(Loop, self.source.view.extents, strides)), offsets)]
        for operand, its_leaves in reversed(nested):
            nests = resolve(nests, operand, its_leaves)
        return nests
