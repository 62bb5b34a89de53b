"""The custom ops whose result has several parts.

`restride::join` is `cat` and `stack`. `restride::assemble` carries out any placement, and `restride::parts` is its
gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch, to_torch
from restride.ops.torch import affine
from restride.ops.torch.adjoint import place_alone, placement_adjoint
from restride.ops.torch.registration import OpDefinition, batch_first, define, from_form, to_form
from restride.ops.torch.shapes import assembled_shape
from restride.ops.torch.views import adjoint, check_result
from restride.plan.assembly import PLACEMENTS, Assembly, Part
from restride.plan.view import Axis, View
from restride.runtime.assembly import joined_dtype
from restride.runtime.dispatch import assemble_now, join_now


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


class _Join(OpDefinition):
    @staticmethod
    def run(tensors: Sequence[Tensor], dim: int, new_dim: bool, dtype: torch.dtype | None) -> Tensor:
        return join_now(tensors, dim, new_dim, None, dtype)  # type: ignore[no-any-return]

    @staticmethod
    def fake(tensors: Sequence[Tensor], dim: int, new_dim: bool, dtype: torch.dtype | None) -> Tensor:
        dtype = to_torch(joined_dtype([from_torch(tensor.dtype) for tensor in tensors], dtype))
        alike = [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]
        return alike[0].new_empty((torch.stack if new_dim else torch.cat)(alike, dim).shape)

    @staticmethod
    def batch(size: int, dims: Any, tensors: list[Tensor], dim: int, new_dim: bool, dtype: Any) -> Tensor:
        dtype = to_torch(joined_dtype([from_torch(tensor.dtype) for tensor in tensors], dtype))
        tensors = [batch_first(*pair, size) for pair in zip(tensors, dims[0])]
        if not new_dim:
            # An item of shape (0,) goes with any rank.
            tensors = [tensor for tensor in tensors if tensor.shape[1:] != (0,)] or tensors
        rank = tensors[0].ndim - 1 + new_dim
        if not -rank <= dim < rank:
            raise IndexError(f"dim={dim} is out of range for a result of {rank} dims: expected {-rank} to {rank - 1}")
        return join(tensors, dim % rank + 1, new_dim, dtype)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, tensors: list[Tensor], dim: int, new_dim: bool, dtype: Any) -> Tensor:
        return join(_or_zeros(tangents[0], tensors), dim, new_dim, result.dtype)

    @staticmethod
    def save(ctx: Any, tensors: list[Tensor], dim: int, new_dim: bool, dtype: Any) -> None:
        ctx.inputs, ctx.dim, ctx.new_dim = list(map(affine.TensorInfo.of, tensors)), dim, new_dim

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        if ctx.new_dim:
            parts = grad.unbind(ctx.dim)
        else:
            # A tensor of shape (0,) goes with any rank.
            lengths = [like.shape[ctx.dim] if len(like.shape) == grad.ndim else 0 for like in ctx.inputs]
            parts = torch.split(grad, lengths, ctx.dim)
        grads = [
            affine.as_dtype(part if part.ndim == len(like.shape) else part.reshape(0), like.dtype) if wanted else None
            for part, like, wanted in zip(parts, ctx.inputs, ctx.wanted[0])
        ]
        return grads, None, None, None


def _or_zeros(tangents: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape) if tangent is None else tangent
        for tangent, tensor in zip(tangents, tensors)
    ]


class _Assemble(OpDefinition):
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
        of_inputs = assemble(_or_zeros(tangents[0], inputs), *placing, None, result.dtype, scale, None)
        of_bias = None if of_bias is None else of_bias.to(result.device) * _covered(inputs, placing)
        return affine.total_tangent(
            result, inputs, of_inputs, lambda to: assemble(inputs, *placing, None, to, None, None), of_scale, of_bias
        )

    @staticmethod
    def save(ctx: Any, inputs: list[Tensor], *rest: Any) -> None:
        *ctx.placing, _, _, scale, bias = rest
        *ctx.inputs, ctx.scale, ctx.bias = map(affine.TensorInfo.of, (*inputs, scale, bias))
        ctx.save_for_backward(scale, *(inputs if ctx.wanted[-2] else ()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        scale, *inputs = ctx.saved_tensors
        for_inputs = _input_gradients(affine.scaled(grad, scale, ctx.inputs), ctx.placing, ctx.inputs, ctx.wanted[0])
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


def _input_gradients(
    grad: Tensor, placing: Sequence[Any], inputs: Sequence[affine.TensorInfo], wanted: Sequence[bool]
) -> list[Tensor | None]:
    count = len(inputs)
    if placing[0] == "stacked" and all(wanted):
        # The list is the first dim of a view, so one adjoint of that view serves all of its tensors.
        _, text, lengths, repeats = from_form(*placing[1:])
        values: list[int] = []
        view = "repeat" if repeats else "rearrange", to_form((text, lengths), values), values
        grads = adjoint(grad, *view, (count, *inputs[0].shape), grad.dtype).unbind()
        return [affine.as_dtype(each, like.dtype) for each, like in zip(grads, inputs)]
    return [
        affine.as_dtype(parts(grad, *placing, position, count, like.shape, True), like.dtype) if is_wanted else None
        for position, (like, is_wanted) in enumerate(zip(inputs, wanted))
    ]


class _Parts(OpDefinition):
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
        move = placement_adjoint if is_back else place_alone
        return move(tensor, placement, from_form(form, values), position, count, tuple(shape))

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


join, assemble, parts = define("join", _Join), define("assemble", _Assemble), define("parts", _Parts)
