"""Arithmetic on sizes. It avoids division and 64-bit integers, for both of which small cores call a library.

A plan's sizes are polynomials. Their values fit in 32 bits once the arguments are checked, but their partial sums may
not, so they are worked out in unsigned arithmetic, which wraps.
"""

import functools
import operator
from collections.abc import Iterable

from restride.export.ir import INDEX, UNSIGNED, Number, Program, Term, any_of, as_index, constant
from restride.export.job import LIMIT
from restride.layout.expression import Call, Size, Symbol
from restride.layout.rounding import ceil_div


class Sizes:
    """Turns sizes into terms, within one function."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[str | Call, Term] = {}
        self._signed: dict[str, Term] = {}

    def bind(self, name: str, value: Term) -> None:
        self._known[name], self._signed[name] = self._program.let(name, value.to(UNSIGNED)), value

    def prepare(self, sizes: Iterable[Size]) -> None:
        """Work out each quotient and clamp in `sizes` here, once."""
        for size in sizes:
            for factors, _ in () if isinstance(size, int) else size.terms:
                for call in factors:
                    if isinstance(call, Call) and call not in self._known:
                        self.prepare((call.left, call.right))
                        value = self._call(call).to(INDEX)
                        stem = {"floordiv": "quotient", "mod": "remainder"}.get(call.operation, "clamped")
                        self._known[call] = self._program.let(f"{stem}{len(self._known)}", value).to(UNSIGNED)

    def __call__(self, size: Size) -> Term:
        offset = _constant_term(size)
        name = str(size - offset)
        # An extent is not negative, so subtracting from it cannot overflow.
        if name in self._signed and (offset == 0 or (name.startswith("shape") and -LIMIT <= offset < 0)):
            return self._signed[name] + offset
        return self._wrapping(size).to(INDEX)

    def _wrapping(self, size: Size) -> Term:
        if isinstance(size, int):
            return constant(size, UNSIGNED)
        total = constant(0, UNSIGNED)
        for factors, coefficient in sorted(size.terms, key=lambda term: term[1] < 0):
            term = functools.reduce(operator.mul, map(self._factor, factors), constant(abs(coefficient), UNSIGNED))
            total = total + term if coefficient > 0 else total - term
        return total

    def _factor(self, factor: Symbol | Call) -> Term:
        return self._known[factor.name] if isinstance(factor, Symbol) else self._known.get(factor) or self._call(factor)

    def _call(self, call: Call) -> Term:
        if call.operation in ("min", "max"):
            # No extent exceeds LIMIT, so clamping a constant to it changes no result, and makes it fit 32 bits.
            left, right = (
                self(side - _constant_term(side) + max(-LIMIT, min(_constant_term(side), LIMIT)))
                for side in (call.left, call.right)
            )
            return (left.minimum(right) if call.operation == "min" else left.maximum(right)).to(UNSIGNED)
        divisor = call.right
        assert isinstance(divisor, int)
        if call.operation == "mod":
            return remainder(self._program, self(call.left), divisor)
        # In (n + c) // d the sum could overflow. So compute (n + c - k * d) // d + k, where k = ceil(c / d).
        whole = ceil_div(_constant_term(call.left), divisor)
        return _quotient(self._program, self(call.left - whole * divisor), divisor) + whole


def remainder(program: Program, dividend: Term, divisor: int) -> Term:
    if divisor.bit_count() == 1:
        return dividend.to(UNSIGNED) & divisor - 1
    return dividend.to(UNSIGNED) - _quotient(program, dividend, divisor) * divisor


def checked_product(program: Program, factors: Iterable[Number]) -> Term:
    """The product, or -1 if it exceeds LIMIT or a factor is negative. A factor of 0 makes it 0 even then."""

    def write(left: Term, right: Term) -> None:
        with program.when(any_of(left.equals(0), right.equals(0))):
            program.finish(constant(0))
        with program.when(any_of(left < 0, right < 0)):
            program.finish(constant(-1))
        with program.when((left | right) < 1 << 15):
            program.finish(left * right)
        total = program.variable("total", 0)
        with program.repeat(right > 1):
            with program.when(left > LIMIT // 2):
                program.finish(constant(-1))
            program.assign(total, total + (right & 1).differs(0).select(left, 0))
            program.assign(left, left + left)
            program.assign(right, right >> 1)
        program.finish((total > constant(LIMIT) - left).select(constant(-1), total + left))

    multiply = program.define(
        "_multiply", "A product of sizes, or -1 if it overflows.", INDEX, {"left": INDEX, "right": INDEX}, write
    )
    known, unknown = 1, []
    for term in map(as_index, factors):
        if term.value is None:
            unknown.append(term)
        else:
            known *= term.value
    if known != 1 or not unknown:
        unknown.append(constant(known if 0 <= known <= LIMIT else -1))
    return functools.reduce(multiply, unknown)


def _quotient(program: Program, dividend: Term, divisor: int) -> Term:
    def write(dividend: Term, divisor: Term) -> None:
        rest = program.variable("rest", (dividend < 0).select(constant(-1) - dividend, dividend))
        quotient, shift = program.variable("quotient", 0), program.variable("shift", 31)
        with program.repeat(shift > 0):
            program.assign(shift, shift - 1)
            with program.when(rest >> shift >= divisor):
                program.assign(rest, rest - (divisor << shift))
                program.assign(quotient, quotient + (constant(1) << shift))
        program.finish((dividend < 0).select(constant(-1) - quotient, quotient))

    if divisor > LIMIT:
        return (dividend < 0).select(constant(-1), 0).to(UNSIGNED)
    divide = program.define(
        "_divide", "A quotient, rounded down, by shifting.", INDEX, {"dividend": INDEX, "divisor": INDEX}, write
    )
    return divide(dividend, divisor).to(UNSIGNED)


def _constant_term(size: Size) -> int:
    return size if isinstance(size, int) else sum(coefficient for factors, coefficient in size.terms if not factors)
