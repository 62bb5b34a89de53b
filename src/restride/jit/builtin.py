"""Generated code as a Python builtin, which costs a tenth of a call through ctypes."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from restride.caches import cached
from restride.jit import compiler, native
from restride.jit.lowering import Function, lower, lower_library, name_of
from restride.jit.structs import WORD
from restride.jit.target import host_target

_METH_FASTCALL = 0x80
# Optimising native functions would double the time of a first call, to save half a microsecond on later ones.
_NATIVE_SPEED = 0
# One of the flags of a NumPy array.
WRITEABLE = 0x0400

# The address of each builtin's `PyMethodDef`.
_definitions: dict[Callable[..., Any], int] = {}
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


def load_native_builtin(
    function: Function, shared: tuple[Function, ...], optimised: tuple[Function, ...] = ()
) -> Callable[..., Any]:
    """Wrap a native `function(self, arguments, count)`. Each of `shared` is compiled once for all builtins.

    So is each of `optimised`, but with LLVM's optimisation on: those functions have long loops, which repay it.
    """
    imports = {name_of(callee): _load_native(callee, (), ()) for callee in shared}
    imports |= {name_of(callee): load_native(callee) for callee in optimised}
    return as_builtin(_load_native(function, shared + optimised, tuple(imports.items())), function.__name__)


class Library(NamedTuple):
    """The addresses of native functions that were compiled together, for later ones to call."""

    addresses: dict[Function, int]

    @staticmethod
    def of(exported: tuple[Function, ...], shared: tuple[Function, ...], speed: int = _NATIVE_SPEED) -> "Library":
        """`shared` is as in `load_native_builtin`."""
        imports = {callee: _load_native(callee, (), ()) for callee in shared}
        symbols = native.symbols | {name_of(callee): address for callee, address in imports.items()}
        identity, table = " ".join(map(name_of, exported)), (ctypes.c_size_t * len(exported))()
        exports = compiler.load_generated(
            identity, lambda: lower_library(exported, shared), host_target(), "exports", symbols, speed=speed
        )
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(exports)(table)
        return Library(imports | dict(zip(exported, table)))

    def link(self, function: Function, optimised: tuple[Function, ...]) -> int:
        """The address of one more function. `optimised` is as in `load_native_builtin`."""
        imports = self.addresses | (Library.of(optimised, (), speed=2).addresses if optimised else {})
        return _load_native(function, tuple(imports), tuple([(name_of(it), at) for it, at in imports.items()]))

    def link_optimised(self, function: Function, shared: tuple[Function, ...]) -> int:
        """The address of an optimised function, which has its own copy of all that it calls, except `shared`."""
        return _load_native(function, shared, tuple([(name_of(it), self.addresses[it]) for it in shared]), 2)


def load_native(function: Function) -> int:
    """The address of a native function, compiled with LLVM's optimisation on."""
    return _load_native(function, (), (), 2)


@cached
def _load_native(
    function: Function, shared: tuple[Function, ...], imports: tuple[tuple[str, int], ...], speed: int = _NATIVE_SPEED
) -> int:
    name, symbols = name_of(function), {**native.symbols, **dict(imports)}
    return compiler.load_generated(name, lambda: lower(function, shared), host_target(), name, symbols, speed=speed)


def as_builtin(address: int, name: str) -> Callable[..., Any]:
    text = name.encode()
    definition = allocate_forever(4 * WORD + len(text) + 1)
    ctypes.memmove(definition + 4 * WORD, text, len(text))
    (ctypes.c_uint64 * 4).from_address(definition)[:] = [definition + 4 * WORD, address, _METH_FASTCALL, 0]
    function: Callable[..., Any] = _new_function(definition, None, None)
    _definitions[function] = definition
    return function


def redirect(builtin: Callable[..., Any], address: int) -> None:
    """Make a builtin from `as_builtin` run other code from its next call on, for everyone who holds it."""
    ctypes.c_uint64.from_address(_definitions[builtin] + WORD).value = address
