"""Integer arguments, normalised before they become part of a cache key, where 1.0 would pass for 1."""

from collections.abc import Iterable
from operator import index
from typing import Any, SupportsIndex


def integer(value: SupportsIndex, name: str) -> int:
    # `index` would fix the value of a size that torch traces. To Dynamo its type is int, and to other tracers SymInt.
    if type(value) is int or type(value).__name__ == "SymInt":
        return value  # type: ignore[return-value]
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not an integer") from None


def integers(values: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    try:
        # A sum is an int only if its terms are, and is the quickest way to find that out.
        if type(values) is tuple and type(sum(values)) is int:
            return values
        given: Any = tuple(values)
        return given if type(sum(given)).__name__ in ("int", "SymInt") else tuple(map(index, given))
    except TypeError:
        raise TypeError(f"{name}={values!r} is not a sequence of integers") from None
