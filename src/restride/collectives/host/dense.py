"""Native checks of the arrays that the builtins are given."""

from typing import cast

from restride.jit import externs as c
from restride.jit.externs import Object
from restride.jit.native import address
from restride.jit.structs import WORD, Array
from restride.runtime.native.arrays import DType, Strided

# Python's Py_EQ.
_EQUAL = 2


def dense_bytes(array: Strided) -> int:
    """The size of a C-ordered array without gaps, and -1 for any other."""
    if not array:
        return -1
    nbytes, is_dense = cast(DType, array.dtype).itemsize, True
    for dim in range(array.rank - 1, -1, -1):
        is_dense = is_dense and (array.shape[dim] == 1 or array.strides[dim] == nbytes)
        nbytes *= array.shape[dim]
    return nbytes if is_dense or nbytes == 0 else -1


def is_same_dtype(dtype: Object, other: Object) -> bool:
    return dtype == other or c.PyObject_RichCompareBool(dtype, other, _EQUAL) == 1


def has_shape(array: Strided, rank: int, shape: Array[int]) -> bool:
    return array.rank == rank and not c.memcmp(address(array.shape), address(shape), rank * WORD)


def overlap(first: int, first_bytes: int, second: int, second_bytes: int) -> bool:
    return first_bytes > 0 and second_bytes > 0 and -first_bytes < first - second < second_bytes
