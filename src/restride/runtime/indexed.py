"""The Python engine's checks of `index_select` and `index_copyto`, with their messages."""

from numbers import Integral
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Operand, require_distinct_elements
from restride.plan.conversion import find_conversion
from restride.plan.index import Indexed, scatter_source, select_shape
from restride.runtime.coefficients import Coefficients, fit_coefficients, read_coefficients, require_in_range
from restride.runtime.execute import snapshot
from restride.runtime.host_device import download
from restride.runtime.indexed_transfer import IndexedArray, Route, is_walkable, run_items
from restride.runtime.request import check_destination, check_device, check_size

Dims = int | tuple[int, ...]

_LIMIT = 1 << 63


def run_selection(
    source: Operand,
    destination: Operand | None,
    route: Route,
    dim: Dims,
    entries: Operand,
    dtype: Any,
    scale: Any,
    bias: Any,
) -> Operand:
    """Gives `destination`, or a new array."""
    shape, _, source_dtype, device = source.description
    read, count = IndexedArray(source, Indexed.of(shape, dim), entries), _count(entries)
    shape, dtype = select_shape(shape, dim, count), source_dtype if dtype is None else to_dtype(dtype)
    coefficients = _check_elements(source, "input", dtype, scale, bias, shape)
    _check_ranges([(read, "index")], None)
    check_size(shape, dtype)
    is_new, destination = destination is None, destination or source.adapter.allocate(source, shape, dtype)
    check_destination(destination.description, "out", shape, dtype, device)
    written = IndexedArray(destination, Indexed.of(shape, read.indexed.place), None, is_new)
    run_items(route, read, written, None, coefficients)
    return destination


def run_scatter(
    source: Operand,
    destination: Operand,
    route: Route,
    dim: Dims,
    rows: Operand | None,
    entries: Operand,
    ignore_index: int | None,
    scale: Any,
    bias: Any,
    waits: bool,
) -> None:
    """`rows` is the source's index, and `entries` the destination's."""
    shape, _, dtype, _ = destination.description
    written, count = IndexedArray(destination, Indexed.of(shape, dim), entries), _count(entries)
    if rows and _count(rows) != count:
        raise ValueError(f"src_index has {_count(rows)} entries: expected {count}, like index")
    read = IndexedArray(source, scatter_source(written.indexed, source.description.shape, count, bool(rows)), rows)
    coefficients = _check_elements(source, "src", dtype, scale, bias, written.indexed.copied_shape(count))
    require_distinct_elements(destination.description, "dst")
    if ignore_index is not None and not -_LIMIT < ignore_index < _LIMIT:
        raise ValueError(f"ignore_index={ignore_index} is too large: expected an integer of 64 bits")
    _check_ranges([(written, "index"), (read, "src_index")], ignore_index)
    run_items(route, read, written, ignore_index, coefficients, waits)


def index_array(entries: Any, name: str) -> np.ndarray:
    """A list of integers, or an array of any integer dtype, as int64."""
    # Copy a list first, because it is read several times and another thread may change it in between.
    entries = (*entries,) if isinstance(entries, list) else entries
    array = np.asarray(entries)
    if array.dtype.kind == "f" and array is not entries and all(isinstance(entry, Integral) for entry in entries):
        # NumPy promotes uint64 beside a signed integer to float.
        array = np.asarray([int(entry) for entry in entries])
    is_huge = array.dtype == object and all(isinstance(entry, int) for entry in array.flat)
    if is_huge or (array.dtype.kind == "u" and array.size and array.max() >= _LIMIT):
        raise IndexError(f"{name} has an entry that is out of range: expected integers of 64 bits")
    if array.dtype.kind not in "iu" and (array.size or array is entries):
        raise TypeError(f"{name} has dtype {array.dtype}: expected integers")
    return array.astype(np.int64)


def read_index(index: Any, name: str, route: Route) -> Operand:
    """A strided int32 or int64 array, on the CPU or on the route's device. For a relayed copy, always on the CPU."""
    if isinstance(index, int):
        raise TypeError(f"{name} is {index}: expected an array or a list of integers")
    operand = arrays.operand(index_array(index, name) if isinstance(index, list | tuple | range) else index, name)
    shape, _, dtype, its_device = operand.description
    if len(shape) > 1:
        raise IndexError(f"{name} has shape {shape}: expected one dim")
    if its_device != "cpu":
        check_device(operand.description, name, route.device)
        operand = download(operand) if route.is_relayed else operand
    if not is_walkable(operand.description):
        operand = snapshot(operand)
    if dtype in (np.int32, np.int64):
        return operand
    if its_device != "cpu":
        raise TypeError(f"{name} has dtype {dtype}: expected int32 or int64")
    return NUMPY.operand(index_array(operand.to_numpy(), name), name, False)


def _count(index: Operand) -> int:
    return (*index.description.shape, 1)[0]


def _check_elements(
    source: Operand, name: str, dtype: np.dtype, scale: Any, bias: Any, shape: tuple[int, ...]
) -> Coefficients | None:
    require_plain_bits(source.description.dtype, name)
    coefficients = read_coefficients(scale, bias, source.description.device)
    find_conversion(source.description.dtype, dtype, coefficients is not None)
    require_in_range(coefficients, source.description.dtype, dtype)
    return fit_coefficients(coefficients, shape)


def _check_ranges(sides: list[tuple[IndexedArray, str]], ignored: int | None) -> None:
    """Check the indices that are on the CPU. A GPU checks its own as it copies."""
    found = [
        (side.entries.to_numpy().reshape(-1), side.indexed, name)
        for side, name in sides
        if side.entries and side.entries.description.device == "cpu"
    ]
    skipped = ignored is not None and np.logical_or.reduce([entries == ignored for entries, *_ in found])
    for entries, (shape, dims), name in found:
        extent = Indexed(shape, dims).extent
        is_bad = ((entries < -extent) | (entries >= extent)) & np.logical_not(skipped)
        if is_bad.any():
            at, accepted = is_bad.argmax(), f"expected {-extent} to {extent - 1}" if extent else "it is empty"
            dim = dims if dims[1:] else dims[0]
            raise IndexError(f"{name}[{at}]={entries[at]} is out of range for dim {dim} of shape {shape}: {accepted}")
