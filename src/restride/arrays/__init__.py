"""NumPy, torch, DLPack or a buffer in; pointer, dtype, layout and device out. One adapter for each kind of array."""

from restride.arrays.cuda import CuPyAdapter
from restride.arrays.dlpack import CudaDLPackAdapter, DLPackAdapter
from restride.arrays.numpy import NUMPY, ArrayLikeAdapter
from restride.arrays.operand import Adapter, Operand
from restride.arrays.torch import TORCH

_adapters: list[Adapter] = [NUMPY, TORCH, CuPyAdapter(), CudaDLPackAdapter(), DLPackAdapter(), ArrayLikeAdapter()]


def register(adapter: Adapter) -> None:
    """Ask `adapter` before all others."""
    _adapters.insert(0, adapter)


def operand(array: object, name: str = "input", write: bool = False) -> Operand:
    """Describe the argument called `name`, or say why it cannot be read or written."""
    for adapter in _adapters:
        if adapter.accepts(array):
            return adapter.operand(array, name, write)
    raise TypeError(
        f"{name} is a {type(array).__name__}: expected a NumPy array, a torch tensor, or an object with DLPack, "
        "__array__, an array interface or the buffer protocol"
    )
