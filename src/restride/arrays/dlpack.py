"""Asking an array for its DLPack capsule, and the adapter for any other CPU array.

NumPy takes over a CPU capsule, and with it the array's lifetime. It knows neither bfloat16 nor the float8s, so those
cross under the type code of an unsigned integer.
"""

import contextlib
import ctypes
import functools
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.abi import DLPACK_MAJOR, capsule_name, capsule_pointer, exchange_api
from restride.arrays.cuda import LEGACY_STREAM, CudaAdapter, DevicePointer
from restride.arrays.numpy import NUMPY, NumPyAdapter
from restride.arrays.operand import Description, Operand, dense_strides
from restride.dtype_names import dtype_named

# DLDeviceType and DLDataTypeCode, from dlpack.h. The devices are the CPU, and CUDA's and ROCm's pinned host memory.
_HOST_DEVICES = (1, 3, 11)
_UNSIGNED = 1
_ML_DTYPE_NAMES = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_ML_CODES = {name: code for code, name in _ML_DTYPE_NAMES.items()}
_VERSION = (DLPACK_MAJOR, 1)
_READ_ONLY, _IS_COPIED = 1, 2
# The standard asks for BufferError, but libraries refuse an exchange with any of these.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
# DLDeviceType: device memory, and managed memory.
_CUDA_DEVICES = (2, 13)
# DLDataTypeCode, as NumPy's kinds.
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
# DLPack forbids stream 0 and calls the default stream 1. With -1 the producer orders nothing.
_DEFAULT_STREAM, _NO_STREAM = 1, -1
# The types of array whose `__dlpack__` fails on `_NO_STREAM`, as JAX's does.
_needing_a_stream: set[type] = set()


class DLTensor(ctypes.Structure):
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

    @property
    def address(self) -> int:
        return int(self.data + self.byte_offset)


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class Export(NamedTuple):
    """`tensor` lies in memory that `capsule` keeps alive. A capsule from before DLPack 1.0 has no `flags`."""

    capsule: Any
    tensor: DLTensor
    flags: int | None


def export(array: Any, subject: str, write: bool, **options: Any) -> Export:
    """Call `array.__dlpack__`. With `write`, the result is the array's own memory, and its library allows writing."""
    try:
        exported = _ask(array, **options)
    except _REFUSALS as error:
        raise TypeError(f"{subject} cannot be {'written' if write else 'read'} through DLPack: {error}") from error
    if not write:
        return exported
    if exported.flags is None:
        # An immutable array, such as JAX's, looks no different from any other in the old struct.
        problem = "its library exports DLPack from before 1.0, which cannot allow writing"
    elif exported.flags & _READ_ONLY:
        problem = "its library forbids writing"
    # A producer that ignores `copy` may not set the flag either, but two of its copies cannot share an address.
    elif exported.flags & _IS_COPIED or _ask(array, **options).tensor.address != exported.tensor.address:
        problem = "its library exports a copy, in which the write would be lost"
    else:
        return exported
    raise ValueError(f"{subject} is read-only, because {problem}: expected a writable array")


def _ask(array: Any, copy: bool | None, **stream: int) -> Export:
    try:
        capsule = array.__dlpack__(max_version=_VERSION, copy=copy, **stream)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**stream)
    return _open(capsule)


def _open(capsule: Any) -> Export:
    if capsule_name(capsule) == b"dltensor":
        return Export(capsule, DLTensor.from_address(capsule_pointer(capsule, b"dltensor")), None)
    managed = _Versioned.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != DLPACK_MAJOR:
        raise BufferError(f"it exports version {managed.major}: expected version {DLPACK_MAJOR}")
    return Export(capsule, managed.tensor, managed.flags)


class _Relabelled:
    """Exports the bits of `array` under the type code `code`."""

    def __init__(self, array: np.ndarray, code: int) -> None:
        self._bits, self._code = array.view(f"u{array.itemsize}"), code

    def __dlpack_device__(self) -> Any:
        return self._bits.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule, tensor, _ = _open(self._bits.__dlpack__(**options))
        tensor.code = self._code
        return capsule


class DLPackAdapter(NumPyAdapter):
    """An operand's owner is the user's array, and its handle the NumPy view of that."""

    def accepts(self, array: object) -> bool:
        return hasattr(type(array), "__dlpack__") and hasattr(type(array), "__dlpack_device__")

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        device = int(array.__dlpack_device__()[0])
        if device not in _HOST_DEVICES:
            raise TypeError(f"{name} is on DLPack device type {device}: expected an array on the CPU or a CUDA GPU")
        view = _as_numpy(array, f"{name}, a {type(array).__name__},", write)
        return NUMPY.operand(view, name, write)._replace(owner=array, adapter=self)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        return NUMPY.allocate(like, shape, dtype)

    def publish(self, result: Operand, like: Operand) -> Any:
        array, original = result.owner, like.owner
        if hasattr(original, "__array_namespace__"):
            library = original.__array_namespace__()
        else:
            library = sys.modules.get(type(original).__module__.partition(".")[0])
        if library is np or not hasattr(library, "from_dlpack"):
            return array
        problem = f"{type(original).__name__}'s library cannot hold the result, {array.dtype} {array.shape}"
        advice = "expected a dtype that it has, or an out= array of another library"
        code = _ML_CODES.get(array.dtype.name) if array.dtype.isnative else None
        try:
            published = library.from_dlpack(_Relabelled(array, code) if code else array)
        except _REFUSALS as error:
            raise TypeError(f"{problem} ({error}): {advice}") from error
        # A library may convert without a word, as JAX narrows 64-bit dtypes unless its 64-bit mode is on.
        held = published
        if not isinstance(getattr(published, "dtype", None), np.dtype):
            held = _as_numpy(published, "the result", write=False)
        if (held.dtype, tuple(held.shape)) != (array.dtype, array.shape):
            raise TypeError(f"{problem}, and would make it {held.dtype} {held.shape}: {advice}")
        return published


def _as_numpy(array: Any, subject: str, write: bool) -> np.ndarray:
    capsule, tensor, _ = export(array, subject, write, copy=False if write else None)
    ml_dtype = _ml_dtype(tensor.code)
    if ml_dtype is not None:
        tensor.code = _UNSIGNED
    try:
        view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    except _REFUSALS as error:
        raise TypeError(f"{subject} cannot be read through DLPack: {error}") from error
    return view if ml_dtype is None else view.view(ml_dtype)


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


def _ml_dtype(code: int) -> np.dtype | None:
    return dtype_named(_ML_DTYPE_NAMES[code]) if code in _ML_DTYPE_NAMES else None


def _dtype(code: int, bits: int) -> np.dtype | None:
    try:
        return np.dtype(f"{_KINDS[code]}{bits // 8}") if code in _KINDS else _ml_dtype(code)
    except TypeError:
        return None
