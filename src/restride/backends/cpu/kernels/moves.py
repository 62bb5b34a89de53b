"""The rows, plain and generic kernels: one element after another, along any strides."""

from collections.abc import Callable
from dataclasses import dataclass

from restride.backends.cpu.batch import table_at
from restride.backends.cpu.kernels.stores import Arguments, Stores
from restride.backends.cpu.tuning import LINE, PAGE, WRITE_AHEAD
from restride.backends.cpu.vectors import first_bytes, masked_load, masked_store
from restride.jit.casts import convert
from restride.jit.code import POINTER, Value, Variable, integers
from restride.jit.target import Target
from restride.plan.conversion import Conversion

# Unless it has to prefetch, a loop of vector moves loses to the C library's memcpy from here on.
_MEMCPY_BYTES = 512

# Takes an element's place in the source and in the destination, and the step of the piece's outer loops.
_Move = Callable[[Value, Value, Value], object]


@dataclass(frozen=True)
class Plain:
    """Moves elements of `chunk` bytes, or if not `exact`, of any width between that and twice that."""

    chunk: int
    exact: bool
    kind = "plain"

    def __str__(self) -> str:
        return (
            f"{self.chunk} bytes at a time" if self.exact else f"{self.chunk + 1}-{2 * self.chunk - 1} bytes at a time"
        )

    def generate(self, given: Arguments, target: Target) -> None:
        width = given.piece.width
        size = max(2 * self.chunk, 16)
        mask = first_bytes(width, size) if not self.exact and target.has_byte_masks else None

        def move(start: Value, end: Value, _: Value) -> None:
            if self.chunk >= 8:
                given.prefetch(start)
                given.prefetch_for_writing(end, 1)
            if mask is not None:
                masked_store(end, masked_load(start, mask), mask)
            else:
                move_bytes(start, end, width, self.chunk, self.exact)

        _each_element(given, move)


@dataclass(frozen=True)
class Generic:
    """Stands in for any kernel that is not compiled yet. It takes elements of any width, and is quick to compile."""

    conversion: Conversion | None
    kind = "generic"

    def generate(self, given: Arguments, target: Target) -> None:
        code, width = given.source.code, given.piece.width
        if conversion := self.conversion:
            bits = integers(conversion.source.itemsize)
            _each_element(given, lambda start, end, _: end.store(convert(start.load(bits), conversion, target)))
            return
        for size in (1, 2, 4, 8):
            with code.when(width.equals(size)):
                _each_element(given, lambda start, end, _, size=size: move_bytes(start, end, width, size, True))  # type: ignore[misc]
                code.finish()
        _each_element(given, lambda start, end, _: code.call("memcpy", POINTER, end, start, width))


@dataclass(frozen=True)
class Rows:
    """Moves rows of at least one line, contiguous on both sides."""

    stores: Stores
    kind = "rows"

    def __str__(self) -> str:
        return "vector copies of contiguous rows"

    def generate(self, given: Arguments, target: Target) -> None:
        code, width, stores = given.source.code, given.piece.width, self.stores
        size = stores.conversion.source.itemsize if stores.conversion else 1
        spacing = stores.written(size)
        lanes = LINE // spacing

        def by_lines(start: Value, end: Value, step: Value) -> None:
            factors = stores.factors(given, step)
            # A row that is not aligned ends in one more line than it has steps.
            given.prefetch(start + (width - 1))
            if given.hints.writes_ahead:
                given.prefetch_for_writing(end + (width // size * spacing - 1), 1)
            for index, streams in stores.steps(given.hints, end, width // size, lanes, spacing):
                read, written = start + index * size, end + index * spacing
                for offset in range(0, lanes * size, LINE):
                    given.prefetch(read + offset)
                if not stores.streams:
                    given.prefetch_for_writing(written, LINE)
                stores.store(written, read.load(integers(size, lanes)), lanes * size, factors, streams, target)

        def by_memcpy(start: Value, end: Value, step: Value) -> None:
            # On Zen 3 and 4, memcpy is ten times slower if the destination lies just after the source within a page.
            for is_slow in code.cases((end.address() - start.address() - 1) % PAGE < LINE - 1):
                by_lines(start, end, step) if is_slow else code.call("memcpy", POINTER, end, start, width)

        if stores.conversion or stores.streams:
            _each_element(given, by_lines)
            return
        for long in code.cases((width >= _MEMCPY_BYTES) & given.ahead.equals(0)):
            _each_element(given, by_memcpy if long else by_lines)


@dataclass(frozen=True)
class StreamedRows:
    """Streams short rows that follow one another in the destination, `step` bytes at a time, in stores of `unit`.

    The CPU joins the stores that it gets in order, so a line may begin in one row and end in the next.
    """

    step: int
    unit: int
    kind = "rows"

    def __str__(self) -> str:
        return f"contiguous rows, in {self.unit}-byte stores"

    def generate(self, given: Arguments, target: Target) -> None:
        def move(start: Value, end: Value, _: Value) -> None:
            with start.code.loop(given.piece.width, step=self.step) as first:
                given.prefetch(start + first)
                parts = [(start + first + at).load(integers(1, self.unit)) for at in range(0, self.step, self.unit)]
                for position, part in enumerate(parts):
                    (end + first + position * self.unit).stream(part)

        _each_element(given, move)


def move_bytes(start: Value, end: Value, width: Value, chunk: int, exact: bool) -> None:
    """`width` is `chunk`, or if not `exact`, under twice that: then two moves overlap."""
    type = integers(chunk) if chunk <= 8 else integers(1, chunk)
    end.store(start.load(type))
    if not exact:
        (end + (width - chunk)).store((start + (width - chunk)).load(type))


def move_row(start: Value, end: Value, width: Value) -> None:
    """For a line or more. All stores but the first and the last are aligned, since one that splits a line costs two."""
    code = start.code
    move_bytes(start, end, width, LINE, True)
    with code.loop(width - LINE, start=code.word(LINE) - (end.address() & LINE - 1), step=LINE) as at:
        (end + at + WRITE_AHEAD).prefetch(write=True)
        move_bytes(start + at, end + at, width, LINE, True)
    move_bytes(start + (width - LINE), end + (width - LINE), width, LINE, True)


def _each_element(given: Arguments, move: _Move) -> None:
    code, piece, outer = given.source.code, given.piece, table_at(given.piece.outer, 2)
    with code.loop(outer.length) as step:
        start, end = (Variable(base + offset) for base, offset in zip(given[:2], outer.row(step)))
        with code.loop(piece.count):
            move(start.get(), end.get(), step)
            start.set(start.get() + piece.source_step)
            end.set(end.get() + piece.destination_step)
