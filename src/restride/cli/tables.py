"""Showing tensors, grouped across layers, for `restride inspect` and `restride convert`."""

import io
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from rich.filesize import decimal

from restride.files.summary import Fate, Form, Summary

# The number of a layer or an expert. Longer ones are not counts.
_NUMBER = re.compile(r"(?<![^./])([0-9]{1,9})(?![^./])")
# Wider than any row, so that no name is cut or wrapped.
_WIDTH = 10_000
_MAX_CELL = 300

Key = TypeVar("Key", bound=Hashable)


def printable(text: str) -> str:
    """A file's own words must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # A conversion that prints no table starts sooner without these.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(each, justify="right" if each in ("count", "size") else "left") for each in headings)
    grid, text = Table(*columns, box=None, pad_edge=False), io.StringIO()
    for row in rows:
        grid.add_row(*(Text(printable(cell[:_MAX_CELL])) for cell in row))
    Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def across_layers(named: Iterable[tuple[str, Key]]) -> list[tuple[str, int, Key]]:
    """One name, such as "layers.{0-31}.weight", and a count, for all that have one key and differ only in numbers."""
    groups: dict[tuple[tuple[str, ...], Key], list[list[str]]] = defaultdict(list)
    for name, key in named:
        pieces = _NUMBER.split(name)
        groups[tuple(pieces[::2]), key].append(pieces[1::2])
    found = []
    for (words, key), numbers in sorted(groups.items(), key=lambda group: group[0][0]):
        spans = [*(_span(set(place)) for place in zip(*numbers)), ""]
        found.append(("".join(word + span for word, span in zip(words, spans)), len(numbers), key))
    return found


def _span(numbers: set[str]) -> str:
    if len(numbers) == 1:
        return numbers.pop()
    ordered = set(map(int, numbers))
    firsts, lasts = (sorted(each for each in ordered if each + step not in ordered) for step in (-1, 1))
    runs = [f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts)]
    return f"{{{','.join(runs if len(runs) <= 4 else [*runs[:2], '...', runs[-1]])}}}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def fates_table(summary: Summary) -> str:
    keys = ((fate.name, (fate.before, fate.after, _detail(fate))) for fate in summary.fates)
    rows = [
        (name, f"{count:,}", _shown(before), _shown(after), decimal(count * after.nbytes) if after else "", detail)
        for name, count, (before, after, detail) in across_layers(keys)
    ]
    return table(["tensor", "count", "from", "to", "size", ""], rows)


def _shown(form: Form | None) -> str:
    return f"{form.type} {form.shape}" if form else "-"


def _detail(fate: Fate) -> str:
    if fate.reason:
        return f"stays: {fate.reason}"
    if fate.after is None:
        return "left out"
    if not fate.origins:
        return "new"
    if fate.origins == (fate.name,):
        return "changes"
    # Without their numbers, so that the layers still share a row.
    return f"made from {', '.join(dict.fromkeys(_NUMBER.sub('*', name) for name in fate.origins))}"


def summary_lines(output: str, summary: Summary) -> list[str]:
    kept = [fate for fate in summary.fates if fate.after]
    if len(summary.fates) == len(kept) == 1:
        lines = [f"{output}: {_shown(kept[0].after)}"]
    else:
        lines = [f"{output}: {sum(not fate.reason for fate in kept)} of {len(kept)} tensors changed"]
        outcomes: dict[str, list[str]] = defaultdict(list)
        for fate in sorted(summary.fates, key=lambda fate: (bool(fate.reason), fate.after is None)):
            outcomes[_outcome(fate)].append(fate.name)
        lines += [f"  {len(names):,} {outcome}, such as {names[0]!r:.100}" for outcome, names in outcomes.items()]
    result = "out, before any compression" if summary.may_compress else "of files out"
    size = f"  {decimal(summary.source_bytes)} of tensors in, {decimal(summary.result_bytes)} {result}"
    return [*map(printable, [*lines, size, *summary.notes])]


def _outcome(fate: Fate) -> str:
    if fate.reason:
        return f"unchanged ({fate.reason})"
    if fate.before is None or fate.after is None:
        return _detail(fate)
    if fate.before.type != fate.after.type:
        return f"from {fate.before.type} to {fate.after.type}"
    if fate.before != fate.after:
        return "rearranged"
    return "rewritten in the same shape" if fate.origins == (fate.name,) else "renamed"
