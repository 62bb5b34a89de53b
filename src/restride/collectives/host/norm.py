"""The native side of `all_reduce_rms_norm`: taking its arrays, and what happens to the ranks' sum, row by row."""

from typing import cast

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.batch import Batch
from restride.collectives import signature
from restride.collectives.host.dense import dense_bytes, has_shape, is_same_dtype, overlap
from restride.collectives.host.structs import BLOCKS_AT_ONCE, LINE, ActiveCall
from restride.jit import externs as c
from restride.jit.arena import reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address, call, local_words, place_of, round_up
from restride.jit.structs import WORD, Array
from restride.runtime.native.arrays import DType, Strided, allocate, mark_written, read

# The builtin's arguments for a norm. The last four come only with a quantised result, whose codes are `OUT`.
OUT, RESIDUAL, WEIGHT, BIAS, GIVEN_SCALE, SCALES, GLOBAL_SCALE, RESULTS = range(4, 12)
# The arrays that a norm writes, and then those that it only reads.
_WRITTEN, _ARRAYS = 4, 8


def add_and_normalise(active: ActiveCall, add: int, operands: int, start: int, nbytes: int) -> None:
    """Add the operands to part of the residual. Each row that this completes is finished while it is in the cache."""
    stop = start + nbytes
    while start < stop:
        row, column = start // active.row_bytes, start % active.row_bytes
        length = min(active.row_bytes - column, stop - start)
        call(add, active.residual + start, active.operands, length, active.bias + column)
        start += length
        for operand in range(operands):
            active.operands[operand] += length
        if column + length < active.row_bytes:
            continue
        if not active.call_spec.encode:
            _normalise(active, active.destination + row * active.row_bytes, row)
        elif active.call_spec.choose_scale:
            active.amax = max(active.amax, _normalise(active, active.row_scratch, row))
        else:
            _quantize(active, row, active.source + active.state.chunk_bytes)


def finish_quantizing(active: ActiveCall) -> None:
    """A global scale that is measured is known only after the last row. Normalising again costs less than storing."""
    if active.call_spec.choose_scale:
        active.global_scale = call(active.call_spec.choose_scale, active.amax)
        for row in range(active.nbytes // max(active.row_bytes, 1)):
            _quantize(active, row, active.residual + active.row_bytes)
    if active.global_scale_out:
        c.memcpy(active.global_scale_out, place_of(active.global_scale), 4)


def _normalise(active: ActiveCall, out: int, row: int) -> int:
    residual, eps = active.residual + row * active.row_bytes, active.header.call >> signature.EPS_SHIFT
    return call(active.call_spec.normalise, out, residual, active.weight, active.header.detail, eps)


def _quantize(active: ActiveCall, row: int, upcoming: int) -> None:
    """Meanwhile the next row of the residual is prefetched, and this row of the array at `upcoming`."""
    data, scales = active.destination + row * active.data_pitch, active.scales + row * active.scales_pitch
    scratch, hidden, offset = active.row_scratch, active.header.detail, row * active.row_bytes
    amax, following = _normalise(active, scratch, row), active.residual + offset + active.row_bytes
    call(
        active.call_spec.encode, data, scales, scratch, hidden, amax, active.global_scale, following, upcoming + offset
    )


def take_norm(batch: Batch, active: ActiveCall, source: Strided, arguments: Array[int]) -> Strided:
    """Describe the arrays in `active`. Gives the destination, or NULL if Python has to check or copy them first."""
    spec, rank, shape = active.call_spec, source.rank, local_words(MAX_RANK)
    if not rank:
        return NULL
    hidden, arrays = source.shape[rank - 1], local_words(_ARRAYS)
    c.memset(address(arrays), 0, _ARRAYS * WORD)
    shape[0] = hidden
    residual = _take(batch, arguments[RESIDUAL], True, rank, source.shape, source.dtype)
    weight = _take(batch, arguments[WEIGHT], False, 1, shape, source.dtype) if residual else NULL
    if not weight:
        return NULL
    active.residual, active.weight, active.bias = residual.data, weight.data, 0
    active.row_bytes, active.header.detail = hidden * active.itemsize, hidden
    arrays[0], arrays[_WRITTEN], arrays[_WRITTEN + 1] = address(residual), address(source), address(weight)
    if arguments[BIAS] != c.NONE:
        bias = _take(batch, arguments[BIAS], False, 1, shape, source.dtype)
        if not bias:
            return NULL
        active.bias, arrays[_WRITTEN + 2] = bias.data, address(bias)
    if not spec.encode:
        arrays[1] = address(_result(batch, source, arguments[OUT], rank, source.shape, source.dtype))
    elif not _take_quantized(batch, active, source, arguments, arrays):
        return NULL
    for first in range(_WRITTEN):
        active.written[first] = arrays[first]
        for second in range(first + 1, _ARRAYS):
            one, other = cast(Strided, arrays[first]), cast(Strided, arrays[second])
            if one and other and overlap(one.data, dense_bytes(one), other.data, dense_bytes(other)):
                return NULL
    return cast(Strided, arrays[1])


def _take_quantized(batch: Batch, active: ActiveCall, x: Strided, arguments: Array[int], arrays: Array[int]) -> bool:
    spec, last, hidden, shape = active.call_spec, x.rank - 1, active.header.detail, local_words(MAX_RANK)
    if spec.block and hidden % spec.block:
        return False
    c.memcpy(address(shape), address(x.shape), x.rank * WORD)
    shape[last] = active.data_pitch = hidden // spec.codes_per_byte
    data = _result(batch, x, arguments[OUT], x.rank, shape, spec.data_dtype)
    shape[last] = hidden // spec.block if spec.block else min(hidden, 1)
    scales = _result(batch, x, arguments[SCALES], x.rank, shape, spec.scale_dtype) if data else NULL
    if not scales:
        return False
    arrays[1], arrays[2] = address(data), address(scales)
    active.scales, active.scales_pitch = scales.data, shape[last] * cast(DType, spec.scale_dtype).itemsize
    active.amax = active.global_scale = active.global_scale_out = 0
    if spec.global_scale_dtype:
        shape[0] = 1
        result = _result(batch, x, arguments[GLOBAL_SCALE], 1, shape, spec.global_scale_dtype)
        if not result:
            return False
        active.global_scale_out, arrays[3] = result.data, address(result)
        if not spec.choose_scale:
            given = read(batch, arguments[GIVEN_SCALE], False)
            if dense_bytes(given) != 4 or not is_same_dtype(given.dtype, spec.global_scale_dtype):
                return False
            c.memcpy(place_of(active.global_scale), given.data, 4)
    values = hidden + BLOCKS_AT_ONCE * spec.block if active.nbytes else 0
    active.row_scratch = round_up(reserve(batch, 4 * values + LINE), LINE)
    return active.row_scratch != 0


def publish_norm(batch: Batch, active: ActiveCall, arguments: Array[int]) -> bool:
    """Tell torch of the writes. A quantised result's arrays go into the list `RESULTS`."""
    if not mark_written(batch, cast(Strided, active.written[0])):
        return False
    for at in range(1, _WRITTEN if active.call_spec.encode else 0):
        array = cast(Strided, active.written[at])
        if array and at > 1 and arguments[OUT] != c.NONE and not mark_written(batch, array):
            return False
        if array and c.PyList_Append(arguments[RESULTS], array.object):
            return False
    return True


def _take(batch: Batch, given: Object, write: bool, rank: int, shape: Array[int], dtype: Object) -> Strided:
    """NULL unless the array is dense, and has this shape and dtype."""
    array = read(batch, given, write)
    fits = dense_bytes(array) >= 0 and has_shape(array, rank, shape) and is_same_dtype(array.dtype, dtype)
    return array if fits else NULL


def _result(batch: Batch, like: Strided, given: Object, rank: int, shape: Array[int], dtype: Object) -> Strided:
    if given != c.NONE:
        return _take(batch, given, True, rank, shape, dtype)
    nbytes = cast(DType, dtype).itemsize
    for dim in range(rank):
        nbytes *= shape[dim]
    return allocate(batch, like, c.NONE, rank, shape, dtype, nbytes)
