"""Standing in for the CPU kernel of `aten::copy_`, which `.contiguous()`, `.reshape()` and `.to()` all end in."""

import collections
import functools
import threading
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from restride import system
from restride.torch.strided_copy import MIN_BYTES, try_copy

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

_lock = threading.RLock()
system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_active: set["Acceleration"] = set()
# Dropping the library takes the override out of torch's dispatcher.
_library: torch.library.Library | None = None
# Dropping the library would also free its kernel, which another thread may have just entered. These references keep it.
_recent_kernels: collections.deque[object] = collections.deque(maxlen=1024)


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
