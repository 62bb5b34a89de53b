"""CuTe's `shape:stride` notation, written and read."""

from __future__ import annotations

import itertools
import operator
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, SupportsIndex, TypeAlias

from restride.layout.expression import Expression, Size, Symbol, known_divisor, terms_of

Nested: TypeAlias = "Size | tuple[Nested, ...]"

# These limits are far above real use, and low enough that recursion and big integers stay cheap.
MAX_NESTING = 64
MAX_TEXT_LENGTH = 10_000
MAX_DIGITS = 40
MAX_ENTRIES = 1024

_TOKEN = re.compile(r"(?P<integer>_?-?[0-9]+)|Sw|\S|\Z")
_CHARACTERS_QUOTED = 30


def integer(value: SupportsIndex, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={reprlib.repr(value)} is not an integer") from None


def bounded(values: Iterable[Any], name: str) -> tuple[Any, ...]:
    """The entries of an argument that has one or two for each dim. An endless iterator is refused, and not used up."""
    if isinstance(values, (tuple, list)):
        entries = (*values,)
    elif getattr(values, "ndim", 0):
        # Iterating over a torch tensor would first make an object for every entry.
        entries = tuple(values[: MAX_ENTRIES + 1])  # type: ignore[index]
    else:
        entries = tuple(itertools.islice(values, MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"{name} has more than {MAX_ENTRIES} entries: expected only one or two for each dim")
    return entries


def flatten(nested: Nested) -> Iterator[Size]:
    if isinstance(nested, tuple):
        for part in nested:
            yield from flatten(part)
    else:
        yield nested


def format_nested(nested: Nested) -> str:
    if isinstance(nested, tuple):
        return f"({','.join(map(format_nested, nested))})"
    return _format_dynamic(nested) if isinstance(nested, Expression) else str(nested)


def _format_dynamic(size: Expression) -> str:
    divisor = known_divisor(size)
    facts = [*(["i64"] if _is_wide(size) else []), *([f"div={divisor}"] if divisor > 1 else [])]
    return f"?{{{' '.join(facts)}}}" if facts else "?"


def _is_wide(size: Size) -> bool:
    return any(
        factor.bits == 64 if isinstance(factor, Symbol) else _is_wide(factor.left)
        for factors, _ in terms_of(size)
        for factor in factors
    )


def parse_notation(text: str) -> tuple[Nested, Nested, list[int]]:
    """The shape and the stride in `text`; and if it is swizzled, the bits, the base, the shift and the offset."""
    if not isinstance(text, str):
        raise TypeError(f"text={reprlib.repr(text)} is not a string such as '(4,8):(8,1)'")
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"the layout's text has {len(text):,} characters; the limit is {MAX_TEXT_LENGTH:,}")
    reader = _NotationParser(text)
    swizzling = reader.swizzling()
    shape = reader.shape(depth=0)
    reader.expect(":", "':' and then the stride")
    stride = reader.stride(shape)
    reader.expect("", "the end")
    return shape, stride, swizzling


class _NotationParser:
    """Reads the stride against the shape, so that a difference in their nesting has a position too."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = _TOKEN.finditer(text)
        self.token = next(self.tokens)

    def swizzling(self) -> list[int]:
        """`Sw<3,4,3> o 0 o`, if that comes next. The Python DSL writes `S` for `Sw`, and the offset may be left out."""
        if not (self.accept("Sw") or self.accept("S")):
            return []
        numbers = []
        for before, name in zip("<,,", ("bits", "base", "shift")):
            self.expect(before, f"'{before}' and then the swizzle's {name}")
            numbers.append(self.integer(f"an integer, the swizzle's {name}"))
        self.expect(">", "'>'")
        self.expect("o", "'o' and then a layout")
        if not self.text[self.token.end() :].lstrip().startswith("o"):
            return [*numbers, 0]
        numbers.append(self.integer("an integer, the offset"))
        self.accept("o")
        return numbers

    def shape(self, depth: int) -> Nested:
        if self.token.group() != "(":
            if "-" in self.token.group():
                self.fail("an extent of 0 or more")
            return self.integer("an integer or '('")
        if depth == MAX_NESTING:
            self.fail(f"an integer, since nesting is limited to {MAX_NESTING} levels")
        self.accept("(")
        parts = []
        while not self.accept(")"):
            parts.append(self.shape(depth + 1))
            if not self.accept(","):
                self.expect(")", "',' or ')'")
                break
        return tuple(parts)

    def stride(self, shape: Nested) -> Nested:
        if not isinstance(shape, tuple):
            return self.integer(f"an integer, the stride of extent {shape}")
        self.expect("(", "'(', as in the shape")
        parts: list[Nested] = []
        for part in shape:
            if parts:
                self.expect(",", f"',' since the shape has {len(shape)} entries here")
            parts.append(self.stride(part))
        if parts:
            self.accept(",")
        self.expect(")", "')', as in the shape")
        return tuple(parts)

    def integer(self, wanted: str) -> int:
        digits = self.token.group("integer")
        if digits is None:
            self.fail(wanted)
        if len(digits.lstrip("_-")) > MAX_DIGITS:
            self.fail(f"an integer within the limit of {MAX_DIGITS} digits")
        self.accept(digits)
        return int(digits.removeprefix("_"))

    def accept(self, token: str) -> bool:
        found = self.token.group() == token
        if found:
            self.token = next(self.tokens, self.token)
        return found

    def expect(self, token: str, wanted: str) -> None:
        if not self.accept(token):
            self.fail(wanted)

    def fail(self, wanted: str) -> NoReturn:
        position, found = self.token.start(), self.token.group()
        start, stop = max(0, position - _CHARACTERS_QUOTED), position + _CHARACTERS_QUOTED
        quoted = "..." * (start > 0) + self.text[start:stop] + "..." * (stop < len(self.text))
        hint = "; only a mark makes a dynamic layout" if found == "?" else ""
        raise ValueError(
            f"at position {position} of layout {quoted!r}: expected {wanted}, "
            f"but found {reprlib.repr(found) if found else 'the end'}{hint}"
        )
