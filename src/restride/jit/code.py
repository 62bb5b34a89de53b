"""A thin layer over LLVM IR, so that a generator reads like the loop that it writes."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    """A scalar, or a vector if it has `lanes`."""

    element: str
    lanes: int = 0

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def is_pointer(self) -> bool:
        return self.element.startswith("ptr")

    @property
    def element_bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def nbytes(self) -> int:
        return self.element_bits * max(self.lanes, 1) // 8

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{self.element_bits}"

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element


VOID, POINTER, BIT, I32, I64 = Type("void"), Type("ptr"), Type("i1"), Type("i32"), Type("i64")


def integers(nbytes: int, lanes: int = 0) -> Type:
    return Type(f"i{8 * nbytes}", lanes)


Number: TypeAlias = "Value | int | float"


class Value:
    """An SSA value. Comparisons are signed; `//`, `%` and `>>` are unsigned. A pointer plus an integer moves bytes."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is unknown while generating: use Code.when or Value.select")

    def like(self, other: Number) -> Value:
        return other if isinstance(other, Value) else self.code.constant(self.type, other)

    def binary(self, operation: str, other: Number) -> Value:
        prefix = "f" if self.type.is_float else ""
        return self.code.emit(self.type, f"{prefix}{operation} {self}, {self.like(other).name}")

    def compare(self, integer_test: str, float_test: str, other: Number) -> Value:
        test = f"fcmp {float_test}" if self.type.is_float else f"icmp {integer_test}"
        return self.code.emit(self.type.of("i1"), f"{test} {self}, {self.like(other).name}")

    def __add__(self, other: Number) -> Value:
        if not self.type.is_pointer:
            return self.binary("add", other)
        offset = other if isinstance(other, Value) else self.code.constant(I64, other)
        return self.code.emit(self.type, f"getelementptr i8, {self}, {offset}")

    def __sub__(self, other: Number) -> Value:
        return self + -other if self.type.is_pointer else self.binary("sub", other)

    def __neg__(self) -> Value:
        return self.like(0) - self

    def __mul__(self, other: Number) -> Value:
        return self.binary("mul", other)

    def __floordiv__(self, other: Number) -> Value:
        return self.binary("udiv", other)

    def __mod__(self, other: Number) -> Value:
        return self.binary("urem", other)

    def __and__(self, other: Number) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Number) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Number) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self.binary("xor", -1)

    def __lshift__(self, other: Number) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Number) -> Value:
        return self.binary("lshr", other)

    def __lt__(self, other: Number) -> Value:
        return self.compare("slt", "olt", other)

    def __le__(self, other: Number) -> Value:
        return self.compare("sle", "ole", other)

    def __gt__(self, other: Number) -> Value:
        return self.compare("sgt", "ogt", other)

    def __ge__(self, other: Number) -> Value:
        return self.compare("sge", "oge", other)

    def equals(self, other: Number) -> Value:
        return self.compare("eq", "oeq", other)

    def differs(self, other: Number) -> Value:
        return self.compare("ne", "une", other)

    def select(self, if_true: Value, if_false: Number) -> Value:
        return self.code.emit(if_true.type, f"select {self}, {if_true}, {if_true.like(if_false)}")

    def minimum(self, other: Number) -> Value:
        return (self < other).select(self, other)

    def maximum(self, other: Number) -> Value:
        return (self > other).select(self, other)

    def cast(self, operation: str, element: str) -> Value:
        """Apply one of LLVM's casts to each lane."""
        type = self.type.of(element)
        return self if type == self.type else self.code.emit(type, f"{operation} {self} to {type}")

    def resize(self, bits: int, signed: bool = False) -> Value:
        return self.cast("trunc" if bits < self.type.element_bits else "sext" if signed else "zext", f"i{bits}")

    def bitcast(self, type: Type) -> Value:
        return self if type == self.type else self.code.emit(type, f"bitcast {self} to {type}")

    def as_units(self, nbytes: int) -> Value:
        """The same bits as a vector of `nbytes`-byte integers."""
        return self.bitcast(integers(nbytes, self.type.nbytes // nbytes))

    def fenced(self) -> Value:
        """The same vector, hidden from LLVM, which would merge two cheap shuffles around it into a costly one."""
        return self.bitcast(Type("float", self.type.nbytes // 4)).intrinsic("arithmetic.fence").bitcast(self.type)

    def address(self) -> Value:
        return self.cast("ptrtoint", "i64")

    def shuffle(self, indices: Sequence[int | None], other: Value | None = None) -> Value:
        """Pick lanes of this vector, then of `other`. None leaves a lane undefined."""
        if other is None and list(indices) == list(range(self.type.lanes)):
            return self
        mask = ", ".join("i32 poison" if index is None else f"i32 {index}" for index in indices)
        second = f"{self.type} poison" if other is None else other
        type = Type(self.type.element, len(indices))
        return self.code.emit(type, f"shufflevector {self}, {second}, <{len(indices)} x i32> <{mask}>")

    def splat(self, lanes: int) -> Value:
        single = Type(self.type.element, 1)
        return self.code.emit(single, f"insertelement {single} poison, {self}, i32 0").shuffle([0] * lanes)

    def intrinsic(self, name: str, *others: Value) -> Value:
        return self.code.call(f"llvm.{name}.{self.type.suffix}", self.type, self, *others)

    def load(self, type: Type = I64, align: int = 1) -> Value:
        return self.code.emit(type, f"load {type}, {self}, align {align}")

    def store(self, value: Value, align: int = 1) -> None:
        self.code.statement(f"store {value}, {self}, align {align}")

    def stream(self, value: Value) -> None:
        """Store a vector, at an address aligned to its size, past the caches."""
        self.code.statement(f"store {value}, {self}, align {value.type.nbytes}, !nontemporal !{{i32 1}}")

    def prefetch(self, write: bool = False, level: int = 1) -> None:
        """Ask for a line in L1 or L2. It may lie anywhere: a prefetch never faults."""
        flags = (self.code.constant(I32, flag) for flag in (int(write), 4 - level, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, *flags)

    def atomic_load(self) -> Value:
        return self.code.emit(I64, f"load atomic i64, {self} acquire, align 8")

    def atomic_store(self, value: Value | int) -> None:
        self.code.statement(f"store atomic {self.code.word(value)}, {self} release, align 8")

    def atomic_update(self, operation: str, value: Value | int) -> Value:
        """Apply `add`, `xchg` or the like to the word here, and return what it held."""
        return self.code.emit(I64, f"atomicrmw {operation} {self}, {self.code.word(value)} seq_cst")

    def compare_and_swap(self, expected: Value | int, new: Value | int) -> Value:
        """Whether the word here held `expected`, and so now holds `new`."""
        words = f"{self.code.word(expected)}, {self.code.word(new)}"
        pair = self.code.emit(Type("{i64, i1}"), f"cmpxchg {self}, {words} seq_cst seq_cst")
        return self.code.emit(BIT, f"extractvalue {pair}, 1")


class Variable:
    """A value that changes in a loop or a branch. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._slot = initial.code.stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Value | int) -> None:
        self._slot.store(value if isinstance(value, Value) else self._slot.code.constant(self._type, value))


class Code:
    """One LLVM module under construction. `str()` gives its text."""

    def __init__(self) -> None:
        self._declarations: dict[str, str] = {}
        self._functions: list[str] = []
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def __str__(self) -> str:
        return "\n".join([*self._declarations.values(), *self._functions])

    @contextmanager
    def function(self, name: str, result: Type, *parameters: Type, prefix: str = "") -> Iterator[list[Value]]:
        """Define a function. One that returns a value must end in `finish`."""
        values = [Value(self, type, f"%{self.fresh('parameter')}") for type in parameters]
        self._allocas, self._lines = [], []
        self._declarations[name] = ""
        yield values
        self.statement("ret void" if result == VOID else "unreachable")
        head = f"define {prefix} {result} @{name}({', '.join(map(str, values))}) nounwind {{"
        self._functions.append("\n".join([head, *self._allocas, *self._lines, "}"]))

    def emit(self, type: Type, instruction: str) -> Value:
        value = Value(self, type, f"%{self.fresh('v')}")
        self.statement(f"{value.name} = {instruction}")
        return value

    def statement(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def constant(self, type: Type, number: int | float | Sequence[int]) -> Value:
        if not isinstance(number, int | float):
            return Value(self, type, f"<{', '.join(f'{type.element} {lane}' for lane in number)}>")
        if type.is_pointer:
            return Value(self, type, "null")
        text = f"0x{struct.pack('>d', number).hex()}" if type.is_float else str(number)
        return Value(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def word(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def declare(self, name: str, declaration: str) -> None:
        self._declarations.setdefault(name, declaration)

    def symbol(self, name: str) -> Value:
        """The address of a function of this module, or of a global that the linker supplies."""
        self.declare(name, f"@{name} = external global i8")
        return Value(self, POINTER, f"@{name}")

    def call(self, function: str | Value, result: Type, *arguments: Value) -> Value:
        if isinstance(function, str):
            types = ", ".join(str(argument.type) for argument in arguments)
            self.declare(function, f"declare {result} @{function}({types})")
        name = f"@{function}" if isinstance(function, str) else function.name
        instruction = f"call {result} {name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, instruction)
        self.statement(instruction)
        return Value(self, VOID, "")

    def stack(self, type: Type, align: int = 8) -> Value:
        slot = Value(self, POINTER, f"%{self.fresh('slot')}")
        self._allocas.append(f"  {slot.name} = alloca {type}, align {align}")
        return slot

    def buffer(self, nbytes: int) -> Value:
        return self.stack(Type(f"[{nbytes} x i8]"), align=64)

    def finish(self, value: Value | None = None) -> None:
        """Return from the function."""
        self.statement("ret void" if value is None else f"ret {value}")
        self.label(self.fresh("unreached"))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.fresh("then"), self.fresh("endif")
        self.statement(f"br {condition}, label %{body}, label %{after}")
        self.label(body)
        yield
        self.enter(after)

    def cases(self, condition: Value) -> Iterator[bool]:
        """Generate both arms of a branch: the body of the `for` runs once with True and once with False."""
        taken, other, after = self.fresh("then"), self.fresh("else"), self.fresh("endif")
        self.statement(f"br {condition}, label %{taken}, label %{other}")
        for label in (taken, other):
            self.label(label)
            yield label == taken
            self.jump(after)
        self.label(after)

    @contextmanager
    def forever(self) -> Iterator[Exit]:
        """Repeat the body until the `Exit` that it is given is taken."""
        body, after = self.fresh("repeat"), self.fresh("done")
        self.enter(body)
        yield Exit(self, after)
        self.jump(body)
        self.label(after)

    @contextmanager
    def loop(self, stop: Value | int, *, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        first = stop.like(start) if isinstance(stop, Value) else self.word(start)
        counter = Variable(first)
        with self.when(first < stop), self.forever() as exit:
            index = counter.get()
            yield index
            following = index + step
            counter.set(following)
            exit.when(following >= stop)

    @contextmanager
    def overlapping_loop(self, count: Value, step: int) -> Iterator[Value]:
        """Cover `count` items, at least `step`, in whole steps: the last one moves back instead of running over."""
        last = count - step
        with self.loop(count, step=step) as index:
            yield index.minimum(last)

    def jump_if(self, condition: Value, label: str) -> None:
        stay = self.fresh("stay")
        self.statement(f"br {condition}, label %{label}, label %{stay}")
        self.label(stay)

    def jump(self, label: str) -> None:
        self.statement(f"br label %{label}")

    def enter(self, label: str) -> None:
        """Carry on into a new block."""
        self.jump(label)
        self.label(label)

    def label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"


class Exit(NamedTuple):
    code: Code
    label: str

    def when(self, condition: Value) -> None:
        self.code.jump_if(condition, self.label)
