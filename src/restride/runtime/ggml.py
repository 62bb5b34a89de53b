"""Checking and running `quantize` and `dequantize` for GGUF's block types, which keep their scales in the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import Operand
from restride.backends.cpu import ggml
from restride.formats.ggml import ggml_format
from restride.formats.quantization import Shape
from restride.plan.conversion import FLOAT8S, FLOATS, native
from restride.runtime.dispatch import finish
from restride.runtime.execute import are_apart, plain_task, snapshot
from restride.runtime.host_device import run_anywhere
from restride.runtime.quantization import _check_dtype, _check_out, _is_strided

_BYTE = np.dtype(np.uint8)


def check_quantize(shape: Shape, dtype: np.dtype, name: str, block: Sequence[int] | None) -> Shape:
    """The shape of the data."""
    if native(dtype) not in FLOATS + FLOAT8S:
        raise TypeError(f"input has dtype {dtype}: expected floats, such as bfloat16, float16 or float32")
    format = ggml_format(name)
    _check_block(block, name, len(shape))
    if not shape or shape[-1] % format.block:
        raise ValueError(
            f"input has shape {tuple(shape)}, and {name} has blocks of {format.block} values along the last dim: "
            f"expected a multiple of {format.block} there"
        )
    return (*shape[:-1], shape[-1] // format.block * format.nbytes)


def check_dequantize(
    shape: Shape, data_dtype: np.dtype, name: str, block: Sequence[int] | None, dtype: np.dtype
) -> Shape:
    """The shape of the values."""
    if native(dtype) not in FLOATS:
        raise TypeError(f"dtype={dtype} cannot hold the result: expected bfloat16, float16, float32 or float64")
    format = ggml_format(name)
    _check_dtype(data_dtype, "data", (_BYTE,))
    _check_block(block, name, len(shape))
    if not shape or shape[-1] % format.nbytes:
        raise ValueError(
            f"data has shape {tuple(shape)}, and {name} has blocks of {format.nbytes} bytes along the last dim: "
            f"expected a multiple of {format.nbytes} there"
        )
    return (*shape[:-1], shape[-1] // format.nbytes * format.block)


def quantize_now(input: Any, name: str, block: Sequence[int] | None, out: Any) -> Any:
    values = arrays.operand(input)
    shape, _, dtype, device = values.description
    require_cpu(device, "input", name)
    return _run(name, True, values, check_quantize(shape, dtype, name, block), _BYTE, out, "out[0]")


def dequantize_now(data: Any, name: str, block: Sequence[int] | None, dtype: Any, out: Any) -> Any:
    blocks, dtype = arrays.operand(data, "data"), to_dtype(dtype)
    shape, _, data_dtype, device = blocks.description
    require_cpu(device, "data", name)
    return _run(name, False, blocks, check_dequantize(shape, data_dtype, name, block, dtype), dtype, out, "out")


def require_cpu(device: str, argument: str, name: str) -> None:
    if device != "cpu":
        raise TypeError(f"{argument} is on {device}, and {name} is only for the CPU: expected an array there")


def _check_block(block: Sequence[int] | None, name: str, rank: int) -> None:
    size = ggml_format(name).block
    if block is not None and (tuple(block) != (*[1] * (len(block) - 1), size) or len(block) > max(rank, 1)):
        raise ValueError(f"block={tuple(block)} is not that of {name}: expected None or ({size},)")


def _run(name: str, encodes: bool, input: Operand, shape: Shape, dtype: np.dtype, out: Any, out_name: str) -> Any:
    """Nested storage, an output on another device, and an input that the output overlaps, go through temporaries."""
    if out is None:
        output = input.adapter.allocate(input, shape, dtype)
    else:
        output = arrays.operand(out, out_name, write=True)
        _check_out(output, out_name, shape, (dtype,), "cpu")
    if 0 not in shape:
        source = input if _is_strided(input) and (out is None or are_apart(input, output)) else snapshot(input)
        is_direct = _is_strided(output) and output.description.device == "cpu"
        result = output if is_direct else input.adapter.allocate(input, shape, dtype)
        sides = (source, result) if encodes else (result, source)
        strides: Any = tuple(side.description.strides for side in sides)
        values = sides[0].description
        job = ggml.GgmlJob(ggml_format(name), encodes, values.dtype, values.shape, strides)
        ggml.run(job, [side.handle for side in sides])
        if not is_direct:
            run_anywhere([plain_task(result, output)])
    return input.adapter.publish(output, input) if out is None else finish(output, out)
