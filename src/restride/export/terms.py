"""The expressions of a program. They have C's operators, and fold what is known while generating."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

from restride.jit.code import BIT, I32, POINTER, VOID, Type, integers


class Kind(NamedTuple):
    """A type, as C spells it and as LLVM holds it."""

    spelling: str
    type: Type


# In an object file, an integer as wide as a pointer. The checks on entry keep every index within 32 bits.
REGISTER = Type("register")
INDEX, ADDRESS = Kind("int32_t", REGISTER), Kind("uintptr_t", REGISTER)
UNSIGNED, STATUS, TRUTH, NOTHING = Kind("uint32_t", I32), Kind("int", I32), Kind("int", BIT), Kind("void", VOID)
INPUT, OUTPUT = Kind("const void *", POINTER), Kind("void *", POINTER)
SOURCE_POINTER, DESTINATION_POINTER = Kind("const uint8_t *", POINTER), Kind("uint8_t *", POINTER)
INTEGERS, WRITABLE_INTEGERS = Kind("const int32_t *", POINTER), Kind("int32_t *", POINTER)
LOOPS = Kind("struct restride_loop *", POINTER)
LOOP_FIELDS = ("extent", "index", "source", "destination", "coefficient")

Number: TypeAlias = "Term | int"

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
COMPARISONS: dict[str, Callable[[int, int], int]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def word(nbytes: int, lanes: int = 0) -> Kind:
    return Kind(f"{'vector' if lanes else 'uint'}{8 * nbytes}_t", integers(nbytes, lanes))


@dataclass(frozen=True)
class Term:
    """`detail` is a constant's value, the name of a variable, field, function or macro, or a shuffle's lanes."""

    operation: str
    kind: Kind
    operands: tuple[Term, ...] = ()
    detail: Hashable = None

    @property
    def value(self) -> int | None:
        return cast(int, self.detail) if self.operation == "constant" else None

    def like(self, other: Number) -> Term:
        return other if isinstance(other, Term) else constant(other, INDEX if self.kind.type.is_pointer else self.kind)

    def binary(self, operation: str, other: Number) -> Term:
        right, kind = self.like(other), TRUTH if operation in COMPARISONS else self.kind
        if self.value is not None and right.value is not None:
            return constant(int((_ARITHMETIC | COMPARISONS)[operation](self.value, right.value)), kind)
        if operation == "*" and 0 in (self.value, right.value):
            return constant(0, kind)
        neutral = {"+": 0, "-": 0, "|": 0, "<<": 0, ">>": 0, "*": 1}.get(operation)
        if neutral is not None and right.value == neutral:
            return self
        if operation in ("+", "|", "*") and self.value == neutral:
            return right
        if operation == "+" and right.value is not None and right.value < 0:
            return self - -right.value
        return Term(operation, kind, (self, right))

    def __add__(self, other: Number) -> Term:
        return self.binary("+", other)

    def __sub__(self, other: Number) -> Term:
        return self.binary("-", other)

    def __neg__(self) -> Term:
        return self.like(0) - self

    def __mul__(self, other: Number) -> Term:
        return self.binary("*", other)

    def __and__(self, other: Number) -> Term:
        return self.binary("&", other)

    def __or__(self, other: Number) -> Term:
        return self.binary("|", other)

    def __lshift__(self, other: Number) -> Term:
        return self.binary("<<", other)

    def __rshift__(self, other: Number) -> Term:
        """Only for values that are not negative."""
        return self.binary(">>", other)

    def __lt__(self, other: Number) -> Term:
        return self.binary("<", other)

    def __le__(self, other: Number) -> Term:
        return self.binary("<=", other)

    def __gt__(self, other: Number) -> Term:
        return self.binary(">", other)

    def __ge__(self, other: Number) -> Term:
        return self.binary(">=", other)

    def equals(self, other: Number) -> Term:
        return self.binary("==", other)

    def differs(self, other: Number) -> Term:
        return self.binary("!=", other)

    def is_null(self) -> Term:
        return self.equals(constant(0, self.kind))

    def negated(self) -> Term:
        opposite = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}.get(self.operation)
        if opposite:
            return Term(opposite, TRUTH, self.operands)
        return Term("!", TRUTH, (self,)) if self.value is None else constant(1 - self.value, TRUTH)

    def select(self, if_true: Term, if_false: Number) -> Term:
        if self.value is not None:
            return if_true if self.value else if_true.like(if_false)
        return Term("?", if_true.kind, (self, if_true, if_true.like(if_false)))

    def minimum(self, other: Number) -> Term:
        return (self < other).select(self, other)

    def maximum(self, other: Number) -> Term:
        return (self > other).select(self, other)

    def magnitude(self) -> Term:
        return (self < 0).select(-self, self)

    def to(self, kind: Kind) -> Term:
        """A cast. An `UNSIGNED` becomes an `INDEX` by two's complement."""
        if self.value is not None:
            return constant((self.value + (1 << 31)) % (1 << 32) - (1 << 31) if kind == INDEX else self.value, kind)
        if self.operation == "convert" and self.operands[0].kind == kind and {kind, self.kind} == {INDEX, UNSIGNED}:
            return self.operands[0]
        return self if kind == self.kind else Term("convert", kind, (self,))

    def at(self, index: Number, field: str | None = None) -> Term:
        """An item of an array of `int32_t`, or a field of one of `LOOPS`. It can be assigned to."""
        return Term("item", INDEX, (self, as_index(index)), field)

    def load(self, kind: Kind) -> Term:
        """The memory at this byte pointer. It can be assigned to."""
        return Term("memory", kind, (self,))


def constant(value: int, kind: Kind = INDEX) -> Term:
    return Term("constant", kind, (), value % (1 << 32) if kind == UNSIGNED else value)


def as_index(number: Number) -> Term:
    return number if isinstance(number, Term) else constant(number)


def variable(name: str, kind: Kind) -> Term:
    return Term("variable", kind, (), name)


def all_of(*conditions: Term) -> Term:
    return _chain("&&", 1, conditions)


def any_of(*conditions: Term) -> Term:
    return _chain("||", 0, conditions)


def address_bits(terms: Iterable[Term]) -> Term:
    """Pointers and strides, or-ed together: as aligned as the least aligned of them."""
    return functools.reduce(operator.or_, dict.fromkeys(term.to(ADDRESS) for term in terms))


def _chain(operation: str, neutral: int, conditions: Iterable[Term]) -> Term:
    open_ones = [condition for condition in conditions if condition.value != neutral]
    if not open_ones or any(condition.value is not None for condition in open_ones):
        return constant(1 - neutral if open_ones else neutral, TRUTH)
    return functools.reduce(lambda left, right: Term(operation, TRUTH, (left, right)), open_ones)
