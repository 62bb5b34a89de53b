"""The CPU's kernels that finish one row of `all_reduce_rms_norm`, while it is in the cache.

A row that is to be quantised is normalised into scratch, as float32s that are not rounded yet, and encoded from there.
Rounding keeps the order of magnitudes, so a block's amax is found first and rounded afterwards.
Of every 16 bfloat16s, scratch holds the even ones first, which saves shuffling any but the finished codes.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from restride.backends.cpu.quantization_body import largest_of_each
from restride.caches import cached
from restride.collectives.host.structs import BLOCKS_AT_ONCE, LINE
from restride.collectives.reduction import (
    alternate_lanes,
    by_alternate_lanes,
    inverse_rms,
    round_element,
    scale_elements,
    weighted,
)
from restride.formats.format import FLOAT32, INFINITY, Format, as_bits, as_float, magnitude
from restride.jit import compiler
from restride.jit.casts import decode, narrow_number
from restride.jit.code import I32, I64, POINTER, VOID, Code, Type, Value, Variable, integers
from restride.jit.target import Target

# A row's squares are added up in this many interleaved sums on any instruction set, so that all give the same bits.
_PARTIAL_SUMS = 64
_RUN = 16
_ROW_PARAMETERS = POINTER, POINTER, POINTER, I64, I64


@cached
def load_normaliser(dtype: np.dtype, target: Target) -> int:
    """The address of `normalise(out, residual, weight, hidden, eps)`. `eps` is a float32's bits."""
    code = Code()
    with code.function("normalise", VOID, *_ROW_PARAMETERS) as (out, residual, weight, hidden, eps):
        factor = _factor(residual, hidden, eps, dtype, target, out)

        def scale(values: Value, weights: Value) -> Value:
            return scale_elements(values, factor, weights, dtype, target)

        for index, lanes in _vectors(hidden, target.vector_bytes // 2, 0):
            given = (_read(array, index, lanes, dtype) for array in (residual, weight))
            (out + index * dtype.itemsize).store(by_alternate_lanes(scale, dtype, *given))
    return compiler.load(str(code), target, "normalise")


@cached
def load_measurer(dtype: np.dtype, target: Target) -> int:
    """As `load_normaliser`, but into scratch. The function gives the rounded row's amax, as a float32's bits."""
    code, widths = Code(), (2 * _RUN, _RUN, 1)
    with code.function("measure", I64, *_ROW_PARAMETERS) as (scratch, residual, weight, hidden, eps):
        factor, amax = _factor(residual, hidden, eps, dtype, target), code.constant(I32, 0)
        largest = {lanes: Variable(code.constant(integers(4, lanes), 0)) for lanes in widths}
        for index, lanes in _vectors(hidden, *largest):
            given = [_read(array, index, lanes, dtype) for array in (residual, weight)]
            if _is_alternated(dtype, lanes):
                even, odd = (weighted(own, factor, by, dtype, target) for own, by in zip(*map(alternate_lanes, given)))
                places = _places_in_scratch(lanes)
                order = [lane // 2 + lane % 2 * lanes // 2 for lane in sorted(range(lanes), key=places.__getitem__)]
                bits = as_bits(even.shuffle(order, odd))
            else:
                bits = as_bits(weighted(given[0], factor, given[1], dtype, target))
            (scratch + index * 4).store(bits)
            largest[lanes].set(largest[lanes].get().maximum(magnitude(bits)))
        for keys in (each.get() for each in largest.values()):
            amax = amax.maximum(code.call(f"llvm.vector.reduce.smax.{keys.type.suffix}", I32, keys))
        code.finish(_rounded(amax, dtype, False, target).resize(64))
    return compiler.load(str(code), target, "measure")


@cached
def load_encoder(format: Format, dtype: np.dtype, target: Target) -> int:
    """The address of `encode(data, scales, scratch, hidden, amax, global_scale, *upcoming)`, for a measured row.

    Encoding reads nothing from memory, so meanwhile it prefetches the two `upcoming` rows.
    """
    code, packing = Code(), format.packing
    with code.function("encode", VOID, *_ROW_PARAMETERS, I64, POINTER, POINTER) as parameters:
        data, scales, scratch, hidden, amax, global_scale, *upcoming = parameters

        def encode(index: Value, lanes: int, factors: list[Value], is_finite: bool) -> None:
            bits = _rounded(_read(scratch, index, lanes, FLOAT32), dtype, is_finite, target)
            codes = format.encode(bits, FLOAT32, factors, is_finite, target)
            codes = codes.shuffle(_places_in_scratch(lanes)) if _is_alternated(dtype, lanes) else codes
            (packed,) = packing.pack_vector(codes)
            place = data + index // packing.codes * packing.nbytes
            (place + 8 * LINE).prefetch(write=True)
            place.store(packed)
            for row, line in itertools.product(upcoming, range(0, lanes * dtype.itemsize, LINE)):
                (row + (index * dtype.itemsize + line)).prefetch(level=2)

        def encode_whole_row(is_finite: bool) -> None:
            (scale,), factors = format.choose([amax.resize(32)], [])
            scales.store(scale)
            for index, lanes in _vectors(hidden, *([max(target.vector_bytes, 2 * _RUN)] if is_finite else []), _RUN, 1):
                encode(index, lanes, [factor.splat(lanes) for factor in factors], is_finite)

        def encode_blocks(block: int, is_finite: bool) -> None:
            """Scratch has room for whole groups of blocks. What is worked out past the row's end is not used."""
            size, given = format.scale_dtype.itemsize, global_scale.resize(32).splat(BLOCKS_AT_ONCE)
            spilled_scales, spilled_factors = code.buffer(BLOCKS_AT_ONCE * size), code.buffer(BLOCKS_AT_ONCE * 4)
            with code.loop(hidden // block, step=BLOCKS_AT_ONCE) as first:
                blocks = [_read(scratch, (first + at) * block, block, FLOAT32) for at in range(BLOCKS_AT_ONCE)]
                measured = _rounded(largest_of_each(list(map(magnitude, blocks))), dtype, is_finite, target)
                (entries,), (factors,) = format.choose([measured], [given])
                count = (hidden // block - first).minimum(BLOCKS_AT_ONCE)
                spilled_factors.store(factors)
                for is_whole in code.cases(count.equals(BLOCKS_AT_ONCE)):
                    (scales + first * size if is_whole else spilled_scales).store(entries)
                    if not is_whole:
                        with code.loop(count) as at:
                            (scales + (first + at) * size).store((spilled_scales + at * size).load(integers(size)))
                for at, several in _vectors(count, *([2] if is_finite else []), 1):
                    own = (spilled_factors + at * 4).load(Type("float", several))
                    spread = own.shuffle([lane // block for lane in range(several * block)])
                    encode((first + at) * block, several * block, [spread], is_finite)

        for is_finite in code.cases(amax < INFINITY):
            encode_blocks(format.block, is_finite) if format.block else encode_whole_row(is_finite)
    return compiler.load(str(code), target, "encode")


@cached
def load_scale_chooser(measuring: Format, target: Target) -> int:
    """The address of `choose(amax)`, which gives the global scale. Both are a float32's bits."""
    code = Code()
    with code.function("choose", I64, I64) as (amax,):
        code.finish(measuring.choose([amax.resize(32)], [])[0][0].resize(64))
    return compiler.load(str(code), target, "choose")


def _is_alternated(dtype: np.dtype, lanes: int) -> bool:
    return dtype.name == "bfloat16" and lanes >= _RUN


def _places_in_scratch(lanes: int) -> list[int]:
    return [lane - lane % _RUN + lane % _RUN // 2 + lane % 2 * _RUN // 2 for lane in range(lanes)]


def _rounded(bits: Value, dtype: np.dtype, is_finite: bool, target: Target) -> Value:
    """From a float32's bits to those of the float32 that the norm's result would hold."""
    narrow = (narrow_number if is_finite else round_element)(as_float(bits), dtype, target)
    return as_bits(decode(narrow, dtype, target))


def _read(array: Value, index: Value, lanes: int, dtype: np.dtype) -> Value:
    return (array + index * dtype.itemsize).load(integers(dtype.itemsize, lanes))


def _vectors(count: Value, *widths: int) -> Iterator[tuple[Value, int]]:
    """Generates a loop for each width, over what the wider ones left. Gives the index, and the lanes: 0 is a scalar."""
    start = count.like(0)
    for lanes in widths:
        stop = count & -max(lanes, 1)
        with count.code.loop(stop, start=start, step=max(lanes, 1)) as index:
            yield index, lanes
        start = stop


def _factor(row: Value, hidden: Value, eps: Value, dtype: np.dtype, target: Target, out: Value | None = None) -> Value:
    """The row's `inverse_rms`. The lines of `out` arrive meanwhile, since the squares need nothing from memory."""
    code, lanes = row.code, target.vector_bytes // 4

    def add_square(total: Variable, index: Value, lanes: int) -> None:
        number = decode(_read(row, index, lanes, dtype), dtype, target)
        total.set(total.get() + number * number)

    whole = hidden & -_PARTIAL_SUMS
    partials = [Variable(code.constant(Type("float", lanes), 0.0)) for _ in range(_PARTIAL_SUMS // lanes)]
    with code.loop(whole, step=_PARTIAL_SUMS) as index:
        for position, partial in enumerate(partials):
            add_square(partial, index + position * lanes, lanes)
        if out is not None:
            for line in range(0, _PARTIAL_SUMS * dtype.itemsize, LINE):
                (out + (index * dtype.itemsize + line)).prefetch(write=True)
    squares = Variable(_add_halves([partial.get() for partial in partials]))
    with code.loop(hidden, start=whole) as index:
        add_square(squares, index, 0)
    return inverse_rms(squares.get(), hidden, eps.resize(32).cast("bitcast", "float"))


def _add_halves(vectors: list[Value]) -> Value:
    """The sum of all lanes: the second half is added to the first until one is left."""
    while half := len(vectors) // 2:
        vectors = [low + high for low, high in zip(vectors[:half], vectors[half:])]
    total = vectors[0]
    while half := total.type.lanes // 2:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total.bitcast(Type("float"))
