"""Replacing the CPU kernel of `aten::copy_`, which `.contiguous()`, `.reshape()` and `.to()` all end in.

`try_copy` takes the copies that restride does faster, with the same bits. Anything unusual is left to torch, which
raises its own errors.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from restride import system
from restride.arrays.operand import may_share_memory, view_memory
from restride.arrays.torch import ask_for_huge_pages, describe_cpu_tensor, plain_address, spanned_bytes
from restride.runtime import context
from restride.runtime.context import PAIRS

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_lock = threading.RLock()
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_active: set["Acceleration"] = set()
# Dropping the library takes the override out of torch's dispatcher.
_library: torch.library.Library | None = None
# Dropping the library would also free its kernel, which another thread may have just entered. These references keep it.
_recent_kernels: collections.deque[object] = collections.deque(maxlen=1024)

# In a smaller copy, the checks in Python would take more time than restride saves.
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


class Acceleration:
    """What `accelerate` returns. torch's own kernel is back once every one of these has been undone."""

    def undo(self) -> None:
        """End this acceleration. A second call does nothing."""
        global _library
        with _lock:
            _active.discard(self)
            if not _active:
                _library = None

    def __enter__(self) -> Self:
        global _library
        with _lock:
            if _library is None:
                _library = _override()
            _active.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def accelerate() -> Acceleration:
    """Send the large strided CPU copies of unchanged torch code through restride, in every thread.

    It lasts until the end of the `with` block, or until `undo()` is called on the result.

    >>> import torch, restride.torch
    >>> with restride.torch.accelerate():
    ...     torch.ones(8, 64, 64, 32).permute(0, 3, 1, 2).contiguous().stride()
    (131072, 4096, 64, 1)
    """
    return Acceleration().__enter__()


def _override() -> torch.library.Library:
    original = _original_kernel()

    def copy_(destination: Tensor, source: Any, non_blocking: bool = False) -> Any:
        if type(source) in _NUMBER_DTYPES:
            source = _number_as_tensor(source)
        elif type(destination) is Tensor and destination.nbytes < MIN_BYTES:
            pass
        elif try_copy(destination, source):
            return destination
        return original(destination, source, non_blocking)

    # A copy between two graphs of torch.compile would otherwise have Dynamo compile this kernel and all that it calls.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(copy_.__code__, frames._FrameExecStrategy(skip, skip))

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("copy_", copy_, "CPU")  # type: ignore[no-untyped-call]
    _recent_kernels.append(torch.library.get_kernel("aten::copy_", "CPU"))
    return library


def _original_kernel() -> Callable[..., Any]:
    """What would copy on the CPU without the override."""
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::copy_", "CPU"):  # an extension's, in place of torch's
        cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
        return functools.partial(torch.library.get_kernel("aten::copy_", "CPU").call_boxed, cpu)
    # `call_boxed` holds the GIL, and a redispatch does not. torch has one kernel for all dense backends, which it also
    # files under the key Undefined, where the override does not hide it.
    return functools.partial(torch.ops.aten.copy_.default.redispatch, torch.DispatchKeySet(torch.DispatchKey.Undefined))


def _number_as_tensor(number: Any) -> Tensor:
    """torch hands a Python kernel the 1 of `x + 1` as a number, but its own kernel takes only a tensor."""
    dtype = torch.uint64 if type(number) is int and number >= 1 << 63 else _NUMBER_DTYPES[type(number)]
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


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
    if may_share_memory(*views[0], *views[1]):
        return False
    # The builtin declines if the shapes do not fit.
    return bool(context.load_parts(PAIRS)(context.shared, PAIRS, views[1], views[0], None, (torch.get_num_threads(),)))


def _row_elements(shape: Strides, strides: Strides, source_strides: list[int]) -> int:
    """The length of torch's inner loop if that is a vector copy or a fill, else 1."""
    dims = sorted((stride, step, extent) for extent, stride, step in zip(shape, strides, source_strides) if extent > 1)
    row, fills = 1, dims[0][1] == 0
    for stride, step, extent in dims:
        if stride != row or step != (0 if fills else row):
            break
        row *= extent
    return row
