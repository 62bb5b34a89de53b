"""Checking the arguments of a group's calls. Nothing here tells the other ranks."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits
from restride.arrays.operand import Operand, require_distinct_elements
from restride.caches import cached
from restride.collectives.reduction import FLOATS
from restride.collectives.signature import NORM_FORMATS, NormOptions, choice
from restride.formats import FORMATS
from restride.ops.arguments import integer, integers
from restride.ops.quantization import given_global_scale, listed_outputs
from restride.plan.conversion import native
from restride.runtime.dispatch import ArrayT
from restride.runtime.quantization import Kind, check_quantize, checked_outputs, given_scale

_LARGEST_EPS = float(np.finfo(np.float32).max)


def rank_in(value: int, name: str, world_size: int) -> int:
    rank = integer(value, name)
    if not 0 <= rank < world_size:
        raise ValueError(f"{name}={rank} is out of range: expected 0 to {world_size - 1} for world_size={world_size}")
    return rank


def number(value: Any, name: str, expected: str) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name}={value!r} is not a number: expected {expected}")
    return float(value)


def native_dtype(array: Operand) -> np.dtype:
    return native(array.description.dtype)


def is_on_gpu(array: Operand) -> bool:
    return array.description.device.startswith("cuda")


def operand(array: object, name: str, write: bool = False, allows_cuda: bool = False) -> Operand:
    described = arrays.operand(array, name, write)
    if described.description.device != "cpu" and not (allows_cuda and is_on_gpu(described)):
        raise TypeError(
            f"{name} is on device {described.description.device}: expected an array on the CPU "
            "(only all_reduce and all_reduce_rms_norm also take CUDA arrays)"
        )
    require_plain_bits(described.description.dtype, name)
    if write:
        require_distinct_elements(described.description, name)
        if is_on_gpu(described) and getattr(array, "is_neg", bool)():
            raise ValueError(
                f"{name} is a CUDA tensor with a lazy negative bit: expected a plain one, from resolve_neg()"
            )
    return described


def result_for(source: Operand, shape: tuple[int, ...], out: object) -> Operand:
    dtype = source.description.dtype
    if out is None:
        return source.adapter.allocate(source, shape, dtype)
    destination = operand(out, "out", write=True, allows_cuda=is_on_gpu(source))
    if destination.description.shape != shape:
        raise ValueError(f"out has shape {destination.description.shape}: expected the result's, {shape}")
    if destination.description.dtype != dtype:
        raise TypeError(f"out has dtype {destination.description.dtype}: expected that of x, {dtype}")
    return destination


def publish(destination: Operand, source: Operand, out: ArrayT | None) -> ArrayT:
    """Hand over a filled result of `result_for`."""
    if out is None:
        return cast(ArrayT, source.adapter.publish(destination, source))
    destination.adapter.written(destination)
    return out


def shares(shape: tuple[int, ...], name: str, sizes: Iterable[int] | None, sizes_name: str, ranks: int) -> list[int]:
    """Each rank's part of dim 0 of the array `name`: as `sizes` say, or else equal."""
    if sizes is None:
        if not shape or shape[0] % ranks:
            raise ValueError(
                f"{name} has shape {shape}, which the ranks cannot share equally: "
                f"expected dim 0 to be a multiple of world_size={ranks}"
            )
        return [shape[0] // ranks] * ranks
    given = list(integers(sizes, sizes_name))
    if len(given) != ranks or min(given) < 0 or not shape or sum(given) != shape[0]:
        raise ValueError(
            f"{sizes_name}={given} cannot split {name}, which has shape {shape}: "
            f"expected {ranks} sizes, none negative, that add up to dim 0"
        )
    return given


def split(array: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return [array[stop - size : stop] for size, stop in zip(sizes, itertools.accumulate(sizes))]


@cached
def norm_format(name: str) -> str:
    """From a name as it may be typed, or that of a torch dtype."""
    return choice(name.removeprefix("torch."), "quantize", NORM_FORMATS)


@cached
def scale_array(global_scale: float, format: str) -> np.ndarray:
    """A number that is given as `global_scale`, as the builtin takes it."""
    return np.array(given_global_scale(global_scale, format), np.float32)


class NormArguments(NamedTuple):
    """The arguments of `all_reduce_rms_norm`."""

    x: Operand
    residual: Operand
    weight: Operand
    bias: Operand | None
    # On the host if it was a number.
    global_scale: Operand | None
    # The result, or its data and each plane; and the shape and dtype that the kernels write for each.
    outs: list[Operand]
    kinds: list[Kind]
    options: NormOptions

    @staticmethod
    def check(
        x: object, residual: object, weight: object, eps: object, out: Any, bias: object, quantize: object, scale: Any
    ) -> "NormArguments":
        source = operand(x, "x", allows_cuda=True)
        shape, dtype, device = source.description.shape, native_dtype(source), source.description.device
        if dtype.name not in FLOATS[:3]:
            raise TypeError(f"x has dtype {dtype}, which cannot be normalised: expected {', '.join(FLOATS[:3])}")
        if not shape:
            raise ValueError("x has no dims: expected a last dim to normalise")
        epsilon = number(eps, "eps", "a small float such as 1e-6")
        if not 0 <= epsilon <= _LARGEST_EPS:
            raise ValueError(f"eps={eps!r} is out of range: expected a finite float32 that is not negative")
        named = {"residual": operand(residual, "residual", True, True)}
        named["weight"] = operand(weight, "weight", allows_cuda=True)
        if bias is not None:
            named["bias"] = operand(bias, "bias", allows_cuda=True)
        format = None if quantize is None else norm_format(str(quantize))
        if scale is not None:
            scale = given_scale(given_global_scale(scale, format or "a result without quantize="), device)
        outs, kinds = _quantized_results(source, format, out) if format else ([result_for(source, shape, out)], [])
        for name, array in [*named.items(), *(("out", each) for each in outs)]:
            if array.description.device != device:
                raise TypeError(f"{name} is on {array.description.device}: expected {device}, like x")
        for name, array in named.items():
            if array.description.shape != (expected := shape if name == "residual" else shape[-1:]):
                raise ValueError(f"{name} has shape {array.description.shape}: expected {expected}, as x has {shape}")
            if native_dtype(array) != dtype:
                raise TypeError(f"{name} has dtype {array.description.dtype}: expected that of x, {dtype}")
        pairs = [("residual", named["residual"], *other) for other in [("x", source), *named.items()]]
        pairs += [("out", each, *other) for each in outs if out is not None for other in named.items()]
        for name, array, other_name, other in pairs:
            if name != other_name and source.adapter.may_overlap(array, other):
                raise ValueError(
                    f"{name} overlaps {other_name}: expected separate arrays, except that out may overlap x"
                )
        options = NormOptions(epsilon, bias is not None, format, scale is not None)
        return NormArguments(
            source,
            named["residual"],
            named["weight"],
            named.get("bias"),
            scale,
            outs,
            kinds or [(shape, dtype)],
            options,
        )


def _quantized_results(x: Operand, name: str, out: Any) -> tuple[list[Operand], list[Kind]]:
    shape, dtype, format = x.description.shape, native_dtype(x), FORMATS[name]
    if format.block and shape[-1] % format.block:
        raise ValueError(f"x has shape {shape}: for {name}, expected a multiple of {format.block} along the last dim")
    block, kinds = check_quantize(shape, dtype, format, None if format.block else (-1,))
    if out is None:
        return [x.adapter.allocate(x, *kind) for kind in kinds], kinds
    given = listed_outputs(out, name)
    return checked_outputs(given, format.for_dtype(dtype), kinds[0][0], shape, block, x.description.device), kinds
