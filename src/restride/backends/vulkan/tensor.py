"""The tensor that users hold, and its adapter."""

from typing import Any, NoReturn, cast

import numpy as np

from restride import arrays
from restride.arrays.operand import Adapter, Description, Operand
from restride.backends.protocol import PreparedCopy
from restride.backends.vulkan.device import Memory, VulkanDevice, index_errors_of
from restride.backends.vulkan.launch import Dispatcher, launch
from restride.backends.vulkan.packing import BufferLayout, TextureLayout, fits_a_texture
from restride.layout.core import Layout, row_major
from restride.plan.plan import Access, Storage, Transfer
from restride.plan.view import View


class _BufferDescription(Description):
    @property
    def layout(self) -> Layout:
        return self.strides if isinstance(self.strides, Layout) else BufferLayout(self.shape, self.strides)


class Tensor:
    """An array on a Vulkan device, in a C-ordered buffer or a packed texture. `upload` makes one."""

    def __init__(self, device: VulkanDevice, shape: tuple[int, ...], dtype: np.dtype, packed_dim: int | None) -> None:
        self._memory = Memory(device, shape, dtype, packed_dim)
        if packed_dim is None:
            strides = cast(tuple[int, ...], row_major(shape, dtype.itemsize).stride)
            self._description: Description = _BufferDescription(shape, strides, dtype, device.name)
        else:
            self._description = Description(shape, TextureLayout(shape, dtype.itemsize, packed_dim), dtype, device.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._description.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._description.dtype

    @property
    def device(self) -> str:
        return self._description.device

    @property
    def storage(self) -> str:
        """Either "buffer" or "texture"."""
        return "buffer" if self.packed_dim is None else "texture"

    @property
    def packed_dim(self) -> int | None:
        return self._memory.packed_dim

    @property
    def resource(self) -> Any:
        """wgpu's `GPUBuffer` or `GPUTexture`, or None if the tensor is empty."""
        return self._memory.resource

    def numpy(self) -> np.ndarray:
        """Wait for the queued work, and download a C-ordered copy."""
        data = self._in_a_buffer()._memory.read()
        index_errors_of(self._memory.device).raise_any()
        return np.ndarray(self.shape, self.dtype, data)

    def _in_a_buffer(self) -> "Tensor":
        if self.packed_dim is None:
            return self
        unpacked = Tensor(self._memory.device, self.shape, self.dtype, None)
        _copy(self, unpacked)
        return unpacked

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(f"the tensor is on {self.device}: download it with .numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a tensor on {self.device} cannot be pickled or copied this way: use .numpy() or contiguous")

    def __repr__(self) -> str:
        packing = "" if self.packed_dim is None else f" with packed_dim={self.packed_dim}"
        return f"<{self.dtype} {self.shape} in a {self.storage}{packing} on {self.device}>"


def fill(tensor: Tensor, array: np.ndarray) -> None:
    """Queue an upload of the C-ordered `array`. A texture is packed on the device."""
    memory = tensor._memory
    staged = tensor if memory.packed_dim is None else Tensor(memory.device, tensor.shape, tensor.dtype, None)
    staged._memory.write(array.reshape(-1).view(np.uint8))
    if staged is not tensor:
        _copy(staged, tensor)


def _copy(source: Tensor, destination: Tensor) -> None:
    read, written = (
        Access(View.whole(side.shape), Storage(side.shape, side._description.layout, side.dtype))
        for side in (source, destination)
    )
    prepared = Dispatcher(Transfer(read, written), source._memory.device)
    launch([PreparedCopy(prepared, source._memory, destination._memory)], source.device)


class _VulkanAdapter(Adapter):
    def accepts(self, array: object) -> bool:
        return isinstance(array, Tensor)

    def operand(self, array: Tensor, name: str, write: bool) -> Operand:
        return Operand(array._description, array._memory, array, self)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        packed_dim = like.handle.packed_dim if fits_a_texture(shape, dtype) else None
        return self.operand(Tensor(like.handle.device, shape, dtype, packed_dim), "result", write=True)

    def constant(self, like: Operand, element: np.ndarray) -> Operand:
        tensor = Tensor(like.handle.device, (), element.dtype, None)
        fill(tensor, element)
        return self.operand(tensor, "value", write=False)

    def span(self, operand: Operand) -> tuple[int, int]:
        # There are no addresses, so views of one resource all get the same span. That is intended: a dispatch cannot
        # bind a resource for both reading and writing, even where the two parts are apart.
        return id(operand.handle), id(operand.handle) + 1

    def may_overlap(self, first: Operand, second: Operand) -> bool:
        return first.handle is second.handle

    def shifted(self, operand: Operand, nbytes: int) -> None:
        return None


arrays.register(_VulkanAdapter())
