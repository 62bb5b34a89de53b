"""The custom ops `restride::copy` and `restride::adjoint`.

Every single-input operation is `copy` with the name of its change of view. A view is linear, so `adjoint` is the
gradient of them all, and `copy` is the gradient of `adjoint`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch
from restride.ops.registry import CHANGES, Operation
from restride.ops.torch import affine
from restride.ops.torch.adjoint import view_adjoint
from restride.ops.torch.registration import (
    OpDefinition,
    batch_first,
    define,
    eager_function,
    from_form,
    is_eager,
    to_form,
)
from restride.ops.torch.shapes import changed_shape
from restride.plan.conversion import find_conversion
from restride.plan.view import View
from restride.runtime.coefficients import find_affine
from restride.runtime.dispatch import copy_now
from restride.runtime.request import Change


def for_each(view: View, change: str, arguments: tuple[Any, ...]) -> View:
    """The change of view called `change`, made to each item along the first dim."""
    item = CHANGES[change](view.with_axes(view.axes[1:]), *arguments)
    groups = None if item.groups is None else (1, *item.groups)
    return View((view.axes[0], *item.axes), item.origin, item.guards, groups)


Operation(for_each)


def _for_a_batch(change: str, form: str, values: Sequence[int]) -> tuple[str, str, Sequence[int]]:
    return for_each.__name__, f"({change!r},{form})", values


def check_result(source: torch.dtype, dtype: torch.dtype, shape: Sequence[Any], scale: Any, bias: Any) -> None:
    """Raise, in a call on fake tensors, the errors about casts, scales and biases that a real call would."""
    is_affine = scale is not None or bias is not None
    find_conversion(from_torch(source), from_torch(dtype), is_affine)
    if is_affine:
        find_affine(tuple(getattr(scale, "shape", ())), tuple(getattr(bias, "shape", ())), shape)


def convert(input: Tensor, dtype: torch.dtype | None, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return copy(input, "unchanged", "()", [], dtype, scale, bias)


class _CopyOp(OpDefinition):
    @staticmethod
    def run(
        input: Tensor,
        change: str,
        form: str,
        values: Sequence[int],
        dtype: torch.dtype | None,
        scale: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        return copy_now(input, CHANGES[change], from_form(form, values), None, dtype, scale, bias)

    @staticmethod
    def fake(input: Tensor, change: str, form: str, values: Any, dtype: Any, scale: Any, bias: Any) -> Tensor:
        shape = changed_shape(CHANGES[change], from_form(form, values), input.shape)
        check_result(input.dtype, dtype or input.dtype, shape, scale, bias)
        return input.new_empty(shape, dtype=dtype or input.dtype)

    @staticmethod
    def batch(size: int, dims: Any, input: Tensor, change: str, form: str, values: Any, *rest: Any) -> Tensor:
        input, (dtype, *given) = batch_first(input, dims[0], size), rest
        rank = len(changed_shape(CHANGES[change], from_form(form, values), input.shape[1:]))
        coefficients = [affine.batched_coefficient(*pair, rank) for pair in zip(given, dims[-2:])]
        return copy(input, *_for_a_batch(change, form, values), dtype, *coefficients)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, input: Tensor, *rest: Any) -> Tensor:
        *view, _, scale, _ = rest
        of_input = None if tangents[0] is None else copy(tangents[0], *view, result.dtype, scale, None)
        return affine.total_tangent(
            result, [input], of_input, lambda to: copy(input, *view, to, None, None), *tangents[-2:]
        )

    @staticmethod
    def save(ctx: Any, input: Tensor, *rest: Any) -> None:
        *ctx.view, _, scale, bias = rest
        ctx.input, *ctx.coefficients = map(affine.TensorInfo.of, (input, scale, bias))
        # Only a gradient for the scale needs the input, which may otherwise be freed or overwritten.
        ctx.save_for_backward(input if ctx.wanted[-2] else None, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        input, scale = ctx.saved_tensors
        for_input = (
            adjoint_like(affine.scaled(grad, scale, [ctx.input]), ctx.view, ctx.input) if ctx.wanted[0] else None
        )
        for_coefficients = affine.coefficient_gradients(
            grad, lambda to: copy(input, *ctx.view, to, None, None), ctx.wanted, [ctx.input], *ctx.coefficients
        )
        return for_input, None, None, None, None, *for_coefficients


def adjoint_like(grad: Tensor, view: Sequence[Any], input: affine.TensorInfo) -> Tensor:
    grad = grad.real if grad.is_complex() and not input.dtype.is_complex else grad
    # torch cannot add in float8, so autograd is left to make that cast.
    return adjoint(grad, *view, input.shape, input.dtype if input.dtype.itemsize > 1 else grad.dtype)


def _copy(ctx: Any, input: Tensor, change: Change, arguments: Any, dtype: Any, scale: Any, bias: Any) -> Tensor:
    ctx.copied = change.__name__, arguments, tuple(input.shape), input.dtype, scale
    ctx.set_materialize_grads(False)
    return copy_now(input, change, arguments, None, dtype, scale, bias)


def _copy_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    name, arguments, shape, dtype, scale = ctx.copied
    if grad is not None:
        if scale is not None:
            working = affine.working_dtype(grad.dtype, [affine.TensorInfo(shape, dtype, grad.device)])
            grad = affine.as_dtype(grad, working) * float(scale)
        if grad.dtype == dtype and dtype.itemsize > 1 and not grad.requires_grad and is_eager(grad):
            grad = view_adjoint(grad, name, arguments, shape, dtype)
        else:
            values: list[int] = []
            view = name, to_form(arguments, values), values
            grad = adjoint_like(grad, view, affine.TensorInfo(shape, dtype, grad.device))
    return grad, None, None, None, None, None


# The commonest call with a gradient: any scale or bias is a number. Its arguments need not be put in the op's form.
copy_eagerly = eager_function("copy", _copy, _copy_backward)


class _AdjointOp(OpDefinition):
    @staticmethod
    def run(
        grad: Tensor, change: str, form: str, values: Sequence[int], shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Add each element of `grad` to the place, in zeros of `shape`, that `copy` would read it from."""
        return view_adjoint(grad, change, from_form(form, values), tuple(shape), dtype)

    @staticmethod
    def fake(grad: Tensor, change: str, form: str, values: Any, shape: Any, dtype: torch.dtype) -> Tensor:
        return grad.new_empty(shape, dtype=dtype)

    @staticmethod
    def batch(size: int, dims: Any, grad: Tensor, change: str, form: str, values: Any, shape: Any, to: Any) -> Tensor:
        return adjoint(batch_first(grad, dims[0], size), *_for_a_batch(change, form, values), (size, *shape), to)

    @staticmethod
    def tangent(result: Tensor, tangents: Any, grad: Tensor, *rest: Any) -> Tensor:
        return adjoint(tangents[0], *rest)

    @staticmethod
    def save(ctx: Any, grad: Tensor, *rest: Any) -> None:
        ctx.view, ctx.dtype = rest[:3], grad.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Any]:
        return copy(grad, *ctx.view, ctx.dtype, None, None), None, None, None, None, None


copy, adjoint = define("copy", _CopyOp), define("adjoint", _AdjointOp)
