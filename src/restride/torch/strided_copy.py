"""The copies that `accelerate` takes from torch. Anything unusual is left to torch, which raises its own errors."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from restride.arrays.torch import ask_for_huge_pages, describe_cpu_tensor, plain_address, spanned_bytes
from restride.ops.backend import backend_for
from restride.ops.dispatch import prepare
from restride.ops.request import CACHED_PLANS, Request
from restride.plan.changes import broadcast_to

# A smaller copy would not repay the Python around it, nor planning for a shape that may never return.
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

Strides = tuple[int, ...]


def try_copy(destination: Tensor, source: Tensor) -> bool:
    """Returns False, with nothing written, if the copy is torch's to do."""
    if type(destination) not in _PLAIN_TYPES or type(source) not in _PLAIN_TYPES:
        return False
    dtype, nbytes = destination.dtype, destination.nbytes
    if nbytes < MIN_BYTES or source.dtype != dtype or dtype not in _DTYPES:
        return False
    found = _launch_for(
        destination.shape, destination.stride(), source.shape, source.stride(), dtype, torch.get_num_threads()
    )
    if found is None:
        return False
    launch, written_bytes, read_bytes = found
    read, written = plain_address(source, read_bytes), plain_address(destination, written_bytes)
    if not (read and written):
        return False
    # A large destination is usually fresh from the system.
    if written_bytes == nbytes:
        ask_for_huge_pages(written, nbytes)
    # The launch declines if the two sides' spans meet. The dispatcher has the version counter in hand.
    return launch(read, written, 0)


@functools.lru_cache(maxsize=CACHED_PLANS)
def _launch_for(
    shape: Strides, strides: Strides, source_shape: Strides, source_strides: Strides, dtype: torch.dtype, threads: int
) -> tuple[Callable[..., bool], int, int] | None:
    """The launch, and the bytes that the destination and the source span."""
    if len(source_shape) > len(shape):
        return None
    steps = [stride if extent > 1 else 0 for extent, stride in zip(source_shape, source_strides)]
    steps = [0] * (len(shape) - len(steps)) + steps
    if _row_elements(shape, strides, steps) * dtype.itemsize >= SHORT_ROW_BYTES:
        return None
    written, read = describe_cpu_tensor(shape, strides, dtype), describe_cpu_tensor(source_shape, source_strides, dtype)
    try:
        launch = prepare(Request(broadcast_to, (written.shape,), read, written)).launch
    except ValueError:
        return None
    return cast(Any, backend_for("cpu")).with_at_most(threads, launch), spanned_bytes(written), spanned_bytes(read)


def _row_elements(shape: Strides, strides: Strides, source_strides: list[int]) -> int:
    """The length of torch's inner loop if that is a vector copy or a fill, else 1."""
    dims = sorted((stride, step, extent) for extent, stride, step in zip(shape, strides, source_strides) if extent > 1)
    row, fills = 1, dims[0][1] == 0
    for stride, step, extent in dims:
        if stride != row or step != (0 if fills else row):
            break
        row *= extent
    return row
