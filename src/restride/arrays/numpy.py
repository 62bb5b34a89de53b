"""NumPy's arrays and scalars, and whatever else `np.asarray` reads: PIL's images, buffers, h5py's datasets."""

import sys
from typing import Any

import numpy as np

from restride.arrays.operand import Adapter, Description, Operand, numpy_address

_PROTOCOLS = ("__array_interface__", "__array_struct__", "__array__")


class NumPyAdapter(Adapter):
    def accepts(self, array: object) -> bool:
        # Not isinstance, which believes a proxy's __class__: generated code reads the array's struct.
        return issubclass(type(array), (np.ndarray, np.generic))

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        if type(array) is not np.ndarray:
            masked = sys.modules.get("numpy.ma")
            if masked and isinstance(array, masked.MaskedArray):
                raise TypeError(f"{name} is a masked array, whose mask would be lost: pass its .data and .mask in turn")
            if write and isinstance(array, np.generic):
                raise TypeError(f"{name} is a NumPy scalar, which cannot change: expected an array")
            array = np.asarray(array)
        description = Description(array.shape, array.strides, array.dtype)
        if write and not array.flags.writeable:
            raise ValueError(f"{name} ({description}) is read-only: expected a writable array")
        return Operand(description, array, array, self)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        return self.operand(np.empty(shape, dtype), "result", write=False)


NUMPY = NumPyAdapter()


class ArrayLikeAdapter(NumPyAdapter):
    """Its operands are NumPy's, and so are their results."""

    def accepts(self, array: Any) -> bool:
        # The type is asked first, since PIL's `__array_interface__` is a property that copies the image.
        if any(hasattr(owner, protocol) for owner in (type(array), array) for protocol in _PROTOCOLS):
            return not isinstance(array, type)
        try:
            memoryview(array).release()
        except TypeError:
            return False
        return True

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        if not write:
            return NUMPY.operand(np.asarray(array), name, write)
        refusal = f"{name}, a {type(array).__name__}, gives NumPy a copy, in which the write would be lost"
        try:
            view, again = np.asarray(array, copy=False), np.asarray(array, copy=False)
        except ValueError as error:
            raise ValueError(f"{refusal}: expected a writable array") from error
        # An `__array__` may ignore `copy`, but two of its copies cannot share an address.
        if view.size and numpy_address(view) != numpy_address(again):
            raise ValueError(f"{refusal}: expected a writable array")
        return NUMPY.operand(view, name, write)
