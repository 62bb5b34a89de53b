"""From a call's arguments, as far as they can be hashed, to a plan. Every refusal of a copy is raised here."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from restride.arrays.dtypes import require_plain_bits
from restride.arrays.operand import MAX_RANK, Description, require_distinct_elements
from restride.layout.expression import Size, evaluate
from restride.plan.conversion import find_conversion
from restride.plan.plan import Access, Affine, Storage, Transfer
from restride.plan.view import View
from restride.runtime.coefficients import find_affine

Change = Callable[..., View]

_MAX_BYTES = (1 << 63) - 1


class Request(NamedTuple):
    """Copy `change(view of source, *arguments)` to `destination`, or to a new array if that is None."""

    change: Change
    arguments: tuple[Hashable, ...]
    source: Description
    destination: Description | None = None
    dtype: np.dtype | None = None
    coefficient_shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    names: tuple[str, str] = ("input", "out")
    # What the backend's `preload` returned, if nothing more may be compiled.
    available: Hashable = None
    # A change of view and its arguments that pick the part of the destination to write, if not all of it.
    part: tuple[Change, tuple[Hashable, ...]] | None = None
    table_on_device: bool = False

    @property
    def result_dtype(self) -> np.dtype:
        """The dtype object of this very request. An equal request in a cache may hold a dtype with other metadata."""
        return self.source.dtype if self.dtype is None else self.dtype


def storage_of(description: Description) -> Storage:
    return Storage(description.shape, description.layout, description.dtype)


def changed_view(change: Change, arguments: tuple[Hashable, ...], source: Description, name: str = "input") -> View:
    """The one place that adds the array's layout to an operation's complaint."""
    try:
        view = change(View.whole(source.shape), *arguments)
    except (ValueError, IndexError) as error:
        raise type(error)(f"{error} ({name} is {source})") from None
    if max(len(view.shape), len(source.shape)) > MAX_RANK:
        raise ValueError(f"{name} has {len(source.shape)} dims and the result {len(view.shape)}: expected at most 64")
    return view


def check(request: Request) -> Transfer:
    source, destination, (source_name, destination_name) = request.source, request.destination, request.names
    require_plain_bits(source.dtype, source_name)
    view = changed_view(request.change, request.arguments, source, source_name)
    dtype = request.result_dtype
    find_conversion(source.dtype, dtype, request.coefficient_shapes is not None)
    if request.part and destination:
        change, arguments = request.part
        written = change(View.whole(destination.shape), *arguments)
        affine = _affine(request, destination.shape)
        return Transfer(Access(view, storage_of(source)), Access(written, storage_of(destination)), affine)
    if destination is None:
        storage = Storage.compact(view.shape, dtype)
        check_size(view.shape, dtype)
    else:
        check_destination(destination, destination_name, cast(tuple[int, ...], view.shape), dtype, source.device)
        storage = storage_of(destination)
    affine = _affine(request, view.shape)
    return Transfer(Access(view, storage_of(source)), Access(view.destination(), storage), affine)


def _affine(request: Request, shape: Sequence[Size]) -> Affine | None:
    shapes = request.coefficient_shapes
    return shapes and find_affine(*shapes, shape)._replace(on_device=request.table_on_device)


def check_size(shape: Sequence[Size], dtype: np.dtype) -> None:
    if math.prod(filter(None, map(evaluate, shape))) * dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"a result of shape {shape} is too large: expected under 2^63 bytes")


def check_destination(
    destination: Description, name: str, shape: tuple[int, ...], dtype: np.dtype, device: str
) -> None:
    check_reach(destination, name, device)
    if destination.dtype != dtype:
        raise TypeError(f"{name} has dtype {destination.dtype}: expected the result's, {dtype} (pass dtype= to cast)")
    if destination.shape != shape:
        raise ValueError(f"{name} has shape {destination.shape} and is never resized: expected the result's, {shape}")
    require_distinct_elements(destination, name)


def check_device(description: Description, name: str, device: str) -> None:
    if description.device != device:
        raise ValueError(f"{name} is on {description.device}: expected {device}, like the input")


def check_reach(destination: Description, name: str, device: str) -> None:
    """A copy may cross between the host and a device, but not between two devices."""
    if destination.device != device and "cpu" not in (destination.device, device):
        raise ValueError(f"{name} is on {destination.device}: expected {device}, like the input, or the host")
