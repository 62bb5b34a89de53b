"""What the rest of the library knows about an array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from restride.layout.core import Layout, flatten, leaves

MAX_RANK = 64


class Description(NamedTuple):
    """All that a plan depends on. `strides` are in bytes; storage that they cannot describe gives a nested layout."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | Layout
    dtype: np.dtype
    device: str = "cpu"

    @property
    def layout(self) -> Layout:
        return self.strides if isinstance(self.strides, Layout) else Layout(self.shape, self.strides)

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
        return self.handle if isinstance(self.handle, int) else int(self.handle.__array_interface__["data"][0])

    def to_numpy(self) -> np.ndarray:
        """A read-only view of a CPU operand's memory, with one dim for each leaf of its layout."""
        return view_memory(self.address, self.description, self.owner)


def view_memory(address: int, description: Description, owner: object = None) -> np.ndarray:
    shape, strides = tuple(zip(*leaves(description.layout))) or ((), ())
    interface = {
        "version": 3,
        # NumPy refuses a null pointer, which is what an empty tensor has.
        "data": (address or 1, True),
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

    def publish(self, result: Operand, like: Operand) -> Any:
        """A filled result of `allocate`, as an array of the library of `like`."""
        return result.owner

    def written(self, destination: Operand) -> None:  # noqa: B027
        """Called after a copy into an array of the user's."""
