"""Running a checked copy through an index on a GPU."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from restride.arrays.dtypes import field_ranges, has_gaps
from restride.arrays.operand import Description, Operand
from restride.backends.protocol import GatheringBackend
from restride.caches import cached
from restride.locks import import_late
from restride.plan.conversion import Conversion
from restride.plan.gather import Entries, Gather, make_gather
from restride.plan.indexed import Indexed
from restride.runtime.coefficients import Coefficients, OnDevice, coefficient_table, find_affine, shapes_of
from restride.runtime.request import storage_of
from restride.runtime.staging import device_table, field_of

# The entry that the host writes for an item which is to be skipped.
_SKIPPED = -1


class Side(NamedTuple):
    """The source or the destination. `entries` is its index, or None where the items simply follow one another."""

    operand: Operand
    indexed: Indexed
    entries: Operand | None


def is_walkable(description: Description) -> bool:
    """Whether a copy through an index can use the array where it is."""
    _, strides, _, device = description
    return isinstance(strides, tuple) or (device != "cpu" and _backend_for(device).walks(strides))


def run_on_gpu(read: Side, written: Side, ignored: int | None, coefficients: Coefficients | None) -> None:
    """The arrays are walkable and apart, and the entries that are on the host are in range."""
    sides, dtype = (read, written), written.operand.description.dtype
    count = math.prod(cast(Operand, written.entries or read.entries).description.shape)
    if count and ignored is None and not all(side.indexed.extent for side in sides):
        raise IndexError(f"the index has {count} entries, for a dim that is empty: expected none")
    on_host = _resolve_on_host(sides, ignored)
    indices = [side.entries and on_host.get(at, side.entries.handle) for at, side in enumerate(sides)]
    entries = [
        Entries.of(on_host[at], _SKIPPED) if at in on_host else _entries_of(side.entries, ignored)
        for at, side in enumerate(sides)
    ]
    # `on_device` owns the table until the launch is queued.
    affine = on_device = table = None
    if coefficients:
        affine = find_affine(*shapes_of(coefficients), written.indexed.copied_shape(count))
        working = Conversion(read.operand.description.dtype, dtype).working_dtype
        if any(isinstance(given, OnDevice) for given in coefficients):
            on_device, affine = device_table(coefficients, read.operand, working), affine._replace(on_device=True)
        table = on_device.handle if on_device else coefficient_table(coefficients, working)

    operands, device = [read.operand, written.operand], written.operand.description.device
    # The gaps of a structured dtype may be another view's fields.
    fields = [[field_of(whole, part) for whole in operands] for part in field_ranges(dtype) if part and has_gaps(dtype)]
    for pair in fields if has_gaps(dtype) else [operands]:
        described = (operand.description for operand in pair)
        job = _gather(*zip(described, (read.indexed, written.indexed), entries), count=count, affine=affine)
        handles = [operand.handle for operand in pair]
        _backend_for(device).run(job, handles, indices, table, device, lambda nbytes: _scratch(operands, nbytes))


@cached
def _backend_for(device: str) -> GatheringBackend:
    return cast(GatheringBackend, import_late(f"restride.backends.{device.partition(':')[0]}.gather.launch"))


@cached
def _gather(*sides: tuple[Description, Indexed, Entries | None], count: int, affine: Any) -> Gather:
    return make_gather([(storage_of(described), *rest) for described, *rest in sides], count, affine)  # type: ignore[misc]


def _entries_of(index: Operand | None, ignored: int | None) -> Entries | None:
    return index and Entries(storage_of(index.description), ignored)


def _resolve_on_host(sides: tuple[Side, Side], ignored: int | None) -> dict[int, np.ndarray]:
    """The indices that are on the host, with negative entries wrapped. Key 0 is the source's, and 1 the destination's.

    An item that is ignored, or that a later one would overwrite, gets the entry `_SKIPPED`.
    """
    found = {
        at: side.entries.to_numpy().reshape(-1).astype(np.int64)
        for at, side in enumerate(sides)
        if side.entries and side.entries.description.device == "cpu"
    }
    if not found:
        return {}
    kept = np.logical_and.reduce([entries != ignored for entries in found.values()])
    found = {at: np.where(entries < 0, entries + sides[at].indexed.extent, entries) for at, entries in found.items()}
    # An earlier duplicate is dropped only if the later one is sure to be copied. With a source index on the device, the
    # host cannot tell which items are ignored.
    if 1 in found and (ignored is None or 0 in found or not sides[0].entries):
        latest_first = np.flatnonzero(kept)[::-1]
        kept = np.zeros_like(kept)
        kept[latest_first[np.unique(found[1][latest_first], return_index=True)[1]]] = True
    return {
        at: np.where(kept, entries, _SKIPPED).astype(np.int32 if sides[at].indexed.extent < 1 << 31 else np.int64)
        for at, entries in found.items()
    }


def _scratch(operands: list[Operand], nbytes: int) -> Operand | None:
    for like in operands:
        try:
            return like.adapter.allocate(like, (nbytes,), np.dtype(np.uint8))
        except TypeError:  # DLPack cannot allocate
            continue
    return None
