"""The CPU's loops over elements, which reduce and normalise, and the `CallSpec` that holds their addresses."""

from collections.abc import Callable

import numpy as np

from restride.caches import cached
from restride.collectives import tuning
from restride.collectives.host.structs import LINE, CallSpec, new_struct
from restride.collectives.reduction import (
    FLOATS,
    add_residual,
    inverse_rms,
    reduce_elements,
    require_reducible,
    scale_elements,
)
from restride.collectives.signature import ALL_REDUCE, BYTE, KINDS, REDUCE_SCATTER, RMS_NORM, CallSignature
from restride.jit import compiler
from restride.jit.casts import decode
from restride.jit.code import I64, POINTER, VOID, Code, Type, Value, Variable, integers
from restride.jit.structs import WORD
from restride.jit.target import Target, host_target

# A row's squares are added up in this many interleaved sums on any instruction set, so that all give the same bits.
_PARTIAL_SUMS = 64


@cached
def load_reducer(dtype: np.dtype, op: str, world_size: int, target: Target) -> int:
    """The address of `reduce(destination, sources, nbytes)`. The destination may be exactly one of the sources."""
    return _load_combiner(lambda parts, _: reduce_elements(parts, dtype, op, target), dtype, world_size, target)


@cached
def load_adder(dtype: np.dtype, world_size: int, target: Target) -> int:
    """The address of `add(residual, sources, nbytes)`."""

    def add(parts: list[Value], residual: Value) -> Value:
        return add_residual(parts, residual.load(parts[0].type), dtype, target)

    return _load_combiner(add, dtype, world_size, target)


def _load_combiner(combine: Callable[[list[Value], Value], Value], dtype: np.dtype, count: int, target: Target) -> int:
    """`combine` is given the elements of the `count` sources, and the place for its result."""
    code = Code()
    with code.function("combine", VOID, POINTER, POINTER, I64) as (destination, table, nbytes):
        sources = [(table + rank * WORD).load(POINTER) for rank in range(count)]

        def combine_at(offset: Value, lanes: int) -> None:
            contributions = [(source + offset).load(integers(dtype.itemsize, lanes)) for source in sources]
            (destination + offset).store(combine(contributions, destination + offset))

        lanes = target.vector_bytes // (4 if dtype.name in FLOATS[:2] else dtype.itemsize)
        whole_lines = nbytes & -LINE
        with code.loop(whole_lines, step=LINE) as line:
            ahead = (line + tuning.PREFETCH_BYTES).minimum(nbytes - 1)
            for source in sources if tuning.PREFETCH_BYTES else ():
                (source + ahead).prefetch()
            for start in range(0, LINE, lanes * dtype.itemsize):
                combine_at(line + start, lanes)
        with code.loop(nbytes, start=whole_lines, step=dtype.itemsize) as offset:
            combine_at(offset, 0)
    return compiler.load(str(code), target, "combine")


@cached
def load_normaliser(dtype: np.dtype, target: Target) -> int:
    """The address of `normalise(out, residual, weight, hidden, eps)`, for one row. `eps` is a float32's bits."""
    code, lanes = Code(), target.vector_bytes // 4
    with code.function("normalise", VOID, POINTER, POINTER, POINTER, I64, I64) as (out, residual, weight, hidden, eps):

        def read(array: Value, index: Value, lanes: int) -> Value:
            return (array + index * dtype.itemsize).load(integers(dtype.itemsize, lanes))

        def add_square(total: Variable, index: Value, lanes: int) -> None:
            number = decode(read(residual, index, lanes), dtype, target)
            total.set(total.get() + number * number)

        whole = hidden & -_PARTIAL_SUMS
        partials = [Variable(code.constant(Type("float", lanes), 0.0)) for _ in range(_PARTIAL_SUMS // lanes)]
        with code.loop(whole, step=_PARTIAL_SUMS) as index:
            for position, partial in enumerate(partials):
                add_square(partial, index + position * lanes, lanes)
            # These lines arrive while the squares are added, which needs nothing from memory.
            for line in range(0, _PARTIAL_SUMS * dtype.itemsize, LINE):
                (out + (index * dtype.itemsize + line)).prefetch(write=True)
        squares = Variable(_add_halves([partial.get() for partial in partials]))
        with code.loop(hidden, start=whole) as index:
            add_square(squares, index, 0)

        factor = inverse_rms(squares.get(), hidden, eps.resize(32).cast("bitcast", "float"))
        for start, stop, width in ((code.word(0), hidden & -lanes, lanes), (hidden & -lanes, hidden, 0)):
            with code.loop(stop, start=start, step=width or 1) as index:
                scaled = scale_elements(read(residual, index, width), factor, read(weight, index, width), dtype, target)
                (out + index * dtype.itemsize).store(scaled)
    return compiler.load(str(code), target, "normalise")


def _add_halves(vectors: list[Value]) -> Value:
    """The sum of all lanes: the second half is added to the first until one is left."""
    while half := len(vectors) // 2:
        vectors = [low + high for low, high in zip(vectors[:half], vectors[half:])]
    total = vectors[0]
    while half := total.type.lanes // 2:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total.bitcast(Type("float"))


@cached
def call_spec(
    kind: str,
    world_size: int,
    dtype: np.dtype = BYTE,
    op: str = "sum",
    algorithm: str = "one_shot",
    root: int = 0,
    eps: float = 0.0,
) -> np.ndarray:
    """The bytes of a `CallSpec`, for `Channel.run`. For a reduction, `dtype` must be in native byte order."""
    (made, memory), call, target = new_struct(CallSpec), CallSignature.of(kind, dtype, op, root, eps), host_target()
    made.update(kind=KINDS.index(kind), call=call.call, dtype=call.dtype, root=root)
    if ALL_REDUCE <= made.kind <= REDUCE_SCATTER:
        require_reducible(dtype, op)
        made.reduce = load_reducer(dtype, op, world_size, target)
    if made.kind == RMS_NORM:
        made.add_all, made.add_sum = load_adder(dtype, world_size, target), load_adder(dtype, 1, target)
        made.normalise = load_normaliser(dtype, target)
    threshold = tuning.norm_two_shot_bytes if made.kind == RMS_NORM else tuning.two_shot_bytes
    automatic = threshold(world_size, dtype.name in FLOATS[:2])
    made.two_shot_bytes = {"auto": automatic, "one_shot": tuning.NEVER, "two_shot": 0}[algorithm]
    return memory
