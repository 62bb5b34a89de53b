"""The custom op `restride::gather`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.ops.torch import affine
from restride.ops.torch.indexed import require_integers, summing_dtype
from restride.ops.torch.registration import OpDefinition, batch_first, define
from restride.ops.torch.views import check_result
from restride.plan.index import gathered_dim
from restride.runtime.dispatch import gather_now


class _Gather(OpDefinition):
    @staticmethod
    def run(input: Tensor, dim: int, index: Tensor, dtype: torch.dtype | None) -> Tensor:
        return gather_now(input, dim, index, None, dtype)  # type: ignore[no-any-return]

    @staticmethod
    def fake(input: Tensor, dim: int, index: Tensor, dtype: Any) -> Tensor:
        require_integers(index, "index")
        gathered_dim(input.shape, int(dim), index.shape)
        check_result(input.dtype, dtype or input.dtype, index.shape, None, None)
        return input.new_empty(index.shape, dtype=dtype or input.dtype)

    @staticmethod
    def batch(size: int, batched: Any, input: Tensor, dim: int, index: Tensor, dtype: Any) -> Tensor:
        input, index = batch_first(input, batched[0], size), batch_first(index, batched[2], size)
        dim = gathered_dim(input.shape[1:], dim, index.shape[1:])
        rows, entries = (each if each.ndim > 1 else each[:, None] for each in (input, index))
        return gather(rows, dim + 1, entries, dtype).view(index.shape)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, input: Tensor, dim: int, index: Tensor, dtype: Any) -> Tensor:
        return gather(tangents[0], dim, index, result.dtype)

    @staticmethod
    def save(ctx: Any, input: Tensor, dim: int, index: Tensor, dtype: Any) -> None:
        ctx.dim, ctx.input = dim, affine.TensorInfo.of(input)
        ctx.save_for_backward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        (index,), shape = ctx.saved_tensors, ctx.input.shape
        items, entries = affine.as_dtype(grad, summing_dtype(grad, ctx.input.dtype)), index.to(grad.device, torch.int64)
        entries = torch.where(entries < 0, entries + (shape or (1,))[ctx.dim], entries)
        total = items.new_zeros(shape).scatter_add(ctx.dim, entries, items)
        return affine.as_dtype(total, ctx.input.dtype), None, None, None


gather = define("gather", _Gather)
