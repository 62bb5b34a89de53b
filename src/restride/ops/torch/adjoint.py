"""Computing gradients. The adjoint of a copy sends each element back, and adds up those that came from one place.

Where no element was read twice, the adjoint is the same parts with their two sides swapped. That is one more placement,
so it runs as any other call does. Sums cannot run that way: a copy's last tile overlaps its neighbour, and would be
added twice. Small sums go through `scatter_add`, and large ones through torch's own kernels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch
from restride.arrays.torch import HUGE_PAGE_BYTES, empty_tensor
from restride.caches import Cache, cached
from restride.layout.expression import product
from restride.locks import import_late
from restride.ops.registry import CHANGES
from restride.ops.torch.affine import working_dtype
from restride.ops.torch.registration import is_eager
from restride.plan.assembly import PLACEMENTS, Assembly, Part, Placement
from restride.plan.changes import unchanged
from restride.plan.view import Axis, View
from restride.runtime.dispatch import assemble_now, copy_now
from restride.runtime.request import Change

# The changes of view that read each element exactly once, and those that read it once at most. Any other change gets
# the right gradient too, but more slowly.
_READ_ALL = {"unchanged", "permute", "transpose", "flip", "rearrange", "pixel_shuffle", "pixel_unshuffle"}
_READ_SOME = {"select", "slice", "narrow", "diagonal"}
# Up to this many elements, adding them one by one is quicker than working out in Python a view, or all parts of a pad.
_FEW_FOR_A_VIEW, _FEW_FOR_A_PAD = 1 << 14, 1 << 18
# From this many elements on, torch's threads add faster than the one thread of our kernel.
_THREADED_ELEMENTS = 1 << 20

_FLOAT_BYTES = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 4, torch.float64: 8}
_ENTRY_BYTES = {torch.int32: 4, torch.int64: 8}
_kernels = Cache(
    lambda key: import_late("restride.backends.cpu.scatter_add").load_scatter_add(from_torch(key[0]), key[1])
)
# What the code that torch.compile generates calls. `torch.empty` takes three times as long.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def view_adjoint(grad: Tensor, name: str, arguments: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The gradient of an input of `shape`, from that of its copy through the change of view called `name`."""
    if grad.numel() == 0 or grad._is_zerotensor():
        return _zeros(grad, shape, dtype)
    change, kind = CHANGES[name], _unbatched(name, arguments)[0]
    if kind in _READ_ALL:
        return assemble_now((grad,), _swapped_view(change, False), (shape, *arguments), None, dtype)  # type: ignore[no-any-return]
    if kind not in _READ_SOME:
        if grad.is_cpu and grad.numel() + math.prod(shape) <= _FEW_FOR_A_VIEW:
            return _add_back(grad, copy_now(_numbered(grad, shape), change, arguments), shape, dtype)
        extents, repeated, overlaps = _reads_of(change, arguments, shape)
        wide = torch.float32 if min(dtype.itemsize, grad.itemsize) <= 2 else grad.dtype
        wide = torch.float64 if torch.float64 in (dtype, grad.dtype) else wide
        grad, change = grad.reshape(extents), _without_repeats(change)
        if repeated:
            grad = grad.sum(repeated, keepdim=True, dtype=wide)
        if overlaps:
            return _add_back(grad, copy_now(_numbered(grad, shape), change, arguments), shape, dtype, wide)
    result = _empty(grad, shape, dtype) if grad.numel() == math.prod(shape) else _zeros(grad, shape, dtype)
    assemble_now((grad,), _swapped_view(change, True), (shape, *arguments), result.view(-1), dtype)
    return result


def placement_adjoint(
    grad: Tensor, name: str, arguments: Any, position: int, count: int, shape: tuple[int, ...]
) -> Tensor:
    """The gradient of the input at `position` among `count`, which has `shape`, from that of the assembled result."""
    if grad.numel() == 0 or 0 in shape or grad._is_zerotensor():
        return _zeros(grad, shape, grad.dtype)
    placement, swapped_arguments = PLACEMENTS[name], ((position, count, *shape), *arguments)
    match _unbatched(name, arguments):
        case "padded", (pad, "constant"):
            # What a negative pad crops gets no gradient.
            result = _zeros(grad, shape, grad.dtype) if any(type(width) is int and width < 0 for width in pad) else None
            return assemble_now((grad,), _swapped_parts(placement), swapped_arguments, result)  # type: ignore[no-any-return]
        case ("rolled" | "collated", _) | ("stacked", (*_, 0)):
            return assemble_now((grad,), _swapped_parts(placement), swapped_arguments)  # type: ignore[no-any-return]
        case "unfolded", windows:
            columns = grad.reshape(-1, *grad.shape[-2:]).to(working_dtype(grad.dtype))
            return torch.nn.functional.fold(columns, shape[-2:], *windows).view(shape).to(grad.dtype)
        case "padded", _ if grad.is_cpu and grad.numel() + math.prod(shape) <= _FEW_FOR_A_PAD:
            return _add_back(grad, assemble_now((_numbered(grad, shape),), placement, arguments), shape, grad.dtype)

    total = _zeros(grad, shape, working_dtype(grad.dtype))
    for source, destination in placement(View.whole(shape), position, count, tuple(grad.shape), *arguments).parts:
        if source and math.prod(source.extents):
            (target, reversed_axes), (added, _) = _viewed(total, source), _viewed(grad, destination)
            added = added.to(total.dtype).flip(reversed_axes) if reversed_axes else added.to(total.dtype)
            target.add_(added.sum_to_size(target.shape))
    return total.to(grad.dtype)


def place_alone(input: Tensor, name: str, arguments: Any, position: int, count: int, shape: tuple[int, ...]) -> Tensor:
    """The adjoint of `placement_adjoint`: the result, of `shape`, if all other inputs and the padding were zero."""
    result = _zeros(input, shape, input.dtype)
    if input.numel() and result.numel() and not input._is_zerotensor():
        assemble_now((input,), _own_parts(PLACEMENTS[name]), ((position, count, *shape), *arguments), result)
    return result


def scatter_add(items: Tensor, index: Tensor, shape: Sequence[Any], dim: int) -> Tensor:
    """Zeros of `shape`, with the items along `dim` added where `index` says. Autograd and tracers can follow this."""
    is_unseen = is_eager(items, index) and not items.requires_grad
    if is_unseen and (total := add_natively(items, index, shape, dim)) is not None:
        return total
    entries = index.reshape(-1).to(items.device, torch.int64)
    entries = torch.where(entries < 0, entries + shape[dim], entries)
    if is_unseen:
        return _zeros(items, shape, items.dtype).index_add_(dim, entries, items)
    return items.new_zeros(shape).index_add(dim, entries, items)


def add_natively(items: Tensor, index: Tensor, shape: Sequence[int], dim: int) -> Tensor | None:
    """`scatter_add` for a call that no one watches, or None if our kernel does not suit."""
    dtype, size, count, extent = items.dtype, items.numel(), index.numel(), shape[dim]
    step = _FLOAT_BYTES.get(dtype)
    if not (step and size and extent and items.is_cpu and index.is_cpu) or items.is_neg():
        return None
    strides, length = [], 1
    for each in reversed(shape):
        strides.append(length)
        length *= each
    strides.reverse()
    width = strides[dim]
    # torch would need two more passes for 16-bit floats, to and from float32.
    if size * extent != length * count or (size >= _THREADED_ELEMENTS and step > 2 and torch.get_num_threads() > 1):
        return None
    if index.dtype not in _ENTRY_BYTES or not index.is_contiguous() or index.is_neg():
        index = copy_now(index, unchanged, (), None, torch.int64)
    kernel, is_small = _kernels[dtype, _ENTRY_BYTES[index.dtype]], length * step < HUGE_PAGE_BYTES
    if not items.is_contiguous():
        # The gradient of a sum is one number, with strides of 0.
        items, step = (copy_now(items, unchanged, ()), step) if any(items.stride()) else (items, 0)
    total: Tensor = _empty_strided((*shape,), (*strides,), dtype) if is_small else empty_tensor((*shape,), dtype)
    source, entries = items.data_ptr(), index.data_ptr()
    # A tensor whose storage was freed has no address.
    if (
        source
        and entries
        and kernel(total.data_ptr(), source, entries, size // (count * width), extent, count, width, step)
    ):
        return total
    return None


def _unbatched(name: str, arguments: Any) -> tuple[str, Any]:
    """What is done to each item, if `vmap` has wrapped a change of view or a placement."""
    while name == "for_each":
        name, arguments = arguments
    return name, arguments


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return empty_tensor(tuple(shape), dtype) if like.is_cpu else like.new_empty(shape, dtype=dtype)


def _zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _empty(like, shape, dtype).zero_()


# The placements below are cached because the runtime finds a recipe by the function that it was traced from.


@cached
def _swapped_view(change: Change, is_flat: bool) -> Placement:
    """`is_flat` gives the result one dim. That is for a diagonal: an axis of a destination may step along only one."""

    def swapped(grad: View, _position: int, _count: int, _within: Any, shape: Any, *arguments: Any) -> Assembly:
        view = change(View.whole(shape), *arguments)
        _require_shape(grad, view.shape)
        if not is_flat:
            return Assembly(shape, [Part(view.destination(), view.with_axes(view.axes))])
        start, *steps = view.addresses([product(shape[dim + 1 :]) for dim in range(len(shape))])
        axes = tuple(Axis(extent, ((0, step),)) for extent, step in zip(view.extents, steps))
        return Assembly((product(shape),), [Part(view.destination(), View(axes, (start,)))])

    return swapped


@cached
def _swapped_parts(placement: Placement) -> Placement:
    def swapped(grad: View, _position: int, _count: int, _within: Any, input: Any, *arguments: Any) -> Assembly:
        position, count, *shape = input
        forward = placement(View.whole(shape), position, count, grad.extents, *arguments)
        _require_shape(grad, forward.shape)
        return Assembly(tuple(shape), [Part(destination, source) for source, destination in forward.parts if source])

    return swapped


@cached
def _own_parts(placement: Placement) -> Placement:
    def own(input: View, _position: int, _count: int, _within: Any, result: Any, *arguments: Any) -> Assembly:
        position, count, *shape = result
        assembly = placement(input, position, count, tuple(shape), *arguments)
        return Assembly(assembly.shape, [part for part in assembly.parts if part.source])

    return own


def _require_shape(grad: View, shape: Sequence[Any]) -> None:
    if grad.extents != tuple(shape):
        raise ValueError(f"grad has shape {grad.extents}: expected the result's, {tuple(shape)}")


def _numbered(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.arange(math.prod(shape), device=like.device).view(shape)


def _add_back(
    grad: Tensor, origins: Tensor, shape: tuple[int, ...], dtype: torch.dtype, wide: torch.dtype = torch.float64
) -> Tensor:
    """`origins` is the operation's result for a `_numbered` input, so it says where each element came from.

    The sums are in `wide`. Thousands of float32s, added one by one, would lose digits that `torch.sum` keeps.
    """
    wide = torch.complex128 if grad.is_complex() and not wide.is_complex else wide
    items, flat = grad if grad.dtype == wide else copy_now(grad, unchanged, (), None, wide), (math.prod(shape),)
    if (total := add_natively(items, origins, flat, 0)) is None:
        total = scatter_add(items.reshape(-1), origins, flat, 0)
    return copy_now(total, View.split, (0, shape), None, dtype)


class _Reads(NamedTuple):
    """How often a view with these `extents` reads each element of its array.

    `repeated` are the axes that do not move, as in `expand_copy`. The view `overlaps` if the other axes may reach an
    element twice, as in `unfold_copy`.
    """

    extents: tuple[int, ...]
    repeated: tuple[int, ...]
    overlaps: bool


@cached
def _reads_of(change: Change, arguments: tuple[Any, ...], shape: tuple[int, ...]) -> _Reads:
    axes = cast(list[tuple[int, tuple[tuple[int, int], ...]]], change(View.whole(shape), *arguments).axes)
    moving = [
        (abs(sum(step * math.prod(shape[dim + 1 :]) for dim, step in steps)), extent)
        for extent, steps in axes
        if steps and extent > 1
    ]
    span, overlaps = 1, False
    for stride, extent in sorted(moving):
        overlaps |= stride < span
        span += (extent - 1) * stride
    repeated = tuple(position for position, (extent, steps) in enumerate(axes) if not steps and extent > 1)
    return _Reads(tuple(extent for extent, _ in axes), repeated, overlaps)


@cached
def _without_repeats(change: Change) -> Callable[..., View]:
    def once(whole: View, *arguments: Any) -> View:
        view = change(whole, *arguments)
        return view.with_axes([axis if axis.steps else Axis(1) for axis in view.axes])

    return once


def _viewed(tensor: Tensor, view: Any) -> tuple[Tensor, list[int]]:
    """`view` of `tensor`, and the axes that the caller must flip, since torch has no negative strides.

    An axis that only repeats gets extent 1.
    """
    offset, *strides = view.addresses(tensor.stride())
    shape = [extent if steps else 1 for extent, steps in view.axes]
    reversed_axes = [at for at, stride in enumerate(strides) if stride < 0]
    offset += sum(strides[at] * (shape[at] - 1) for at in reversed_axes)
    return tensor.as_strided(shape, list(map(abs, strides)), tensor.storage_offset() + offset), reversed_axes
