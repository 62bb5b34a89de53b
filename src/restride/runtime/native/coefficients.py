"""Reading `scale=` and `bias=` into the table that the kernels look them up in."""

import math
from functools import partial
from typing import Any, cast

import numpy as np

from restride.backends.cpu.batch import Batch
from restride.jit import externs as c
from restride.jit.arena import reserve
from restride.jit.code import Code, Type, Value, Variable
from restride.jit.externs import Object
from restride.jit.native import local, macro, place_of, pointer, python_object
from restride.jit.structs import Array, Struct
from restride.runtime.coefficients import coefficient_table, read_coefficient, read_coefficients, without_repeats
from restride.runtime.native.arrays import DType, Strided, call_with, read, type_of
from restride.runtime.native.call_state import CallState


class _Factor(Struct):
    """A scale or a bias: floats or doubles, `stride` bytes apart along a dim in which it varies."""

    data: int
    is_double: int
    stride: int
    scalar: int


def _as_doubles(given: Any, name: str) -> np.ndarray:
    values = read_coefficient(given, name)
    distinct = without_repeats(values)
    if distinct.size > _FEW_ROWS:
        # NumPy makes a large table, from the array as it was given. Only the shape and the strides are read then.
        return values
    doubles = distinct.astype(_DOUBLE_DTYPE)
    return doubles if distinct is values else np.broadcast_to(doubles, values.shape)


def _large_table(working: np.dtype, scale: Any, bias: Any) -> np.ndarray | None:
    try:
        with np.errstate(over="raise", under="ignore"):
            scales, biases = map(without_repeats, cast(Any, read_coefficients(scale, bias)))
            return coefficient_table((scales, biases), working)
    except FloatingPointError:
        return None


# Up to this many rows, calling NumPy would take longer than the unoptimised native loop.
_FEW_ROWS = 512
_DOUBLE_DTYPE = np.dtype(np.float64)
_FLOAT32, _FLOAT64 = python_object("float32", np.dtype(np.float32)), python_object("float64", _DOUBLE_DTYPE)
_AS_DOUBLES = python_object("as_doubles", _as_doubles)
_FLOAT_TABLE = python_object("float_table", partial(_large_table, np.dtype(np.float32)))
_DOUBLE_TABLE = python_object("double_table", partial(_large_table, _DOUBLE_DTYPE))
_SCALE, _BIAS = (python_object(name, name) for name in ("scale", "bias"))
# Adding -0.0 changes nothing, where 0.0 would drop the sign of a zero.
_ONE, _MINUS_ZERO = python_object("one", 1.0), python_object("minus_zero", -0.0)
_DOUBLE, _FLOAT = Type("double"), Type("float")
_FLOAT_KIND = ord("f")


@macro
def _store_as_double(code: Code, place: Value, number: Value) -> None:
    pointer(place).store(code.call("PyFloat_AsDouble", _DOUBLE, number))


@macro
def _move_number(code: Code, place: Value, to_double: Value, start: Value, from_double: Value) -> Value:
    """Gives 1 if a finite number became infinite, and otherwise 0."""
    overflows = Variable(code.word(0))
    for wide in code.cases(from_double.differs(0)):
        number = pointer(start).load(_DOUBLE) if wide else pointer(start).load(_FLOAT).cast("fpext", "double")
        for stays_wide in code.cases(to_double.differs(0)):
            pointer(place).store(stored := number if stays_wide else number.cast("fptrunc", "float"))
            was_finite, is_infinite = number.intrinsic("fabs") < math.inf, stored.intrinsic("fabs").equals(math.inf)
            overflows.set((was_finite & is_infinite).resize(64))
    return overflows.get()


def works_in_double(source: Object, result: Object) -> bool:
    """Whether `Conversion.working_dtype` is float64 for these two dtypes."""
    return _needs_double(cast(DType, source)) or _needs_double(cast(DType, result))


def _needs_double(dtype: DType) -> bool:
    # The first of a dtype's characters is its kind.
    return dtype.itemsize == 8 or (dtype.itemsize == 4 and dtype.characters & 255 != _FLOAT_KIND)


def read_factors(state: CallState, is_double: bool, rank: int, shape: Array[int], row_steps: Array[int]) -> int:
    """The table for a result of `shape`, and in `row_steps` how many rows a step along each dim moves in it.

    The table is 0 if `scale` or `bias` is declined.
    """
    scale, bias = state.given.scale, state.given.bias
    for dim in range(rank):
        row_steps[dim] = 0
    scales, biases = local(_Factor), local(_Factor)
    if not (
        _read_factor(state, scales, _ONE if scale == c.NONE else scale, _SCALE, rank, shape, row_steps)
        and _read_factor(state, biases, _MINUS_ZERO if bias == c.NONE else bias, _BIAS, rank, shape, row_steps)
    ):
        return 0
    rows, varying_dims = 1, 0
    for dim in range(rank - 1, -1, -1):
        if row_steps[dim]:
            row_steps[dim] = rows
            rows, varying_dims = rows * shape[dim], varying_dims + 1
    if varying_dims <= 1 and rows <= _FEW_ROWS:
        return _make_table(state, scales, biases, rows, is_double)
    if state.gpu and varying_dims > 1:  # Python may rather spread the table out on the device
        return 0
    table = call_with(state, _DOUBLE_TABLE if is_double else _FLOAT_TABLE, scale, bias)
    array = read(state, table, False) if table else cast(Strided, 0)
    # The table has another length if a list was changed since its shape was read.
    return array.data if array and array.shape[0] == rows else 0


def _read_factor(
    state: CallState, factor: _Factor, item: Object, name: Object, rank: int, shape: Array[int], varies: Array[int]
) -> bool:
    """Fill in `factor` from `item`, and set `varies` for each dim of the result along which the factor varies."""
    factor.is_double, factor.stride = True, 0
    if type_of(item) == c.FLOAT or type_of(item) == c.INT:
        factor.data = place_of(factor.scalar)
        _store_as_double(factor.data, item)
        is_too_large = c.PyErr_Occurred() != 0
        c.PyErr_Clear()
        return not is_too_large
    array = read(state, item, False)
    if state.gpu and not array and type_of(item) != c.LIST and type_of(item) != c.TUPLE:  # it may be on the device
        return False
    if not array or (array.dtype != _FLOAT32 and array.dtype != _FLOAT64):
        doubles = 0 if c.PyErr_Occurred() else call_with(state, _AS_DOUBLES, item, name)
        array = read(state, doubles, False) if doubles else cast(Strided, 0)
    if not array or array.rank > rank:
        return False
    factor.data, factor.is_double = array.data, array.dtype != _FLOAT32
    for dim in range(array.rank):
        if array.shape[dim] != 1:
            if array.shape[dim] != shape[rank - array.rank + dim]:
                return False
            if array.strides[dim] or not array.shape[dim]:
                varies[rank - array.rank + dim], factor.stride = True, array.strides[dim]
    return True


def _make_table(batch: Batch, scales: _Factor, biases: _Factor, rows: int, is_double: bool) -> int:
    size = 8 if is_double else 4
    table = reserve(batch, 2 * rows * size)
    for row in range(rows if table else 0):
        place = table + 2 * row * size
        overflows = _move_number(place, is_double, scales.data + row * scales.stride, scales.is_double)
        if overflows | _move_number(place + size, is_double, biases.data + row * biases.stride, biases.is_double):
            return 0
    return table
