"""The listers of the calls that have a part for each of many inputs, or many parts for each."""

from typing import Annotated, cast

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.planner.interleave_copies import finish_interleaving, plan_turns, start_grouping
from restride.backends.cpu.tuning import LINE
from restride.backends.cuda.jobs import FILL
from restride.backends.nest import Element, Nest, Span, add_loop, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.externs import Object, Tuple
from restride.jit.native import NULL, address, local, local_words, product_overflows, python_object, sum_overflows
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.runtime.coefficients import fill_bytes
from restride.runtime.native.arrays import DType, Strided, call_with, new_integers, new_tuple, type_of
from restride.runtime.native.call_state import CallState, add_between, allocate_beside, read_anywhere
from restride.runtime.native.checker import (
    add_part,
    are_equal,
    check_apart,
    copy_whole,
    find_span,
    is_empty,
    new_temporary,
    open_result,
    prepare_elements,
    size_of,
    start_part,
)
from restride.runtime.native.recipe_lookup import OutlineAxis, integer_of, outline_of

_FILL_BYTES, _EMPTY = python_object("fill_bytes", fill_bytes), python_object("empty_tuple", ())
# Inputs whose runs in the result are shorter than this share many of its lines.
_SHORT_RUN_BYTES = 1024
_MAX_OWN_ARGUMENTS = 5


class _JoinArguments(Struct):
    dim: Object
    # True for `stack`.
    new_dim: Object


class _SplitArguments(Struct):
    sizes: Object
    dim: Object


class _PlacementArguments(Struct):
    """What a `Placement` is called with, after the view."""

    position: Object
    count: Object
    within: Object
    own: Annotated[Array[int], Inline(_MAX_OWN_ARGUMENTS)]


class _AssemblyOutline(Struct):
    """What `context.outline` gives for an assembly. The shape is followed by the parts."""

    part_count: int
    rank: int
    shape: Annotated[Array[int], Inline(0)]


class _PartOutline(Struct):
    """`origin` is where the part begins in the result. It is followed by the axes."""

    is_fill: int
    offset: int
    axis_count: int
    origin: Annotated[Array[int], Inline(0)]


def list_pairs(state: CallState) -> bool:
    """A part for each input, which is broadcast to its own destination in the tuple `out`."""
    given, nest, count = state.given, local(Nest), state.source_count
    outs, last_dtype = cast(Tuple, given.out), 0
    state.destinations = cast(Array[int], reserve(state, count * WORD))
    if not state.destinations or outs.length != count:
        return False
    state.destination_count = count
    if address(given.arguments) != c.NONE:
        state.most_threads = c.PyLong_AsSsize_t(given.arguments.items[0])
    for position in range(count):
        source, destination = cast(Strided, state.sources[position]), read_anywhere(state, outs.items[position], True)
        if state.uses_temporary:
            source = _snapshot(state, source) if count == 1 else NULL
        if not (source and destination):
            return False
        if source.dtype != state.source_dtype or destination.dtype != last_dtype:
            last_dtype = destination.dtype
            if not prepare_elements(state, source.dtype, last_dtype, 0, NULL):
                return False
        state.destinations[position], empty = address(destination), is_empty(destination)
        start_part(state, nest, source, destination)
        for from_end in range(1, max(source.rank, destination.rank) + 1):
            extent = destination.shape[destination.rank - from_end] if from_end <= destination.rank else 1
            available = source.shape[source.rank - from_end] if from_end <= source.rank else 1
            if available != extent and available != 1:
                return False
            if extent != 1 and not empty:
                stride = 0 if available == 1 else source.strides[source.rank - from_end]
                add_loop(nest, extent, stride, destination.strides[destination.rank - from_end], 0)
        if not empty and not add_part(state, nest, source, destination):
            return False
    return True


def _snapshot(state: CallState, source: Strided) -> Strided:
    copy = new_temporary(state, source)
    return copy if copy and copy_whole(state, source, copy) else NULL


def list_join(state: CallState) -> bool:
    """A part for each input of `cat` or `stack`. Following a recipe for each would take longer than a small copy."""
    join, count, nest, shape = (
        cast(_JoinArguments, state.given.arguments.items),
        state.source_count,
        local(Nest),
        local_words(MAX_RANK),
    )
    dim, new_dim = c.PyLong_AsSsize_t(join.dim), join.new_dim == c.TRUE
    if c.PyErr_Occurred():
        c.PyErr_Clear()
        return False
    first = cast(Strided, state.sources[0])
    rank = first.rank + new_dim
    if rank > MAX_RANK or not -rank <= dim < rank:
        return False
    dim += rank if dim < 0 else 0

    total = 0
    for position in range(count):
        source = cast(Strided, state.sources[position])
        if source.rank != first.rank:
            return False
        for other in range(first.rank):
            if source.shape[other] != first.shape[other] and (new_dim or other != dim):
                return False
        length = 1 if new_dim else source.shape[dim]
        if sum_overflows(total, length):
            return False
        total += length
    for other in range(rank):
        shape[other] = total if other == dim else first.shape[other - (new_dim and other > dim)]
    if not open_result(state, rank, shape, True):
        return False

    result, offset = state.result, 0
    nbytes, row_bytes = size_of(result), abs(result.strides[dim]) * total
    if row_bytes < min(nbytes, count * _SHORT_RUN_BYTES):
        if nbytes >= state.tuning.cached_bytes or row_bytes < count * 2 * LINE:
            plan_turns(state, nbytes, count)
        if not start_grouping(state):
            return False
    for position in range(count):
        source = cast(Strided, state.sources[position])
        if source.dtype != state.source_dtype and not prepare_elements(state, source.dtype, result.dtype, rank, shape):
            return False
        if not is_empty(source):
            start_part(state, nest, source, result)
            nest.destination += offset
            for other in range(source.rank - 1, -1, -1):
                written = result.strides[other + (new_dim and other >= dim)]
                add_loop(nest, source.shape[other], source.strides[other], written, 0)
            if not add_part(state, nest, source, result):
                return False
        offset += (1 if new_dim else source.shape[dim]) * result.strides[dim]
    return finish_interleaving(state)


def list_split(state: CallState) -> bool:
    """A part for each piece of `split_copy`. Pieces that share the input's lines take turns, so it is read once."""
    given, source = cast(_SplitArguments, state.given.arguments.items), cast(Strided, state.sources[0])
    dim, outs, nest, shape = integer_of(given.dim), state.given.out, local(Nest), local_words(MAX_RANK)
    dim += source.rank if dim < 0 else 0
    count = _count_pieces(given.sizes, source.shape[dim]) if 0 <= dim < source.rank else 0
    if not count or (outs != c.NONE and cast(Tuple, outs).length != count):
        return False
    source = _snapshot(state, source) if state.uses_temporary else source
    dtype = prepare_elements(state, source.dtype, state.given.dtype, 0, NULL) if source else 0
    state.destinations, state.can_repeat = cast(Array[int], reserve(state, count * WORD) if dtype else 0), False
    if not state.destinations:
        return False
    state.destination_count, start = count if outs != c.NONE else 0, 0
    c.memcpy(address(shape), address(source.shape), source.rank * WORD)
    if abs(source.strides[dim]) * source.shape[dim] < min(size_of(source), count * _SHORT_RUN_BYTES):
        plan_turns(state, size_of(source), count)
    for position in range(count):
        size = cast(Tuple, given.sizes).items[position] if type_of(given.sizes) == c.TUPLE else given.sizes
        shape[dim] = min(integer_of(size), source.shape[dim] - start)
        piece = _new_piece(state, source, shape, dtype) if outs == c.NONE else _given_piece(state, source, position)
        if not piece or piece.rank != source.rank or not are_equal(piece.dtype, dtype):
            return False
        if c.memcmp(address(piece.shape), address(shape), source.rank * WORD) != 0:
            return False
        if not is_empty(piece):
            start_part(state, nest, source, piece)
            nest.source += start * source.strides[dim]
            for other in range(source.rank - 1, -1, -1):
                add_loop(nest, shape[other], source.strides[other], piece.strides[other], 0)
            if not add_part(state, nest, source, piece):
                return False
        state.destinations[position], start = address(piece), start + shape[dim]
    return finish_interleaving(state)


def _count_pieces(sizes: Object, extent: int) -> int:
    """0 unless `sizes` is a positive integer, or a tuple of integers that add up to `extent`."""
    if type_of(sizes) != c.TUPLE:
        return max(extent - 1, 0) // integer_of(sizes) + 1 if integer_of(sizes) > 0 else 0
    for position in range(cast(Tuple, sizes).length):
        size = integer_of(cast(Tuple, sizes).items[position])
        if not 0 <= size <= extent:
            return 0
        extent -= size
    return 0 if extent else cast(Tuple, sizes).length


def _new_piece(state: CallState, source: Strided, shape: Array[int], dtype: Object) -> Strided:
    nbytes = cast(DType, dtype).itemsize
    for dim in range(source.rank):
        if product_overflows(nbytes, max(shape[dim], 1)):
            return NULL
        nbytes *= max(shape[dim], 1)
    piece = allocate_beside(state, source, c.NONE, source.rank, shape, dtype, nbytes)
    return piece if piece and c.PyList_Append(state.given.operation, piece.object) == 0 else NULL


def _given_piece(state: CallState, source: Strided, position: int) -> Strided:
    """Null if it overlaps any of the input, of which later pieces have yet to be read."""
    piece = read_anywhere(state, cast(Tuple, state.given.out).items[position], True)
    if not piece or is_empty(piece) or is_empty(source):
        return piece
    read, written = local(Span), local(Span)
    find_span(source, read)
    find_span(piece, written)
    return piece if read.low >= written.high or written.low >= read.high or check_apart(state, source, piece) else NULL


def list_placement(state: CallState) -> bool:
    """The parts that the placement `operation`, as in `plan/assembly.py`, gives for each input."""
    count, shape = state.source_count, local_words(MAX_RANK)
    outlines = cast(Array[int], reserve(state, count * WORD))
    if not outlines or not _outline_all(state, outlines, _EMPTY):
        return False
    rank, is_ragged = cast(_AssemblyOutline, outlines[0]).rank, False
    for position in range(count):
        outline = cast(_AssemblyOutline, outlines[position])
        if outline.rank != rank:
            return False
        for dim in range(rank):
            is_ragged |= position > 0 and shape[dim] != outline.shape[dim]
            shape[dim] = max(shape[dim], outline.shape[dim]) if position else outline.shape[dim]
    if is_ragged and not _outline_all(state, outlines, new_integers(state, shape, rank)):
        return False
    if not open_result(state, rank, shape, True):
        return False
    result = state.result
    fill = find_fill(state, result.dtype)
    if not fill:
        return False
    # The edges of a padded row are a small part of it, so fetching their lines again costs little within the caches.
    if count == 1 and size_of(result) >= state.tuning.cached_bytes:
        plan_turns(state, size_of(result), count)
    if count > 1 and not start_grouping(state):
        return False
    for position in range(count):
        source = cast(Strided, state.sources[position])
        if source.dtype != state.source_dtype and not prepare_elements(state, source.dtype, result.dtype, rank, shape):
            return False
        part = cast(_PartOutline, outlines[position] + _AssemblyOutline.NBYTES + rank * WORD)
        for _ in range(cast(_AssemblyOutline, outlines[position]).part_count):
            axes = cast(Array[OutlineAxis], address(part.origin) + rank * WORD)
            if not _add_outlined(state, source, fill, part, axes):
                return False
            part = cast(_PartOutline, axes[part.axis_count])
    return finish_interleaving(state)


def _outline_all(state: CallState, outlines: Array[int], within: Object) -> bool:
    given, placed, own_count = state.given, local(_PlacementArguments), state.given.arguments.length
    placed.count, placed.within = keep(state, c.PyLong_FromSsize_t(state.source_count)) if within else 0, within
    if own_count > _MAX_OWN_ARGUMENTS or not placed.count:
        return False
    c.memcpy(address(placed.own), address(given.arguments.items), own_count * WORD)
    length = _PlacementArguments.NBYTES // WORD - _MAX_OWN_ARGUMENTS + own_count
    for position in range(state.source_count):
        placed.position, source = keep(state, c.PyLong_FromSsize_t(position)), cast(Strided, state.sources[position])
        arguments = new_tuple(state, cast(Array[int], placed), length) if placed.position else 0
        outline = outline_of(state, given.context, given.operation, arguments, source) if arguments else NULL
        outlines[position] = address(outline)
        if not outline:
            return False
    return True


def find_fill(state: CallState, dtype: Object) -> int:
    """The address of the constant that fills the gaps of a result of `dtype`."""
    if state.given.value != c.NONE:
        packed = call_with(state, _FILL_BYTES, state.given.value, dtype)
        return c.PyBytes_AsString(packed) if packed else 0
    zero = reserve(state, cast(DType, dtype).itemsize)
    if zero:
        c.memset(zero, 0, cast(DType, dtype).itemsize)
    return zero


def _add_outlined(state: CallState, source: Strided, fill: int, part: _PartOutline, axes: Array[OutlineAxis]) -> bool:
    result, nest, row_steps = state.result, local(Nest), state.factors.row_steps
    if part.is_fill:
        # Python finds out whether the host or the GPU should fill in a result on the host.
        if source.gpu and not result.gpu:
            return False
        plain = local(Element)
        plain.source_size, plain.conversion = cast(DType, result.dtype).itemsize, 0
        plain.destination_size = plain.source_size
        start_nest(nest, plain, fill, result.data)
    else:
        start_part(state, nest, source, result)
        nest.source += part.offset
    for dim in range(result.rank):
        nest.destination += part.origin[dim] * result.strides[dim]
        nest.coefficient += part.origin[dim] * row_steps[dim]
    for position in range(part.axis_count - 1, -1, -1):
        axis = axes[position]
        if axis.extent == 0:
            return True
        row_step = 0 if part.is_fill else axis.step * row_steps[axis.dim]
        add_loop(nest, axis.extent, axis.source, axis.step * result.strides[axis.dim], row_step)
    if not part.is_fill:
        return add_part(state, nest, source, result)
    merge_loops(nest)
    return add_between(state, nest, source, result, FILL)
