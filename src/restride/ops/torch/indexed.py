"""The custom ops `restride::index_select` and `restride::index_copyto`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.ops.torch import affine
from restride.ops.torch.adjoint import add_natively, scatter_add
from restride.ops.torch.registration import (
    OpDefinition,
    batch_first,
    define,
    eager_function,
    is_eager,
    refuse_meta,
    refusing_meta,
    replace_autograd,
)
from restride.ops.torch.tracing import is_known
from restride.ops.torch.views import check_result, convert
from restride.plan.index import Indexed, scatter_source, select_shape
from restride.runtime.dispatch import index_copyto_now, index_select_now


def _count(index: Tensor, name: str = "index") -> Any:
    if index.ndim > 1:
        raise IndexError(f"{name} has shape {tuple(index.shape)}: expected one dim")
    require_integers(index, name)
    return index.numel()


def require_integers(index: Tensor, name: str) -> None:
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {index.dtype}: expected integers")


def _entries(index: Tensor, like: Tensor) -> Tensor:
    return index.reshape(-1).to(like.device, torch.int64)


def _unmerged(items: Tensor, indexed: Indexed) -> Tensor:
    """A view with the dims of `indexed.shape`, of a tensor that has the indexed ones merged into one."""
    place, kept = indexed.place, indexed.kept()
    order = [*kept[:place], *indexed.dims, *kept[place + 1 :]]
    split = items.reshape([indexed.shape[dim] for dim in order])
    return split.permute([order.index(dim) for dim in range(len(order))])


class _IndexSelect(OpDefinition):
    @staticmethod
    def run(
        input: Tensor,
        dims: Sequence[int],
        index: Tensor,
        dtype: torch.dtype | None,
        scale: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        return index_select_now(input, tuple(dims), index, None, dtype, scale, bias)  # type: ignore[no-any-return]

    @staticmethod
    def fake(input: Tensor, dims: Any, index: Tensor, dtype: Any, scale: Any, bias: Any) -> Tensor:
        shape = select_shape(input.shape, tuple(map(int, dims)), _count(index))
        check_result(input.dtype, dtype or input.dtype, shape, scale, bias)
        return input.new_empty(shape, dtype=dtype or input.dtype)

    @staticmethod
    def batch(size: int, batched: Any, input: Tensor, dims: Any, index: Tensor, dtype: Any, *given: Any) -> Tensor:
        input = batch_first(input, batched[0], size)
        indexed = Indexed.of(input.shape[1:], tuple(map(int, dims)))
        indices = batch_first(index, batched[2], size)
        count = _count(indices.new_empty(indices.shape[1:]))
        shape = select_shape(input.shape[1:], indexed.dims, count)
        scale, bias = (affine.batched_coefficient(*pair, len(shape)) for pair in zip(given, batched[-2:]))
        if batched[2] is None and shape:
            return index_select(input, [dim + 1 for dim in indexed.dims], index, dtype, scale, bias)
        # The batch becomes the outermost of the indexed dims. An entry that is out of range must stay out of range, and
        # not reach into the next item of the batch.
        extent, entries = indexed.extent, _entries(indices, input).view(size, count)
        starts = torch.arange(size, device=input.device)[:, None] * extent
        entries = torch.where(entries < 0, entries + extent, entries)
        entries = torch.where((entries >= 0) & (entries < extent), entries + starts, size * extent)
        merged = [0, *(dim + 1 for dim in indexed.dims)]
        is_plain = scale is None and bias is None
        items = index_select(
            input.reshape(size, *indexed.shape), merged, entries.view(-1), dtype if is_plain else None, None, None
        )
        items = items.view(size, count, *items.shape[1:]).movedim(1, 1 + indexed.place).reshape(size, *shape)
        return items if is_plain else convert(items, dtype, scale, bias)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, input: Tensor, *rest: Any) -> Tensor:
        *selection, _, scale, _ = rest
        of_input = None if tangents[0] is None else index_select(tangents[0], *selection, result.dtype, scale, None)
        return affine.total_tangent(
            result, [input], of_input, lambda to: index_select(input, *selection, to, None, None), *tangents[-2:]
        )

    @staticmethod
    def save(ctx: Any, input: Tensor, dims: Any, index: Tensor, dtype: Any, scale: Any, bias: Any) -> None:
        ctx.dims, (ctx.input, *ctx.coefficients) = dims, map(affine.TensorInfo.of, (input, scale, bias))
        ctx.save_for_backward(input if ctx.wanted[-2] else None, index, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        input, index, scale = ctx.saved_tensors
        for_input = None
        if ctx.wanted[0]:
            items = affine.scaled(grad, scale, [ctx.input])
            for_input = _input_gradient(items, tuple(map(int, ctx.dims)), index, ctx.input.shape, ctx.input.dtype)
        for_coefficients = affine.coefficient_gradients(
            grad,
            lambda to: index_select(input, ctx.dims, index, to, None, None),
            ctx.wanted,
            [ctx.input],
            *ctx.coefficients,
        )
        return for_input, None, None, None, *for_coefficients


index_select = define("index_select", _IndexSelect)


def _select(ctx: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    result = index_select_now(input, dim, index)
    ctx.selected = dim, input.shape
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(index)
    return result


def _select_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
    if grad is None:
        return None, None, None
    (index,), (dim, shape) = ctx.saved_tensors, ctx.selected
    total = add_natively(grad, index, shape, dim) if shape and not grad.requires_grad and is_eager(grad) else None
    return _input_gradient(grad, (dim,), index, shape, grad.dtype) if total is None else total, None, None


# The commonest call with a gradient: one dim, and no cast or scale. The op's other arguments would double its cost.
select_eagerly = eager_function("index_select", _select, _select_backward)


def summing_dtype(grad: Tensor, dtype: torch.dtype) -> torch.dtype:
    """In which to add up the gradient of an input of `dtype`. Floats of under 32 bits are added in float32."""
    return dtype if dtype.is_complex else torch.float64 if dtype.itemsize == 8 or grad.itemsize >= 8 else torch.float32


def _input_gradient(
    grad: Tensor, dims: tuple[int, ...], index: Tensor, shape: Sequence[Any], dtype: torch.dtype
) -> Tensor:
    """The gradient of an input of `shape` and `dtype`."""
    items = affine.as_dtype(grad, summing_dtype(grad, dtype))
    if len(dims) == 1 and shape:
        total = scatter_add(items, index, shape, dims[0] % len(shape))
    else:
        indexed = Indexed.of(shape, dims)
        items = items.reshape(indexed.copied_shape(index.numel()))
        total = scatter_add(items, index, indexed.copied_shape(indexed.extent), indexed.place)
        total = _unmerged(total, indexed).reshape(shape)
    return affine.as_dtype(total, dtype)


@torch.library.custom_op("restride::index_copyto", mutates_args=["dst"])
def index_copyto(
    dst: Tensor,
    dims: Sequence[int],
    index: Tensor,
    src: Tensor,
    src_index: Tensor | None,
    ignore_index: int | None,
    scale: Tensor | None,
    bias: Tensor | None,
) -> None:
    """In place, so that a compiled graph need not copy a whole cache. Autograd and vmap use `record_copyto`."""
    with torch.no_grad():
        index_copyto_now(dst, tuple(dims), index, src, src_index, ignore_index, scale, bias)


def _fake_copyto(
    dst: Tensor, dims: Any, index: Tensor, src: Tensor, src_index: Any, _: Any, *coefficients: Any
) -> None:
    written, _ = _sides(dst, [int(dim) for dim in dims], index, src, src_index)
    check_result(src.dtype, dst.dtype, written.copied_shape(index.numel()), *coefficients)


def _sides(dst: Tensor, dims: Sequence[int], index: Tensor, src: Tensor, src_index: Any) -> tuple[Indexed, Indexed]:
    written, count = Indexed.of(tuple(dst.shape), tuple(dims)), _count(index)
    if src.device != dst.device:
        raise ValueError(f"src is on {src.device}: expected {dst.device}, like dst")
    if src_index is not None and _count(src_index, "src_index") != count:
        raise ValueError(f"src_index has {src_index.numel()} entries: expected {count}, like index")
    return written, scatter_source(written, src.shape, count, src_index is not None)


def record_copyto(dst: Tensor, *rest: Any) -> None:
    """`index_copyto`, from ops that autograd and torch.func know. Dynamo traces this."""
    if dst.requires_grad and dst.is_leaf and torch.is_grad_enabled():
        raise ValueError("dst is a leaf that requires grad, so autograd cannot record a write: use torch.no_grad()")
    dst.copy_(_index_copied(dst, *rest))


index_copyto.register_fake(refusing_meta(_fake_copyto, torch.ops.restride.index_copyto.default))
replace_autograd(torch.ops.restride.index_copyto.default, record_copyto)


def _index_copied(
    dst: Tensor,
    dims: Sequence[int],
    index: Tensor,
    src: Tensor,
    src_index: Tensor | None,
    ignore_index: int | None,
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """What `index_copyto` would make of `dst`."""
    refuse_meta({"dst": dst, "index": index, "src": src, "src_index": src_index, "scale": scale, "bias": bias})
    written, read = _sides(dst, dims, index, src, src_index)
    index, items, count = _entries(index, dst), src.reshape(read.shape), index.numel()
    rows = None if src_index is None else _entries(src_index, dst)
    is_kept = torch.ones_like(index, dtype=torch.bool)
    if ignore_index is not None:
        is_kept = index != ignore_index if rows is None else (index != ignore_index) & (rows != ignore_index)
    if rows is not None:
        items = _select_kept(items, read, rows, is_kept, "src_index")
    along_items = [-1 if dim == written.place else 1 for dim in range(items.ndim)]
    if ignore_index is not None and scale is not None:
        # A NaN in an item that is skipped must not reach the scale's gradient.
        items = torch.where(is_kept.view(along_items), items, items.new_zeros(()))
    items = convert(items, dst.dtype, scale, bias)
    if not is_known(count != 0):
        # Add an item that no place takes. The result then still depends on `src`, whose gradient is zero.
        items = torch.cat([items, items.new_zeros(written.copied_shape(1))], written.place)
    # For each place of `dst`, the last item that goes there, or -1. Selecting the places wraps and checks the index.
    every_place = torch.arange(written.extent, device=dst.device)
    places = _select_kept(every_place, Indexed((written.extent,), (0,)), index, is_kept, "index")
    numbers = torch.where(is_kept, torch.arange(count, device=dst.device), -1)
    # It has one place to spare, for the skipped entries of an empty `dst`.
    last = numbers.new_full((written.extent + 1,), -1).scatter_reduce(0, places, numbers, "amax")[:-1]
    spread = index_select(items, [written.place], last, None, None, None)
    is_written = _unmerged((last >= 0).view(along_items).expand(spread.shape), written)
    return torch.where(is_written, _unmerged(spread, written), dst).reshape(dst.shape)


def _select_kept(items: Tensor, indexed: Indexed, entries: Tensor, is_kept: Tensor, name: str) -> Tensor:
    """`index_select`, in which an entry that is not kept may be out of range, and gives an arbitrary item."""
    if indexed.extent != 0:
        return index_select(items, indexed.dims, entries * is_kept, None, None, None)
    # There is no item 0 for the skipped entries, so add one. The others become 1, which is still out of range.
    spare = torch.cat([items.reshape(indexed.copied_shape(0)), items.new_zeros(indexed.copied_shape(1))], indexed.place)
    try:
        return index_select(spare, [indexed.place], is_kept.long(), None, None, None)
    except IndexError:
        raise IndexError(f"{name} has an entry that is out of range: the dim that it indexes is empty") from None
