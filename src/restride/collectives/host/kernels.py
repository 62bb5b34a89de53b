"""The CPU's loops over elements, which reduce, and the `CallSpec` that holds the addresses of a call's kernels."""

from collections.abc import Callable

import numpy as np

from restride.caches import cached
from restride.collectives import tuning
from restride.collectives.host.norm_kernels import load_encoder, load_measurer, load_normaliser, load_scale_chooser
from restride.collectives.host.structs import LINE, CallSpec, new_struct
from restride.collectives.reduction import (
    FLOATS,
    add_residual,
    by_alternate_lanes,
    reduce_elements,
    require_reducible,
)
from restride.collectives.signature import (
    ALL_REDUCE,
    BYTE,
    KINDS,
    PLAIN_NORM,
    REDUCE_SCATTER,
    RMS_NORM,
    CallSignature,
    NormOptions,
)
from restride.formats import FORMATS, Format
from restride.jit import compiler
from restride.jit.code import I64, POINTER, VOID, Code, Value, integers
from restride.jit.structs import WORD
from restride.jit.target import Target, host_target


@cached
def load_reducer(dtype: np.dtype, op: str, world_size: int, target: Target) -> int:
    """The address of `reduce(destination, sources, nbytes)`. The destination may be exactly one of the sources."""

    def reduce(parts: list[Value], *_: Value) -> Value:
        return by_alternate_lanes(lambda *own: reduce_elements(own, dtype, op, target), dtype, *parts)

    return _load_combiner(reduce, dtype, world_size, target)


@cached
def load_adder(dtype: np.dtype, world_size: int, has_bias: bool, target: Target) -> int:
    """The address of `add(residual, sources, nbytes, bias)`."""

    def add_lanes(residual: Value, bias: Value, *parts: Value) -> Value:
        return add_residual(parts, bias if has_bias else None, residual, dtype, target)

    def add(parts: list[Value], residual: Value, bias: Value) -> Value:
        before = residual.load(parts[0].type)
        return by_alternate_lanes(add_lanes, dtype, before, bias.load(before.type) if has_bias else before, *parts)

    return _load_combiner(add, dtype, world_size, target)


def _load_combiner(combine: Callable[..., Value], dtype: np.dtype, count: int, target: Target) -> int:
    """`combine` is given the elements of the `count` sources, the place for its result, and that of a norm's bias."""
    code = Code()
    with code.function("combine", VOID, POINTER, POINTER, I64, POINTER) as (destination, table, nbytes, bias):
        sources = [(table + rank * WORD).load(POINTER) for rank in range(count)]

        def combine_at(offset: Value, lanes: int) -> None:
            contributions = [(source + offset).load(integers(dtype.itemsize, lanes)) for source in sources]
            (destination + offset).store(combine(contributions, destination + offset, bias + offset))

        lanes = target.vector_bytes // (4 if dtype.name == "float16" else dtype.itemsize)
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
def call_spec(
    kind: str,
    world_size: int,
    dtype: np.dtype = BYTE,
    op: str = "sum",
    algorithm: str = "one_shot",
    root: int = 0,
    norm: NormOptions = PLAIN_NORM,
) -> np.ndarray:
    """The bytes of a `CallSpec`, for `Channel.run`. For a reduction, `dtype` must be in native byte order."""
    (made, memory), call, target = new_struct(CallSpec), CallSignature.of(kind, dtype, op, root, norm), host_target()
    made.update(kind=KINDS.index(kind), call=call.call, dtype=call.dtype, root=root)
    if ALL_REDUCE <= made.kind <= REDUCE_SCATTER:
        require_reducible(dtype, op)
        made.reduce = load_reducer(dtype, op, world_size, target)
    if made.kind == RMS_NORM:
        made.add_all, made.add_sum = (load_adder(dtype, count, norm.has_bias, target) for count in (world_size, 1))
        made.normalise = (load_measurer if norm.format else load_normaliser)(dtype, target)
    if norm.format:
        _add_format(made, FORMATS[norm.format], dtype, norm.has_given_scale, target)
    threshold = tuning.norm_two_shot_bytes if made.kind == RMS_NORM else tuning.two_shot_bytes
    automatic = threshold(world_size, dtype.name in FLOATS[:2])
    made.two_shot_bytes = {"auto": automatic, "one_shot": tuning.NEVER, "two_shot": 0}[algorithm]
    return memory


def _add_format(spec: CallSpec, format: Format, dtype: np.dtype, has_given_scale: bool, target: Target) -> None:
    # A format is never dropped, and keeps its dtypes alive.
    format = format.for_dtype(dtype)
    spec.update(encode=load_encoder(format, dtype, target), block=format.block or 0)
    spec.update(
        codes_per_byte=format.packing.codes, data_dtype=id(format.data_dtype), scale_dtype=id(format.scale_dtype)
    )
    if format.tensor_scale:
        spec.global_scale_dtype = id(format.planes[-1].dtype)
        spec.choose_scale = 0 if has_given_scale else load_scale_chooser(format.tensor_scale.for_dtype(dtype), target)
