"""Recipes: a Python function as a list of steps on integers, which native code can follow for any size.

The function, such as a change of view, is run once on numbers that record what is done with them. Arithmetic becomes
steps, and each comparison a guard. `select_copy(x, 0, 5)` gives a recipe that holds while the dim is 0, the index is
not negative, and the extent is larger. A call that fails a guard is traced too, and its steps branch off at that guard.
"""

import array
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from restride.jit.structs import WORD
from restride.layout.standin import Operator, StandIn, computing

# A step is four words: one of the kinds below, two operands, and for a guard the step to go to if it fails, or 0.
# A recipe begins with one word more: the length of its longest branch.
# An operand is a position among the inputs and then the steps' results so far, unless it is called a value below.
(
    CONSTANT,  # a value
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    REMAINDER,
    AND,
    OR,
    SHIFT_LEFT,  # drops what does not fit in a word
    SHIFT_RIGHT,
    MINIMUM,
    BIT_LENGTH,
    IS,  # the guard that a number has a value
    LESS,
    NOT_LESS,
    EQUAL,
    UNEQUAL,
    OUTPUT,
    END,
) = range(19)
STEP_WORDS = 4

_ARITHMETIC: dict[Operator, int] = {
    operator.add: ADD,
    operator.sub: SUBTRACT,
    operator.mul: MULTIPLY,
    operator.floordiv: DIVIDE,
    operator.mod: REMAINDER,
    operator.and_: AND,
    operator.or_: OR,
    operator.lshift: SHIFT_LEFT,
    operator.rshift: SHIFT_RIGHT,
    min: MINIMUM,
}
# A recipe with this many steps, which takes hundreds of branches, starts afresh.
_MAX_STEPS = 1 << 17

_Step = tuple[int, int, int]


class _Tape:
    def __init__(self, input_count: int) -> None:
        self.steps: list[_Step] = []
        self._results: dict[_Step, int] = {}
        self._count = input_count

    def record(self, kind: int, left: int, right: int = 0) -> int:
        """Add a step unless it is there already, and give the number of its result."""
        step = kind, left, right
        if step not in self._results:
            self.steps.append(step)
            self._results[step] = self._count
            self._count += kind < IS
        return self._results[step]

    def operand(self, number: Any) -> int:
        return number.position if type(number) is TracedInteger else self.record(CONSTANT, number)


class TracedInteger(StandIn):
    def __init__(self, tape: _Tape, position: int, value: int) -> None:
        self.tape, self.position, self.value, self.is_fixed = tape, position, value, False

    def compute(self, operation: Operator, left: Any, right: Any) -> Any:
        left, right, kind = _settled(left), _settled(right), _ARITHMETIC[operation]
        value = operation(_value(left), _value(right))
        if type(left) is int and type(right) is int:
            return value
        for first, second in ((left, right), (right, left))[: 2 if kind in (ADD, MULTIPLY) else 1]:
            if type(second) is int and (second, kind) in ((0, MULTIPLY), (1, REMAINDER)):
                return value
            if type(second) is int and (second, kind) in ((0, ADD), (0, SUBTRACT), (1, MULTIPLY), (1, DIVIDE)):
                return first
        if kind in (DIVIDE, REMAINDER) and type(right) is int and right > 0 and right.bit_count() == 1:
            kind, right = (SHIFT_RIGHT, right.bit_length() - 1) if kind == DIVIDE else (AND, right - 1)
        position = self.tape.record(kind, self.tape.operand(left), self.tape.operand(right))
        return TracedInteger(self.tape, position, value)

    __and__, __rand__ = computing(operator.and_)
    __or__, __ror__ = computing(operator.or_)
    __lshift__, __rlshift__ = computing(operator.lshift)
    __rshift__, __rrshift__ = computing(operator.rshift)

    def bit_length(self) -> Any:
        """Of a number that is not negative."""
        return TracedInteger(self.tape, self.tape.record(BIT_LENGTH, self.position), self.value.bit_length())

    def decide(self, comparison: Operator, left: Any, right: Any) -> bool:
        left, right = _settled(left), _settled(right)
        truth: bool = comparison(_value(left), _value(right))
        if left is not right and TracedInteger in (type(left), type(right)):
            kind = (LESS if comparison is operator.lt else EQUAL) + (not truth)
            self.tape.record(kind, self.tape.operand(left), self.tape.operand(right))
        return truth

    def __index__(self) -> int:
        self.tape.record(IS, self.position, self.value)
        self.is_fixed = True
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def smaller(first: Any, second: Any) -> Any:
    """`min` of two integers, as a step. Python's own would give a guard, and so twice the branches."""
    traced = next((number for number in (first, second) if type(number) is TracedInteger), None)
    return min(first, second) if traced is None else traced.compute(min, first, second)


def _value(number: Any) -> Any:
    return number.value if type(number) is TracedInteger else number


def _settled(number: Any) -> Any:
    return number.value if type(number) is TracedInteger and number.is_fixed else number


def extend(recipe: bytes, function: Callable[[Iterator[int]], Sequence[Any]], inputs: Sequence[int]) -> bytes:
    """`recipe`, with the branch that `function` takes on `inputs`. The numbers that it returns are the outputs."""
    tape = _Tape(len(inputs))
    numbers: list[Any] = [TracedInteger(tape, position, value) for position, value in enumerate(inputs)]
    outputs = [tape.operand(number) for number in function(iter(numbers))]
    steps = [*tape.steps, *((OUTPUT, output, 0) for output in outputs), (END, 0, 0)]
    words = array.array("q", recipe if len(recipe) < _MAX_STEPS * STEP_WORDS * WORD else b"")
    longest = max(len(steps), words.pop(0) if words else 0)
    at = shared = 0
    while words and shared < len(steps):
        if tuple(words[at : at + 3]) == steps[shared]:
            at, shared = at + STEP_WORDS, shared + 1
        elif words[at + 3]:
            at = words[at + 3] * STEP_WORDS
        else:
            words[at + 3] = len(words) // STEP_WORDS
            break
    words.extend(word for step in steps[shared:] for word in (*step, 0))
    words.insert(0, longest)
    return words.tobytes()


def with_numbers(arguments: Any, numbers: Iterator[int]) -> Hashable:
    """Nested tuples, with the next of `numbers` in place of each integer."""
    if type(arguments) is tuple:
        return tuple([with_numbers(part, numbers) for part in arguments])
    return next(numbers) if type(arguments) is int else arguments
