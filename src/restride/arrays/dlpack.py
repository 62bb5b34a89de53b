"""Any other CPU array, through DLPack.

NumPy does the exchange, and with it the lifetimes and the read-only flag. It knows neither bfloat16 nor the float8s,
so those cross under the type code of an unsigned integer.
"""

import ctypes
import sys
from typing import Any

import ml_dtypes
import numpy as np

from restride.arrays.numpy import NUMPY, NumPyAdapter
from restride.arrays.operand import Operand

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
ML_DTYPES = {code: np.dtype(getattr(ml_dtypes, name)) for code, name in _ML_DTYPE_NAMES.items()}
# In a DLTensor, the type code follows the data pointer, the device and the rank. The versioned struct has its
# version, context, deleter and flags before the DLTensor.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports `array` with its type code changed as `codes` says, and remembers the code that it had."""

    def __init__(self, array: Any, codes: dict[int, int]) -> None:
        self._array, self._codes = array, codes
        self.original_code = -1

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = capsule_name(capsule)
        code = ctypes.c_uint8.from_address(capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])
        self.original_code, code.value = code.value, self._codes.get(code.value, code.value)
        return capsule


class DLPackAdapter(NumPyAdapter):
    """An operand's owner is the user's array, and its handle the NumPy view of that."""

    def accepts(self, array: object) -> bool:
        return hasattr(type(array), "__dlpack__") and hasattr(type(array), "__dlpack_device__")

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        device = int(array.__dlpack_device__()[0])
        if device not in _HOST_DEVICES:
            raise TypeError(f"{name} is on DLPack device type {device}: expected an array on the CPU or a CUDA GPU")
        exporter = _Relabelled(array, dict.fromkeys(ML_DTYPES, _UNSIGNED))
        try:
            view = np.from_dlpack(exporter)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"{name}, a {type(array).__name__}, cannot be read through DLPack: {error}") from error
        view = view.view(ML_DTYPES.get(exporter.original_code, view.dtype))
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
        for code, dtype in ML_DTYPES.items():
            if array.dtype == dtype:
                return library.from_dlpack(_Relabelled(array.view(f"u{dtype.itemsize}"), {_UNSIGNED: code}))
        return library.from_dlpack(array)
