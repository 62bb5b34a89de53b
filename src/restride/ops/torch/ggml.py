"""The custom ops for GGUF's block types, which have no array of scales, and the calls to them that Dynamo traces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.dtypes import from_torch
from restride.ops.torch.calls import _dtype, _store
from restride.ops.torch.quantization import _refuse_gradient
from restride.runtime.ggml import check_dequantize, check_quantize, dequantize_now, quantize_now, require_cpu


@torch.library.custom_op("restride::quantize_ggml", mutates_args=())
def quantize(input: Tensor, format: str, block: Sequence[int] | None) -> Tensor:
    data: Tensor = quantize_now(input, format, block, None)
    return data


@quantize.register_fake
def _fake_quantize(input: Tensor, format: str, block: Sequence[int] | None) -> Tensor:
    require_cpu("cpu" if input.is_meta else str(input.device), "input", format)
    return input.new_empty(check_quantize(input.shape, from_torch(input.dtype), format, block), dtype=torch.uint8)


@torch.library.custom_op("restride::dequantize_ggml", mutates_args=())
def dequantize(data: Tensor, format: str, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    values: Tensor = dequantize_now(data, format, block, dtype, None)
    return values


@dequantize.register_fake
def _fake_dequantize(data: Tensor, format: str, block: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    require_cpu("cpu" if data.is_meta else str(data.device), "data", format)
    shape = check_dequantize(data.shape, from_torch(data.dtype), format, block, from_torch(dtype))
    return data.new_empty(shape, dtype=dtype)


def record_quantize(input: Any, format: str, block: Any, out: Any) -> Any:
    _refuse_gradient(input, "input")
    return _store(quantize(input, format, block), out)


def record_dequantize(data: Any, format: str, block: Any, dtype: Any, out: Any) -> Any:
    return _store(dequantize(data, format, block, _dtype(dtype)), out)
