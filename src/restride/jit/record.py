"""Run-time arguments of generated code: named 64-bit words, and tables of them, in one array."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from restride.jit.code import Value
from restride.jit.structs import WORD, Table


class Fields:
    """The words of a record as attributes, and its tables by subscript."""

    def __init__(self, words: dict[str, Value], tables: dict[str, Table]) -> None:
        self._words, self._tables = words, tables

    def __getattr__(self, name: str) -> Value:
        return self._words[name]

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]


class Record:
    """Declares the names of the words, and each table's number of columns, once for Python and generated code."""

    def __init__(self, *words: str, **tables: int) -> None:
        self._words, self._tables = words, tables

    def pack(self, words: dict[str, int], **tables: Sequence[Sequence[int]]) -> list[int]:
        """Each table is given as its columns. The result holds no addresses of its own, so it may be nested."""
        head = [words[name] for name in self._words]
        body: list[int] = []
        for name in self._tables:
            columns = tables[name]
            head += (WORD * (len(self._words) + 2 * len(self._tables) + len(body)), len(columns[0]))
            body += columns[0] if len(columns) == 1 else chain.from_iterable(zip(*columns))
        return head + body

    def read(self, start: Value) -> Fields:
        head = ((start + WORD * index).load() for index in range(len(self._words) + 2 * len(self._tables)))
        words = {name: next(head) for name in self._words}
        tables = {name: Table(start + next(head), next(head), columns) for name, columns in self._tables.items()}
        return Fields(words, tables)
