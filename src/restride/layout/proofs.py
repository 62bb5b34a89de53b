"""What holds of a size for every value of its symbols. A dynamic extent is 1 or more, and a dynamic stride anything.

The tests answer False, and `quotient` None, where there is no proof. On integers they are all exact.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from restride.layout.expression import Call, Expression, Size, Symbol, call, collect, product, terms_of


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
    terms = [(Counter(factors), coefficient) for factors, coefficient in terms_of(_in_multiples(size)) if coefficient]
    if any(coefficient % unit or not Counter(common) <= factors for factors, coefficient in terms):
        return None
    return collect((tuple((factors - Counter(common)).elements()), times // unit) for factors, times in terms)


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
    bounds = {factor: _least_of(factor) for factors, _ in size.terms for factor in factors}
    known = {factor: bound for factor, bound in bounds.items() if bound is not None}
    if len(known) < len(bounds):
        return None
    terms = dict(terms_of(_substitute(size, lambda factor: _alone(factor) + known[factor])))
    return terms.get((), 0) if all(coefficient > 0 for factors, coefficient in terms.items() if factors) else None


def _least_of(factor: Symbol | Call) -> int | None:
    if isinstance(factor, Symbol):
        return None if factor.signed else factor.divisibility
    if factor.operation == "max" and factor.left == -factor.right:
        return 0
    least = _least(factor.left)
    if factor.operation != "floordiv" or least is None or least < 0 or not at_most(1, factor.right):
        return None
    return least // factor.right if isinstance(factor.right, int) else 0
