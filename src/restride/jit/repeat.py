"""A builtin that recognises a call on NumPy arrays and runs it again.

Python would take longer to read two arrays' shapes and strides than NumPy takes to copy a small one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from restride.jit.builtin import WRITEABLE, argument, array_field, has_flags, has_type, load_builtin, return_object
from restride.jit.code import I32, I64, POINTER, VOID, Code, Value, Variable
from restride.jit.record import WORD
from restride.jit.target import Target

# Holds two arrays of the highest rank. A call with a longer key is never recognised.
_KEY_BYTES = 4096
# The low bits of an object's first word in a key. An address has none of them set.
_INTEGER, _TUPLE, _STRING, _ARRAY = range(1, 5)


def load_repeat(target: Target) -> Callable[..., Any]:
    """`repeat(table, input, out, *others)`, for an `input` that is exactly an ndarray.

    If `table` has `(launch, shape, dtype, ...)` under the call's key, it runs that and returns the result. Otherwise it
    returns the key, as bytes, or None for a call that must take the long way. Integers, strings, tuples and arrays are
    keyed by value, and anything else by address: an entry has to keep those objects and the arrays' dtypes alive.
    """
    code = Code()
    _generate_describe(code)
    with code.function("repeat", POINTER, POINTER, POINTER, I64) as (_, arguments, count):
        table, input, out = (argument(arguments, position) for position in range(3))
        none = code.symbol("_Py_NoneStruct")
        with code.when(out.differs(none)):
            _decline_if(~has_type(out, "restride_ndarray"))
            _decline_if(~has_flags(out, WRITEABLE))

        text, length = code.buffer(_KEY_BYTES), Variable(code.word(0))
        with code.loop(count, start=1) as position:
            length.set(code.call("describe", I64, argument(arguments, position), text, length.get()))
        _decline_if(length.get() > _KEY_BYTES)
        key = code.call("PyBytes_FromStringAndSize", POINTER, text, length.get())
        with code.when(key.equals(0)):
            code.finish(key)
        entry = code.call("PyDict_GetItem", POINTER, table, key)
        with code.when(entry.equals(0)):
            code.finish(key)
        # Another thread may empty the table during the copy.
        _retain(entry)
        _release(key)

        launch, shape, dtype = (code.call("PyTuple_GetItem", POINTER, entry, code.word(item)) for item in range(3))
        result = Variable(out)
        for allocates in code.cases(out.equals(none)):
            result.set(_call(code.symbol("restride_empty"), shape, dtype)) if allocates else _retain(out)
        with code.when(result.get().equals(0)):
            _release(entry)
            code.finish(result.get())
        # The launch ignores its table of coefficients, so any array will do.
        copied = _call(launch, input, result.get(), input)
        _release(entry)
        _release(copied)
        with code.when(copied.equals(code.symbol("_Py_TrueStruct"))):
            code.finish(result.get())
        _release(result.get())
        _decline_if(copied.differs(0))
        code.finish(copied)
    return load_builtin(code, target, "repeat", {"restride_empty": id(np.empty)})


def _generate_describe(code: Code) -> None:
    """`describe(object, key, length)` appends to a key and gives its new length, which is too large if that failed."""
    with code.function("describe", I64, POINTER, POINTER, I64, prefix="internal") as (item, key, length):

        def fail_if(condition: Value) -> None:
            with code.when(condition):
                code.finish(code.word(_KEY_BYTES + 1))

        def start(first_word: Value | int, more_bytes: Value | int = 0) -> Value:
            end = length + WORD + more_bytes
            fail_if(end > _KEY_BYTES)
            (key + length).store(code.word(first_word))
            return end

        body, returned = key + length + WORD, code.stack(I64)
        with code.when(has_type(item, "PyLong_Type")):
            end = start(_INTEGER, WORD)
            body.store(code.call("PyLong_AsLongLongAndOverflow", I64, item, returned))
            fail_if(returned.load(I32).differs(0))
            code.finish(end)
        with code.when(has_type(item, "PyTuple_Type")):
            count = code.call("PyTuple_Size", I64, item)
            position = Variable(start(count * WORD + _TUPLE))
            with code.loop(count) as index:
                part = code.call("PyTuple_GetItem", POINTER, item, index)
                position.set(code.call("describe", I64, part, key, position.get()))
            code.finish(position.get())
        with code.when(has_type(item, "restride_ndarray")):
            rank = array_field(item, "ndim").load(I32).resize(64)
            end = start(rank * WORD + _ARRAY, (rank * 2 + 1) * WORD)
            body.store(array_field(item, "dtype").load())
            with code.loop(rank) as dim:
                for word, name in enumerate(("shape", "strides"), start=1):
                    (body + (dim * 2 + word) * WORD).store((array_field(item, name).load(POINTER) + dim * WORD).load())
            code.finish(end)
        with code.when(has_type(item, "PyUnicode_Type")):
            characters = code.call("PyUnicode_AsUTF8AndSize", POINTER, item, returned)
            with code.when(characters.equals(0)):
                code.call("PyErr_Clear", VOID)
            fail_if(characters.equals(0))
            end = start(returned.load() * WORD + _STRING, returned.load())
            code.call("memcpy", POINTER, body, characters, returned.load())
            code.finish(end)
        code.finish(start(item.address()))


def _call(function: Value, *arguments: Value) -> Value:
    code = function.code
    vector = code.buffer(len(arguments) * WORD)
    for position, value in enumerate(arguments):
        (vector + position * WORD).store(value)
    return code.call(
        "PyObject_Vectorcall", POINTER, function, vector, code.word(len(arguments)), code.constant(POINTER, 0)
    )


def _decline_if(condition: Value) -> None:
    with condition.code.when(condition):
        return_object(condition.code.symbol("_Py_NoneStruct"))


def _retain(item: Value) -> None:
    item.code.call("Py_IncRef", VOID, item)


def _release(item: Value) -> None:
    item.code.call("Py_DecRef", VOID, item)
