"""What the rest of the library knows about an array."""

from __future__ import annotations

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from restride.layout.core import Layout, flatten, leaves, span
from restride.layout.expression import evaluate

MAX_RANK = 64
# Candidate solutions that NumPy's solver may try: a few milliseconds' worth.
_MAX_OVERLAP_WORK = 100_000


def dense_strides(shape: Sequence[int], innermost: int) -> tuple[int, ...]:
    """The strides of a C-ordered array whose last dim has the stride `innermost`."""
    return tuple([innermost * math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


class Description(NamedTuple):
    """All that a plan depends on. `strides` are in bytes; storage that they cannot describe gives a nested layout."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | Layout
    dtype: np.dtype
    device: str = "cpu"

    @property
    def layout(self) -> Layout:
        return self.strides if isinstance(self.strides, Layout) else Layout(self.shape, self.strides)

    @property
    def flat(self) -> tuple[Any, Any]:
        """The extents and the strides, without any nesting."""
        layout = self.strides
        if isinstance(layout, tuple):
            return self.shape, layout
        return tuple(flatten(layout.shape)), tuple(flatten(layout.stride))

    @property
    def element_strides(self) -> tuple[int, ...]:
        shape, strides, dtype, _ = self
        if not isinstance(strides, tuple):
            raise ValueError(f"array ({self}) has nested storage: expected one stride for each dim")
        for dim, (extent, stride) in enumerate(zip(shape, strides)):
            if dtype.itemsize == 0 or (stride % dtype.itemsize and extent > 1):
                expected = f"expected whole elements of {dtype.itemsize}"
                raise ValueError(f"dim {dim} of the array has a stride of {stride} bytes: {expected}")
        return tuple([stride // dtype.itemsize for stride in strides])

    @property
    def is_compact(self) -> bool:
        """Whether the array is C-ordered without gaps."""
        if not isinstance(self.strides, tuple):
            return False
        following = self.dtype.itemsize
        for extent, stride in zip(reversed(self.shape), reversed(self.strides)):
            if stride != following and extent != 1:
                return False
            following *= extent
        return True

    def __str__(self) -> str:
        layout, itemsize = self.layout, self.dtype.itemsize
        if isinstance(self.strides, Layout) or not itemsize or any(step % itemsize for step in flatten(layout.stride)):
            return f"{self.dtype} {layout} in bytes"
        return f"{self.dtype} {Layout(self.shape, tuple(step // itemsize for step in self.strides))}"


class Operand(NamedTuple):
    """`handle` is what a backend launches on: for the CPU, an address or a NumPy array. `owner` keeps it alive."""

    description: Description
    handle: Any
    owner: Any
    adapter: Adapter

    @property
    def address(self) -> int:
        return numpy_address(self.handle) if type(self.handle) is np.ndarray else int(self.handle)

    def to_numpy(self, write: bool = False) -> np.ndarray:
        """A view of a CPU operand's memory, with one dim for each leaf of its layout."""
        array = self.handle
        if type(array) is np.ndarray and (array.shape, array.strides, array.dtype) == self.description[:3]:
            return array
        return view_memory(self.address, self.description, (self.owner, array), write)


def numpy_address(array: np.ndarray) -> int:
    # NumPy's ABI puts the data pointer straight after the object's header. `array.ctypes.data` takes ten times as long.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def may_share_memory(first: np.ndarray, second: np.ndarray) -> bool:
    """Exact, unless that would take long: the question is NP-hard."""
    return bool(np.may_share_memory(first, second, max_work=_MAX_OVERLAP_WORK))  # type: ignore[arg-type]


def view_memory(address: int, description: Description, owner: object = None, write: bool = False) -> np.ndarray:
    shape, strides = description.flat
    interface = {
        "version": 3,
        # NumPy refuses a null pointer, which is what an empty tensor has.
        "data": (address or 1, not write),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{description.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(description.dtype)


class Adapter(ABC):
    @abstractmethod
    def accepts(self, array: object) -> bool: ...

    @abstractmethod
    def operand(self, array: Any, name: str, write: bool) -> Operand: ...

    @abstractmethod
    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        """A new C-ordered array on the device of `like`."""

    def constant(self, like: Operand, element: np.ndarray) -> Operand:
        """A source, for copies on the device of `like`, that holds a 0-d NumPy array's element."""
        result = self.allocate(like, (), element.dtype)
        result.to_numpy(write=True)[...] = element
        return result

    def publish(self, result: Operand, like: Operand) -> Any:
        """A filled result of `allocate`, as an array of the library of `like`."""
        return result.owner

    def span(self, operand: Operand) -> tuple[int, int]:
        """The addresses from the operand's first byte to past its last. Disjoint spans rule out an overlap."""
        shape, strides = operand.description.flat
        (low, high), first = span(zip(shape, strides)), operand.address
        return (0, 0) if 0 in shape else (first + low, first + high + operand.description.dtype.itemsize)

    def may_overlap(self, first: Operand, second: Operand) -> bool:
        return may_share_memory(first.to_numpy(), second.to_numpy())

    def shifted(self, operand: Operand, nbytes: int) -> Any:
        """A handle on the memory `nbytes` further on, or None on a device whose handles cannot say that."""
        return operand.address + nbytes

    def written(self, destination: Operand) -> None:  # noqa: B027
        """Called after a copy into an array of the user's."""


def require_distinct_elements(description: Description, name: str) -> None:
    dims = sorted((abs(evaluate(stride)), evaluate(extent)) for extent, stride in leaves(description.layout))
    if description.dtype.itemsize == 0 or any(extent == 0 for _, extent in dims):
        return
    dims = [(stride, extent) for stride, extent in dims if extent > 1]
    covered = description.dtype.itemsize
    for count, (stride, extent) in enumerate(dims, start=1):
        if stride < covered:
            # Strides that interleave. Only addresses are compared, so the view needs no memory behind it.
            strides, shape = zip(*reversed(dims[:count]))
            part = view_memory(1, Description(shape, strides, description.dtype))
            if stride == 0 or may_share_memory(part[:1], part[1:]):
                raise ValueError(
                    f"{name} ({description}) has elements that share memory: expected a separate place for each"
                )
        covered += (extent - 1) * stride
