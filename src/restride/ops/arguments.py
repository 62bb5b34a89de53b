"""Reading arguments. Integers are normalised before they become part of a cache key, where 1.0 would pass for 1.

Another thread may change a list at any time. So a call copies each list to a tuple once, and checks and uses only that.
It writes `(*items,)`: on Python 3.11, `tuple(items)` can run the garbage collector, and so other threads, after it has
read where the list's items are.
"""

from collections.abc import Iterable
from operator import index
from typing import Any, SupportsIndex

from restride.layout.notation import MAX_ENTRIES, bounded
from restride.plan.pattern import parse_pattern


def integer(value: SupportsIndex, name: str) -> int:
    # `index` would turn a size that is being traced into a constant. Under Dynamo, `type` of such a size gives int.
    if type(value) is int or type(value).__name__ in ("SymInt", "TracedInteger"):
        return value  # type: ignore[return-value]
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not an integer") from None


def integer_or_none(value: SupportsIndex | None, name: str) -> int | None:
    return None if value is None else integer(value, name)


def integers(values: Iterable[SupportsIndex], name: str) -> tuple[int, ...]:
    try:
        entries = values if type(values) is tuple and len(values) <= MAX_ENTRIES else bounded(values, name)
        return tuple([integer(value, name) for value in entries])
    except TypeError:
        raise TypeError(f"{name}={values!r} is not a sequence of integers") from None


def as_given(value: Any, name: str) -> Any:
    return value


def pattern_lengths(pattern: object, axis_lengths: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    if not isinstance(pattern, str):
        raise TypeError(f"pattern={pattern!r} is not a string: expected one such as 'h w c -> c h w'")
    return tuple([(name, integer(length, name)) for name, length in axis_lengths.items()])


def array_tuple(given: Any, name: str, may_be_empty: bool = True) -> tuple[Any, ...]:
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"{name} is a {type(given).__name__}: expected a list or tuple of arrays")
    items = (*given,)
    if not (items or may_be_empty):
        raise ValueError(f"{name} is empty: expected at least one array")
    return items


def refuse_ambiguous_keywords(pattern: str, function: str, **keywords: object) -> None:
    for keyword, given in keywords.items():
        if given is not None and keyword in pattern and keyword in parse_pattern(pattern, function == "repeat").names:
            raise ValueError(
                f"pattern {pattern!r} has an axis named {keyword!r}, and {keyword}= is also a keyword of {function}, "
                "so its meaning is ambiguous: rename the axis"
            )
