"""Any array as the dense, native-order memory that the collectives work on."""

import math
import sys
from typing import Any

import numpy as np

from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Operand
from restride.ops.dispatch import prepare, run
from restride.ops.request import Request
from restride.plan.changes import unchanged


def plain_tensor_address(tensor: Any) -> int:
    """Where a torch tensor's values lie in C order, or 0 if that takes a closer look. Autograd is not considered."""
    torch = sys.modules["torch"]
    if (
        (type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj())
        and tensor.is_contiguous()
    ):
        try:
            address, storage = tensor.data_ptr(), tensor.untyped_storage()
            start = storage.data_ptr()
        except RuntimeError:  # such as a tensor inside vmap, which has no storage
            return 0
        if start and address + tensor.nbytes <= start + storage.nbytes():
            return address  # type: ignore[no-any-return]
    return 0


def size_of(array: Operand) -> int:
    return math.prod(array.description.shape)


def readable(source: Operand, dtype: np.dtype) -> Operand:
    """`source` if it is dense and has `dtype`, and otherwise such a copy."""
    return source if _is_dense(source, dtype) else _copy(source, dtype)


def writable(destination: Operand, dtype: np.dtype) -> Operand:
    """`destination` if it is dense and has `dtype`, and otherwise a stand-in for `deliver`."""
    return destination if _is_dense(destination, dtype) else _allocate(destination, dtype)


def apart(source: Operand, destination: Operand, harmless_distance: int) -> Operand:
    """A dense `source`, copied if it overlaps a dense `destination` in any way but starting so many bytes after it."""
    distance, itemsize = source.address - destination.address, source.description.dtype.itemsize
    if distance != harmless_distance and -size_of(source) * itemsize < distance < size_of(destination) * itemsize:
        return _copy(source, source.description.dtype)
    return source


def deliver(result: Operand, destination: Operand) -> None:
    if result.description != destination.description or result.address != destination.address:
        _copy_between(result, destination)


def _is_dense(array: Operand, dtype: np.dtype) -> bool:
    shape, strides, actual, _ = array.description
    # The gaps of a structured dtype may be another view's fields.
    if actual != dtype or actual.names or not isinstance(strides, tuple):
        return False
    expected = dtype.itemsize
    for extent, stride in zip(reversed(shape), reversed(strides)):
        if extent != 1 and stride != expected:
            return 0 in shape
        expected *= extent
    return True


def _allocate(like: Operand, dtype: np.dtype) -> Operand:
    return NUMPY.allocate(like, like.description.shape, dtype)


def _copy(source: Operand, dtype: np.dtype) -> Operand:
    copy = _allocate(source, dtype)
    _copy_between(source, copy)
    return copy


def _copy_between(source: Operand, destination: Operand) -> None:
    request = Request(unchanged, (), source.description, destination.description, destination.description.dtype)
    run(request, prepare(request), source, destination)
