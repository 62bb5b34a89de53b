"""C structs, declared once for native functions, for generators and for Python.

class Nest(Struct):
    rank: int                                  # a 64-bit word
    flags: Int32
    element: Element                           # a pointer to another struct
    loops: Annotated[Array[Loop], Inline(64)]  # 64 structs within this one
"""

import ctypes
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from restride.jit.code import I64, POINTER, Value, integers

Item = TypeVar("Item")

WORD = 8
Int32 = Annotated[int, 4]
_C_TYPES: dict[int, Any] = {4: ctypes.c_int32, WORD: ctypes.c_int64}


class Inline(NamedTuple):
    length: int = 1


class Array(Generic[Item]):
    """A pointer to words, or to structs that follow one another. Only native functions can index one."""

    def __getitem__(self, index: int) -> Item:
        raise NotImplementedError

    def __setitem__(self, index: int, value: Item) -> None:
        raise NotImplementedError


class Field(NamedTuple):
    """An `inline` field is the struct or the array itself, so reading it gives its address."""

    offset: int
    kind: Any
    nbytes: int
    inline: bool


def item_kind(kind: Any) -> Any:
    """What indexing gives, for an array; any other kind itself."""
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Array else kind


def size_of(kind: Any) -> int:
    return WORD if kind is int else int(kind.NBYTES)


class Struct:
    """In Python, an instance reads and writes the integers of the struct at `address`."""

    FIELDS: ClassVar[dict[str, Field]] = {}
    NBYTES: ClassVar[int] = 0
    _DEFAULTS: ClassVar[dict[str, int]] = {}

    def __init_subclass__(cls) -> None:
        cls.FIELDS, cls._DEFAULTS, end = {}, {}, 0
        for name, kind in typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True).items():
            if name in Struct.__annotations__:
                continue
            if name in vars(cls):
                cls._DEFAULTS[name] = vars(cls)[name]
            kind, detail = typing.get_args(kind) if typing.get_origin(kind) is Annotated else (kind, WORD)
            inline = isinstance(detail, Inline)
            nbytes = size_of(item_kind(kind)) * detail.length if inline else detail
            offset = end + -end % (WORD if inline else nbytes)
            cls.FIELDS[name], end = Field(offset, kind, nbytes, inline), offset + nbytes
            setattr(cls, name, property(partial(_get, cls.FIELDS[name]), partial(_set, cls.FIELDS[name])))
        cls.NBYTES = end + -end % WORD

    def __init__(self, address: int, owner: object = None) -> None:
        self.address, self._owner = address, owner

    @classmethod
    def place(cls, start: Value, name: str) -> Value:
        """For a generator: where one field of the struct at `start` is."""
        return start + cls.FIELDS[name].offset

    @classmethod
    def load(cls, start: Value) -> Any:
        """For a generator: the fields as attributes. A pointer is one of LLVM's, and an inline field its address."""
        values = {}
        for name, (offset, kind, nbytes, inline) in cls.FIELDS.items():
            type = POINTER if kind is not int else I64 if nbytes == WORD else integers(nbytes)
            values[name] = start + offset if inline else (start + offset).load(type)
        return SimpleNamespace(**values)

    @classmethod
    def pack(cls, **fields: int) -> bytes:
        """The bytes of a struct with these integers, and elsewhere the values in the class's body, or 0."""
        memory = ctypes.create_string_buffer(cls.NBYTES)
        cls(ctypes.addressof(memory)).update(**cls._DEFAULTS | fields)
        return memory.raw

    @classmethod
    def unpack(cls, content: bytes) -> Self:
        """A struct with memory of its own. `content` may stop short of its end, or run past it."""
        memory = ctypes.create_string_buffer(content, max(len(content), cls.NBYTES))
        return cls(ctypes.addressof(memory), memory)

    def update(self, **fields: int) -> Self:
        for name, value in fields.items():
            _set(self.FIELDS[name], self, value)
        return self


def _get(field: Field, struct: Struct) -> Any:
    start = struct.address + field.offset
    if not field.inline:
        return _C_TYPES[field.nbytes].from_address(start).value
    if (item := item_kind(field.kind)) is int:
        return (ctypes.c_int64 * (field.nbytes // WORD)).from_address(start)
    items = [item(start + offset, struct) for offset in range(0, field.nbytes, item.NBYTES)]
    return items[0] if item is field.kind else items


def _set(field: Field, struct: Struct, value: int) -> None:
    _C_TYPES[field.nbytes].from_address(struct.address + field.offset).value = value


class Table(NamedTuple):
    """Rows of `columns` words, as generated code sees them."""

    start: Value
    length: Value
    columns: int

    def row(self, index: Value | int) -> list[Value]:
        position = self.start + index * (self.columns * WORD)
        return [(position + column * WORD).load() for column in range(self.columns)]

    def from_row(self, index: Value) -> "Table":
        return Table(self.start + index * (self.columns * WORD), self.length - index, self.columns)

    @contextmanager
    def each(self) -> Iterator[list[Value]]:
        with self.start.code.loop(self.length) as index:
            yield self.row(index)
