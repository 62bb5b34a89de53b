"""Planning once for C-ordered arrays that differ only in their long dims, such as images of many sizes.

Planning costs as much as copying a megabyte or two. So the second size in a family is planned with symbols for its
long extents, and later ones only evaluate the result.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

from restride.arrays.operand import Description
from restride.layout.core import row_major
from restride.layout.expression import evaluator, symbol
from restride.ops.backend import backend_for
from restride.ops.request import Prepared, Request, check

# Shorter extents may be part of a kernel's pattern, so they stay exact.
_LONG = 65


@dataclass
class Family:
    """`prepare` takes the long extents. It stays None for a family whose schedule depends on them."""

    members: int = 0
    prepare: Callable[..., Prepared | None] | None = None


@functools.lru_cache(maxsize=256)
def family_of(*key: Hashable) -> Family:
    return Family()


def prepare_like_before(request: Request) -> Prepared | None:
    """A shortcut to what planning `request` would give. It refuses nothing: it gives None, and planning says why."""
    change, arguments, source, destination, dtype, coefficient_shapes, _, available, part = request
    long = [extent for extent in source.shape if extent >= _LONG]
    if (
        not long
        or part
        or not all(side.device == "cpu" and side.is_compact for side in (source, destination or source))
    ):
        return None
    short = tuple([extent if extent < _LONG else None for extent in source.shape])
    magnitude = math.prod(long).bit_length()
    family = family_of(change, arguments, source.dtype, dtype, coefficient_shapes, available, short, magnitude)
    family.members += 1
    if family.members == 2:
        family.prepare = _plan_family(request)
    prepared = family.prepare(*long) if family.prepare else None
    fits = destination is None or (prepared and (destination.shape, destination.dtype) == prepared[:2])
    return prepared if fits else None


def _plan_family(request: Request) -> Callable[..., Prepared | None] | None:
    source = request.source
    shape = [symbol(f"n{dim}", extent) if extent >= _LONG else extent for dim, extent in enumerate(source.shape)]
    names = [str(extent) for extent in shape if not isinstance(extent, int)]
    layout: Any = row_major(shape, source.dtype.itemsize)
    try:
        transfer = check(
            request._replace(source=Description(layout.shape, layout.stride, source.dtype), destination=None)
        )
    except (ValueError, IndexError, TypeError):
        return None
    launch_for = cast(Any, backend_for("cpu")).prepare_family(transfer.plan(), names, request.available)
    if launch_for is None:
        return None
    dtype = transfer.destination.storage.dtype
    shape_for = evaluator(transfer.shape, names)
    margins_for = evaluator([guard.margin for guard in transfer.source.view.guards], names)

    def prepare(*extents: int) -> Prepared | None:
        launch = launch_for(*extents) if min(margins_for(*extents), default=0) >= 0 else None
        return cast(Prepared | None, launch and Prepared(tuple(shape_for(*extents)), dtype, launch))

    return prepare
