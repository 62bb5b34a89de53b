"""Running a checked copy through an index: on the CPU, on a GPU, or between the two."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from restride.arrays.dtypes import field_ranges, has_gaps
from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Description, Operand, dense_strides
from restride.backends.protocol import GatheringBackend
from restride.caches import cached
from restride.layout.core import flatten, modes
from restride.locks import import_late
from restride.plan.conversion import Conversion
from restride.plan.index import Entries, Gather, Indexed, make_gather
from restride.plan.view import View
from restride.runtime import context as native
from restride.runtime.coefficients import Coefficients, OnDevice, coefficient_table, find_affine, shapes_of
from restride.runtime.execute import Task, are_apart, copy_between, device_table, field_of, snapshot, task_between_views
from restride.runtime.host_device import Load, coefficients_on_host, crossing_dtype, loads_of, map_to, relay, settle
from restride.runtime.request import storage_of

# The entry that the host writes for an item which is to be skipped.
_SKIPPED = -1


class IndexedArray(NamedTuple):
    """The source or the destination. `entries` is its index, or None where the items simply follow one another."""

    operand: Operand
    indexed: Indexed
    entries: Operand | None
    # Whether it is a result that has only just been allocated.
    is_new: bool = False


def is_walkable(description: Description, is_indexed: bool = False) -> bool:
    """Whether a copy through an index can use the array where it is."""
    _, strides, _, device = description
    return isinstance(strides, tuple) or (device != "cpu" and _backend_for(device).walks(strides, is_indexed))


def run_on_gpu(
    read: IndexedArray, written: IndexedArray, ignored: int | None, coefficients: Coefficients | None
) -> None:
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
        job = job._replace(clears=written.is_new)
        handles = [operand.handle for operand in pair]
        _backend_for(device).run(job, handles, indices, table, device, lambda nbytes: scratch_beside(operands, nbytes))


@cached
def _backend_for(device: str) -> GatheringBackend:
    return cast(GatheringBackend, import_late(f"restride.backends.{device.partition(':')[0]}.gather"))


@cached
def _gather(*sides: tuple[Description, Indexed, Entries | None], count: int, affine: Any) -> Gather:
    return make_gather([(storage_of(described), *rest) for described, *rest in sides], count, affine)  # type: ignore[misc]


def _entries_of(index: Operand | None, ignored: int | None) -> Entries | None:
    return index and Entries(storage_of(index.description), ignored)


def _resolve_on_host(sides: tuple[IndexedArray, IndexedArray], ignored: int | None) -> dict[int, np.ndarray]:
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


def scratch_beside(operands: list[Operand], nbytes: int) -> Operand | None:
    for like in operands:
        try:
            return like.adapter.allocate(like, (nbytes,), np.dtype(np.uint8))
        except TypeError:  # DLPack cannot allocate
            continue
    return None


class Route(NamedTuple):
    """Where a copy runs. `device` is the GPU that takes part, or "cpu". It `crosses` if just one array is on the host.

    `mapped` is that array as an operand on the GPU, if kernels can reach its memory.
    """

    device: str
    crosses: bool
    mapped: Operand | None

    @property
    def is_relayed(self) -> bool:
        return self.crosses and not self.mapped


def find_route(source: Operand, destination: Operand) -> Route:
    host, other = (source, destination) if source.description.device == "cpu" else (destination, source)
    crosses = host.description.device == "cpu" != other.description.device
    return Route(other.description.device, crosses, map_to(host, other) if crosses else None)


def run_items(
    route: Route,
    read: IndexedArray,
    written: IndexedArray,
    ignored: int | None,
    coefficients: Coefficients | None,
    waits: bool = True,
) -> None:
    """The caller has checked the indices that are on the host. If the copy is relayed, both indices are there."""
    uploads = read.operand.description.device == "cpu"
    if route.is_relayed:
        _relay_items(read, written, ignored, coefficients_on_host(coefficients), uploads)
        return
    if route.mapped:
        read, written = (
            (read._replace(operand=route.mapped), written)
            if uploads
            else (read, written._replace(operand=route.mapped))
        )
    try:
        _run_in_one_place(read, written, ignored, coefficients)
    finally:
        settle([read.operand, written.operand], waits, route.device)


def _run_in_one_place(
    read: IndexedArray, written: IndexedArray, ignored: int | None, coefficients: Coefficients | None
) -> None:
    """Run a copy within one device, through temporaries for any array that is not walkable or that overlaps."""
    destination = written.operand

    def overlaps(operand: Operand) -> bool:
        is_near = operand.description.device == destination.description.device
        return is_near and operand.adapter.may_overlap(operand, destination)

    def apart(operand: Operand) -> Operand:
        return operand if is_walkable(operand.description) and not overlaps(operand) else snapshot(operand)

    read = read._replace(entries=read.entries and apart(read.entries))
    written = written._replace(entries=written.entries and apart(written.entries))
    if read.entries and overlaps(read.operand):
        read = _gathered(read, written, ignored)
    read = read._replace(operand=apart(read.operand))
    is_on_cpu = destination.description.device == "cpu"
    if not is_walkable(destination.description, bool(written.entries)) and not (is_on_cpu and written.entries):
        written = written._replace(operand=snapshot(destination))
    (_run_on_cpu if is_on_cpu else run_on_gpu)(read, written, ignored, coefficients)
    if written.operand is not destination:
        copy_between(written.operand, destination)


def _gathered(read: IndexedArray, written: IndexedArray, ignored: int | None) -> IndexedArray:
    """The items that `read` names, in a temporary. Gives `read` as it is if that would save no memory.

    Likewise if an index that decides which items are skipped is on a GPU: the temporary would have gaps.
    """
    source, entries = read.operand, cast(Operand, read.entries)
    count, place = math.prod(entries.description.shape), read.indexed.place
    deciding = [entries, written.entries] if written.entries and ignored is not None else [entries]
    if count >= read.indexed.extent or not source.description.shape:
        return read
    if any(index.description.device != "cpu" for index in deciding):
        return read
    # An item that one index ignores may be out of range in the other.
    is_skipped = np.logical_or.reduce([index.to_numpy().reshape(-1) == ignored for index in deciding])
    entries = NUMPY.operand(np.where(is_skipped, 0, entries.to_numpy().reshape(-1)), "src_index", write=False)
    # Each place has two entries, one of them negative. Take those that cannot be mistaken for `ignored`.
    places = np.arange(count) - (0 if ignored is None or ignored < 0 else count)
    positions = NUMPY.operand(np.where(is_skipped, ignored or 0, places), "src_index", write=False)
    shape = read.indexed.copied_shape(count)
    temporary = source.adapter.allocate(source, shape, source.description.dtype)
    items = IndexedArray(temporary, Indexed(shape, (place,)), None)
    _run_in_one_place(read._replace(entries=entries), items, None, None)
    return items._replace(entries=positions)


def _run_on_cpu(
    read: IndexedArray, written: IndexedArray, ignored: int | None, coefficients: Coefficients | None
) -> None:
    source, (destination, leaves) = np.atleast_1d(read.operand.to_numpy()), _by_leaves(written.operand)
    is_nested = not is_walkable(written.operand.description)
    indices = [side.entries and side.entries.to_numpy() for side in (read, written)]
    dims, pairs = (written if written.entries else read).indexed.dims, [(source, destination)]
    if has_gaps(destination.dtype) or not destination.itemsize:
        # The gaps of a structured dtype may be another view's fields.
        parts = [
            np.dtype(
                {"names": ["part"], "formats": [f"V{len(part)}"], "offsets": [part.start], "itemsize": source.itemsize}
            )
            for part in field_ranges(destination.dtype)
            if part
        ]
        pairs = [(source.view(part)["part"], destination.view(part)["part"]) for part in parts]

    def copy(source: np.ndarray, out: np.ndarray) -> bool:
        options = (dims, *indices, ignored), out.dtype, *(coefficients or (None, None))
        return native.load_parts(native.INDEXED)(native.shared, native.INDEXED, source, out, None, *options) is not None

    for source, destination in pairs:
        if is_nested or not copy(source, destination):
            # The builtin takes no nested destination, nor one whose strides interleave and so might collide.
            dense = np.empty(destination.shape, destination.dtype)
            whole = dense.reshape(written.operand.description.shape or (1,))
            # The entries are read again below, and must be the same then.
            indices = [None if index is None else index.copy() for index in indices]
            if not copy(source, whole):
                raise IndexError("an index changed during the call, and has an entry that is out of range")
            _write_items(destination, dense, [leaf for dim in dims for leaf in leaves[dim]], indices, ignored)


def _by_leaves(operand: Operand) -> tuple[np.ndarray, list[range]]:
    """A writable view with a dim for each leaf of the layout, in C order; and which of those each logical dim has."""
    array, layout = operand.to_numpy(write=True), operand.description.strides
    if isinstance(layout, tuple):
        return np.atleast_1d(array), [range(dim, dim + 1) for dim in range(array.ndim or 1)]
    counts = [len(list(flatten(mode.shape))) for mode in modes(layout)]
    leaves = [range(end - count, end) for count, end in zip(counts, itertools.accumulate(counts))]
    # Within a nested mode, the first leaf is the fastest.
    return array.transpose([leaf for group in leaves for leaf in reversed(group)]), leaves


def _write_items(
    destination: np.ndarray, dense: np.ndarray, dims: list[int], indices: list[Any], ignored: int | None
) -> None:
    """Copy only the items that the destination's index names. Another thread may be writing the others."""
    if indices[1] is None:
        destination[...] = dense
        return
    is_kept = np.logical_and.reduce([index.reshape(-1) != ignored for index in indices if index is not None])
    extents, places = [destination.shape[dim] for dim in dims], indices[1].reshape(-1)[is_kept].astype(np.int64)
    if places.size and destination.size:
        chosen = np.unravel_index(places % math.prod(extents), extents) if dims else ...
        written, read = (np.moveaxis(array, dims, range(len(dims))) for array in (destination, dense))
        written[chosen] = read[chosen]


def _relay_items(
    read: IndexedArray, written: IndexedArray, ignored: int | None, coefficients: Coefficients | None, uploads: bool
) -> None:
    count = math.prod(cast(Operand, written.entries or read.entries).description.shape)
    if read.entries and not are_apart(read.operand, written.operand):
        read = _gathered(read, written, ignored)
    positions = np.arange(count)
    entries = [side.entries.to_numpy().reshape(-1) if side.entries else positions for side in (read, written)]
    for side, its_entries in zip((read, written), entries):
        positions = positions[its_entries[positions] != ignored] if side.entries else positions
    if not (positions.size and math.prod(written.indexed.copied_shape(1)) * written.operand.description.dtype.itemsize):
        return
    # CUDA's managed memory can be both the host's array and the device's, so the two may overlap. So may an index and
    # the destination, which is why the entries are copied.
    read = read if are_apart(read.operand, written.operand) else read._replace(operand=snapshot(read.operand))
    items = _RelayedItems(read, written, [each[positions] for each in entries], positions, coefficients)
    relay(items.loads, (written if uploads else read).operand, uploads)


class _RelayedItems(NamedTuple):
    """The items of a relayed copy that are not ignored.

    `positions` are their places in the index, and `entries` their entries in the source and in the destination.
    """

    read: IndexedArray
    written: IndexedArray
    entries: list[np.ndarray]
    positions: np.ndarray
    coefficients: Coefficients | None

    def loads(self, capacity: int) -> Iterator[Load]:
        """The sender gathers as many items as fit into the buffer, and the receiver scatters them."""
        sides = self.read.operand.description, self.written.operand.description
        dtype, sender_scales = crossing_dtype(*sides, self.coefficients is not None)
        item_bytes = math.prod(self.written.indexed.copied_shape(1)) * dtype.itemsize
        if item_bytes > capacity:
            for item in range(len(self.positions)):
                yield from loads_of([self._as_task(item)], capacity)
            return
        for start in range(0, len(self.positions), capacity // item_bytes):
            chosen = slice(start, start + capacity // item_bytes)
            moves = (
                functools.partial(self._move, chosen, dtype, sends, sends == sender_scales) for sends in (True, False)
            )
            yield Load(len(self.positions[chosen]) * item_bytes, *moves)

    def _move(self, chosen: slice, dtype: np.dtype, sends: bool, scales: bool, buffer: Operand) -> None:
        entries, place = self.entries[not sends][chosen], self.written.indexed.place
        shape = self.written.indexed.copied_shape(len(entries))
        dense = Description(shape, dense_strides(shape, dtype.itemsize), dtype, buffer.description.device)
        stored = IndexedArray(buffer._replace(description=dense), Indexed(shape, (place,)), None)
        side = (self.read if sends else self.written)._replace(entries=NUMPY.operand(entries, "index", write=False))
        coefficients = self._coefficients_for(chosen) if scales else None
        _run_in_one_place(*((side, stored) if sends else (stored, side)), None, coefficients)

    def _coefficients_for(self, chosen: slice) -> Coefficients | None:
        dim = self.written.indexed.place - len(self.written.indexed.kept())

        def taken(values: np.ndarray) -> np.ndarray:
            return values.take(self.positions[chosen], dim) if values.ndim >= -dim and values.shape[dim] > 1 else values

        return self.coefficients and (taken(self.coefficients[0]), taken(self.coefficients[1]))

    def _as_task(self, item: int) -> Task:
        """One item as a plain copy."""
        views = []
        for (shape, dims), entries in zip((self.read.indexed, self.written.indexed), self.entries):
            extents = [shape[dim] for dim in dims]
            digits = np.unravel_index(entries[item] % math.prod(extents), extents)
            view = View.whole(shape)
            for dim, digit in sorted(zip(dims, digits), reverse=True):
                view = view.select(dim, int(digit))
            views.append(view)
        source, destination = self.read.operand, self.written.operand
        coefficients = self._coefficients_for(slice(item, item + 1))
        if coefficients:
            # Give the scale and the bias a dim of 1 for each merged dim, to broadcast against the whole destination.
            kept, rank = self.written.indexed.kept(), len(destination.description.shape)
            merged = tuple(dim for dim in range(rank) if dim not in kept)
            coefficients = cast(
                Coefficients,
                tuple(np.expand_dims(np.array(values, ndmin=len(kept)), merged) for values in coefficients),
            )
        return task_between_views(source, views[0], destination, views[1], coefficients)
