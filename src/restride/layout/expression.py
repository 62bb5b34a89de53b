"""Sizes that are known only at run time.

An `Expression` is a polynomial in canonical form, so `==` proves that two sizes agree for every input. The planner
needs no more than that to merge dynamic dims.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from restride.layout.standin import StandIn

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Symbol:
    """A named run-time integer. `example` steers heuristics and never decides what is correct."""

    name: str
    example: int = field(compare=False)
    divisibility: int = 1
    bits: int = 32
    # A stride may be 0 or negative.
    signed: bool = field(default=False, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """A floordiv, mod, min or max, with Python's meaning, which a polynomial cannot express."""

    operation: str
    left: Size
    right: Size

    def __str__(self) -> str:
        return f"{self.operation}({self.left}, {self.right})"


Factors: TypeAlias = tuple[Symbol | Call, ...]


@dataclass(frozen=True)
class Expression:
    """A sum of terms, each a product of factors and an integer coefficient. Never a constant."""

    terms: tuple[tuple[Factors, int], ...]

    def __add__(self, other: Size) -> Size:
        return collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        return collect((left + right, a * b) for left, a in self.terms for right, b in terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: int) -> Size:
        if all(coefficient % divisor == 0 for _, coefficient in self.terms):
            return collect((factors, coefficient // divisor) for factors, coefficient in self.terms)
        return call("floordiv", self, divisor)

    def __mod__(self, divisor: int) -> Size:
        return 0 if known_divisor(self) % divisor == 0 else call("mod", self, divisor)

    def __str__(self) -> str:
        products = (
            "*".join([*([str(coefficient)] if coefficient != 1 or not factors else []), *map(str, factors)])
            for factors, coefficient in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


Size: TypeAlias = int | Expression


def symbol(name: str, example: int, divisibility: int = 1, bits: int = 32, signed: bool = False) -> Expression:
    return Expression((((Symbol(name, example, divisibility, bits, signed),), 1),))


def minimum(left: Size, right: Size) -> Size:
    return _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _extreme("max", left, right)


def _extreme(operation: str, left: Size, right: Size) -> Size:
    sides: tuple[object, object] = left, right
    for side in sides:
        if isinstance(side, StandIn):
            return side.choose(operation, left, right)  # type: ignore[no-any-return]
    return call(operation, left, right)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def known_divisor(size: Size) -> int:
    """A number that divides `size` for every input."""
    return math.gcd(
        *(
            coefficient * math.prod(factor.divisibility for factor in factors if isinstance(factor, Symbol))
            for factors, coefficient in terms_of(size)
        )
    )


def evaluate(size: Size, values: Mapping[str, int] | None = None) -> int:
    """The value of `size`, with each symbol taken from `values` or, without them, from its example."""
    if isinstance(size, int):
        return size

    def value(factor: Symbol | Call) -> int:
        if isinstance(factor, Symbol):
            return factor.example if values is None else values[factor.name]
        return _OPERATIONS[factor.operation](evaluate(factor.left, values), evaluate(factor.right, values))

    return sum(coefficient * math.prod(map(value, factors)) for factors, coefficient in size.terms)


def terms_of(size: Size) -> tuple[tuple[Factors, int], ...]:
    return size.terms if isinstance(size, Expression) else (((), size),)


def collect(terms: Iterable[tuple[Factors, int]]) -> Size:
    sums: dict[Factors, int] = {}
    for factors, coefficient in terms:
        ordered = tuple(sorted(factors, key=str))
        sums[ordered] = sums.get(ordered, 0) + coefficient
    if not any(factors and coefficient for factors, coefficient in sums.items()):
        return sums.get((), 0)
    kept = [term for term in sums.items() if term[1]]
    return Expression(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(factor) for factor in term[0]]))))


def call(operation: str, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return _OPERATIONS[operation](left, right)
    return Expression((((Call(operation, left, right),), 1),))
