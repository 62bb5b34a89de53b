"""An array together with a layout: one that says which of its sizes are dynamic, or one that it is read through."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from restride import arrays
from restride.arrays.operand import MAX_RANK, Adapter, Description, Operand
from restride.arrays.torch import has_lazy_bit
from restride.caches import cached
from restride.layout.algebra import cosize
from restride.layout.core import Layout, Nested, SwizzledLayout, flatten, is_static, modes, span, static_leaves
from restride.layout.expression import Size, product
from restride.layout.marks import Marked
from restride.ops.arguments import integer
from restride.runtime.admission import require_alignment
from restride.runtime.execute import snapshot
from restride.runtime.swizzled import Swizzled, SwizzledStorage, read_out

_MAX_ALIGNMENT = 1 << 30


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Shares the memory of the array that it was made from. Every operation takes one."""

    # Or a `SwizzledLayout`, if `view` was given one.
    layout: Layout | Any
    _array: Any
    # The array as it was, to notice a resize; and its memory as this tensor reads it.
    _original: Description
    _description: Description
    _marked: Marked | None
    assumed_align: int | None = None
    # In bytes: one step of the layout's offsets, and where in the array offset 0 is.
    _step: int = 0
    _start: int = 0
    _swizzled: Swizzled | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._description.shape

    @property
    def dtype(self) -> np.dtype:
        return self._description.dtype

    def mark_layout_dynamic(self, leading_dim: int | None = None) -> Tensor:
        """A tensor whose extents and strides are all dynamic, except zero strides and the 1 of `leading_dim`."""
        marked = self._markable().mark_layout_dynamic(leading_dim)
        return replace(self, layout=marked.layout, _marked=marked)

    def mark_compact_shape_dynamic(
        self, mode: int, stride_order: tuple[int, ...] | None = None, divisibility: int = 1
    ) -> Tensor:
        """A tensor whose extent along `mode` is any multiple of `divisibility`. The array must have no gaps."""
        marked = self._markable().mark_compact_shape_dynamic(mode, stride_order, divisibility)
        return replace(self, layout=marked.layout, _marked=marked)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """The values. They share the tensor's memory, unless its layout is nested or swizzled."""
        if copy is False and (self._swizzled or not isinstance(self._description.strides, tuple)):
            raise ValueError(f"NumPy's strides cannot express the layout {self.layout}: expected copy=None or True")
        operand = arrays.operand(self, "tensor")
        if operand.description.device != "cpu":
            raise TypeError(f"the tensor is on {operand.description.device}: NumPy can read only one on the CPU")
        if isinstance(operand.description.strides, tuple):
            memory = arrays.operand(self._array).handle if self._start else operand.handle
            writable = not isinstance(memory, np.ndarray) or memory.flags.writeable
            return np.array(operand.to_numpy(writable), dtype, copy=copy)
        return np.asarray(snapshot(operand).to_numpy(write=True), dtype)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype} {self.layout})"

    def _plain(self) -> Layout:
        if not is_static(plain := self.layout._plain()):
            raise ValueError(f"{self} has dynamic marks: expected a static tensor, or else its .layout")
        return plain

    def _through(self, layout: Layout, offset: Size) -> Tensor:
        """This tensor through a layout that the algebra derived from its own, and which is therefore within bounds."""
        if self._swizzled:
            return view(self._array, self.layout._through(layout, offset))
        if not is_static(layout) or not isinstance(offset, int):
            raise ValueError(f"{self} would get a dynamic layout or offset: expected integers")
        description, start = _describe(layout, self._step, self._original), self._start + offset * self._step
        return Tensor(layout, self._array, self._original, description, None, None, self._step, start)

    def _markable(self) -> Marked:
        if self._marked is None:
            raise ValueError(f"the layout {self.layout} was given to restride.view: only from_dlpack's can be marked")
        return self._marked


def from_dlpack(array: Any, assumed_align: int | None = None, use_32bit_stride: bool = False) -> Tensor:
    """Wrap `array`, without copying, as a tensor with a static layout in elements.

    A kernel compiled for the tensor insists on a pointer that is a multiple of `assumed_align` bytes.

    >>> print(restride.from_dlpack(np.empty((4, 6))).mark_layout_dynamic().layout)
    (?,?):(?{i64},1)
    """
    require_unswizzled(array, "array", "from_dlpack")
    operand = arrays.operand(array, "array")
    description = operand.description
    if assumed_align is not None:
        assumed_align = integer(assumed_align, "assumed_align")
        if not 0 < assumed_align <= _MAX_ALIGNMENT or assumed_align & (assumed_align - 1):
            raise ValueError(f"assumed_align={assumed_align} is not an alignment: expected a power of two, in bytes")
        require_alignment(description, operand.address, assumed_align)
    marked = Marked.static(description.shape, description.element_strides, bool(use_32bit_stride))
    return Tensor(marked.layout, array, description, description, marked, assumed_align, description.dtype.itemsize)


def view(buffer: Any, layout: Layout | SwizzledLayout | str) -> Tensor:
    """Read or write the flat array `buffer` through `layout`, with each top-level mode as one dimension.

    >>> restride.contiguous(restride.view(np.arange(8), "((2,2),2):((1,4),2)")).T.tolist()
    [[0, 1, 4, 5], [2, 3, 6, 7]]
    """
    layout = Layout.parse(layout) if isinstance(layout, str) else layout
    if not isinstance(layout, Layout | SwizzledLayout):
        raise TypeError(f"layout is a {type(layout).__name__}: expected a restride.Layout or its text")
    require_unswizzled(buffer, "buffer", "view")
    original = arrays.operand(buffer, "buffer").description
    if isinstance(layout, SwizzledLayout):
        storage = _swizzled_storage(layout, original)
        # An equal storage in the cache may have a dtype with other metadata.
        storage = storage._replace(unswizzled=storage.unswizzled._replace(dtype=original.dtype))
        return Tensor(layout, buffer, original, storage.unswizzled, None, _swizzled=Swizzled(buffer, storage))
    length, step = _flat(original)
    _require_static(layout)
    low, high = span(static_leaves(layout))
    if 0 not in flatten(layout.shape) and (low < 0 or high >= length):
        raise ValueError(f"layout {layout} reaches offsets {low} to {high}: buffer has only 0 to {length - 1}")
    return Tensor(layout, buffer, original, _describe(layout, step, original), None, None, step)


def unwrapped(given: Any) -> Any:
    """What the runtime takes in place of a swizzled tensor. Anything else stays as it is."""
    return given._swizzled or given if type(given) is Tensor else given


def require_unswizzled(given: Any, name: str, purpose: str) -> None:
    if type(given) is Tensor and given._swizzled:
        raise ValueError(f"{name} is swizzled ({given.layout}), which {purpose} does not take: expected strides")


@cached
def _swizzled_storage(layout: SwizzledLayout, buffer: Description) -> SwizzledStorage:
    if buffer.device != "cpu":
        raise ValueError(f"buffer is on {buffer.device}: expected the CPU, which alone takes a swizzled layout")
    length, step = _flat(buffer)
    _require_static(layout.layout)
    if (needed := cosize(layout)) > length:
        raise ValueError(f"layout {layout} reaches offset {needed - 1}: buffer has only 0 to {length - 1}")
    unswizzled = _describe(layout.layout, buffer.dtype.itemsize, buffer)
    return SwizzledStorage(buffer, unswizzled, layout.swizzle, cast(int, layout.offset), step, needed)


def _require_static(layout: Layout) -> None:
    if not is_static(layout):
        raise ValueError(f"layout {layout} is dynamic: expected integers, so that its bounds can be checked")


def _describe(layout: Layout, step: int, buffer: Description) -> Description:
    """The buffer as `layout` reads it, if its elements are `step` bytes apart."""
    extents = list(flatten(layout.shape))
    if len(extents) > MAX_RANK:
        raise ValueError(f"layout has {len(extents)} extents: expected at most {MAX_RANK}")
    if max(cast(list[int], extents), default=0) > sys.maxsize:
        raise ValueError("layout has an extent that is too large: expected under 2^63")

    def in_bytes(shape: Nested, stride: Nested) -> Nested:
        if isinstance(shape, tuple):
            return tuple(map(in_bytes, shape, cast(tuple[Nested, ...], stride)))
        # A stride that addresses nothing may be any size.
        return 0 if 0 in extents or shape == 1 else cast(int, stride) * step

    dims = modes(layout)
    shape = cast(tuple[int, ...], tuple(product(flatten(mode.shape)) for mode in dims))
    nested = Layout(tuple(mode.shape for mode in dims), tuple(in_bytes(mode.shape, mode.stride) for mode in dims))
    strides = cast(tuple[int, ...], nested.stride) if nested.shape == shape else nested
    return Description(shape, strides, buffer.dtype, buffer.device)


def _flat(buffer: Description) -> tuple[int, int]:
    """The length and byte stride of a 1-D array, or of a C-ordered one taken as that."""
    if isinstance(buffer.strides, tuple) and len(buffer.shape) == 1:
        return buffer.shape[0], buffer.strides[0]
    if buffer.is_compact:
        return cast(int, product(buffer.shape)), buffer.dtype.itemsize
    raise ValueError(f"buffer ({buffer}) is not flat: expected a 1-D or a C-ordered array")


class _TensorAdapter(Adapter):
    """Hands over to the wrapped array's adapter, so results are of that array's library."""

    def accepts(self, array: object) -> bool:
        return type(array) is Tensor

    def operand(self, array: Tensor, name: str, write: bool) -> Operand:
        if array._swizzled:
            if write:
                raise ValueError(f"{name} is swizzled ({array.layout}): only copyto and copyto_many can write it")
            return read_out(array._swizzled, name)
        inner = arrays.operand(array._array, name, write)
        if inner.description != array._original:
            raise ValueError(f"{name} was made from an array of {array._original}, which is now {inner.description}")
        if write and math.prod(array.shape) > sys.maxsize:
            raise ValueError(f"{name} is too large ({array.layout}): expected fewer than 2^63 elements")
        # The lazy bit is applied to the whole buffer after a write, which would change the elements that it skipped.
        if write and has_lazy_bit(array._array) and product(array.shape) != product(inner.description.shape):
            raise ValueError(f"{name} is part of a lazy conjugate or negative: expected a resolved tensor as buffer")
        handle = inner.adapter.shifted(inner, array._start) if array._start else inner.handle
        if handle is None:
            raise ValueError(f"{name} begins inside its buffer, which is not supported on {inner.description.device}")
        return inner._replace(description=array._description, handle=handle)

    def allocate(self, like: Operand, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        return like.adapter.allocate(like, shape, dtype)


arrays.register(_TensorAdapter())
