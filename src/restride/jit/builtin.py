"""Generated code as a Python builtin, which costs a tenth of a call through ctypes."""

import ctypes
import re
from collections.abc import Callable, Mapping
from typing import Any

from restride.jit import compiler
from restride.jit.code import POINTER, VOID, Code, Value
from restride.jit.record import WORD
from restride.jit.target import Target

_METH_FASTCALL = 0x80
# An object's header ends with its type, and NumPy's ABI puts an array's data pointer straight after it.
_TYPE_OFFSET, _DATA_OFFSET = object.__basicsize__ - WORD, object.__basicsize__

_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def allocate_forever(nbytes: int) -> int:
    """The address of zeroed memory that outlives the interpreter."""
    address: int | None = _calloc(1, nbytes)
    if address is None:
        raise MemoryError
    return address


def pointer_argument(arguments: Value, position: int) -> Value:
    """The pointer that an argument stands for. The caller must pass an `int` or a NumPy array: nothing checks."""
    code, argument = arguments.code, (arguments + position * WORD).load(POINTER)
    pointer = code.stack(POINTER)
    for is_int in code.cases((argument + _TYPE_OFFSET).load(POINTER).equals(code.symbol("PyLong_Type"))):
        pointer.store(
            code.call("PyLong_AsVoidPtr", POINTER, argument) if is_int else (argument + _DATA_OFFSET).load(POINTER)
        )
    return pointer.load(POINTER)


def return_bool(code: Code, truth: bool) -> None:
    result = code.symbol("_Py_TrueStruct" if truth else "_Py_FalseStruct")
    code.call("Py_IncRef", VOID, result)
    code.finish(result)


def load_builtin(code: Code, target: Target, name: str, imports: Mapping[str, int]) -> Callable[..., Any]:
    """Wrap `name(self, arguments, count)`, a `METH_FASTCALL` function that may use Python's C API."""
    ir = str(code)
    api = {
        symbol: ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, symbol))
        for symbol in re.findall(r"@(_?Py\w+)", ir)
    }
    address = compiler.load(ir, target, name, {**api, **imports})
    text = name.encode()
    definition = allocate_forever(4 * WORD + len(text) + 1)
    ctypes.memmove(definition + 4 * WORD, text, len(text))
    (ctypes.c_uint64 * 4).from_address(definition)[:] = [definition + 4 * WORD, address, _METH_FASTCALL, 0]
    function: Callable[..., Any] = _new_function(definition, None, None)
    return function
