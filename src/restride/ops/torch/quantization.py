"""The custom ops that quantise and dequantise, and the calls to them that Dynamo traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch, to_torch
from restride.formats import FORMATS
from restride.ops.torch.calls import _dtype, _store
from restride.ops.torch.registration import refuse_meta, refusing_meta
from restride.ops.torch.tracing import needs_gradient
from restride.runtime.quantization import check_dequantize, check_quantize, dequantize_now, quantize_now


@torch.library.custom_op("restride::quantize", mutates_args=())
def quantize(input: Tensor, format: str, block: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    data, scale = quantize_now(input, format, None if block is None else tuple(block), None)
    return data, scale


def _fake_quantize(input: Tensor, format: str, block: Any) -> tuple[Tensor, Tensor]:
    row = FORMATS[format]
    _, data, scale = check_quantize(input.shape, from_torch(input.dtype), row, block)
    return input.new_empty(data, dtype=to_torch(row.data_dtype)), input.new_empty(
        scale, dtype=to_torch(row.scale_dtype)
    )


@torch.library.custom_op("restride::quantize_into", mutates_args=("data", "scale"))
def quantize_into(input: Tensor, format: str, block: Sequence[int] | None, data: Tensor, scale: Tensor) -> None:
    """`quantize` with `out=`. It is an op of its own because Inductor cannot copy an E8M0 scale, even into bytes."""
    quantize_now(input, format, None if block is None else tuple(block), (data, scale))


def _fake_quantize_into(input: Tensor, format: str, block: Any, data: Tensor, scale: Tensor) -> None:
    # Here the results come first: a meta input would leave real ones unwritten.
    refuse_meta({"data": data, "scale": scale, "input": input})


@torch.library.custom_op("restride::dequantize", mutates_args=())
def dequantize(data: Tensor, scale: Tensor, format: str, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    result: Tensor = dequantize_now(data, scale, format, None if block is None else tuple(block), dtype, None)
    return result


def _fake_dequantize(data: Tensor, scale: Tensor, format: str, block: Any, dtype: torch.dtype) -> Tensor:
    given = ((tensor.shape, from_torch(tensor.dtype)) for tensor in (data, scale))
    _, shape = check_dequantize(next(given), next(given), FORMATS[format], block, from_torch(dtype))
    return data.new_empty(shape, dtype=dtype)


for _custom_op, _op, _fake in (
    (quantize, torch.ops.restride.quantize.default, _fake_quantize),
    (quantize_into, torch.ops.restride.quantize_into.default, _fake_quantize_into),
    (dequantize, torch.ops.restride.dequantize.default, _fake_dequantize),
):
    _custom_op.register_fake(refusing_meta(_fake, _op))


def record_quantize(input: Any, format: str, block: Any, out: Any) -> Any:
    _refuse_gradient(input, "input")
    if out is None:
        return quantize(input, format, block)
    for array in out:
        if not isinstance(array, Tensor):
            raise TypeError(f"out has a {type(array).__name__}: expected torch tensors in a call that a tracer records")
        _refuse_gradient(array, "out")
    quantize_into(input, format, block, out[0], out[1])
    return out[0], out[1]


def record_dequantize(data: Any, scale: Any, format: str, block: Any, dtype: Any, out: Any) -> Any:
    if not isinstance(scale, Tensor):
        raise TypeError(f"scale is a {type(scale).__name__}: expected a torch tensor in a call that a tracer records")
    _refuse_gradient(data, "data")
    _refuse_gradient(scale, "scale")
    return _store(dequantize(data, scale, format, block, _dtype(dtype)), out)


def _refuse_gradient(tensor: Tensor, name: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, and quantising records none: use torch.no_grad() or .detach()")
    if needs_gradient((tensor,)):
        raise ValueError(f"{name} has a forward-mode tangent, which quantising would lose: pass its primal")
