"""The share of `scale` and `bias` in the rules of an op whose result is `moved * scale + bias`.

`moved` is the result without those two. It is given as a function of a dtype, since only some derivatives need it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch
from restride.plan.conversion import Conversion


class TensorInfo(NamedTuple):
    """What a gradient must match in its tensor, so that the tensor itself need not be kept for the backward pass."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor | None) -> Any:
        return None if tensor is None else TensorInfo(tensor.shape, tensor.dtype, tensor.device)

    def reduce(self, grad: Tensor) -> Tensor:
        return as_dtype(grad.sum_to_size(self.shape), self.dtype).to(self.device)


def as_dtype(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of a real tensor is the real part of a complex one."""
    if grad.dtype == dtype:
        return grad
    return (grad.real if grad.is_complex() and not dtype.is_complex else grad).to(dtype)


def working_dtype(result: torch.dtype, inputs: Sequence[TensorInfo | Tensor] = ()) -> torch.dtype:
    """Derivatives are computed in the type in which the op itself scales `inputs`."""
    if result.is_complex:
        return result
    sizes = {Conversion(from_torch(side.dtype), from_torch(result)).working_dtype.itemsize for side in inputs}
    return torch.float64 if result.itemsize == 8 or 8 in sizes else torch.float32


def scaled(grad: Tensor, scale: Tensor | None, inputs: Sequence[TensorInfo]) -> Tensor:
    """The gradient of `moved`."""
    if scale is None:
        return grad
    working = working_dtype(grad.dtype, inputs)
    return grad.to(working) * scale.to(grad.device, working)


def coefficient_gradients(
    grad: Tensor,
    moved: Callable[[torch.dtype], Tensor],
    wanted: Sequence[bool],
    inputs: Sequence[TensorInfo],
    scale: TensorInfo,
    bias: TensorInfo,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `scale` and `bias`, which are the last two arguments of an op and the last two of `wanted`."""
    if not (wanted[-2] or wanted[-1]):
        return None, None
    working = working_dtype(grad.dtype, inputs)
    return (
        scale.reduce(grad.to(working) * moved(working).conj()) if wanted[-2] else None,
        bias.reduce(grad.to(working)) if wanted[-1] else None,
    )


def total_tangent(
    result: Tensor,
    inputs: Sequence[Tensor],
    of_input: Tensor | None,
    moved: Callable[[torch.dtype], Tensor],
    of_scale: Any,
    of_bias: Any,
) -> Tensor:
    """The result's tangent. `of_input` is the input's tangent, already moved and scaled.

    `of_scale` and `of_bias` are the tangents of those arguments. Any of the three may be None.
    """
    if of_input is not None and of_scale is None and of_bias is None:
        return of_input
    working = working_dtype(result.dtype, inputs)
    total = torch.zeros(result.shape, dtype=working, device=result.device) if of_input is None else of_input.to(working)
    if of_scale is not None:
        total = total + moved(working) * of_scale.to(result.device, working)
    if of_bias is not None:
        total = total + of_bias.to(result.device, working)
    return total.to(result.dtype)


def batched_coefficient(given: Tensor | None, dim: int | None, rank: int) -> Tensor | None:
    """`given` as it broadcasts against a batch of results, each of which has `rank` dims."""
    if given is not None and given.ndim - (dim is not None) > rank:
        raise ValueError(
            f"scale or bias has {given.ndim - (dim is not None)} dims: expected at most the result's {rank}"
        )
    if given is None or dim is None:
        return given
    size, *shape = (given := given.movedim(dim, 0)).shape
    return given.reshape(size, *[1] * (rank - len(shape)), *shape)
