"""NumPy arrays and scalars."""

import sys
from typing import Any

import numpy as np

from restride.arrays.operand import Adapter, Description, Operand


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
