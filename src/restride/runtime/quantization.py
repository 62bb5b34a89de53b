"""Checking and running `quantize` and `dequantize`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import Operand, require_distinct_elements
from restride.backends.protocol import QuantizingBackend
from restride.caches import cached
from restride.locks import import_late
from restride.plan.conversion import FLOAT8S, FLOATS, native
from restride.plan.formats import E8M0, FLOAT32, FORMATS, Format
from restride.plan.quantization import Quantization, Shape, block_extents, data_shape, scale_shape, values_shape
from restride.runtime.dispatch import finish
from restride.runtime.execute import are_apart, copy_between, plain_task, snapshot
from restride.runtime.host_device import run_anywhere
from restride.runtime.request import check_device, check_reach

_BYTE = np.dtype(np.uint8)
# torch's type for two E2M1 values, as `from_torch` describes it.
_TORCH_FLOAT4 = np.dtype([("float4_e2m1fn_x2", "V1")])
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
    _check_dtype(data[1], "data", _data_dtypes(format))
    _check_dtype(native(scale[1]), "scale", _scale_dtypes(format) if format.scale_dtype == E8M0 else (FLOAT32, *FLOATS))
    _check_scale_shape(scale[0], "scale", shape, extents)
    return extents, shape


def quantize_now(input: Any, name: str, block: Shape | None, out: Sequence[Any] | None) -> tuple[Any, Any]:
    format, values = FORMATS[name], arrays.operand(input)
    shape, _, dtype, device = values.description
    backend = _backend_for(device)
    extents, *shapes = check_quantize(shape, dtype, format, block)
    if out is None:
        data, scale = map(values.adapter.allocate, [values] * 2, shapes, (format.data_dtype, format.scale_dtype))
    else:
        data, scale = (arrays.operand(array, f"out[{at}]", write=True) for at, array in enumerate(out))
        _check_out(data, "out[0]", shapes[0], _data_dtypes(format), device)
        _check_scale_shape(scale.description.shape, "out[1]", shape, extents)
        _check_out(scale, "out[1]", scale.description.shape, _scale_dtypes(format), device)
        if not are_apart(data, scale):
            raise ValueError("out[0] and out[1] share memory: expected a separate place for the data and the scale")
    if 0 not in shape:
        _run(backend, format, extents, [values], [data, scale])
    if out is None:
        return values.adapter.publish(data, values), values.adapter.publish(scale, values)
    return finish(data, out[0]), finish(scale, out[1])


def dequantize_now(data: Any, scale: Any, name: str, block: Shape | None, dtype: Any, out: Any) -> Any:
    format, dtype = FORMATS[name], to_dtype(dtype)
    codes, scales = arrays.operand(data, "data"), arrays.operand(scale, "scale")
    device = codes.description.device
    backend = _backend_for(device)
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
        _run(backend, format, extents, [codes, scales], [values])
    return codes.adapter.publish(values, codes) if out is None else finish(values, out)


def _run(
    backend: QuantizingBackend, format: Format, block: Shape, inputs: list[Operand], outputs: list[Operand]
) -> None:
    """Nested storage, an output on another device, and an input that an output overlaps, go through temporaries."""
    read = [
        side if _is_strided(side) and all(are_apart(side, output) for output in outputs) else snapshot(side)
        for side in inputs
    ]
    written = [
        side
        if _is_strided(side) and side.description.device == read[0].description.device
        else read[0].adapter.allocate(read[0], *_shape_and_dtype(side))
        for side in outputs
    ]
    encodes = len(inputs) == 1
    values, data, scale = operands = [*read, *written] if encodes else [*written, *read]
    shape, _, dtype, device = values.description
    # A single scale may have any rank.
    scale_strides = scale.description.strides if len(scale.description.shape) == len(shape) else (0,) * len(shape)
    strides: Any = values.description.strides, data.description.strides, scale_strides
    temporaries = []

    def allocate(nbytes: int) -> Any:
        temporaries.append(read[0].adapter.allocate(read[0], (nbytes,), _BYTE))
        return temporaries[-1].handle

    job = Quantization(format, encodes, dtype, shape, block, strides)
    backend.run(job, [side.handle for side in operands], device, allocate)
    for result, output in zip(written, outputs):
        if result is not output:
            run_anywhere([plain_task(result, output)])


@cached
def _backend_for(device: str) -> QuantizingBackend:
    kind = device.partition(":")[0]
    if kind not in _DEVICE_KINDS:
        raise TypeError(f"an array on {device} cannot be quantised or dequantised: expected one on the CPU or CUDA")
    return cast(QuantizingBackend, import_late(f"restride.backends.{kind}.quantization.launch"))


def _shape_and_dtype(operand: Operand) -> tuple[Shape, np.dtype]:
    return operand.description.shape, operand.description.dtype


def _is_strided(operand: Operand) -> bool:
    return isinstance(operand.description.strides, tuple)


def _data_dtypes(format: Format) -> tuple[np.dtype, ...]:
    return (format.data_dtype, _TORCH_FLOAT4) if format.per_byte == 2 else (format.data_dtype,)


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
