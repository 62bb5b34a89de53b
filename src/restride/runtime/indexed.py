"""The Python engine's checks of `index_select` and `index_copyto`, with their messages."""

import itertools
import math
from numbers import Integral
from typing import Any, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Operand, dense_strides, require_distinct_elements
from restride.plan.conversion import Conversion, find_conversion
from restride.plan.index import Indexed, scatter_source, select_shape, with_index_dims
from restride.runtime.coefficients import (
    Coefficients,
    fill_bytes,
    find_affine,
    fit_coefficients,
    read_coefficient,
    read_coefficients,
    require_in_range,
)
from restride.runtime.execute import copy_between, plain_task, snapshot
from restride.runtime.host_device import download, run_anywhere
from restride.runtime.indexed_transfer import IndexedArray, Route, find_route, is_walkable, run_items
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
    index_shape, place = entries.description.shape, read.indexed.place
    read, full = read._replace(entries=_flat_index(entries)), with_index_dims(shape, place, index_shape)
    scale, bias = _for_flat_items(scale, bias, full, place, index_shape)
    coefficients = _check_elements(source, "input", dtype, scale, bias, shape)
    _check_ranges([(read, "index")], index_shape, None)
    check_size(full, dtype)
    is_new, destination = destination is None, destination or source.adapter.allocate(source, full, dtype)
    check_destination(destination.description, "out", full, dtype, device)
    if flat := _merged(destination, place, len(index_shape)):
        written = IndexedArray(flat, Indexed.of(shape, place), None, is_new)
    elif route.is_relayed or (route.device == "cpu" and read.indexed.dims[1:]):
        # These take only one dim of items on a side that has no index.
        route = find_route(source, source)
        result = run_selection(source, None, route, dim, cast(Operand, read.entries), dtype, scale, bias)
        stored = download(result) if not isinstance(result.description.strides, tuple) else result
        dense = stored.description._replace(shape=full, strides=dense_strides(full, dtype.itemsize))
        run_anywhere([plain_task(stored._replace(description=dense), destination)])
        return destination
    else:
        # The index's dims need several strides in the result, so that side gets an index too.
        positions = NUMPY.operand(np.arange(count), "index", write=False)
        written = IndexedArray(destination, Indexed(full, tuple(range(place, place + len(index_shape)))), positions)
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
    written, count = IndexedArray(destination, Indexed.of(shape, dim), _flat_index(entries)), _count(entries)
    index_shape, place = entries.description.shape, written.indexed.place
    full = with_index_dims(written.indexed.copied_shape(count), place, index_shape)
    scale, bias = _for_flat_items(scale, bias, full, place, index_shape)
    if rows and _count(rows) != count:
        raise ValueError(f"src_index has {_count(rows)} entries: expected {count}, like index")
    if rows and (rows.description.shape or (1,)) != (index_shape or (1,)):
        raise ValueError(f"src_index has shape {rows.description.shape}: expected {index_shape}, like index")
    source, rows = source if rows else _as_items(source, full, place, len(index_shape)), rows and _flat_index(rows)
    read = IndexedArray(source, scatter_source(written.indexed, source.description.shape, count, bool(rows)), rows)
    coefficients = _check_elements(source, "src", dtype, scale, bias, written.indexed.copied_shape(count))
    require_distinct_elements(destination.description, "dst")
    if ignore_index is not None and not -_LIMIT < ignore_index < _LIMIT:
        raise ValueError(f"ignore_index={ignore_index} is too large: expected an integer of 64 bits")
    _check_ranges([(written, "index"), (read, "src_index")], index_shape, ignore_index)
    run_items(route, read, written, ignore_index, coefficients, waits)


def _merged(array: Operand, first: int, count: int) -> Operand | None:
    """A view in which `count` dims from `first` on are one. None if they need several strides."""
    shape, strides, dtype, _ = array.description
    if count < 2:
        return array
    if not isinstance(strides, tuple):
        return None
    end = first + count
    dims = [dim for dim in zip(shape[first:end], strides[first:end]) if dim[0] != 1] or [(1, dtype.itemsize)]
    if 0 not in shape and any(outer != extent * inner for (_, outer), (extent, inner) in itertools.pairwise(dims)):
        return None
    shape, strides = (
        (*shape[:first], math.prod(shape[first:end]), *shape[end:]),
        (*strides[:first], dims[-1][1], *strides[end:]),
    )
    return array._replace(description=array.description._replace(shape=shape, strides=strides))


def _flat_index(index: Operand) -> Operand:
    rank = len(index.description.shape)
    # A copy of a texture is a texture.
    return cast(
        Operand, _merged(index, 0, rank) or _merged(snapshot(index), 0, rank) or _merged(download(index), 0, rank)
    )


def _as_items(source: Operand, shape: tuple[int, ...], place: int, count: int) -> Operand:
    """`src` broadcast to `shape`, with the `count` dims of the index merged into one."""
    given, strides, _, _ = source.description
    if given != shape:
        if len(given) > len(shape) or any(
            extent not in (1, wanted) for extent, wanted in zip(given[::-1], shape[::-1])
        ):
            raise ValueError(f"src has shape {given}: expected {shape}, or one that broadcasts to it")
        if not isinstance(strides, tuple):
            return _as_items(_strided(source), shape, place, count)
        kept = [0 if extent == 1 else stride for extent, stride in zip(given, strides)]
        strides = (*[0] * (len(shape) - len(given)), *kept)
        source = source._replace(description=source.description._replace(shape=shape, strides=strides))
    return _merged(source, place, count) or cast(Operand, _merged(_strided(source), place, count))


def _strided(array: Operand) -> Operand:
    """A C-ordered copy on the same device, which is not a texture."""
    shape, _, dtype, _ = array.description
    # A new array is stored as its model is, and a constant is never a texture.
    model = array.adapter.constant(array, np.zeros((), dtype))
    copy = model.adapter.allocate(model, shape, dtype)
    copy_between(array, copy)
    return copy


def _for_flat_items(
    scale: Any, bias: Any, shape: tuple[int, ...], place: int, index_shape: tuple[int, ...]
) -> list[Any]:
    """A scale and a bias that broadcast against `shape`, for the same copy with the index's dims merged into one."""
    end = place + len(index_shape)

    def flat(given: Any, name: str) -> Any:
        if len(index_shape) < 2 or given is None or getattr(given, "ndim", len(shape)) <= len(shape) - end:
            return given
        values = read_coefficient(given, name)
        find_affine(values.shape, (), shape)
        values = np.array(values, copy=None, ndmin=len(shape))
        before, along, after = values.shape[:place], values.shape[place:end], values.shape[end:]
        along = index_shape if math.prod(along) != 1 else along
        return np.broadcast_to(values, (*before, *along, *after)).reshape(*before, math.prod(along), *after)

    return [flat(scale, "scale"), flat(bias, "bias")]


def number_to_scale(number: Any, dtype: np.dtype) -> np.ndarray:
    """A Python number in the type of the arithmetic for a result of `dtype`, so that it is rounded only after that."""
    working = Conversion(dtype, dtype).working_dtype
    return np.ndarray((), working, bytearray(fill_bytes(number, working, "src")))


def on_host(given: Any, name: str) -> np.ndarray:
    """The values of a small array, or of a list, wherever they are."""
    if type(given) is np.ndarray or isinstance(given, list | tuple | range):
        return np.asarray((*given,) if isinstance(given, list) else given)
    operand = arrays.operand(given, name)
    if operand.description.device != "cpu":
        return download(operand).to_numpy()
    return (operand if isinstance(operand.description.strides, tuple) else snapshot(operand)).to_numpy()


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
    _, _, dtype, its_device = operand.description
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
    return math.prod(index.description.shape)


def _check_elements(
    source: Operand, name: str, dtype: np.dtype, scale: Any, bias: Any, shape: tuple[int, ...]
) -> Coefficients | None:
    require_plain_bits(source.description.dtype, name)
    coefficients = read_coefficients(scale, bias, source.description.device)
    find_conversion(source.description.dtype, dtype, coefficients is not None)
    require_in_range(coefficients, source.description.dtype, dtype)
    return fit_coefficients(coefficients, shape)


def _check_ranges(sides: list[tuple[IndexedArray, str]], index_shape: tuple[int, ...], ignored: int | None) -> None:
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
            dim, place = dims if dims[1:] else dims[0], list(map(int, np.unravel_index(at, index_shape or (1,))))
            raise IndexError(f"{name}{place}={entries[at]} is out of range for dim {dim} of shape {shape}: {accepted}")
