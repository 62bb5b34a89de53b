"""torch tensors. The library is recognised only if the program has already imported it."""

import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from restride import system
from restride.arrays.abi import exchange_api
from restride.arrays.cuda import CudaAdapter, DevicePointer
from restride.arrays.dtypes import from_torch, to_torch
from restride.arrays.operand import Adapter, Description, Operand
from restride.caches import Cache
from restride.layout.core import span

# NumPy's threshold for the same advice. Without huge pages, faulting a result in takes several times the copy.
HUGE_PAGE_BYTES = 4 << 20
_exchange_apis = Cache(exchange_api)


class TorchAdapter(Adapter):
    def accepts(self, array: object) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and isinstance(array, torch.Tensor)

    def operand(self, array: Any, name: str, write: bool) -> Operand:
        torch = sys.modules["torch"]
        _exchange_apis[torch.Tensor]  # raises for an unknown version
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            kind = "nested" if array.is_nested else "quantised" if array.is_quantized else str(array.layout)
            raise TypeError(f"{name} is a {kind} tensor: expected a dense, strided one of plain values")
        adapter = self
        if not torch._C._has_storage(array):
            # A wrapper that has outlived a transform of torch.func, as those that `vjp` saves do.
            array = torch._C._functorch.unwrap_if_dead(array)
        if not array.is_cpu:
            # ROCm's tensors say "cuda" too.
            if not array.is_cuda or torch.version.hip:
                raise TypeError(f"{name} is on device {array.device}: expected a CPU tensor, or one on an NVIDIA GPU")
            adapter = _ON_CUDA
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and this call cannot record one: use torch.no_grad() or .detach(), "
                "or call an operation without out="
            )
        if (
            torch.autograd.forward_ad._current_level >= 0
            and torch._C._is_fwd_grad_enabled()
            and torch.autograd.forward_ad.unpack_dual(array)[1] is not None
        ):
            raise ValueError(f"{name} has a forward-mode tangent, which this call would lose: pass its primal")
        if not write and (array.is_conj() or array.is_neg()):
            array = array.resolve_conj().resolve_neg()
        return adapter._describe(array, _checked_address(array, name))

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        result = empty_tensor(shape, to_torch(dtype))
        return self._describe(result, result.data_ptr())

    def written(self, destination: Operand) -> None:
        torch, tensor = sys.modules["torch"], destination.owner
        # The copy wrote plain values, but torch reads a tensor with either bit set as conjugated or negated.
        if tensor.is_conj():
            tensor = tensor.conj().conj_physical_()
        if tensor.is_neg():
            torch._neg_view(tensor).neg_()
        torch.autograd.graph.increment_version(destination.owner)

    def _describe(self, tensor: Any, address: int) -> Operand:
        return Operand(describe_cpu_tensor(tensor.shape, tensor.stride(), tensor.dtype), address, tensor, self)


class _CudaTorchAdapter(CudaAdapter, TorchAdapter):
    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        result = sys.modules["torch"].empty(shape, dtype=to_torch(dtype), device=like.owner.device)
        return self._describe(result, result.data_ptr())

    def _describe(self, tensor: Any, address: int) -> Operand:
        shape, strides, dtype, _ = super()._describe(tensor, address).description
        ordinal = tensor.device.index
        # What torch.compile's own code calls: torch.cuda.current_stream builds an object each time.
        pointer = DevicePointer(address, sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal))
        return Operand(Description(shape, strides, dtype, f"cuda:{ordinal}"), pointer, tensor, self)


def has_lazy_bit(array: Any) -> bool:
    """Whether it is a tensor whose memory holds the negative or the conjugate of its values."""
    return TORCH.accepts(array) and bool(array.is_neg() or array.is_conj())


def describe_cpu_tensor(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Description:
    return Description(tuple(shape), tuple([stride * dtype.itemsize for stride in strides]), from_torch(dtype))


def spanned_bytes(description: Description) -> int:
    """From a tensor's first element to the end of its last."""
    shape, strides, dtype, _ = description
    return int(span(zip(shape, cast(tuple[int, ...], strides)))[1]) + dtype.itemsize


def plain_address(tensor: Any, nbytes: int) -> int:
    """Where a tensor begins, if its storage holds its values for `nbytes` from there; 0 if in doubt."""
    try:
        if tensor.is_neg() or tensor.is_conj():
            return 0
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        start = storage.data_ptr()
    except RuntimeError:  # a sparse tensor, or one inside vmap, has no storage
        return 0
    return address if start and address + nbytes <= start + storage.nbytes() else 0


def empty_tensor(shape: tuple[int, ...], dtype: Any) -> Any:
    result = sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    if result.nbytes >= HUGE_PAGE_BYTES:
        ask_for_huge_pages(result.data_ptr(), result.nbytes)
    return result


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    if nbytes >= HUGE_PAGE_BYTES:
        system.advise_huge_pages(address, nbytes)


def _checked_address(tensor: Any, name: str) -> int:
    """Wrapper subclasses, and tensors whose storage was freed, still say that they are on the CPU."""
    torch = sys.modules["torch"]
    held = 0
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and torch._C._has_storage(tensor):
        if tensor.numel() == 0:
            return 0
        storage = tensor.untyped_storage()
        held = storage.nbytes() if not tensor._is_zerotensor() and storage.data_ptr() else 0
    last = tensor.storage_offset() + span(zip(tensor.shape, tensor.stride()))[1]
    if held <= 0 or held < (last + 1) * tensor.itemsize:
        raise TypeError(
            f"{name} is a {type(tensor).__name__} of shape {tuple(tensor.shape)} without storage of its own for its "
            "elements: expected a plain tensor"
        )
    return int(tensor.data_ptr())


TORCH, _ON_CUDA = TorchAdapter(), _CudaTorchAdapter()
