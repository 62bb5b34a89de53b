"""The short way for a call on plain CPU tensors. It refuses nothing: it gives None, and the long way says why."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from restride.arrays.dtypes import to_dtype, to_torch
from restride.arrays.torch import describe_cpu_tensor, empty_tensor, plain_address, spanned_bytes
from restride.ops.dispatch import prepare
from restride.ops.request import CACHED_PLANS, Change, Request
from restride.plan.changes import broadcast_to


class TensorCopy(NamedTuple):
    launch: Callable[..., bool]
    shape: tuple[int, ...]
    dtype: Any
    read_bytes: int
    written_bytes: int


def repeat_for_tensors(
    input: Any, out: Any, change: Change | None = None, arguments: tuple[Hashable, ...] = (), dtype: Any = None
) -> Any:
    """Without a `change`, `input` is broadcast and cast to `out`."""
    torch = sys.modules["torch"]
    if not _is_plain(input, torch) or not (out is None or _is_plain(out, torch)):
        return None
    try:
        written = None if out is None else (out.shape, out.stride(), out.dtype)
        copy = prepare_for_tensors(change, arguments, dtype, (input.shape, input.stride(), input.dtype), written)
    except (ValueError, IndexError, TypeError, RuntimeError):
        return None
    if copy is None or not (source := plain_address(input, copy.read_bytes)):
        return None
    if out is None:
        result = empty_tensor(copy.shape, copy.dtype)
        copy.launch(source, result.data_ptr(), 0, 0)
        return result
    if not (destination := plain_address(out, copy.written_bytes)) or not copy.launch(source, destination, 0):
        return None
    torch._C._increment_version((out,))
    return out


def _is_plain(tensor: Any, torch: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and torch.autograd.forward_ad._current_level < 0
    )


@functools.lru_cache(maxsize=CACHED_PLANS)
def prepare_for_tensors(
    change: Change | None, arguments: tuple[Hashable, ...], dtype: Any, read: Any, written: Any
) -> TensorCopy | None:
    """`read` and `written` are a tensor's shape, strides and dtype."""
    source, destination = describe_cpu_tensor(*read), written and describe_cpu_tensor(*written)
    # The dtypes that NumPy lacks, the quantised ones among them.
    if source.dtype.names:
        return None
    if change is None:
        change, arguments, dtype = broadcast_to, (destination.shape,), destination.dtype
    shape, result_dtype, launch = prepare(
        Request(change, arguments, source, destination, None if dtype is None else to_dtype(dtype))
    )
    assert launch is not None
    written_bytes = spanned_bytes(destination) if destination else 0
    return TensorCopy(launch, shape, to_torch(result_dtype), spanned_bytes(source), written_bytes)
