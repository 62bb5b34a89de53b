"""Checking and running `quantize` and `dequantize`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import Description, Operand, require_distinct_elements
from restride.backends.protocol import QuantizingBackend
from restride.caches import cached
from restride.dtype_names import DTypes
from restride.formats.format import FLOAT32, Format, Plane
from restride.formats.quantization import (
    FIRST_PLANE,
    Quantization,
    Shape,
    block_extents,
    data_shape,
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

# The shape and dtype of an array.
Kind = tuple[Shape, np.dtype]
_SCALE_DTYPES = DTypes("float32", "float16", "bfloat16", "float64")


def check_quantize(shape: Shape, dtype: np.dtype, format: Format, block: Shape | None) -> tuple[Shape, list[Kind]]:
    """The block's extents, and what the data and each plane will be."""
    if native(dtype) not in FLOATS + FLOAT8S:
        raise TypeError(f"input has dtype {dtype}: expected floats, such as bfloat16, float16 or float32")
    extents, planes = block_extents(format, block, len(shape)), format.for_dtype(dtype).planes
    kinds = [((1,) if plane.is_per_tensor else scale_shape(shape, extents), plane.dtype) for plane in planes]
    return extents, [(data_shape(format, shape), format.data_dtype), *kinds]


def check_dequantize(
    data: Kind, planes: Sequence[Kind], format: Format, block: Shape | None, dtype: np.dtype
) -> tuple[Shape, Shape]:
    """The block's extents and the result's shape."""
    if native(dtype) not in FLOATS:
        raise TypeError(f"dtype={dtype} cannot hold the result: expected bfloat16, float16, float32 or float64")
    extents, shape = block_extents(format, block, len(data[0])), values_shape(format, data[0])
    check_dtype(data[1], "data", format.data_dtypes)
    for name, plane, (its_shape, its_dtype) in zip(_names("scale", format), format.planes, planes, strict=True):
        check_dtype(native(its_dtype), name, _SCALE_DTYPES if plane.dtype in FLOATS else _dtypes_of(plane))
        _check_plane_shape(its_shape, name, plane, shape, extents)
    return extents, shape


# For arrays. A tracer's symbolic sizes cannot be keys.
_checked_quantize, _checked_dequantize = cached(check_quantize), cached(check_dequantize)


def quantize_now(
    input: Any, format: Format, block: Shape | None, out: Sequence[Any] | None, global_scale: Any = None
) -> list[Any]:
    """Gives the data and then each plane, which is also what `out` lists."""
    values = arrays.operand(input)
    shape, _, dtype, device = values.description
    _require_backend(device)
    extents, kinds = _checked_quantize(shape, dtype, format, block)
    format, given = format.for_dtype(dtype), None if global_scale is None else given_scale(global_scale, device)
    if out is None:
        results = [values.adapter.allocate(values, *kind) for kind in kinds]
    else:
        results = checked_outputs(out, format, kinds[0][0], shape, extents, device)
    data, *planes = results
    if format.tensor_scale:
        # In a temporary, since `out` may overlap the input, which is still to be read.
        planes[-1] = _tensor_scale(format.tensor_scale, values, given)
    if 0 not in shape:
        run_format(format, extents, values, data, planes, encodes=True)
    if format.tensor_scale:
        run_anywhere([plain_task(_in_shape(planes[-1], results[-1].description.shape), results[-1])])
    if out is None:
        return [values.adapter.publish(result, values) for result in results]
    return list(map(finish, results, out))


def checked_outputs(
    out: Sequence[Any], format: Format, data: Shape, shape: Shape, block: Shape, device: str
) -> list[Operand]:
    names = ["out[0]", *_names("out[1]", format)]
    results = [arrays.operand(array, name, write=True) for array, name in zip(out, names, strict=True)]
    check_out(results[0].description, names[0], data, format.data_dtypes, device)
    for name, plane, result in zip(names[1:], format.planes, results[1:]):
        _check_plane_shape(result.description.shape, name, plane, shape, block)
        check_out(result.description, name, result.description.shape, _dtypes_of(plane), device)
    for (name, result), (other_name, other) in itertools.combinations(zip(names, results), 2):
        if not are_apart(result, other):
            raise ValueError(f"{name} and {other_name} share memory: expected a separate place for each result")
    return results


def check_global_scale(kind: Kind) -> None:
    check_dtype(native(kind[1]), "global_scale", _SCALE_DTYPES)
    _check_single(kind[0], "global_scale")


def given_scale(global_scale: Any, device: str) -> Operand:
    if isinstance(global_scale, float):
        return arrays.operand(np.array(global_scale, FLOAT32))
    given = arrays.operand(global_scale, "global_scale")
    check_device(given.description, "global_scale", device)
    check_global_scale(_shape_and_dtype(given))
    return given


def _tensor_scale(measuring: Format, values: Operand, given: Operand | None) -> Operand:
    """A new float32 beside the values: the one that is given, or else their own."""
    shape, _, dtype, device = values.description
    if given is None and 0 in shape:
        given = given_scale(1.0, device)
    scale = values.adapter.allocate(values, () if given is None else given.description.shape, FLOAT32)
    if given is not None:
        run_anywhere([plain_task(given, scale)])
        return scale
    # Data that is never touched needs no memory.
    run_format(measuring.for_dtype(dtype), (-1,) * len(shape), values, _in_shape(scale, shape), [scale], encodes=True)
    return scale


def _in_shape(single: Operand, shape: Shape) -> Operand:
    return single._replace(description=single.description._replace(shape=shape, strides=(0,) * len(shape)))


def dequantize_now(data: Any, planes: Sequence[Any], format: Format, block: Shape | None, dtype: Any, out: Any) -> Any:
    codes, dtype, names = arrays.operand(data, "data"), to_dtype(dtype), _names("scale", format)
    given, device = list(map(arrays.operand, planes, names)), codes.description.device
    _require_backend(device)
    for name, plane in zip(names, given):
        check_device(plane.description, name, device)
    kinds = tuple(map(_shape_and_dtype, given))
    extents, shape = _checked_dequantize(_shape_and_dtype(codes), kinds, format, block, dtype)
    if out is None:
        values = codes.adapter.allocate(codes, shape, dtype)
    else:
        values = arrays.operand(out, "out", write=True)
        check_out(values.description, "out", shape, (dtype,), device)
    if 0 not in shape:
        format = format.for_dtype(given[0].description.dtype)
        run_format(format, extents, values, codes, list(map(_as_declared, given, format.planes)), encodes=False)
    return codes.adapter.publish(values, codes) if out is None else finish(values, out)


def _as_declared(given: Operand, plane: Plane) -> Operand:
    if plane.dtype not in FLOATS or given.description.dtype == plane.dtype:
        return given
    converted = given.adapter.allocate(given, given.description.shape, plane.dtype)
    copy_between(given, converted)
    return converted


def run_format(
    format: Format, block: Shape, values: Operand, data: Operand, planes: Sequence[Operand], encodes: bool
) -> None:
    """Quantise or dequantise checked arrays that are not empty.

    Nested storage, an output on another device, and an input that an output overlaps, go through temporaries.
    """
    given, first = [values, data, *planes], values if encodes else data
    are_outputs = [not encodes, encodes and format.has_codes]
    are_outputs += [encodes and not plane.is_per_tensor for plane in format.planes]
    outputs = [side for side, is_output in zip(given, are_outputs, strict=True) if is_output]
    device, temporaries = first.description.device, []

    def usable(side: Operand, is_output: bool) -> Operand:
        if side is data and not format.has_codes:
            return side
        if not is_output:
            return side if is_strided(side) and all(are_apart(side, output) for output in outputs) else snapshot(side)
        is_direct = is_strided(side) and side.description.device == device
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


def is_strided(operand: Operand) -> bool:
    return isinstance(operand.description.strides, tuple)


def _names(argument: str, format: Format) -> list[str]:
    """What errors call each plane."""
    return [argument] if len(format.planes) == 1 else [f"{argument}[{at}]" for at in range(len(format.planes))]


@cached
def _dtypes_of(plane: Plane) -> tuple[np.dtype, ...]:
    """Checkpoints may keep float8 scales as plain bytes."""
    return (plane.dtype, _BYTE) if plane.dtype.name.startswith("float8") else (plane.dtype,)


def check_dtype(dtype: np.dtype, name: str, expected: Sequence[np.dtype], hint: str = "") -> None:
    if dtype not in expected:
        names = dict.fromkeys(each.names[0] if each.names else str(each) for each in expected)
        raise TypeError(f"{name} has dtype {dtype}: expected {' or '.join(names)}{hint}")


def _check_single(given: Shape, name: str) -> None:
    if any(extent != 1 for extent in given):
        raise ValueError(f"{name} has shape {tuple(given)}: expected one number for the whole tensor")


def _check_plane_shape(given: Shape, name: str, plane: Plane, shape: Shape, block: Shape) -> None:
    if plane.is_per_tensor:
        _check_single(given, name)
        return
    expected = scale_shape(shape, block)
    if tuple(given) != expected and not all(extent == 1 for extent in (*given, *expected)):
        raise ValueError(
            f"{name} has shape {tuple(given)}: expected {expected}, with an entry for each block of {block} in values "
            f"of shape {tuple(shape)}"
        )


def check_out(out: Description, name: str, shape: Shape, dtypes: Sequence[np.dtype], device: str) -> None:
    check_reach(out, name, device)
    check_dtype(out.dtype, name, dtypes, " (pass dtype= to choose it)" if name == "out" else "")
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape} and is never resized: expected {shape}")
    require_distinct_elements(out, name)
