"""Functions and statements: the one description that `render_c` and `render_llvm` both read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from restride.export.terms import INDEX, INTEGERS, Kind, Number, Term, as_index, constant, variable

_DECLARATIONS = ("let", "variable", "array")


@dataclass
class Statement:
    operation: str
    terms: tuple[Term, ...] = ()
    body: list[Statement] = field(default_factory=list)
    text: str = ""


class Function(NamedTuple):
    name: str
    purpose: str
    result: Kind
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
        self._functions: dict[str, Function] = {}
        self._block: list[Statement] = []

    def functions(self) -> list[Function]:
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
        result: Kind,
        parameters: dict[str, Kind],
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
            self._functions[name] = Function(name, purpose, result, variables, body, public, _prune(body), needs)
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

    def array(self, name: str, kind: Kind, length: int) -> Term:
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
