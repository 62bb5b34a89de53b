"""Any other CUDA array, through DLPack. NumPy refuses those, so the structs of dlpack.h are read here."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from restride.arrays.cuda import LEGACY_STREAM, CudaAdapter, DevicePointer
from restride.arrays.dlpack import ML_DTYPES, capsule_name, capsule_pointer
from restride.arrays.operand import Description, Operand

# DLDeviceType: device memory, and managed memory.
_CUDA_DEVICES = (2, 13)
# DLDataTypeCode, as NumPy's kinds.
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
# DLPack forbids stream 0, and calls the default stream 1. Its -1, for no waiting at all, makes JAX fail.
_DEFAULT_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class CudaDLPackAdapter(CudaAdapter):
    """An operand owns the capsule. That is never marked as used, so its own destructor releases the array."""

    def accepts(self, array: Any) -> bool:
        exports = hasattr(type(array), "__dlpack__") and hasattr(type(array), "__dlpack_device__")
        return exports and int(array.__dlpack_device__()[0]) in _CUDA_DEVICES

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        subject = f"{name}, a {type(array).__name__},"
        try:
            capsule = _export(array, _DEFAULT_STREAM)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{subject} cannot be read through DLPack: {error}") from error
        kind = capsule_name(capsule)
        if kind == b"dltensor_versioned":
            managed = _Versioned.from_address(capsule_pointer(capsule, kind))
            if managed.major != _VERSION[0]:
                raise TypeError(f"{subject} exports DLPack {managed.major}: expected version {_VERSION[0]}")
            tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
        else:
            # As NumPy has it: the old struct cannot say whether writing is allowed.
            tensor, writable = _Tensor.from_address(capsule_pointer(capsule, b"dltensor")), False
        description = _describe(tensor, subject)
        if write and not writable:
            raise ValueError(f"{name} ({description}) is read-only: expected a writable array")
        pointer = DevicePointer(tensor.data + tensor.byte_offset, None, functools.partial(_hand_over, array))
        return Operand(description, pointer, capsule, self)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        raise TypeError(
            f"a new array on {like.description.device} is needed, and DLPack cannot allocate one: expected a torch "
            "tensor or a CuPy array, or else an out= that does not overlap the input"
        )


def _export(array: Any, stream: int) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=_VERSION, copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def _hand_over(array: Any, stream: int) -> None:
    _export(array, _DEFAULT_STREAM if stream == LEGACY_STREAM else stream)


def _describe(tensor: _Tensor, subject: str) -> Description:
    dtype = _dtype(tensor.code, tensor.bits) if tensor.lanes == 1 else None
    if dtype is None or 8 * dtype.itemsize != tensor.bits:
        raise TypeError(
            f"{subject} has DLPack type code {tensor.code} with {tensor.lanes} x {tensor.bits} bits: "
            "expected single numbers of whole bytes"
        )
    shape = tuple(tensor.shape[dim] for dim in range(tensor.ndim))
    steps = (tensor.strides[dim] if tensor.strides else math.prod(shape[dim + 1 :]) for dim in range(tensor.ndim))
    return Description(shape, tuple(step * dtype.itemsize for step in steps), dtype, f"cuda:{tensor.device_id}")


def _dtype(code: int, bits: int) -> np.dtype | None:
    try:
        return np.dtype(f"{_KINDS[code]}{bits // 8}") if code in _KINDS else ML_DTYPES.get(code)
    except TypeError:
        return None
