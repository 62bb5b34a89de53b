"""Sizes that are known only at run time.

An `Expression` is a polynomial in canonical form, so `==` proves that two sizes of one array agree for every input.
The planner needs no more than that to merge dynamic dims. `same` also compares sizes of different arrays.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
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
    # Stands for the array that was marked. Two arrays' sizes have the same names, and `==` compares only the notation,
    # so arithmetic tells them apart by this.
    origin: object = field(default=None, compare=False, repr=False)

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
# A factor with the origins of its symbols. Equal pairs have the same value.
_Identified: TypeAlias = tuple[Symbol | Call, tuple[int, ...]]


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


def symbol(
    name: str, example: int, divisibility: int = 1, bits: int = 32, signed: bool = False, origin: object = None
) -> Expression:
    return Expression((((Symbol(name, example, divisibility, bits, signed, origin),), 1),))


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
    sums: Counter[tuple[_Identified, ...]] = Counter()
    for factors, coefficient in terms:
        sums[tuple(sorted(map(_identified, factors), key=lambda pair: (str(pair[0]), pair[1])))] += coefficient
    kept = [(tuple(factor for factor, _ in key), coefficient) for key, coefficient in sums.items() if coefficient]
    if not any(factors for factors, _ in kept):
        return sums[()]
    return Expression(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(factor) for factor in term[0]]))))


def _identified(factor: Symbol | Call) -> _Identified:
    if isinstance(factor, Symbol):
        return factor, (id(factor.origin),)
    inner = (part for side in (factor.left, factor.right) for factors, _ in terms_of(side) for part in factors)
    return factor, tuple(origin for part in inner for origin in _identified(part)[1])


def call(operation: str, left: Size, right: Size) -> Size:
    if isinstance(left, int) and isinstance(right, int):
        return _OPERATIONS[operation](left, right)
    return Expression((((Call(operation, left, right),), 1),))


# --- What holds of a size for every value of its symbols. A dynamic extent is 1 or more, and a dynamic stride anything.
#
# The tests answer False, and `quotient` None, where there is no proof. On integers they are all exact.


def same(left: Size, right: Size) -> bool:
    return _in_multiples(left - right) == 0


def at_most(left: Size, right: Size) -> bool:
    margin = _least(_in_multiples(right - left))
    return margin is not None and margin >= 0


def below(left: Size, right: Size) -> bool:
    return at_most(left + 1, right)


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if it never leaves a remainder."""
    if same(size, divisor):
        return 1
    if divisor == 1:
        return size
    (common, unit), *others = terms_of(_in_multiples(divisor))
    if others or unit == 0:
        return None
    shared = Counter(map(_identified, common))
    terms = [(Counter(map(_identified, factors)), times) for factors, times in terms_of(_in_multiples(size)) if times]
    if any(times % unit or not shared <= factors for factors, times in terms):
        return None
    return collect(
        (tuple(factor for factor, _ in (factors - shared).elements()), times // unit) for factors, times in terms
    )


def floor_quotient(size: Size, divisor: Size) -> Size:
    exact = quotient(size, divisor)
    if exact is not None:
        return exact
    return 0 if at_most(0, size) and below(size, divisor) else call("floordiv", size, divisor)


def ceil_quotient(size: Size, divisor: Size) -> Size:
    exact = quotient(size, divisor)
    return floor_quotient(size - 1, divisor) + 1 if exact is None else exact


def magnitude(size: Size) -> Size:
    return size if at_most(0, size) else -size if at_most(size, 0) else call("max", size, -size)


def _substitute(size: Size, replacement: Callable[[Symbol | Call], Size]) -> Size:
    return sum(coefficient * product(map(replacement, factors)) for factors, coefficient in terms_of(size))


def _alone(factor: Symbol | Call) -> Expression:
    return Expression((((factor,), 1),))


def _in_multiples(size: Size) -> Size:
    """Write a symbol `n` that 4 divides as `4 * (n // 4)`, so that the coefficients show all that is known."""

    def multiple(factor: Symbol | Call) -> Size:
        if isinstance(factor, Symbol) and factor.divisibility > 1:
            return factor.divisibility * call("floordiv", _alone(factor), factor.divisibility)
        return _alone(factor)

    return size if isinstance(size, int) else _substitute(size, multiple)


def _least(size: Size) -> int | None:
    """A lower bound. With each factor counted from its own least value, no coefficient may be negative."""
    if isinstance(size, int):
        return size
    bounds = {_identified(factor): _least_of(factor) for factors, _ in size.terms for factor in factors}
    known = {factor: bound for factor, bound in bounds.items() if bound is not None}
    if len(known) < len(bounds):
        return None
    terms = terms_of(_substitute(size, lambda factor: _alone(factor) + known[_identified(factor)]))
    return dict(terms).get((), 0) if all(coefficient > 0 for factors, coefficient in terms if factors) else None


def _least_of(factor: Symbol | Call) -> int | None:
    if isinstance(factor, Symbol):
        return None if factor.signed else factor.divisibility
    if factor.operation == "max" and factor.left == -factor.right:
        return 0
    least = _least(factor.left)
    if factor.operation != "floordiv" or least is None or least < 0 or not at_most(1, factor.right):
        return None
    return least // factor.right if isinstance(factor.right, int) else 0
