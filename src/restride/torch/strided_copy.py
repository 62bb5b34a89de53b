"""The copies that `accelerate` takes from torch. Anything unusual is left to torch, which raises its own errors."""

import itertools

import torch
from torch import Tensor

from restride.arrays.operand import view_memory
from restride.arrays.torch import ask_for_huge_pages, describe_cpu_tensor, plain_address, spanned_bytes
from restride.runtime import context

# A smaller copy would not repay the Python around it.
MIN_BYTES = 256 << 10
# torch is as fast as memory on rows that are contiguous on both sides, once they are this long.
SHORT_ROW_BYTES = 128

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Not bool, whose bytes torch normalises, nor the dtypes that it cannot copy.
_DTYPES = {
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}

_SHORT_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16)
_INTEGERS = (*_SHORT_INTEGERS, torch.uint32, torch.int32, torch.uint64, torch.int64)
# The casts that give torch's bits for every value. torch rounds long integers and float64 twice on the way to 16 bits,
# does not saturate a float that it makes an integer, and gives a 16-bit NaN bits that depend on the CPU.
_CASTS = {
    *itertools.product(_INTEGERS, (*_INTEGERS, torch.float16, torch.float32, torch.float64)),
    *itertools.product(_SHORT_INTEGERS, [torch.bfloat16]),
    *itertools.product((torch.bfloat16, torch.float32, torch.float64), (torch.bool, torch.float32, torch.float64)),
} - {(dtype, dtype) for dtype in (torch.bool, *_DTYPES)}

Strides = tuple[int, ...]


def try_copy(destination: Tensor, source: Tensor) -> bool:
    """Returns False, with nothing written, if the copy is torch's to do."""
    if type(destination) not in _PLAIN_TYPES or type(source) not in _PLAIN_TYPES:
        return False
    dtype, nbytes = destination.dtype, destination.nbytes
    is_cast = (source.dtype, dtype) in _CASTS
    if nbytes < MIN_BYTES or not (is_cast or (source.dtype == dtype and dtype in _DTYPES)):
        return False
    shape, strides = destination.shape, destination.stride()
    steps = [stride if extent > 1 else 0 for extent, stride in zip(source.shape, source.stride())]
    if source.ndim > len(shape):
        return False
    row = _row_elements(shape, strides, [0] * (len(shape) - len(steps)) + steps)
    if not is_cast and row * dtype.itemsize >= SHORT_ROW_BYTES:
        return False
    # Copy through NumPy views, which autograd does not see. torch's dispatcher bumps the version counter itself.
    views = []
    for tensor in (destination, source):
        description = describe_cpu_tensor(tensor.shape, tensor.stride(), tensor.dtype)
        if not (address := plain_address(tensor, spanned_bytes(description))):
            return False
        # A large destination is usually fresh from the system.
        if tensor is destination and spanned_bytes(description) == nbytes:
            ask_for_huge_pages(address, nbytes)
        views.append((view_memory(address, description, write=True),))
    # The builtin declines if the two sides overlap, or the shapes do not fit.
    return bool(context.load("copy_pairs")(context.shared, *views, torch.get_num_threads()))


def _row_elements(shape: Strides, strides: Strides, source_strides: list[int]) -> int:
    """The length of torch's inner loop if that is a vector copy or a fill, else 1."""
    dims = sorted((stride, step, extent) for extent, stride, step in zip(shape, strides, source_strides) if extent > 1)
    row, fills = 1, dims[0][1] == 0
    for stride, step, extent in dims:
        if stride != row or step != (0 if fills else row):
            break
        row *= extent
    return row
