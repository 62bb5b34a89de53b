"""The small language in which exported code is built, once, for `render_c` and `render_llvm` to print.

A `Term` is an expression. It has C's operators, and folds constants. A `Program` holds functions and their statements.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

from restride.jit.code import BIT, I32, POINTER, VOID, Type, integers


class CType(NamedTuple):
    """A type, as C spells it and as LLVM holds it."""

    spelling: str
    type: Type


# In an object file, an integer as wide as a pointer. The checks on entry keep every index within 32 bits.
REGISTER = Type("register")
INDEX, ADDRESS = CType("int32_t", REGISTER), CType("uintptr_t", REGISTER)
UNSIGNED, STATUS, TRUTH, NOTHING = CType("uint32_t", I32), CType("int", I32), CType("int", BIT), CType("void", VOID)
INPUT, OUTPUT = CType("const void *", POINTER), CType("void *", POINTER)
SOURCE_POINTER, DESTINATION_POINTER = CType("const uint8_t *", POINTER), CType("uint8_t *", POINTER)
INTEGERS, WRITABLE_INTEGERS = CType("const int32_t *", POINTER), CType("int32_t *", POINTER)
LOOPS = CType("struct restride_loop *", POINTER)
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


def word(nbytes: int, lanes: int = 0) -> CType:
    return CType(f"{'vector' if lanes else 'uint'}{8 * nbytes}_t", integers(nbytes, lanes))


@dataclass(frozen=True)
class Term:
    """`detail` is a constant's value, the name of a variable, field, function or macro, or a shuffle's lanes."""

    operation: str
    kind: CType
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

    def to(self, kind: CType) -> Term:
        """A cast. An `UNSIGNED` becomes an `INDEX` by two's complement."""
        if self.value is not None:
            return constant((self.value + (1 << 31)) % (1 << 32) - (1 << 31) if kind == INDEX else self.value, kind)
        if self.operation == "convert" and self.operands[0].kind == kind and {kind, self.kind} == {INDEX, UNSIGNED}:
            return self.operands[0]
        return self if kind == self.kind else Term("convert", kind, (self,))

    def at(self, index: Number, field: str | None = None) -> Term:
        """An item of an array of `int32_t`, or a field of one of `LOOPS`. It can be assigned to."""
        return Term("item", INDEX, (self, as_index(index)), field)

    def load(self, kind: CType) -> Term:
        """The memory at this byte pointer. It can be assigned to."""
        return Term("memory", kind, (self,))


def constant(value: int, kind: CType = INDEX) -> Term:
    return Term("constant", kind, (), value % (1 << 32) if kind == UNSIGNED else value)


def as_index(number: Number) -> Term:
    return number if isinstance(number, Term) else constant(number)


def variable(name: str, kind: CType) -> Term:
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


# --- Statements and functions.

_DECLARATIONS = ("let", "variable", "array")


@dataclass
class Statement:
    operation: str
    terms: tuple[Term, ...] = ()
    body: list[Statement] = field(default_factory=list)
    text: str = ""


class CFunction(NamedTuple):
    name: str
    purpose: str
    result: CType
    parameters: Sequence[Term]
    body: list[Statement]
    public: bool
    # The variables and functions that the body names, and does not declare.
    uses: set[str]
    # A macro without which the function is left out.
    needs: Term | None


class Program:
    """Every function's name begins with `name`. What turns out to be unused is dropped, so no compiler warns of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tables: dict[str, Sequence[int]] = {}
        self._functions: dict[str, CFunction] = {}
        self._block: list[Statement] = []

    def functions(self) -> list[CFunction]:
        """The public functions and all that they call, with callees first."""
        needed: set[str] = set()
        for function in reversed(self._functions.values()):
            if function.public or function.name in needed:
                needed |= {function.name, *function.uses}
        return [function for function in self._functions.values() if function.name in needed]

    def define(
        self,
        suffix: str,
        purpose: str,
        result: CType,
        parameters: dict[str, CType],
        write: Callable[..., None],
        public: bool = False,
        needs: Term | None = None,
    ) -> Callable[..., Term]:
        """Have `write` fill in a function, unless it exists already, and give a way to call it."""
        name = self.name + suffix
        if name not in self._functions:
            variables = [variable(*parameter) for parameter in parameters.items()]
            with self._nested() as body:
                write(*variables)
            _prune(body)
            _drop_unread(body, set(parameters) | set(_reads(body)))
            self._functions[name] = CFunction(name, purpose, result, variables, body, public, _prune(body), needs)
        return lambda *arguments: Term("call", result, tuple(map(as_index, arguments)), name)

    def table(self, suffix: str, values: Sequence[int]) -> Term:
        self.tables[self.name + suffix] = values
        return variable(self.name + suffix, INTEGERS)

    def let(self, name: str, value: Term) -> Term:
        if value.operation in ("constant", "variable"):
            return value
        return self._declare("let", variable(name, value.kind), value)

    def variable(self, name: str, initial: Number) -> Term:
        return self._declare("variable", variable(name, as_index(initial).kind), as_index(initial))

    def array(self, name: str, kind: CType, length: int) -> Term:
        """`kind` is that of a pointer to an item."""
        return self._declare("array", variable(name, kind), constant(max(length, 1)))

    def assign(self, target: Term, value: Number) -> None:
        if value != target:
            self._add(Statement("assign", (target, target.like(value))))

    def run(self, call: Term) -> None:
        self._add(Statement("run", (call,)))

    def finish(self, *result: Term) -> None:
        self._add(Statement("return", result))

    def comment(self, text: str) -> None:
        self._add(Statement("comment", text=text))

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        with self._nested() as body:
            yield
        if condition.value is None:
            self._add(Statement("if", (condition,), body))
        elif condition.value:
            for statement in body:
                self._add(statement)

    @contextmanager
    def only_with(self, macro: Term, otherwise: bool = False) -> Iterator[None]:
        """A block for C's preprocessor to keep or drop. With `otherwise`, it is an alternative to the one before."""
        with self._nested() as body:
            yield
        self._add(Statement("#elif" if otherwise else "#if", (macro,), body))

    @contextmanager
    def repeat(self, condition: Term) -> Iterator[None]:
        with self._nested() as body:
            yield
        if condition.value != 0:
            self._add(Statement("while", (condition,), body))

    @contextmanager
    def loop(self, counter: str | Term, stop: Number, start: Number = 0, step: Number = 1) -> Iterator[Term]:
        """Count up to `stop`: in a new variable from `start`, or in an old one from where it stands."""
        index = variable(counter, INDEX) if isinstance(counter, str) else counter
        with self._nested() as body:
            yield index
        initial = (as_index(start),) if isinstance(counter, str) else ()
        self._add(Statement("for", (index, index < stop, as_index(step), *initial), body))

    def _declare(self, operation: str, declared: Term, value: Term) -> Term:
        self._add(Statement(operation, (declared, value)))
        return declared

    def _add(self, statement: Statement) -> None:
        if not self._block or self._block[-1].operation != "return":
            self._block.append(statement)

    @contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        outer, self._block = self._block, []
        yield self._block
        self._block = outer


def _names(terms: Sequence[Term]) -> Iterator[str]:
    for term in terms:
        if term.operation in ("variable", "call"):
            yield str(term.detail)
        yield from _names(term.operands)


def _assigned(statement: Statement) -> str | None:
    """The variable or array that a statement sets."""
    if statement.operation != "assign" or (target := statement.terms[0]).operation == "memory":
        return None
    return next(_names([target]))


def _reads(block: list[Statement]) -> Iterator[str]:
    for statement in block:
        terms = statement.terms[statement.operation in _DECLARATIONS :]
        yield from (name for name in _names(terms) if name != _assigned(statement))
        yield from _reads(statement.body)


def _drop_unread(block: list[Statement], read: set[str]) -> None:
    block[:] = [statement for statement in block if _assigned(statement) in {None, *read}]
    for statement in block:
        _drop_unread(statement.body, read)


def _prune(block: list[Statement]) -> set[str]:
    """Drop the declarations that nothing reads, and give the names that the block takes from outside."""
    needed: set[str] = set()
    for position, statement in reversed(list(enumerate(block))):
        if statement.operation not in _DECLARATIONS:
            own = {str(statement.terms[0].detail)} if statement.operation == "for" and statement.terms[3:] else set()
            needed |= {*_prune(statement.body), *_names(statement.terms)} - own
        elif (name := str(statement.terms[0].detail)) in needed:
            needed = needed - {name} | set(_names(statement.terms[1:]))
        else:
            del block[position]
    return needed
