"""The numbers among a call's arguments: `scale=` and `bias=`, and the constant that fills an array."""

import math
import numbers
from collections.abc import Sequence
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from restride import arrays
from restride.arrays.operand import Operand
from restride.arrays.torch import TORCH
from restride.layout.expression import Size
from restride.plan.conversion import FLOAT8S, FLOATS, Conversion, native
from restride.plan.plan import Affine

# A scale and a bias: NumPy arrays, or `OnDevice`.
Coefficients = tuple[Any, Any]


class OnDevice(NamedTuple):
    """A scale or a bias that stays on the input's GPU."""

    operand: Operand

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operand.description.shape


def read_coefficients(scale: Any, bias: Any, device: str = "cpu") -> Coefficients | None:
    """The scale and the bias as NumPy arrays. One that is on `device`, if that is a CUDA device, stays there."""
    if scale is None and bias is None:
        return None

    def read(given: Any, name: str) -> np.ndarray | OnDevice:
        if device.startswith("cuda") and not isinstance(given, int | float | list | tuple):
            operand = arrays.operand(given, name)
            if operand.description.device == device:
                _require_real(operand.description.dtype, name)
                return OnDevice(operand)
        return read_coefficient(given, name)

    # Adding -0.0 changes nothing, where 0.0 would drop the sign of a zero.
    return read(1.0 if scale is None else scale, "scale"), read(-0.0 if bias is None else bias, "bias")


def shapes_of(coefficients: Coefficients) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return coefficients[0].shape, coefficients[1].shape


def without_repeats(given: Any) -> Any:
    """A scale or a bias, with one index kept of each dim whose stride is 0. Check its shape before this."""
    shape, strides = given.operand.description[:2] if isinstance(given, OnDevice) else (given.shape, given.strides)
    if not isinstance(strides, tuple) or not any(extent > 1 and not step for extent, step in zip(shape, strides)):
        return given
    kept = tuple([extent if step else min(extent, 1) for extent, step in zip(shape, strides)])
    if isinstance(given, OnDevice):
        return OnDevice(given.operand._replace(description=given.operand.description._replace(shape=kept)))
    return given[tuple(map(slice, kept))]


def fit_coefficients(coefficients: Coefficients | None, result: Sequence[Size]) -> Coefficients | None:
    """Check that the scale and the bias broadcast against the shape `result`, and give them without repeats."""
    if coefficients is None:
        return None
    find_affine(*shapes_of(coefficients), result)
    return without_repeats(coefficients[0]), without_repeats(coefficients[1])


def find_affine(scale_shape: tuple[int, ...], bias_shape: tuple[int, ...], result: Sequence[Size]) -> Affine:
    extents = [1] * len(result)
    for name, shape in (("scale", scale_shape), ("bias", bias_shape)):
        first = len(result) - len(shape)
        varying = {dim: extent for dim, extent in enumerate(shape, start=first) if extent != 1}
        if first < 0 or any(extent != result[dim] for dim, extent in varying.items()):
            raise ValueError(
                f"{name} of shape {shape} does not broadcast against the result's shape {tuple(result)}: "
                "expected, for example, (C, 1, 1) for a CHW result"
            )
        extents = [varying.get(dim, extent) for dim, extent in enumerate(extents)]
    return Affine(tuple([0 if extent == 1 else math.prod(extents[dim + 1 :]) for dim, extent in enumerate(extents)]))


def table_shape(coefficients: Coefficients) -> tuple[int, ...]:
    """The shape that the scale and the bias broadcast to."""
    extents = zip_longest(*(given.shape[::-1] for given in coefficients), fillvalue=1)
    return tuple([second if first == 1 else first for first, second in extents][::-1])


def coefficient_table(coefficients: Coefficients, working: np.dtype) -> np.ndarray:
    """A row of scale and bias for each index of the dims along which either varies, in C order."""
    columns = np.empty((math.prod(shape := table_shape(coefficients)), 2), working)
    for column, given in zip(columns.T, coefficients):
        column.reshape(shape)[...] = given
    return columns


def require_in_range(coefficients: Coefficients | None, source: np.dtype, result: np.dtype) -> None:
    """Refuse a finite scale or bias on the host that the arithmetic would read as infinity."""
    for given, name in zip(coefficients or (), ("scale", "bias")):
        working = Conversion(source, result).working_dtype
        if isinstance(given, np.ndarray) and given.itemsize > working.itemsize:
            try:
                with np.errstate(over="raise", invalid="ignore", under="ignore"):
                    without_repeats(given).astype(working)
            except FloatingPointError:
                raise ValueError(
                    f"{name} is too large for {working}, in which {source} is scaled to {result}: expected magnitudes "
                    f"up to {np.finfo(working).max:.1e}, or a float64 result"
                ) from None


def read_coefficient(given: Any, name: str) -> np.ndarray:
    if isinstance(given, int | float | list | tuple):
        # Copy a list first, because NumPy reads it twice and another thread may change it in between.
        values = np.asarray((*given,) if isinstance(given, list) else given)
    else:
        operand = arrays.operand(given.cpu() if TORCH.accepts(given) and given.is_cuda else given, name)
        if operand.description.device != "cpu":
            raise TypeError(
                f"{name} is on {operand.description.device}: expected numbers, or an array on the CPU or, except "
                "for `compile`, on the input's CUDA device"
            )
        if not isinstance(operand.description.strides, tuple):
            raise TypeError(f"{name} has a nested layout: expected one stride for each dim, as `contiguous` gives")
        values = operand.to_numpy()
    # NumPy keeps an integer of over 64 bits as an object.
    if values.dtype == object and all(isinstance(number, Real) for number in values.flat):
        try:
            values = values.astype(np.float64)
        except OverflowError:
            raise ValueError(f"{name} is too large for float64: expected magnitudes up to 1.8e+308") from None
    _require_real(values.dtype, name)
    return np.asarray(values)


def _require_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biu" and native(dtype) not in FLOATS + FLOAT8S:
        raise TypeError(f"{name} has dtype {dtype}: expected real numbers")


def fill_bytes(value: Any, dtype: np.dtype, name: str = "value") -> bytes:
    """One element of the result. As in torch, a float is truncated for an integer dtype, and must fit."""
    if getattr(value, "ndim", None) == 0 and dtype.kind not in "mM":
        value = value.item()
    if value is None or (type(value) is int and value == 0):
        return bytes(dtype.itemsize)
    is_real = dtype.kind in "iuf" or native(dtype) in FLOATS + FLOAT8S
    if (is_real or dtype.kind in "bc") and not isinstance(value, numbers.Real if is_real else numbers.Number):
        raise TypeError(f"{name}={value!r} is not a number that {dtype} can hold")
    try:
        with np.errstate(over="raise", invalid="raise"):
            given = int(value) if dtype.kind in "iu" else float(value) if is_real and dtype.itemsize <= 8 else value
            element = np.array(given, dtype)
        fits = not is_real or dtype.kind in "iu" or _is_in_range(given, element)
    except (OverflowError, FloatingPointError, ValueError, TypeError):
        fits = False
    if not fits or (dtype.kind in "SU" and np.array(value, dtype.kind).itemsize > dtype.itemsize):
        raise ValueError(f"{name}={value!r} does not fit the result's dtype, {dtype}")
    if element.ndim:
        raise ValueError(f"{name} has shape {element.shape}: expected a scalar")
    return element.tobytes()


def _is_in_range(number: Any, element: np.ndarray) -> bool:
    """The small floats overflow without a word: to infinity, or where they have none, to NaN."""
    return bool(np.isfinite(element) if np.isfinite(number) else np.isnan(element) == np.isnan(number))
