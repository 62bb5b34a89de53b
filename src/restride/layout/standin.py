"""Numbers that pass for an `int` and watch what is done with them, so that plain code can be traced."""

import math
import operator
from collections.abc import Callable
from typing import Any

Operator = Callable[[Any, Any], Any]


def computing(operation: Operator) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The methods for an operator, with the stand-in on its left and on its right."""
    return (
        lambda self, other: self.compute(operation, self, other),
        lambda self, other: self.compute(operation, other, self),
    )


class StandIn:
    """Passes `isinstance(x, int)` without being a subclass.

    Python reads the value of a real subclass of `int` directly, for example to index a tuple, so that use would not be
    traced.
    """

    __class__ = int  # type: ignore[assignment]

    def compute(self, operation: Operator, left: Any, right: Any) -> Any:
        raise NotImplementedError

    def decide(self, comparison: Operator, left: Any, right: Any) -> bool:
        """`comparison` is `operator.lt` or `operator.eq`."""
        raise NotImplementedError

    def choose(self, extreme: str, left: Any, right: Any) -> Any:
        """`extreme` is "min" or "max". A stand-in that can express the result overrides this, and saves a `decide`."""
        return min(left, right) if extreme == "min" else max(left, right)

    def fails_check(self) -> bool:
        """`self < 0`, in a check that only raises. A stand-in whose caller checks again later need not `decide`."""
        return self < 0

    def __index__(self) -> int:
        raise NotImplementedError

    __add__, __radd__ = computing(operator.add)
    __sub__, __rsub__ = computing(operator.sub)
    __mul__, __rmul__ = computing(operator.mul)
    __mod__, __rmod__ = computing(operator.mod)
    __floordiv__, __rfloordiv__ = computing(operator.floordiv)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent)

    def __lt__(self, other: Any) -> bool:
        return self.decide(operator.lt, self, other)

    def __gt__(self, other: Any) -> bool:
        return self.decide(operator.lt, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, int) and self.decide(operator.eq, self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.__index__())
