"""Any other CUDA array, through DLPack. NumPy refuses those, so the DLTensor is described here."""

import contextlib
import ctypes
import functools
from typing import Any

import numpy as np

from restride.arrays.abi import exchange_api
from restride.arrays.cuda import LEGACY_STREAM, CudaAdapter, DevicePointer
from restride.arrays.dlpack import ML_DTYPES, DLTensor, Export, export
from restride.arrays.operand import Description, Operand, dense_strides

# DLDeviceType: device memory, and managed memory.
_CUDA_DEVICES = (2, 13)
# DLDataTypeCode, as NumPy's kinds.
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
# DLPack forbids stream 0 and calls the default stream 1. With -1 the producer orders nothing.
_DEFAULT_STREAM, _NO_STREAM = 1, -1
# The types of array whose `__dlpack__` fails on `_NO_STREAM`, as JAX's does.
_needing_a_stream: set[type] = set()


class _ExchangeAPI(ctypes.Structure):
    """The C functions that an array's type may offer, from DLPack 1.2 on."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_version", ctypes.c_void_p),
        ("conversions", ctypes.c_void_p * 4),
        ("current_work_stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)),
    )


class CudaDLPackAdapter(CudaAdapter):
    """An operand owns the capsule. The capsule is never marked as used, so its destructor releases the array."""

    def accepts(self, array: Any) -> bool:
        exports = hasattr(type(array), "__dlpack__") and hasattr(type(array), "__dlpack_device__")
        return exports and int(array.__dlpack_device__()[0]) in _CUDA_DEVICES

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        subject = f"{name}, a {type(array).__name__},"
        capsule, tensor, _ = _look_at(array, subject, write)
        stream = _current_stream(array, tensor)
        hand_over = functools.partial(_hand_over, array, subject) if stream is None else None
        pointer = DevicePointer(tensor.address, stream, hand_over)
        return Operand(_describe(tensor, subject), pointer, capsule, self)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        raise TypeError(
            f"a new array on {like.description.device} is needed, and DLPack cannot allocate one: expected a torch "
            "tensor or a CuPy array, or else an out= that does not overlap the input"
        )


def _look_at(array: Any, subject: str, write: bool) -> Export:
    """Export `array` and make no stream wait: the launch's is not known yet, and another would break a graph's capture.

    Not even an input may be a copy, which would be freed while the kernel still reads it.
    """
    if type(array) not in _needing_a_stream:
        # What is wrong with the array itself is raised below.
        with contextlib.suppress(Exception):
            return export(array, subject, write, copy=False, stream=_NO_STREAM)
    exported = export(array, subject, write, copy=False, stream=_DEFAULT_STREAM)
    _needing_a_stream.add(type(array))
    return exported


def _current_stream(array: Any, tensor: DLTensor) -> int | None:
    if not (address := exchange_api(type(array))):
        return None
    api, stream = _ExchangeAPI.from_address(address), ctypes.c_size_t()
    if not api.current_work_stream:
        return None
    return None if api.current_work_stream(tensor.device_type, tensor.device_id, ctypes.byref(stream)) else stream.value


def _hand_over(array: Any, subject: str, stream: int) -> None:
    export(array, subject, write=False, copy=False, stream=_DEFAULT_STREAM if stream == LEGACY_STREAM else stream)


def _describe(tensor: DLTensor, subject: str) -> Description:
    dtype = _dtype(tensor.code, tensor.bits) if tensor.lanes == 1 else None
    if dtype is None or 8 * dtype.itemsize != tensor.bits:
        raise TypeError(
            f"{subject} has DLPack type code {tensor.code} with {tensor.lanes} x {tensor.bits} bits: "
            "expected single numbers of whole bytes"
        )
    shape = tuple(tensor.shape[dim] for dim in range(tensor.ndim))
    steps = [tensor.strides[dim] for dim in range(tensor.ndim)] if tensor.strides else dense_strides(shape, 1)
    return Description(shape, tuple(step * dtype.itemsize for step in steps), dtype, f"cuda:{tensor.device_id}")


def _dtype(code: int, bits: int) -> np.dtype | None:
    try:
        return np.dtype(f"{_KINDS[code]}{bits // 8}") if code in _KINDS else ML_DTYPES.get(code)
    except TypeError:
        return None
