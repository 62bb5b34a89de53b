"""The two calls from Python into the generated collectives. Both return False if they did nothing."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from restride.collectives.algorithms import generate_collective
from restride.collectives.barrier import PASSED, RAISED, generate_barrier
from restride.collectives.tables import BROKEN, IDLE, RUNNING, STATE
from restride.jit.builtin import load_builtin, pointer_argument, return_bool
from restride.jit.code import BIT, I32, I64, POINTER, VOID, Code, Value, Variable
from restride.jit.record import WORD, Record
from restride.jit.target import Target

# NumPy's PyArrayObject_fields, from the object's type on. `ndim` and `flags` are C ints.
_ARRAY = Record("type", "data", "ndim", "shape", "strides", "base", "dtype", "flags")
_ARRAY_START = object.__basicsize__ - WORD
_C_CONTIGUOUS_AND_WRITEABLE = 0x0001 | 0x0400


class Entries(NamedTuple):
    # run(state, recipe, source, destination, count, may_postpone). Pointers are addresses or NumPy arrays.
    run: Callable[..., bool]
    # repeat_all_reduce(state, x, op, algorithm) takes any objects. It runs if `x` is a plain NumPy array and the
    # state has a recipe for the call.
    repeat_all_reduce: Callable[..., bool]


@functools.cache
def load_entries(target: Target) -> Entries:
    code = Code()
    generate_barrier(code, target)
    generate_collective(code)

    with code.function("run", POINTER, POINTER, POINTER, I64) as (_, arguments, _):
        state, recipe, source, destination = (pointer_argument(arguments, position) for position in range(4))
        count = code.call("PyLong_AsSsize_t", I64, _argument(arguments, 4))
        _run(state, recipe, source, destination, count, _argument(arguments, 5).equals(code.symbol("_Py_TrueStruct")))

    with code.function("repeat_all_reduce", POINTER, POINTER, POINTER, I64) as (_, arguments, _):
        state, array = pointer_argument(arguments, 0), _argument(arguments, 1)
        _decline_if(_field(array, "type").load(POINTER).differs(code.symbol("restride_ndarray")))
        _decline_if((~_field(array, "flags").load(I32) & _C_CONTIGUOUS_AND_WRITEABLE).differs(0))
        found = STATE.field(state, "recipes").load(POINTER)
        for key in (_field(array, "dtype").load(POINTER), _argument(arguments, 2), _argument(arguments, 3)):
            found = code.call("PyDict_GetItem", POINTER, found, key)
            _decline_if(found.equals(0))
        size = Variable(code.word(1))
        with code.loop(_field(array, "ndim").load(I32).resize(64)) as dim:
            size.set(size.get() * (_field(array, "shape").load(POINTER) + dim * WORD).load())
        data = _field(array, "data").load(POINTER)
        _run(state, _field(found, "data").load(POINTER), data, data, size.get(), code.constant(BIT, 0))

    return Entries(
        *(load_builtin(code, target, name, {"restride_ndarray": id(np.ndarray)}) for name in Entries._fields)
    )


def _run(state: Value, recipe: Value, source: Value, destination: Value, count: Value, may_postpone: Value) -> None:
    code, status, thread = state.code, STATE.field(state, "status"), STATE.field(state, "thread")
    _decline_if(status.load().differs(IDLE) | STATE.field(state, "closed").load().differs(0))
    status.store(code.word(RUNNING))
    thread.store(code.call("PyEval_SaveThread", POINTER))
    outcome = code.call("collective", I64, state, recipe, source, destination, count, may_postpone)
    code.call("PyEval_RestoreThread", VOID, thread.load(POINTER))
    with code.when(outcome.equals(RAISED)):
        status.store(code.word(BROKEN))
        code.finish(code.constant(POINTER, 0))
    status.store(code.word(IDLE))
    _decline_if(outcome.differs(PASSED))
    return_bool(code, True)


def _decline_if(condition: Value) -> None:
    with condition.code.when(condition):
        return_bool(condition.code, False)


def _argument(arguments: Value, position: int) -> Value:
    return (arguments + position * WORD).load(POINTER)


def _field(array: Value, name: str) -> Value:
    return _ARRAY.field(array + _ARRAY_START, name)
