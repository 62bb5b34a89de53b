"""Quantising and dequantising in blocks."""

from collections.abc import Sequence
from typing import Any, SupportsIndex, cast

from restride.formats import format_name
from restride.formats.ggml import GGML_NAMES
from restride.ops.arguments import integers
from restride.ops.ggml import dequantize_ggml, quantize_ggml
from restride.ops.torch.tracing import is_traced
from restride.runtime.dispatch import ArrayT
from restride.runtime.quantization import dequantize_now, quantize_now


def quantize(
    input: ArrayT,
    format: str,
    *,
    block: Sequence[SupportsIndex] | None = None,
    out: tuple[ArrayT, ArrayT] | None = None,
) -> tuple[ArrayT, ArrayT]:
    """The data and the scales of `input` as "float8_e4m3fn", "int8", "mxfp8" or "mxfp4", with a scale for each block.

    `block` has extents for the last dims, in which -1 is a whole dim. None is the whole array, or for the MX formats
    their 32 elements of the last dim.
    """
    name, extents = format_name(format, GGML_NAMES), None if block is None else integers(block, "block")
    if name in GGML_NAMES:
        return quantize_ggml(input, name, extents, out)
    if out is not None:
        if not isinstance(out, tuple | list) or len(pair := (*out,)) != 2:
            raise TypeError(f"out is a {type(out).__name__} that is not a pair: expected (data, scale)")
        out = pair
    if is_traced(input):
        from restride.ops.torch import quantization

        return cast(tuple[ArrayT, ArrayT], quantization.record_quantize(input, name, extents, out))
    return quantize_now(input, name, extents, out)


def dequantize(
    data: ArrayT,
    scale: ArrayT,
    format: str,
    *,
    block: Sequence[SupportsIndex] | None = None,
    dtype: Any = "bfloat16",
    out: ArrayT | None = None,
) -> ArrayT:
    """Each element of `data` times its block's scale, computed in float32 and rounded to `dtype`."""
    name, extents = format_name(format, GGML_NAMES), None if block is None else integers(block, "block")
    if name in GGML_NAMES:
        return cast(ArrayT, dequantize_ggml(data, scale, name, extents, dtype, out))
    if is_traced(data):
        from restride.ops.torch import quantization

        return cast(ArrayT, quantization.record_dequantize(data, scale, name, extents, dtype, out))
    return cast(ArrayT, dequantize_now(data, scale, name, extents, dtype, out))
