"""Checking the versions of the C interfaces of NumPy and DLPack, before any of their structs is read."""

import ctypes
from typing import Any

import numpy as np

# `NPY_ABI_VERSION` of every NumPy 2. It fixes the structs of arrays and dtypes, and the order of `numpy_api`.
_NUMPY_ABI = 0x02000000
# DLPack changes its major version whenever a struct changes.
DLPACK_MAJOR = 1

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ExchangeHeader(ctypes.Structure):
    """`DLPackExchangeAPIHeader`, which is the same in every version."""

    _fields_ = (("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("earlier_version", ctypes.c_void_p))


def numpy_api() -> "ctypes._Pointer[ctypes.c_size_t]":
    """NumPy's table of C functions and objects. In every version, the first is a function that gives the version."""
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = ctypes.cast(capsule_pointer(capsule, None), ctypes.POINTER(ctypes.c_size_t))
    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(table[0])()
    if version != _NUMPY_ABI:
        raise ImportError(
            f"NumPy {np.__version__} has C ABI version {version:#x}, whose arrays this restride cannot read: expected "
            f"{_NUMPY_ABI:#x}. Install NumPy 2, or a later restride"
        )
    return table


def exchange_api(array_type: type) -> int | None:
    """The address of the table of DLPack's C functions that a type of array offers, or None if it offers none."""
    capsule: Any = getattr(array_type, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    address: int | None = capsule_pointer(capsule, capsule_name(capsule))
    versions: list[int] = []
    # A library may offer several versions, each with a link to an earlier one.
    while address and (header := _ExchangeHeader.from_address(address)).major not in versions:
        if header.major == DLPACK_MAJOR:
            return address
        versions.append(header.major)
        address = header.earlier_version
    raise TypeError(
        f"{array_type.__module__}.{array_type.__name__} has version {versions[0]} of DLPack's exchange API, which this "
        f"restride cannot read: expected version {DLPACK_MAJOR}. Install an earlier release of that library, or a "
        "later restride"
    )


# Every module that reads an array's struct imports `restride.arrays`, and so comes after this check.
numpy_api()
