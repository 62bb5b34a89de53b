"""Integer arguments, normalised before they become part of a cache key, where 1.0 would pass for 1."""

from collections.abc import Iterable
from operator import index
from typing import SupportsIndex


def integer(value: SupportsIndex, name: str) -> int:
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not an integer") from None


def integers(values: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    try:
        # A sum is an int only if its terms are, and is the quickest way to find that out.
        return values if type(values) is tuple and type(sum(values)) is int else tuple(map(index, values))
    except TypeError:
        raise TypeError(f"{name}={values!r} is not a sequence of integers") from None
