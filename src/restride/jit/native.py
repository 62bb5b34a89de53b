"""What native functions are written with. They are Python to read and to type-check, but only ever run compiled.

A native function works on 64-bit integers and on pointers to the structs of `structs.py`, and annotates its parameters
so. It has assignments, `if`, `while`, `for` over a `range` with a constant step, `min`, `max`, `abs`, and calls of
native functions, externs and macros. Unlike in Python, arithmetic wraps around, `//` and `%` truncate, `and` and `or`
give 0 or 1, and a null pointer is false. Any name that is not local is a constant, read when the function is compiled.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from restride.jit.code import BIT, I64, Code, Type, Value
from restride.jit.structs import Array, Item

Function = TypeVar("Function", bound=Callable[..., Any])


class _AnyPointer(Any):  # type: ignore[misc]
    """To the type checker, a pointer to any struct."""


NULL = cast(_AnyPointer, 0)


class LinkedAddress(int):
    """An address that is filled in when code is loaded, so that the code itself can be cached on disk."""

    name: str


# Every symbol, for the linker.
symbols: dict[str, int] = {}
_kept_alive: list[object] = []


def symbol(name: str, address: int) -> LinkedAddress:
    found = LinkedAddress(address)
    found.name = f"restride.{name}"
    symbols[found.name] = address
    return found


def python_object(name: str, value: object) -> LinkedAddress:
    # Python finds an attribute at once only by the interned string.
    _kept_alive.append(kept := sys.intern(value) if isinstance(value, str) else value)
    return symbol(name, id(kept))


def extern(function: Function) -> Function:
    """Declare a function of the process, such as `malloc`. If it returns a C int, annotate that as `Int32`."""
    function.is_extern = True  # type: ignore[attr-defined]
    return function


class Macro(NamedTuple):
    generate: Callable[..., Value | None]


def macro(generate: Callable[..., Value | None]) -> Callable[..., int]:
    """Let native functions call a generator, which is given the `Code` and then each argument as a 64-bit value."""
    return cast(Callable[..., int], Macro(generate))


def local(kind: type[Item]) -> Item:
    """A struct on the stack, not initialised."""
    raise NotImplementedError


def local_words(count: int) -> Array[int]:
    """An array on the stack, not initialised. `count` is a constant."""
    raise NotImplementedError


def address(pointer: object) -> int:
    """A pointer or a function as a number. `typing.cast` goes the other way."""
    raise NotImplementedError


def place_of(field: object) -> int:
    """The address of a struct's field."""
    raise NotImplementedError


def pointer(word: Value) -> Value:
    return word.cast("inttoptr", "ptr")


@macro
def call(code: Code, function: Value, *arguments: Value) -> Value:
    """Call through a pointer."""
    return code.call(pointer(function), I64, *arguments)


@macro
def divide_up(code: Code, numerator: Value, denominator: Value) -> Value:
    return (numerator + denominator - 1) // denominator


@macro
def round_up(code: Code, number: Value, power_of_two: Value) -> Value:
    return (number + power_of_two - 1) & -power_of_two


@macro
def floor_power_of_two(code: Code, number: Value) -> Value:
    return code.word(-(1 << 63)) >> number.intrinsic("ctlz", code.constant(BIT, 0))


@macro
def bit_length(code: Code, number: Value) -> Value:
    return code.word(64) - number.intrinsic("ctlz", code.constant(BIT, 0))


@macro
def lowest_bit(code: Code, number: Value) -> Value:
    """The largest power of two that divides `number`, or 0 for 0."""
    return number & -number


def _overflow_test(operation: str) -> Callable[..., int]:
    def generate(code: Code, left: Value, right: Value) -> Value:
        pair = code.call(f"llvm.{operation}.with.overflow.i64", Type("{i64, i1}"), left, right)
        return code.emit(BIT, f"extractvalue {pair}, 1")

    return macro(generate)


sum_overflows, difference_overflows, product_overflows = map(_overflow_test, ("sadd", "ssub", "smul"))

atomic_load = macro(lambda code, word: pointer(word).atomic_load())
atomic_store = macro(lambda code, word, value: pointer(word).atomic_store(value))
atomic_add = macro(lambda code, word, value: pointer(word).atomic_update("add", value))
atomic_swap = macro(lambda code, word, value: pointer(word).atomic_update("xchg", value))
compare_and_swap = macro(lambda code, word, old, new: pointer(word).compare_and_swap(old, new))
