"""The custom ops that quantise and dequantise, and the calls to them that Dynamo traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch, to_torch
from restride.formats import FORMATS, PAIRS
from restride.ops.torch.calls import _dtype, _store
from restride.ops.torch.registration import refuse_meta, refusing_meta
from restride.ops.torch.tracing import needs_gradient
from restride.runtime.quantization import (
    check_dequantize,
    check_global_scale,
    check_quantize,
    dequantize_now,
    quantize_now,
)


def _extents(block: Sequence[int] | None) -> tuple[int, ...] | None:
    return None if block is None else tuple(block)


@torch.library.custom_op("restride::quantize", mutates_args=())
def quantize(input: Tensor, format: str, block: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    data, scale = quantize_now(input, FORMATS[format], _extents(block), None)
    return data, scale


@torch.library.custom_op("restride::quantize_paired", mutates_args=())
def quantize_paired(
    input: Tensor, format: str, block: Sequence[int] | None, global_scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`quantize` for a format whose scale is a pair."""
    data, scale, second = quantize_now(input, FORMATS[format], _extents(block), None, global_scale)
    return data, scale, second


def _fake_quantize(input: Tensor, format: str, block: Any, global_scale: Tensor | None = None) -> tuple[Tensor, ...]:
    _, kinds = check_quantize(input.shape, from_torch(input.dtype), FORMATS[format], block)
    if global_scale is not None:
        check_global_scale((global_scale.shape, from_torch(global_scale.dtype)))
    return tuple(input.new_empty(shape, dtype=to_torch(dtype)) for shape, dtype in kinds)


@torch.library.custom_op("restride::quantize_into", mutates_args=("data", "scale"))
def quantize_into(input: Tensor, format: str, block: Sequence[int] | None, data: Tensor, scale: Tensor) -> None:
    """`quantize` with `out=`. It is an op of its own because Inductor cannot copy an E8M0 scale, even into bytes."""
    quantize_now(input, FORMATS[format], _extents(block), (data, scale))


def _fake_quantize_into(input: Tensor, format: str, block: Any, data: Tensor, scale: Tensor) -> None:
    # Here the results come first: a meta input would leave real ones unwritten.
    refuse_meta({"data": data, "scale": scale, "input": input})


@torch.library.custom_op("restride::dequantize", mutates_args=())
def dequantize(data: Tensor, scale: Tensor, format: str, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    result: Tensor = dequantize_now(data, [scale], FORMATS[format], _extents(block), dtype, None)
    return result


def _fake_dequantize(data: Tensor, scale: Tensor, format: str, block: Any, dtype: torch.dtype) -> Tensor:
    return _fake_dequantize_paired(data, [scale], format, block, dtype)


@torch.library.custom_op("restride::dequantize_paired", mutates_args=())
def dequantize_paired(
    data: Tensor, scale: Sequence[Tensor], format: str, block: Sequence[int] | None, dtype: torch.dtype
) -> Tensor:
    result: Tensor = dequantize_now(data, scale, FORMATS[format], _extents(block), dtype, None)
    return result


def _fake_dequantize_paired(data: Tensor, scale: list[Tensor], format: str, block: Any, dtype: torch.dtype) -> Tensor:
    refuse_meta({"data": data} | {f"scale[{at}]": plane for at, plane in enumerate(scale)})
    codes, *planes = ((tensor.shape, from_torch(tensor.dtype)) for tensor in (data, *scale))
    _, shape = check_dequantize(codes, planes, FORMATS[format], block, from_torch(dtype))
    return data.new_empty(shape, dtype=dtype)


for _custom_op, _op, _fake in (
    (quantize, torch.ops.restride.quantize.default, _fake_quantize),
    (quantize_paired, torch.ops.restride.quantize_paired.default, _fake_quantize),
    (quantize_into, torch.ops.restride.quantize_into.default, _fake_quantize_into),
    (dequantize, torch.ops.restride.dequantize.default, _fake_dequantize),
    (dequantize_paired, torch.ops.restride.dequantize_paired.default, _fake_dequantize_paired),
):
    _custom_op.register_fake(refusing_meta(_fake, _op))


def record_quantize(input: Any, format: str, block: Any, out: Any, global_scale: Any) -> Any:
    """Gives the data and then each plane, which is also what `out` lists."""
    _refuse_gradient(input, "input")
    for array in out or ():
        _require_plain_tensor(array, "out")
    if format not in PAIRS:
        if out is None:
            return quantize(input, format, block)
        quantize_into(input, format, block, out[0], out[1])
        return out
    if isinstance(global_scale, float):
        global_scale = torch.full((1,), global_scale, dtype=torch.float32, device=input.device)
    elif global_scale is not None:
        _require_plain_tensor(global_scale, "global_scale")
    results = quantize_paired(input, format, block, global_scale)
    return results if out is None else [_store(_fitted(result, array), array) for result, array in zip(results, out)]


def _fitted(result: Tensor, out: Tensor) -> Tensor:
    """A single scale may have any rank, and a float8 one may be plain bytes."""
    is_bytes = result.dtype == torch.float8_e4m3fn and out.dtype == torch.uint8
    result = result.view(torch.uint8) if is_bytes else result
    return result.view(out.shape) if result.numel() == out.numel() == 1 else result


def record_dequantize(data: Any, planes: list[Any], format: str, block: Any, dtype: Any, out: Any) -> Any:
    _refuse_gradient(data, "data")
    for plane in planes:
        _require_plain_tensor(plane, "scale")
    if len(planes) == 1:
        return _store(dequantize(data, planes[0], format, block, _dtype(dtype)), out)
    return _store(dequantize_paired(data, planes, format, block, _dtype(dtype)), out)


def _require_plain_tensor(array: Any, name: str) -> None:
    if not isinstance(array, Tensor):
        raise TypeError(f"{name} has a {type(array).__name__}: expected torch tensors in a call that a tracer records")
    _refuse_gradient(array, name)


def _refuse_gradient(tensor: Tensor, name: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, and quantising records none: use torch.no_grad() or .detach()")
    if needs_gradient((tensor,)):
        raise ValueError(f"{name} has a forward-mode tangent, which quantising would lose: pass its primal")
