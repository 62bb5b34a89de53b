"""Finding the recipe for a call's change of view, and following it."""

from typing import Annotated, cast

from restride.backends.cpu.batch import Batch
from restride.jit import externs as c
from restride.jit.arena import keep
from restride.jit.externs import Object, Tuple
from restride.jit.following import follow
from restride.jit.native import (
    NULL,
    address,
    local,
    local_words,
    python_object,
)
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.runtime.native.arrays import Strided, new_tuple, type_of

_MAX_INPUTS, _MAX_KEY, _MAX_DEPTH = 320, 64, 2
# The arguments' structure as digits in base 4: `(1, ("a", 2))` is _INTEGER, _OPEN, _OTHER, _INTEGER, _CLOSE.
_INTEGER, _OTHER, _OPEN, _CLOSE = range(4)
_RECIPES, _LEARN = (python_object(name, name) for name in ("recipes", "learn"))


class OutlineAxis(Struct):
    """One step along it moves `source` bytes in the input, and `step` along `dim` of the result."""

    extent: int
    source: int
    dim: int
    step: int


class _RecipeCall(Struct):
    """A recipe's inputs, and its key: the objects that are not integers, and numbers that say where those stand."""

    input_count: int
    key_length: int
    digits: int
    key: Annotated[Array[int], Inline(_MAX_KEY)]
    inputs: Annotated[Array[int], Inline(_MAX_INPUTS)]


def outline_of(batch: Batch, context: Object, change: Object, arguments: Object, source: Strided) -> Array[int]:
    """The outputs of `runtime.context.outline` for this call."""
    call = local(_RecipeCall)
    call.key[0], call.key[1], call.key_length = change, source.dtype, 2
    call.digits = (1024 + source.gpu) * 128 + source.rank
    call.inputs[0], call.input_count = source.data, 1 + 2 * source.rank
    for dim in range(source.rank):
        call.inputs[1 + dim], call.inputs[1 + source.rank + dim] = source.shape[dim], source.strides[dim]
    if not (_take_apart(batch, call, arguments, 0) and _add_digits(batch, call)):
        return NULL
    key = new_tuple(batch, call.key, call.key_length)
    table = keep(batch, c.PyObject_GetAttr(context, _RECIPES)) if key else 0
    recipe = keep(batch, c.PyObject_GetItem(table, key)) if table else 0
    outputs = follow(batch, recipe, call.inputs, call.input_count)
    if outputs or c.PyErr_Occurred():
        return outputs
    given = local_words(6)
    given[0], given[1], given[2], given[3] = context, key, arguments, keep(batch, c.PyLong_FromSsize_t(source.rank))
    given[4] = keep(batch, c.PyLong_FromSsize_t(source.gpu))
    given[5] = keep(batch, c.PyBytes_FromStringAndSize(address(call.inputs), call.input_count * WORD))
    if not (given[3] and given[4] and given[5]):
        return NULL
    return follow(
        batch, keep(batch, c.PyObject_VectorcallMethod(_LEARN, given, 6, NULL)), call.inputs, call.input_count
    )


def _take_apart(batch: Batch, call: _RecipeCall, items: Object, depth: int) -> bool:
    for position in range(cast(Tuple, items).length):
        item = cast(Tuple, items).items[position]
        kind = type_of(item)
        if call.input_count == _MAX_INPUTS or call.key_length > _MAX_KEY - 4:
            return False
        if call.digits >> 52 and not _add_digits(batch, call):
            return False
        if kind == c.INT:
            call.inputs[call.input_count] = c.PyLong_AsSsize_t(item)
            if call.inputs[call.input_count] == -1 and c.PyErr_Occurred():
                c.PyErr_Clear()
                return False
            call.input_count, call.digits = call.input_count + 1, call.digits * 4 + _INTEGER
        elif kind == c.TUPLE and depth < _MAX_DEPTH:
            call.digits = call.digits * 4 + _OPEN
            if not _take_apart(batch, call, item, depth + 1):
                return False
            call.digits = call.digits * 4 + _CLOSE
        elif kind == c.STR or item == c.NONE:
            call.key[call.key_length] = item
            call.key_length, call.digits = call.key_length + 1, call.digits * 4 + _OTHER
        else:
            return False
    return True


def integer_of(item: Object) -> int:
    """The value of `item`, or -2**63 if it is not an `int` that fits in 64 bits."""
    number = c.PyLong_AsSsize_t(item) if type_of(item) == c.INT else -1 << 63
    if number == -1 and c.PyErr_Occurred():
        c.PyErr_Clear()
        return -1 << 63
    return number


def _add_digits(batch: Batch, call: _RecipeCall) -> bool:
    number = keep(batch, c.PyLong_FromSsize_t(call.digits))
    call.key[call.key_length] = number
    call.key_length, call.digits = call.key_length + 1, 1
    return number != 0
