"""The Python engine for `gather`: the checks, with their messages, and the calls that the builtin leaves."""

from typing import Any, cast

import numpy as np

from restride.arrays.dtypes import has_gaps, require_plain_bits, to_dtype
from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Operand, require_distinct_elements
from restride.locks import import_late
from restride.plan.conversion import find_conversion
from restride.plan.index import Digit, gathered_dim
from restride.plan.nest import Loop
from restride.runtime.execute import are_apart, snapshot
from restride.runtime.host_device import download
from restride.runtime.indexed import run_selection
from restride.runtime.indexed_transfer import Route, scratch_beside
from restride.runtime.request import check_destination, check_size


def run_gather(
    source: Operand, destination: Operand | None, route: Route, dim: int, index: Operand, dtype: Any
) -> Operand:
    """Gives `destination`, or a new array."""
    (shape, _, source_dtype, device), wanted = source.description, index.description.shape
    dim, dtype = gathered_dim(shape, dim, wanted), source_dtype if dtype is None else to_dtype(dtype)
    require_plain_bits(source_dtype, "input")
    find_conversion(source_dtype, dtype)
    check_size(wanted, dtype)
    if destination:
        check_destination(destination.description, "out", wanted, dtype, device)
        require_distinct_elements(destination.description, "out")
    is_new, result = destination is None, destination or source.adapter.allocate(source, wanted, dtype)
    if 0 in wanted:
        return result
    extents, operands = shape or (1,), [source, result, index]
    if index.description.device == "cpu":
        _check_entries(index.to_numpy(), dim, extents)
    is_strided = all(isinstance(side.description.strides, tuple) and side.description.shape for side in operands)
    has_kernel = device.startswith("cuda") and not route.crosses and dtype.itemsize and not has_gaps(dtype)
    if has_kernel and is_strided and extents[dim]:
        _run_on_cuda(source, result, dim, index, is_new)
        return result
    # Anything else is a selection from all dims as if merged. The host works out its entries.
    entries = (index if index.description.device == "cpu" else download(index)).to_numpy()
    _check_entries(entries, dim, extents)
    coordinates = list(np.indices(wanted or (1,), sparse=True))
    coordinates[dim] = entries.reshape(wanted or (1,))
    places = NUMPY.operand(np.ravel_multi_index(coordinates, extents, "wrap"), "index", write=False)
    # A selection would give a 0-d index, and a 0-d input, a dim of their own.
    written = result if wanted or not shape else _as_vector(result)
    read = source if shape or not wanted else _as_vector(source)
    run_selection(read, written, route, tuple(range(len(extents))), places, dtype, None, None)
    return result


def _as_vector(scalar: Operand) -> Operand:
    if not isinstance(scalar.description.strides, tuple):
        raise ValueError("a 0-d texture cannot go with an array of one dim: expected an index of the input's rank")
    return scalar._replace(description=scalar.description._replace(shape=(1,), strides=(0,)))


def _check_entries(entries: np.ndarray, dim: int, shape: tuple[int, ...]) -> None:
    extent = shape[dim]
    if entries.min() < -extent or entries.max() >= extent:
        at = tuple(map(int, np.argwhere((entries < -extent) | (entries >= extent))[0]))
        accepted = f"expected {-extent} to {extent - 1}" if extent else "it is empty"
        raise IndexError(f"index{list(at)}={entries[at]} is out of range for dim {dim} of shape {shape}: {accepted}")


def _run_on_cuda(source: Operand, result: Operand, dim: int, index: Operand, is_new: bool) -> None:
    if index.description.device == "cpu":
        index = index if index.description.is_compact else snapshot(index)
    elif not (is_new or are_apart(index, result)):
        index = snapshot(index)
    operands = [source if is_new or are_apart(source, result) else snapshot(source), result, index]
    read, written, entries = (list(cast(tuple[int, ...], side.description.strides)) for side in operands)
    gathered, read[dim] = Digit(source.description.shape[dim], read[dim]), 0
    loops = [Loop(extent, strides) for extent, strides in zip(index.description.shape, zip(read, written, entries))]
    backend = import_late("restride.backends.cuda.gather_elements")
    backend.run(loops, gathered, operands, is_new, lambda nbytes: scratch_beside(operands[:2], nbytes))
