"""The custom op `restride::assemble`, which carries out any placement, and `restride::parts` for its gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch, to_torch
from restride.ops.torch import affine
from restride.ops.torch.custom_ops import check_result, or_zeros
from restride.ops.torch.forms import from_form
from restride.ops.torch.rules import Rules, batch_first, define
from restride.ops.torch.sizes import assembled_shape
from restride.plan.assembly import PLACEMENTS, Assembly, Part
from restride.plan.view import Axis, View
from restride.runtime.assemblies import assemble_now
from restride.runtime.joins import joined_dtype


def for_each(view: View, position: int, count: int, within: Any, placement: str, arguments: Any) -> Assembly:
    """The placement called `placement`, for each item along the first dim of the inputs and of the result."""
    size, *shape = view.extents
    item = PLACEMENTS[placement](View.whole(shape), position, count, within[1:], *arguments)

    def for_all(part: View) -> View:
        axes = [Axis(extent, tuple((dim + 1, step) for dim, step in steps)) for extent, steps in part.axes]
        return View((view.axes[0], *axes), (0, *part.origin))

    parts = [Part(source and for_all(source), for_all(destination)) for source, destination in item.parts]
    return Assembly((size, *item.shape), parts)


PLACEMENTS[for_each.__name__] = for_each


def _for_a_batch(placement: str, form: str, values: Sequence[int]) -> tuple[str, str, Sequence[int]]:
    return for_each.__name__, f"({placement!r},{form})", values


def _covered(inputs: Sequence[Any], placing: Sequence[Any]) -> Tensor:
    """Where the result holds the inputs' elements, and not padding."""
    ones = [torch.ones((), dtype=torch.bool, device=like.device).expand(like.shape) for like in inputs]
    return assemble(ones, *placing, None, None, None, None)


class _Assemble(Rules):
    @staticmethod
    def run(
        inputs: Sequence[Tensor],
        placement: str,
        form: str,
        values: Sequence[int],
        fill: Tensor | None,
        dtype: torch.dtype | None,
        scale: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        arguments, value = from_form(form, values), None if fill is None else fill.item()
        return assemble_now(inputs, PLACEMENTS[placement], arguments, None, dtype, scale, bias, value)  # type: ignore[no-any-return]

    @staticmethod
    def fake(
        inputs: list[Tensor], placement: str, form: str, values: Any, fill: Any, dtype: Any, *given: Any
    ) -> Tensor:
        shape = assembled_shape(placement, from_form(form, values), [input.shape for input in inputs])
        dtype = dtype or to_torch(joined_dtype([from_torch(input.dtype) for input in inputs], None))
        for source in {input.dtype for input in inputs}:
            check_result(source, dtype, shape, *given)
        return inputs[0].new_empty(shape, dtype=dtype)

    @staticmethod
    def batch(size: int, dims: Any, inputs: list[Tensor], placement: str, form: str, values: Any, *rest: Any) -> Tensor:
        inputs, (fill, dtype, *given) = [batch_first(*pair, size) for pair in zip(inputs, dims[0])], rest
        if dims[4] is not None:
            raise ValueError("value is batched by vmap: expected one value for the whole batch")
        shapes = [input.shape[1:] for input in inputs]
        rank = len(assembled_shape(placement, from_form(form, values), shapes))
        coefficients = [affine.batched_coefficient(*pair, rank) for pair in zip(given, dims[-2:])]
        return assemble(inputs, *_for_a_batch(placement, form, values), fill, dtype, *coefficients)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, inputs: list[Tensor], *rest: Any) -> Tensor:
        (*placing, _, _, scale, _), (*_, of_fill, _, of_scale, of_bias) = rest, tangents
        if of_fill is not None:
            raise ValueError("value has a tangent, which would be lost: pass a number")
        of_inputs = assemble(or_zeros(tangents[0], inputs), *placing, None, result.dtype, scale, None)
        of_bias = None if of_bias is None else of_bias.to(result.device) * _covered(inputs, placing)
        return affine.total_tangent(
            result, inputs, of_inputs, lambda to: assemble(inputs, *placing, None, to, None, None), of_scale, of_bias
        )

    @staticmethod
    def save(ctx: Any, inputs: list[Tensor], *rest: Any) -> None:
        *ctx.placing, _, _, scale, bias = rest
        *ctx.inputs, ctx.scale, ctx.bias = map(affine.Like.of, (*inputs, scale, bias))
        ctx.save_for_backward(scale, *(inputs if ctx.wanted[-2] else ()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        scale, *inputs = ctx.saved_tensors
        scaled, count = affine.scaled(grad, scale, ctx.inputs), len(ctx.inputs)
        for_inputs = [
            affine.as_dtype(parts(scaled, *ctx.placing, position, count, like.shape, True), like.dtype)
            if wanted
            else None
            for position, (like, wanted) in enumerate(zip(ctx.inputs, ctx.wanted[0]))
        ]
        if any(ctx.wanted[-2:]):
            grad = torch.where(_covered(ctx.inputs, ctx.placing), grad, 0)
        for_coefficients = affine.coefficient_gradients(
            grad,
            lambda to: assemble(inputs, *ctx.placing, None, to, None, None),
            ctx.wanted,
            ctx.inputs,
            ctx.scale,
            ctx.bias,
        )
        return for_inputs, None, None, None, None, None, *for_coefficients


class _Parts(Rules):
    """Adds the parts of one input to zeros of `shape`: the result's, or with `is_back` the input's.

    Each direction is the gradient of the other.
    """

    @staticmethod
    def run(
        tensor: Tensor,
        placement: str,
        form: str,
        values: Sequence[int],
        position: int,
        count: int,
        shape: Sequence[int],
        is_back: bool,
    ) -> Tensor:
        total = torch.zeros(shape, dtype=affine.working_dtype(tensor.dtype), device=tensor.device)
        input, result = (total, tensor) if is_back else (tensor, total)
        arguments = View.whole(input.shape), position, count, tuple(result.shape), *from_form(form, values)
        for source, destination in PLACEMENTS[placement](*arguments).parts:
            if source and math.prod(source.extents) and not tensor._is_zerotensor():
                (read, reversed_axes), (written, _) = _viewed(input, source), _viewed(result, destination)
                moved, target = (written, read) if is_back else (read, written)
                moved = moved.to(total.dtype).flip(reversed_axes) if reversed_axes else moved.to(total.dtype)
                target.add_(moved.sum_to_size(target.shape) if is_back else moved)
        return total.to(tensor.dtype)

    @staticmethod
    def fake(tensor: Tensor, *rest: Any) -> Tensor:
        return tensor.new_empty(rest[-2])

    @staticmethod
    def batch(size: int, dims: Any, tensor: Tensor, *rest: Any) -> Tensor:
        *placing, position, count, shape, is_back = rest
        tensor = batch_first(tensor, dims[0], size)
        return parts(tensor, *_for_a_batch(*placing), position, count, (size, *shape), is_back)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, tensor: Tensor, *rest: Any) -> Tensor:
        return parts(tangents[0], *rest)

    @staticmethod
    def save(ctx: Any, tensor: Tensor, *rest: Any) -> None:
        ctx.opposite = *rest[:-2], tensor.shape, not rest[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        return parts(grad, *ctx.opposite), *[None] * len(ctx.opposite)


def _viewed(tensor: Tensor, view: Any) -> tuple[Tensor, list[int]]:
    """`view` of `tensor`, and the axes that the caller must flip, since torch has no negative strides.

    An axis that only repeats gets extent 1.
    """
    offset, *strides = view.addresses(tensor.stride())
    shape = [extent if steps else 1 for extent, steps in view.axes]
    reversed_axes = [at for at, stride in enumerate(strides) if stride < 0]
    offset += sum(strides[at] * (shape[at] - 1) for at in reversed_axes)
    return tensor.as_strided(shape, list(map(abs, strides)), tensor.storage_offset() + offset), reversed_axes


assemble, parts = define("assemble", _Assemble), define("parts", _Parts)
