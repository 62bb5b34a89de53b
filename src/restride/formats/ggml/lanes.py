"""Generated arithmetic on vectors that have a block in each lane, and the scratch memory that it works in."""

from collections.abc import Callable, Iterator

import numpy as np

from restride.formats.format import as_bits, as_float, magnitude
from restride.jit import casts
from restride.jit.code import Number, Type, Value, Variable
from restride.jit.target import Target

HALF = np.dtype(np.float16)
# Next to this float the last bit is worth 1, so adding it rounds to nearest even.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# From this magnitude on, the sum may leave that float's binade.
WRAPS_FROM = 2.0**22 - 1
_MANTISSA = (1 << 23) - 1
_ALIGNMENT = 16


class Rows:
    """An array of vectors in scratch."""

    def __init__(self, start: Value, type: Type, count: int) -> None:
        self._start, self._type, self.count = start, type, count

    def address(self, row: Value | int) -> Value:
        return self._start + row * self._type.nbytes

    def __getitem__(self, row: Value | int) -> Value:
        return self.address(row).load(self._type, _ALIGNMENT)

    def __setitem__(self, row: Value | int, vector: Value) -> None:
        self.address(row).store(vector, _ALIGNMENT)

    def part(self, index: Value, count: int) -> "Rows":
        return Rows(self.address(index * count), self._type, count)


class Lanes:
    """Makes vectors of `count` lanes. `scratch` has room for `capacity` of them."""

    def __init__(self, count: int, scratch: Value, capacity: int, target: Target) -> None:
        self.code, self.count, self._target = scratch.code, count, target
        self._scratch, self._capacity, self._used = Rows(scratch, Type("i32", count), capacity), capacity, 0

    def rows(self, count: int, element: str = "float") -> Rows:
        start, self._used = self._used, self._used + count
        assert self._used <= self._capacity, "the body reserves too little scratch"
        return Rows(self._scratch.address(start), Type(element, self.count), count)

    def constant(self, number: float) -> Value:
        return self.code.constant(Type("float", self.count), float(np.float32(number)))

    def variables(self, *numbers: float) -> list[Variable]:
        return [Variable(self.constant(number)) for number in numbers]

    def each(self, rows: Rows, unrolled: int = 1) -> Iterator[Value]:
        """Generates a loop over the rows' indices."""
        with self.code.loop(rows.count, step=unrolled) as first:
            for offset in range(unrolled):
                yield first + offset

    def words(self, codes: Rows, code_at: Callable[[Value], Value]) -> Iterator[tuple[Value, Value]]:
        """Generates a loop over `codes`. Gives each index, and the word of its four codes, which must be below 256."""
        for at in self.each(codes):
            first, second, third, fourth = (code_at(at * 4 + offset) for offset in range(4))
            yield at, (first | second << 8) | (third << 16 | fourth << 24)

    def to_half(self, number: Value) -> Value:
        return casts.encode(number, HALF, self._target).resize(32)

    def from_half(self, bits: Value) -> Value:
        return casts.decode(bits.resize(16), HALF, self._target)

    def extreme(self, values: Rows) -> Value:
        """The first value that has the largest magnitude, with its sign. NaNs are passed over, and zeros give +0."""
        largest, found = self.variables(0, 0)
        for at in self.each(values, 4):
            value = values[at]
            size = absolute(value)
            found.set((size > largest.get()).select(value, found.get()))
            largest.set(size.maximum(largest.get()))
        return found.get()

    def bounds(self, values: Rows) -> tuple[Value, Value]:
        """The least and the greatest value. Of two zeros, the first counts."""
        least, greatest = Variable(values[0]), Variable(values[0])
        for at in self.each(values, 4):
            value = values[at]
            least.set(value.minimum(least.get()))
            greatest.set(value.maximum(greatest.get()))
        return least.get(), greatest.get()


def absolute(number: Value) -> Value:
    return as_float(magnitude(as_bits(number)))


def divide(dividend: Number, divisor: Number) -> Value:
    model = dividend if isinstance(dividend, Value) else divisor
    assert isinstance(model, Value)
    return model.like(dividend).binary("div", divisor)


def accumulate(total: Variable, term: Value) -> None:
    total.set(total.get() + term)


def update(condition: Value, *changes: tuple[Variable, Value]) -> None:
    """Set each variable in the lanes where `condition` holds."""
    for variable, value in changes:
        variable.set(condition.select(value, variable.get()))


def any_lane(condition: Value) -> Value:
    return condition.bitcast(Type(f"i{condition.type.lanes}")).differs(0)


def nearest(number: Value) -> Value:
    """The nearest integer, as ggml finds it. From 2^22 on it wraps: an infinity gives -2^22, and a NaN gives 0."""
    return (as_bits(number + _ROUNDER) & _MANTISSA) - (1 << 22)


def nearest_level(number: Value, lowest: int, highest: int, may_wrap: bool = True) -> Value:
    """`nearest`, clamped, as a float. It is quicker if the number is known to be below `WRAPS_FROM` in magnitude."""
    bits = as_bits(number + _ROUNDER)
    if may_wrap:
        bits = bits & _MANTISSA | _ROUNDER_BITS & ~_MANTISSA
    return as_float(bits.maximum(_ROUNDER_BITS + lowest).minimum(_ROUNDER_BITS + highest)) - _ROUNDER


def to_integer(number: Value) -> Value:
    return number.cast("fptosi", "i32")


def to_float(integer: Value) -> Value:
    return integer.cast("sitofp", "float")
