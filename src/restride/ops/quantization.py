"""Quantising and dequantising in blocks."""

import numbers
from collections.abc import Sequence
from typing import Any, SupportsIndex, cast

from restride.formats import FORMATS, PAIRS, format_name
from restride.formats.ggml import GGML_NAMES
from restride.ops.arguments import integers
from restride.ops.ggml import dequantize_ggml, quantize_ggml
from restride.ops.torch.tracing import is_traced
from restride.runtime.dispatch import ArrayT
from restride.runtime.quantization import dequantize_now, quantize_now

# float32's normal numbers.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-126, (2 - 2.0**-23) * 2.0**127


def quantize(
    input: ArrayT,
    format: str,
    *,
    block: Sequence[SupportsIndex] | None = None,
    out: tuple[ArrayT, Any] | None = None,
    global_scale: ArrayT | float | None = None,
) -> tuple[ArrayT, Any]:
    """The data and the scale of `input` as "float8_e4m3fn", "int8", "int4", "mxfp8", "mxfp4" or "nvfp4".

    `block` has extents for the last dims, in which -1 is a whole dim. None is the format's own, or the whole array.
    The scale of "int4_asymmetric" is the pair (scale, zero_point), and that of "nvfp4" is (scale, global_scale).
    Tensors that have to share a `global_scale` are given it. GGUF's types, such as "q4_k", have None for a scale.
    """
    name, extents = format_name(format, GGML_NAMES), None if block is None else integers(block, "block")
    given = None if global_scale is None else given_global_scale(global_scale, name)
    if name in GGML_NAMES:
        return quantize_ggml(input, name, extents, out)
    outputs = None if out is None else listed_outputs(out, name)
    if is_traced(input):
        from restride.ops.torch import quantization

        data, *planes = quantization.record_quantize(input, name, extents, outputs, given)
    else:
        data, *planes = quantize_now(input, FORMATS[name], extents, outputs, given)
    return data, tuple(planes) if name in PAIRS else planes[0]


def dequantize(
    data: ArrayT,
    scale: Any,
    format: str,
    *,
    block: Sequence[SupportsIndex] | None = None,
    dtype: Any = "bfloat16",
    out: ArrayT | None = None,
) -> ArrayT:
    """The values for the `data` and `scale` that `quantize` gave, computed in float32 and rounded to `dtype`."""
    name, extents = format_name(format, GGML_NAMES), None if block is None else integers(block, "block")
    if name in GGML_NAMES:
        return cast(ArrayT, dequantize_ggml(data, scale, name, extents, dtype, out))
    planes = _planes(scale, "scale", name)
    if is_traced(data):
        from restride.ops.torch import quantization

        return cast(ArrayT, quantization.record_dequantize(data, planes, name, extents, dtype, out))
    return cast(ArrayT, dequantize_now(data, planes, FORMATS[name], extents, dtype, out))


def listed_outputs(out: Any, format: str) -> list[Any]:
    """The data and then each plane, from the `out` of `quantize`."""
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__} that is not a pair: expected (data, scale)")
    return [out[0], *_planes(out[1], "out[1]", format)]


def _planes(scale: Any, argument: str, format: str) -> list[Any]:
    is_pair = isinstance(scale, tuple | list) and len(scale) == 2
    if format in PAIRS and not is_pair:
        raise TypeError(f"{argument} is not a pair: for {format}, expected (scale, {PAIRS[format]})")
    if format == "int4" and is_pair:
        raise TypeError(f'{argument} is a pair: expected one array, or the format "int4_asymmetric" for zero points')
    return list(scale) if format in PAIRS else [scale]


def given_global_scale(given: Any, format: str) -> Any:
    """An array, or a float."""
    if PAIRS.get(format) != "global_scale":
        raise ValueError(f"{format} has no global_scale: expected None, or the format nvfp4")
    if not isinstance(given, numbers.Real):
        return given
    if not _LEAST_SCALE <= float(given) <= _LARGEST_SCALE:
        raise ValueError(f"global_scale={given}: expected a positive float32, such as 448 * 6 / amax")
    return float(given)
