"""einops' patterns, as a change of view: split the input's dims, permute the axes, and merge."""

import difflib
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from restride.caches import cached
from restride.layout.expression import Size
from restride.plan.view import Axis, View

ELLIPSIS = "..."
MAX_PATTERN_LENGTH = 2000

_TOKEN = re.compile(r"\.\.\.|…|[()]|[^\s().…]+|\S")
_NUMBER = re.compile(r"[1-9][0-9]{0,18}")


class Pattern(NamedTuple):
    """For each side of the arrow, the axis names that make each dim.

    `(h p) 1 ...` gives `(("h", "p"), (), ELLIPSIS)`: a bare ellipsis is not in a tuple, since it is not one dim.
    """

    inputs: tuple[tuple[str, ...] | str, ...]
    outputs: tuple[tuple[str, ...] | str, ...]

    @property
    def names(self) -> list[str]:
        return _names(self.outputs)


@cached
def parse_pattern(text: str, repeats: bool = False) -> Pattern:
    """With `repeats` the right side may have new axes. An axis `2` at position 14 gets the unique name "2 at 14"."""
    if len(text) > MAX_PATTERN_LENGTH:
        raise ValueError(f"pattern has {len(text)} characters: expected at most {MAX_PATTERN_LENGTH}")
    try:
        if text.count("->") != 1:
            raise ValueError("expected one '->' between the input's axes and the result's")
        arrow = text.index("->")
        pattern = Pattern(_parse_side(text, 0, arrow, False), _parse_side(text, arrow + 2, len(text), repeats))
        if any(isinstance(group, tuple) and ELLIPSIS in group for group in pattern.inputs):
            raise ValueError("'...' is in parentheses on the left, where nothing says how to split it")
        left, right = _names(pattern.inputs), pattern.names
        for side, names, others in (("right", right, left), ("left", left, right)):
            for name in names:
                if name not in others and not (repeats and side == "right" and name != ELLIPSIS):
                    hint = _did_you_mean(name, [other for other in others if other not in names])
                    raise ValueError(f"axis {name!r} is only on the {side}: expected the same axes on both sides{hint}")
    except ValueError as error:
        raise ValueError(f"pattern {text!r}: {error}") from None
    return pattern


def rearrange(view: View, text: str, axis_lengths: Sequence[tuple[str, int]]) -> View:
    return _check_and_apply(view, text, parse_pattern(text), dict(axis_lengths))


def repeat(view: View, text: str, axis_lengths: Sequence[tuple[str, int]]) -> View:
    return _check_and_apply(view, text, parse_pattern(text, True), dict(axis_lengths))


def _check_and_apply(view: View, text: str, pattern: Pattern, lengths: dict[str, int]) -> View:
    try:
        check_lengths(pattern, lengths)
        return _apply(view, pattern, lengths)
    except ValueError as error:
        raise ValueError(f"pattern {text!r}: {error}") from None


def check_lengths(pattern: Pattern, lengths: dict[str, int]) -> None:
    names = [name for name in pattern.names if name != ELLIPSIS]
    for name, length in lengths.items():
        if name not in names:
            raise ValueError(f"{name}={length} names no axis of the pattern{_did_you_mean(name, names)}")
        if length < 0:
            raise ValueError(f"{name}={length} is negative: expected the length of an axis")


def _apply(view: View, pattern: Pattern, lengths: dict[str, int]) -> View:
    has_ellipsis = ELLIPSIS in pattern.inputs
    named = len(pattern.inputs) - has_ellipsis
    if view.rank < named or (view.rank > named and not has_ellipsis):
        raise ValueError(f"the input has {view.rank} dims: expected {'at least ' if has_ellipsis else ''}{named}")
    unnamed = [f"{ELLIPSIS}{index}" for index in range(view.rank - named)]
    inputs, outputs = (_expand_ellipsis(side, unnamed) for side in pattern)
    for dim, group in reversed(list(enumerate(inputs))):
        view = _split(view, dim, group, lengths)
    order = [name for group in inputs for name in group]
    for name in _names(pattern.outputs):
        if name not in order and name != ELLIPSIS:
            if not (name in lengths or name[0].isdecimal()):
                raise ValueError(f"axis {name!r} is new: expected its length as a keyword{_did_you_mean(name, order)}")
            length = lengths[name] if name in lengths else int(name.split()[0])
            view, order = view.with_axes([*view.axes, Axis(length)]), [*order, name]
    return view.permute([order.index(name) for group in outputs for name in group]).merge(list(map(len, outputs)))


def _split(view: View, dim: int, group: list[str], lengths: dict[str, int]) -> View:
    extent, unknown = view.extents[dim], [name for name in group if name not in lengths]
    known = math.prod(lengths.get(name, 1) for name in group)
    spelled = f"({' '.join(f'{name}={lengths[name]}' if name in lengths else name for name in group)})"
    if len(unknown) > 1 or (unknown and known == 0):
        raise ValueError(f"cannot infer the lengths in {spelled}: expected all but one, none of them 0, as keywords")

    def message() -> str:
        return f"dim {dim} has extent {extent}: {spelled} needs {'a multiple of ' if unknown else ''}{known}"

    inferred: Size = 0
    if unknown:
        view, inferred = view.require(-(extent % known), ValueError, message), extent // known
    else:
        view = view.require_equal(extent, known, message)
    return view.split(dim, [lengths.get(name, inferred) for name in group])


def _expand_ellipsis(side: Sequence[tuple[str, ...] | str], unnamed: list[str]) -> list[list[str]]:
    groups = []
    for group in side:
        if isinstance(group, str):
            groups += [[name] for name in unnamed]
        else:
            groups.append([part for name in group for part in (unnamed if name == ELLIPSIS else [name])])
    return groups


def _parse_side(text: str, start: int, stop: int, takes_numbers: bool) -> tuple[tuple[str, ...] | str, ...]:
    groups: list[tuple[str, ...] | str] = []
    inside: list[str] | None = None
    seen = set()
    for match in _TOKEN.finditer(text, start, stop):
        token = match.group().replace("…", ELLIPSIS)
        where = f"{token!r} at position {match.start()}"
        is_number = takes_numbers and token != "1" and _NUMBER.fullmatch(token)
        token = f"{token} at {match.start()}" if is_number else token
        if token == "(" and inside is None:
            inside = []
        elif token == ")" and inside is not None:
            groups.append(tuple(inside))
            inside = None
        elif token in ("(", ")"):
            raise ValueError(f"unexpected {where}: parentheses must pair up, and do not nest")
        elif token == "1":
            groups += [()] if inside is None else []
        elif token != ELLIPSIS and not (is_number or (token.isidentifier() and token == token.strip("_"))):
            raise ValueError(f"unexpected {where}: expected an axis name, '1', '...' or parentheses, between spaces")
        elif token in seen:
            raise ValueError(f"{where} is repeated: expected each axis once on each side")
        else:
            seen.add(token)
            if inside is None:
                groups.append(token if token == ELLIPSIS else (token,))
            else:
                inside.append(token)
    if inside is not None:
        raise ValueError(f"a '(' is still open at position {stop}")
    return tuple(groups)


def _names(side: Sequence[tuple[str, ...] | str]) -> list[str]:
    return [name for group in side for name in ([group] if isinstance(group, str) else group)]


def _did_you_mean(name: str, candidates: Collection[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in candidates if candidate != ELLIPSIS}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0 if len(by_lower_case) == 1 else 0.5)
    return f"; did you mean {by_lower_case[close[0]]!r}?" if close and name != ELLIPSIS else ""
