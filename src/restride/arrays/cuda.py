"""What the adapters of CUDA arrays share, and CuPy's. CuPy is recognised only if the program has imported it."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.operand import Adapter, Description, Operand

# The driver's, torch's and CuPy's number for the default stream.
LEGACY_STREAM = 0


class DevicePointer(NamedTuple):
    """The handle of a CUDA operand.

    `stream` is the current stream of the array's library. Where DLPack does not tell that, it is None, and
    `hand_over` makes a given stream wait for the library's work on the array.
    """

    address: int
    stream: int | None
    hand_over: Callable[[int], object] | None = None

    def __int__(self) -> int:
        return self.address


class CudaAdapter(Adapter):
    def shifted(self, operand: Operand, nbytes: int) -> Any:
        return operand.handle._replace(address=operand.handle.address + nbytes)

    def constant(self, like: Operand, element: np.ndarray) -> Operand:
        return Operand(Description((), (), element.dtype, like.description.device), element.tobytes(), like, _CONSTANT)


class _ConstantAdapter(Adapter):
    """A constant's handle is its bytes, which travel in the kernel's parameters. Its owner is the array to fill."""

    def accepts(self, array: object) -> bool:
        return False

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        raise TypeError(f"{name} is not a constant: only `CudaAdapter.constant` makes one")

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        filled: Operand = like.owner
        return filled.adapter.allocate(filled, shape, dtype)

    def span(self, operand: Operand) -> tuple[int, int]:
        return 0, 0

    def may_overlap(self, first: Operand, second: Operand) -> bool:
        return False

    def shifted(self, operand: Operand, nbytes: int) -> Any:
        return operand.handle[nbytes:]


_CONSTANT = _ConstantAdapter()


def cupy_stream(array: Any) -> int:
    with array.device:
        return sys.modules["cupy"].cuda.get_current_stream().ptr  # type: ignore[no-any-return]


def empty_cupy(like: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    cupy = sys.modules["cupy"]
    with like.device:
        if dtype.isbuiltin == 1 and dtype.kind in "biufc":
            return cupy.empty(shape, dtype)
        # CuPy allocates only dtypes that it can compute with, which float8 is not. It wraps memory in any.
        return cupy.ndarray(shape, dtype, cupy.empty((math.prod(shape) * dtype.itemsize,), np.dtype(np.uint8)).data)


class CuPyAdapter(CudaAdapter):
    def accepts(self, array: object) -> bool:
        cupy = sys.modules.get("cupy")
        return cupy is not None and isinstance(array, cupy.ndarray)

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        if sys.modules["cupy"].cuda.runtime.is_hip:
            raise TypeError(f"{name} is a CuPy array on an AMD GPU: expected one on an NVIDIA GPU")
        pointer = DevicePointer(array.data.ptr, cupy_stream(array))
        description = Description(array.shape, array.strides, array.dtype, f"cuda:{array.device.id}")
        return Operand(description, pointer, array, self)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        if not dtype.isnative:
            raise TypeError(f"dtype={dtype} is byte-swapped, which CuPy would misread: expected the native order")
        return self.operand(empty_cupy(like.owner, shape, dtype), "result", write=False)
