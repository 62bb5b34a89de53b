# mypy: disable-error-code="empty-body"
"""What the native collectives need of the system and of Python, and how they are loaded."""

from collections.abc import Callable
from typing import Any

from restride.caches import cached
from restride.collectives.host import barrier
from restride.jit import builtin, compiler, native
from restride.jit import externs as c
from restride.jit.code import I32, POINTER
from restride.jit.externs import Object
from restride.jit.lowering import lower, name_of
from restride.jit.native import NULL, extern, local_words, macro, pointer
from restride.jit.structs import Int32
from restride.jit.target import host_target


# fmt: off
@extern
def process_vm_readv(pid: int, here: int, here_count: int, there: int, there_count: int, flags: int) -> int: ...
@extern
def fcntl(descriptor: int, command: int, argument: int) -> Int32: ...
@extern
def PyDict_GetItem(items: Object, key: Object) -> Object: ...
@extern
def PyGILState_Ensure() -> Int32: ...
@extern
def PyGILState_Release(held: int) -> None: ...
# fmt: on


errno = macro(lambda code: code.call("__errno_location", POINTER).load(I32))
fence = macro(lambda code: code.statement("fence seq_cst"))
prefetch_to_write = macro(lambda code, line: pointer(line).prefetch(write=True))
pause = macro(lambda code: barrier.pause(code, host_target()))
sleep = macro(lambda code, bell: barrier.sleep(pointer(bell), host_target()))
wake_sleepers = macro(lambda code, bell: barrier.wake_sleepers(pointer(bell), host_target()))


@cached
def load(function: Callable[..., Object]) -> Callable[..., Any]:
    """A native function as a builtin, optimised because a whole small collective takes about a microsecond."""
    name = name_of(function)
    entry = compiler.load_generated(name, lambda: lower(function), host_target(), name, dict(native.symbols))
    return builtin.as_builtin(entry, function.__name__)


def copy(destination: int, source: int, nbytes: int) -> None:
    if nbytes > 0 and destination != source:
        c.memcpy(destination, source, nbytes)


def call_python(function: Object, first: int, second: int, third: int, fourth: int) -> bool:
    """Called without the GIL. Gives False if the function raised."""
    held, given, result = PyGILState_Ensure(), local_words(4), 0
    given[0], given[1], given[2], given[3] = first, second, third, fourth
    for position in range(4):
        given[position] = c.PyLong_FromSsize_t(given[position])
    if given[0] and given[1] and given[2] and given[3]:
        result = c.PyObject_Vectorcall(function, given, 4, NULL)
    for position in range(4):
        c.Py_DecRef(given[position])
    c.Py_DecRef(result)
    PyGILState_Release(held)
    return result != 0
