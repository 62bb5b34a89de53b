"""Checking and running `quantize` and `dequantize`."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import Operand, require_distinct_elements
from restride.backends.protocol import QuantizingBackend
from restride.caches import cached
from restride.formats import E8M0, FLOAT32, FORMATS, Format
from restride.formats.quantization import (
    FIRST_PLANE,
    Quantization,
    Shape,
    block_extents,
    data_shape,
    plane_operands,
    scale_shape,
    values_shape,
)
from restride.locks import import_late
from restride.plan.conversion import FLOAT8S, FLOATS, native
from restride.runtime.dispatch import finish
from restride.runtime.execute import are_apart, copy_between, plain_task, snapshot
from restride.runtime.host_device import run_anywhere
from restride.runtime.request import check_device, check_reach

_BYTE = np.dtype(np.uint8)
_DEVICE_KINDS = ("cpu", "cuda")


def check_quantize(shape: Shape, dtype: np.dtype, format: Format, block: Shape | None) -> tuple[Shape, Shape, Shape]:
    """The block's extents, and the shapes of the data and of the scale."""
    if native(dtype) not in (*FLOATS, *FLOAT8S):
        raise TypeError(f"input has dtype {dtype}: expected floats, such as bfloat16, float16 or float32")
    extents = block_extents(format, block, len(shape))
    return extents, data_shape(format, shape), scale_shape(shape, extents)


def check_dequantize(
    data: tuple[Shape, np.dtype], scale: tuple[Shape, np.dtype], format: Format, block: Shape | None, dtype: np.dtype
) -> tuple[Shape, Shape]:
    """From the shape and dtype of each argument, the block's extents and the result's shape."""
    if native(dtype) not in FLOATS:
        raise TypeError(f"dtype={dtype} cannot hold the result: expected bfloat16, float16, float32 or float64")
    extents, shape = block_extents(format, block, len(data[0])), values_shape(format, data[0])
    _check_dtype(data[1], "data", format.data_dtypes)
    _check_dtype(native(scale[1]), "scale", _scale_dtypes(format) if format.scale_dtype == E8M0 else (FLOAT32, *FLOATS))
    _check_scale_shape(scale[0], "scale", shape, extents)
    return extents, shape


def quantize_now(input: Any, name: str, block: Shape | None, out: Sequence[Any] | None) -> tuple[Any, Any]:
    format, values = FORMATS[name], arrays.operand(input)
    shape, _, dtype, device = values.description
    _require_backend(device)
    extents, *shapes = check_quantize(shape, dtype, format, block)
    if out is None:
        data, scale = map(values.adapter.allocate, [values] * 2, shapes, (format.data_dtype, format.scale_dtype))
    else:
        data, scale = (arrays.operand(array, f"out[{at}]", write=True) for at, array in enumerate(out))
        _check_out(data, "out[0]", shapes[0], format.data_dtypes, device)
        _check_scale_shape(scale.description.shape, "out[1]", shape, extents)
        _check_out(scale, "out[1]", scale.description.shape, _scale_dtypes(format), device)
        if not are_apart(data, scale):
            raise ValueError("out[0] and out[1] share memory: expected a separate place for the data and the scale")
    if 0 not in shape:
        run_format(format, extents, values, data, [scale], encodes=True)
    if out is None:
        return values.adapter.publish(data, values), values.adapter.publish(scale, values)
    return finish(data, out[0]), finish(scale, out[1])


def dequantize_now(data: Any, scale: Any, name: str, block: Shape | None, dtype: Any, out: Any) -> Any:
    format, dtype = FORMATS[name], to_dtype(dtype)
    codes, scales = arrays.operand(data, "data"), arrays.operand(scale, "scale")
    device = codes.description.device
    _require_backend(device)
    check_device(scales.description, "scale", device)
    extents, shape = check_dequantize(_shape_and_dtype(codes), _shape_and_dtype(scales), format, block, dtype)
    if out is None:
        values = codes.adapter.allocate(codes, shape, dtype)
    else:
        values = arrays.operand(out, "out", write=True)
        _check_out(values, "out", shape, (dtype,), device)
    if 0 not in shape:
        if format.scale_dtype == FLOAT32 and scales.description.dtype != FLOAT32:
            given, scales = scales, scales.adapter.allocate(scales, scales.description.shape, FLOAT32)
            copy_between(given, scales)
        run_format(format, extents, values, codes, [scales], encodes=False)
    return codes.adapter.publish(values, codes) if out is None else finish(values, out)


def run_format(
    format: Format, block: Shape, values: Operand, data: Operand, planes: Sequence[Operand], encodes: bool
) -> None:
    """Quantise or dequantise checked arrays that are not empty. `planes` are those that have arrays of their own.

    Nested storage, an output on another device, and an input that an output overlaps, go through temporaries.
    """
    given, first = [values, data, *planes], values if encodes else data
    are_outputs = [not encodes, encodes]
    are_outputs += [encodes and not format.planes[at].is_per_tensor for at in plane_operands(format)]
    outputs = [side for side, is_output in zip(given, are_outputs, strict=True) if is_output]
    device, temporaries = first.description.device, []

    def usable(side: Operand, is_output: bool) -> Operand:
        if not is_output:
            return side if _is_strided(side) and all(are_apart(side, output) for output in outputs) else snapshot(side)
        is_direct = _is_strided(side) and side.description.device == device
        return side if is_direct else first.adapter.allocate(first, *_shape_and_dtype(side))

    def allocate(nbytes: int) -> Any:
        temporaries.append(first.adapter.allocate(first, (nbytes,), _BYTE))
        return temporaries[-1].handle

    operands = list(map(usable, given, are_outputs))
    shape, _, dtype, _ = operands[0].description
    strides: list[Any] = [side.description.strides for side in operands]
    for at in range(FIRST_PLANE, len(operands)):
        # A plane with a single entry may have any rank, and serves every block.
        if math.prod(operands[at].description.shape) == 1:
            strides[at] = (0,) * len(shape)
    job = Quantization(format, encodes, dtype, shape, block, tuple(strides))
    _backend_for(device).run(job, [side.handle for side in operands], device, allocate)
    for result, output, is_output in zip(operands, given, are_outputs):
        if is_output and result is not output:
            run_anywhere([plain_task(result, output)])


def _require_backend(device: str) -> None:
    if device.partition(":")[0] not in _DEVICE_KINDS:
        raise TypeError(f"an array on {device} cannot be quantised or dequantised: expected one on the CPU or CUDA")


@cached
def _backend_for(device: str) -> QuantizingBackend:
    return cast(QuantizingBackend, import_late(f"restride.backends.{device.partition(':')[0]}.quantization"))


def _shape_and_dtype(operand: Operand) -> tuple[Shape, np.dtype]:
    return operand.description.shape, operand.description.dtype


def _is_strided(operand: Operand) -> bool:
    return isinstance(operand.description.strides, tuple)


def _scale_dtypes(format: Format) -> tuple[np.dtype, ...]:
    """Checkpoints keep E8M0 scales as plain bytes."""
    return (E8M0, _BYTE) if format.scale_dtype == E8M0 else (format.scale_dtype,)


def _check_dtype(dtype: np.dtype, name: str, expected: Sequence[np.dtype], hint: str = "") -> None:
    if dtype not in expected:
        names = dict.fromkeys(each.names[0] if each.names else str(each) for each in expected)
        raise TypeError(f"{name} has dtype {dtype}: expected {' or '.join(names)}{hint}")


def _check_scale_shape(given: Shape, name: str, shape: Shape, block: Shape) -> None:
    expected = scale_shape(shape, block)
    if tuple(given) != expected and not all(extent == 1 for extent in (*given, *expected)):
        raise ValueError(
            f"{name} has shape {tuple(given)}: expected {expected}, with an entry for each block of {block} in values "
            f"of shape {tuple(shape)}"
        )


def _check_out(out: Operand, name: str, shape: Shape, dtypes: Sequence[np.dtype], device: str) -> None:
    check_reach(out.description, name, device)
    _check_dtype(out.description.dtype, name, dtypes, " (pass dtype= to choose it)" if name == "out" else "")
    if out.description.shape != shape:
        raise ValueError(f"{name} has shape {out.description.shape} and is never resized: expected {shape}")
    require_distinct_elements(out.description, name)
