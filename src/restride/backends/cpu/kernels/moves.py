"""The rows and gather kernels: one element after another, along any strides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from restride.backends.cpu.boxes import Loop, destination_offsets, source_offsets
from restride.backends.cpu.kernels.fit import Fit, Problem
from restride.backends.cpu.tuning import LINE, WRITE_AHEAD
from restride.backends.cpu.vectors import first_bytes, masked_load, masked_store, previous_power_of_two
from restride.jit.code import POINTER, Value, Variable, integers
from restride.jit.record import Record
from restride.jit.target import Target

_ARGUMENTS = Record("width", "count", "source_step", "destination_step", outer=2)

# From here on the C library's memcpy, with its string instructions, beats a loop of vector moves.
_MEMCPY_BYTES = 2048
# A loop this long hides its own overhead, so it need not be the piece's longest.
_LONG_LOOP = 8

_Move = Callable[[Value, Value], None]


@dataclass(frozen=True)
class Gather:
    """Moves elements of `chunk` bytes, or if not `exact`, of any width between that and twice that."""

    chunk: int
    exact: bool
    kind = "gather"

    def __str__(self) -> str:
        return (
            f"{self.chunk} bytes at a time" if self.exact else f"{self.chunk + 1}-{2 * self.chunk - 1} bytes at a time"
        )

    def generate(self, source: Value, destination: Value, arguments: Value, ahead: Value, target: Target) -> None:
        width = _ARGUMENTS.read(arguments).width
        size = max(2 * self.chunk, 16)
        mask = first_bytes(width, size) if not self.exact and target.has_byte_masks else None
        overlap = width - self.chunk

        def move(start: Value, end: Value) -> None:
            if self.chunk >= 8:
                (start + ahead).prefetch()
                (end + WRITE_AHEAD).prefetch(write=True)
            if mask is not None:
                masked_store(end, masked_load(start, mask), mask)
                return
            type = integers(self.chunk) if self.chunk <= 8 else integers(1, self.chunk)
            end.store(start.load(type))
            if not self.exact:
                (end + overlap).store((start + overlap).load(type))

        _each_element(source, destination, arguments, move)


@dataclass(frozen=True)
class Rows:
    """Moves rows of at least one line, contiguous on both sides."""

    kind = "rows"

    def __str__(self) -> str:
        return "vector copies of contiguous rows"

    def generate(self, source: Value, destination: Value, arguments: Value, ahead: Value, target: Target) -> None:
        code, width = source.code, _ARGUMENTS.read(arguments).width

        def by_memcpy(start: Value, end: Value) -> None:
            code.call("memcpy", POINTER, end, start, width)

        def by_lines(start: Value, end: Value) -> None:
            with code.overlapping_loop(width, LINE) as offset:
                (start + offset + ahead).prefetch()
                (end + offset + WRITE_AHEAD).prefetch(write=True)
                (end + offset).store((start + offset).load(integers(1, LINE)))

        for long in code.cases((width >= _MEMCPY_BYTES) & ahead.equals(0)):
            _each_element(source, destination, arguments, by_memcpy if long else by_lines)


def _each_element(source: Value, destination: Value, arguments: Value, move: _Move) -> None:
    fields = _ARGUMENTS.read(arguments)
    with fields["outer"].each() as (source_offset, destination_offset):
        start, end = Variable(source + source_offset), Variable(destination + destination_offset)
        with source.code.loop(fields.count):
            move(start.get(), end.get())
            start.set(start.get() + fields.source_step)
            end.set(end.get() + fields.destination_step)


def fit_moves(problem: Problem) -> Fit:
    """Serves every problem."""
    chunk = previous_power_of_two(problem.width)
    kernel = Rows() if problem.width >= LINE else Gather(chunk, chunk == problem.width)
    return Fit(kernel, [1] * len(problem.loops), _pack)


def _pack(piece: Sequence[Loop], width: int) -> list[int]:
    outer = list(piece)
    inner = max(piece, key=lambda loop: min(loop.extent, _LONG_LOOP), default=Loop(1, 0, 0))
    if outer:
        outer.remove(inner)
    words = {"width": width, "count": inner.extent, "source_step": inner.source, "destination_step": inner.destination}
    return _ARGUMENTS.pack(words, outer=(source_offsets(outer), destination_offsets(outer)))
