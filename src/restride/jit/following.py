"""Following one of the recipes of `recipes.py`, in native code."""

from typing import Annotated, cast

from restride.jit import externs as c
from restride.jit import recipes
from restride.jit.arena import Arena, reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address, bit_length, difference_overflows, product_overflows, sum_overflows
from restride.jit.structs import WORD, Array, Inline, Struct


class _Step(Struct):
    kind: int
    left: int
    right: int
    otherwise: int


class _Recipe(Struct):
    longest: int
    steps: Annotated[Array[_Step], Inline()]


def follow(arena: Arena, packed: Object, inputs: Array[int], count: int) -> Array[int]:
    """The recipe's outputs. Null if `packed` is 0 or empty, has no branch for these inputs, or overflows on them."""
    if not packed or not c.PyBytes_Size(packed):
        return NULL
    recipe = cast(_Recipe, c.PyBytes_AsString(packed))
    outputs = cast(Array[int], reserve(arena, (count + 2 * recipe.longest) * WORD))
    if not outputs:
        return NULL
    numbers = cast(Array[int], address(outputs) + recipe.longest * WORD)
    c.memcpy(address(numbers), address(inputs), count * WORD)
    # Only the outputs need to last, so the rest goes back to the arena.
    arena.free = address(outputs) + _run(recipe.steps, numbers, count, outputs) * WORD
    return outputs if arena.free > address(outputs) else NULL


def _run(steps: Array[_Step], numbers: Array[int], count: int, outputs: Array[int]) -> int:
    """Gives the number of outputs, or 0."""
    at, output_count = 0, 0
    while True:
        step, at = steps[at], at + 1
        kind = step.kind
        if kind == recipes.OUTPUT:
            outputs[output_count], output_count = numbers[step.left], output_count + 1
            continue
        if kind == recipes.CONSTANT:
            numbers[count], count = step.left, count + 1
            continue
        if kind == recipes.END:
            return output_count
        left, right = numbers[step.left], step.right if kind == recipes.IS else numbers[step.right]
        if kind >= recipes.IS:
            truth = left < right if recipes.LESS <= kind <= recipes.NOT_LESS else left == right
            if truth == (kind == recipes.NOT_LESS) | (kind == recipes.UNEQUAL):
                if not step.otherwise:
                    return 0
                at = step.otherwise
            continue
        overflows = 0
        if kind == recipes.ADD:
            result, overflows = left + right, sum_overflows(left, right)
        elif kind == recipes.SUBTRACT:
            result, overflows = left - right, difference_overflows(left, right)
        elif kind == recipes.MULTIPLY:
            result, overflows = left * right, product_overflows(left, right)
        elif kind >= recipes.AND:
            result = _of_bits(kind, left, right)
        elif right <= 0:
            return 0
        else:
            # Python rounds down.
            is_inexact = left % right < 0
            result = left // right - is_inexact if kind == recipes.DIVIDE else left % right + is_inexact * right
        if overflows:
            return 0
        numbers[count], count = result, count + 1


def _of_bits(kind: int, left: int, right: int) -> int:
    if kind == recipes.AND:
        return left & right
    if kind == recipes.OR:
        return left | right
    if kind == recipes.SHIFT_LEFT:
        return left << right
    if kind == recipes.SHIFT_RIGHT:
        return left >> right
    return min(left, right) if kind == recipes.MINIMUM else bit_length(left)
