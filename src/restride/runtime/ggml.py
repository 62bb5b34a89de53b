"""Checking and running `quantize` and `dequantize` for GGUF's block types, which keep their scales in the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import Description, Operand
from restride.backends.cpu import ggml
from restride.caches import cached
from restride.formats.ggml import ggml_format
from restride.formats.quantization import Shape
from restride.plan.conversion import FLOAT8S, FLOATS, native
from restride.runtime.dispatch import finish
from restride.runtime.execute import are_apart, plain_task, snapshot
from restride.runtime.host_device import run_anywhere
from restride.runtime.quantization import check_dtype, check_out, is_strided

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
    check_dtype(data_dtype, "data", (_BYTE,))
    _check_block(block, name, len(shape))
    if not shape or shape[-1] % format.nbytes:
        raise ValueError(
            f"data has shape {tuple(shape)}, and {name} has blocks of {format.nbytes} bytes along the last dim: "
            f"expected a multiple of {format.nbytes} there"
        )
    return (*shape[:-1], shape[-1] // format.nbytes * format.block)


def quantize_now(input: Any, name: str, block: Sequence[int] | None, out: Any) -> Any:
    output = None if out is None else arrays.operand(out, "out[0]", write=True)
    return _run(name, True, block, arrays.operand(input), _BYTE, output, out)


def dequantize_now(data: Any, name: str, block: Sequence[int] | None, dtype: Any, out: Any) -> Any:
    output = None if out is None else arrays.operand(out, "out", write=True)
    return _run(name, False, block, arrays.operand(data, "data"), to_dtype(dtype), output, out)


def require_cpu(device: str, argument: str, name: str) -> None:
    if device != "cpu":
        raise TypeError(f"{argument} is on {device}, and {name} is only for the CPU: expected an array there")


def _check_block(block: Sequence[int] | None, name: str, rank: int) -> None:
    size = ggml_format(name).block
    if block is not None and (tuple(block) != (*[1] * (len(block) - 1), size) or len(block) > max(rank, 1)):
        raise ValueError(f"block={tuple(block)} is not that of {name}: expected None or ({size},)")


@cached
def _checked(
    name: str, encodes: bool, block: Shape | None, input: Description, dtype: np.dtype, out: Description | None
) -> Shape:
    """The result's shape. The checks take longer than a small array's kernel, so they are made once."""
    require_cpu(input.device, "input" if encodes else "data", name)
    given = input.shape, input.dtype, name, block
    shape = check_quantize(*given) if encodes else check_dequantize(*given, dtype)
    if out is not None:
        check_out(out, "out[0]" if encodes else "out", shape, (dtype,), "cpu")
    return shape


def _run(
    name: str,
    encodes: bool,
    block: Sequence[int] | None,
    input: Operand,
    dtype: np.dtype,
    output: Operand | None,
    out: Any,
) -> Any:
    """Nested storage, an output on another device, and an input that the output overlaps, go through temporaries."""
    extents = None if block is None else tuple(block)
    shape = _checked(name, encodes, extents, input.description, dtype, output and output.description)
    output = output or input.adapter.allocate(input, shape, dtype)
    if 0 not in shape:
        source = input if is_strided(input) and (out is None or are_apart(input, output)) else snapshot(input)
        is_direct = is_strided(output) and output.description.device == "cpu"
        result = output if is_direct else input.adapter.allocate(input, shape, dtype)
        values, data = (source, result) if encodes else (result, source)
        ggml.run(_job(name, encodes, values.description, data.description), (values.handle, data.handle))
        if not is_direct:
            run_anywhere([plain_task(result, output)])
    return input.adapter.publish(output, input) if out is None else finish(output, out)


@cached
def _job(name: str, encodes: bool, values: Description, data: Description) -> ggml.GgmlJob:
    strides: Any = values.strides, data.strides
    return ggml.GgmlJob(ggml_format(name), encodes, values.dtype, values.shape, strides)
