"""The checker that every part passes: its dtypes, the result's shape, and that it overwrites nothing that is read."""

from typing import Any, cast

from restride import arrays
from restride.backends.cpu.batch import Batch, forget_copies
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.pool import run_batch
from restride.backends.cuda.jobs import COPY
from restride.backends.nest import Element, Nest, Span, add_loop, measure, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.builtin import allocate_forever
from restride.jit.externs import Object
from restride.jit.native import NULL, address, local, local_words, place_of, product_overflows, python_object, symbol
from restride.jit.structs import WORD, Array
from restride.plan.conversion import promote
from restride.runtime.native.arrays import DType, Strided, call_with, new_tuple, read
from restride.runtime.native.call_state import CallState, Factors, add_between, allocate_beside, read_anywhere
from restride.runtime.native.coefficients import read_factors, works_in_double
from restride.runtime.native.numpy_allocator import new_array


def _may_overlap(first: Any, second: Any) -> bool:
    source = arrays.operand(first)
    return source.adapter.may_overlap(source, arrays.operand(second))


_MAY_OVERLAP = python_object("may_overlap", _may_overlap)
_ELEMENTS = python_object("elements", "elements")
_PROMOTE = python_object("promote", promote)
_EQUAL = 2
_NO_FACTORS = symbol("no_factors", allocate_forever(Factors.NBYTES))


def open_result(state: CallState, rank: int, shape: Array[int], has_many_parts: bool) -> bool:
    """Check `out` against this shape and the call's dtype, or allocate. Prepares the elements of the first input."""
    given, first = state.given, cast(Strided, state.sources[0])
    for position in range(1, state.source_count):
        if cast(Strided, state.sources[position]).gpu != first.gpu:
            return False
    dtype = _promote_inputs(state) if given.dtype == c.NONE and state.source_count > 1 else given.dtype
    dtype = prepare_elements(state, first.dtype, dtype, rank, shape) if dtype else 0
    if not dtype:
        return False
    if given.out == c.NONE:
        nbytes = cast(DType, dtype).itemsize
        for dim in range(rank):
            if product_overflows(nbytes, max(shape[dim], 1)):
                return False
            nbytes *= max(shape[dim], 1)
        state.result = allocate_beside(state, first, given.allocator, rank, shape, dtype, nbytes)
        return address(state.result) != 0
    out = read_anywhere(state, given.out, True)
    if not out or out.rank != rank or not are_equal(out.dtype, dtype):
        return False
    for dim in range(rank):
        if out.shape[dim] != shape[dim]:
            return False
    return write_into(state, out, has_many_parts)


def write_into(state: CallState, out: Strided, has_many_parts: bool) -> bool:
    """Make one of the user's arrays the result. False if its elements might share memory."""
    state.out, state.result = out, new_temporary(state, out) if state.uses_temporary else out
    state.destinations, state.destination_count = cast(Array[int], place_of(state.out)), 1
    return address(state.result) != 0 and (not has_many_parts or is_empty(out) or find_span(out, state.out_span))


def prepare_elements(state: CallState, source: Object, wanted: Object, rank: int, shape: Array[int]) -> Object:
    """Find what happens to each element of the dtype `source`, as `dtype=wanted`. Gives the result's dtype, or 0.

    The scale and the bias broadcast against `shape`.
    """
    given = state.given
    affine = given.scale != c.NONE or given.bias != c.NONE
    plain, element = cast(DType, source), state.element
    if (wanted == c.NONE or wanted == source) and not affine and plain.flags == 0 and plain.itemsize:
        element.source_size, element.destination_size, element.conversion = plain.itemsize, plain.itemsize, 0
        dtype = source
    else:
        dtype = _find_element(state, given.context, element, source, wanted, affine)
    if not dtype:
        return 0
    state.source_dtype = source
    if not affine:
        state.factors = cast(Factors, _NO_FACTORS)
        return dtype
    is_double = works_in_double(source, dtype)
    state.factors = state.factors_by_width[is_double]
    if not state.factors.table:
        state.factors.table = read_factors(state, is_double, rank, shape, state.factors.row_steps)
    return dtype if state.factors.table else 0


def start_part(state: CallState, nest: Nest, source: Strided, destination: Strided) -> None:
    """Begin a nest at the first elements of two arrays, for which `prepare_elements` has been called."""
    nest.source, nest.destination, nest.coefficient, nest.origin = source.data, destination.data, 0, address(source)
    nest.element, nest.rank, nest.table, size = state.element, 0, state.factors.table, state.element.source_size
    if cast(DType, source.dtype).itemsize != size:
        # A conversion may be narrower than the dtypes, such as that of each half of a complex number.
        add_loop(nest, cast(DType, source.dtype).itemsize // size, size, state.element.destination_size, 0)


def add_part(state: CallState, nest: Nest, source: Strided, destination: Strided) -> bool:
    """Add a nest that is not empty to the launch, unless the destination overlaps the source or itself."""
    merge_loops(nest)
    # A new result, or a temporary for `out`, is known to be safe.
    if not state.result or state.result == state.out:
        read_span, written_span = local(Span), local(Span)
        if not measure(nest, read_span, written_span):
            return False
        if state.out_span.high:
            written_span = state.out_span
        spans_meet = read_span.low < written_span.high and written_span.low < read_span.high
        if spans_meet and not check_apart(state, source, destination):
            return False
    return add_between(state, nest, source, destination, COPY)


def check_apart(state: CallState, source: Strided, destination: Strided) -> bool:
    """Whether two arrays whose spans meet share no memory. If they may, that is noted in `state`."""
    state.found_overlap = call_with(state, _MAY_OVERLAP, source.object, destination.object) != c.FALSE
    return not state.found_overlap


def is_apart_from_out(state: CallState, array: Strided) -> bool:
    """Whether an array that is read, or null, shares no memory with `out`."""
    if not array or is_empty(array):
        return True
    span = local(Span)
    find_span(array, span)
    return span.low >= state.out_span.high or state.out_span.low >= span.high or check_apart(state, array, state.out)


def find_span(array: Strided, span: Span) -> bool:
    """Find the bytes that an array spans. It is not empty. False if its dims interleave, and so might collide."""
    nest = local(Nest)
    _start_whole(nest, array, array)
    return measure(nest, span, span)


def new_temporary(state: CallState, like: Strided) -> Strided:
    made = keep(state, new_array(like.dtype, like.rank, like.shape, size_of(like)))
    return read(state, made, True) if made else NULL


def copy_whole(state: CallState, source: Strided, destination: Strided) -> bool:
    """Copy now, in a launch of its own, between host arrays of one shape and dtype that are apart."""
    nest = local(Nest)
    forget_copies(state)
    if is_empty(source):
        return True
    _start_whole(nest, source, destination)
    merge_loops(nest)
    is_done = add_copy(state, nest) and run_batch(state, state.most_threads, True)
    forget_copies(state)
    return is_done


def _start_whole(nest: Nest, source: Strided, destination: Strided) -> None:
    element = local(Element)
    element.source_size, element.conversion = cast(DType, source.dtype).itemsize, 0
    element.destination_size = element.source_size
    start_nest(nest, element, source.data, destination.data)
    for dim in range(source.rank - 1, -1, -1):
        add_loop(nest, source.shape[dim], source.strides[dim], destination.strides[dim], 0)


def _find_element(
    batch: Batch, context: Object, element: Element, source: Object, wanted: Object, affine: bool
) -> Object:
    """Fill in `element` for a copy from the dtype `source` as `dtype=wanted`, and give the result's dtype."""
    parts = local_words(3)
    parts[0], parts[1], parts[2] = source, source if wanted == c.NONE else wanted, c.TRUE if affine else c.FALSE
    key = new_tuple(batch, parts, 3)
    table = keep(batch, c.PyObject_GetAttr(context, _ELEMENTS)) if key else 0
    entry = keep(batch, c.PyObject_GetItem(table, key)) if table else 0
    if not entry and c.PyErr_ExceptionMatches(c.TYPE_ERROR):  # a `dtype=` that cannot be hashed
        c.PyErr_Clear()
    if not entry or entry == c.NONE:
        return 0
    found = cast(Element, c.PyBytes_AsString(c.PyTuple_GetItem(entry, 0)))
    element.source_size, element.destination_size = found.source_size, found.destination_size
    element.conversion = found.conversion
    named = c.PyTuple_GetItem(entry, 1)
    return parts[1] if named == c.NONE else named


def _promote_inputs(state: CallState) -> Object:
    dtypes, found, are_tensors = cast(Array[int], reserve(state, state.source_count * WORD)), 0, True
    if not dtypes:
        return 0
    for position in range(state.source_count):
        source = cast(Strided, state.sources[position])
        are_tensors &= source.is_tensor != 0
        if not found or not are_equal(source.dtype, dtypes[found - 1]):
            dtypes[found], found = source.dtype, found + 1
    if found == 1:
        return dtypes[0]
    given = new_tuple(state, dtypes, found)
    return call_with(state, _PROMOTE, given, c.TRUE if are_tensors else c.FALSE) if given else 0


def are_equal(first: Object, second: Object) -> bool:
    return first == second or c.PyObject_RichCompareBool(first, second, _EQUAL) > 0


def size_of(array: Strided) -> int:
    """The bytes of all the array's elements, not counting gaps between them."""
    nbytes = cast(DType, array.dtype).itemsize
    for dim in range(array.rank):
        nbytes *= array.shape[dim]
    return nbytes


def is_empty(array: Strided) -> bool:
    empty = False
    for dim in range(array.rank):
        empty |= array.shape[dim] == 0
    return empty
