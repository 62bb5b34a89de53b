"""What the builtins share: dtypes, the result, and adding a copy once it is known to be safe."""

from typing import Any, cast

from restride import arrays
from restride.backends.cpu.batch import Batch
from restride.backends.cuda.work import COPY
from restride.backends.nest import Element, Nest, Span, add_loop, measure, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import keep, reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, local, local_words, product_overflows, python_object
from restride.jit.structs import WORD, Array
from restride.plan.conversion import promote
from restride.runtime.native.arrays import DType, Strided, call_with, new_tuple
from restride.runtime.native.devices import DeviceBatch, add_between, allocate_beside, read_anywhere


def _may_overlap(first: Any, second: Any) -> bool:
    source = arrays.operand(first)
    return source.adapter.may_overlap(source, arrays.operand(second))


_MAY_OVERLAP, _TYPE_ERROR = python_object("may_overlap", _may_overlap), python_object("TypeError", TypeError)
_ELEMENTS = python_object("elements", "elements")
_PROMOTE = python_object("promote", promote)
_EQUAL = 2


def find_element(
    batch: Batch, context: Object, element: Element, source: Object, wanted: Object, affine: bool
) -> Object:
    """Fill in `element` for a copy from the dtype `source` as `dtype=wanted`, and give the result's dtype."""
    plain = cast(DType, source)
    if (wanted == c.NONE or wanted == source) and not affine and plain.flags == 0 and plain.itemsize:
        element.source_size, element.destination_size, element.conversion = plain.itemsize, plain.itemsize, 0
        return source
    parts = local_words(3)
    parts[0], parts[1], parts[2] = source, source if wanted == c.NONE else wanted, c.TRUE if affine else c.FALSE
    key = new_tuple(batch, parts, 3)
    table = keep(batch, c.PyObject_GetAttr(context, _ELEMENTS)) if key else 0
    entry = keep(batch, c.PyObject_GetItem(table, key)) if table else 0
    if not entry and c.PyErr_ExceptionMatches(_TYPE_ERROR):  # a `dtype=` that cannot be hashed
        c.PyErr_Clear()
    if not entry or entry == c.NONE:
        return 0
    found = cast(Element, c.PyBytes_AsString(c.PyTuple_GetItem(entry, 0)))
    element.source_size, element.destination_size = found.source_size, found.destination_size
    element.conversion = found.conversion
    named = c.PyTuple_GetItem(entry, 1)
    return parts[1] if named == c.NONE else named


def are_equal(first: Object, second: Object) -> bool:
    return first == second or c.PyObject_RichCompareBool(first, second, _EQUAL) > 0


def find_result(
    batch: DeviceBatch, like: Strided, out: Object, allocator: Object, rank: int, shape: Array[int], dtype: Object
) -> Strided:
    """`out` if it has this shape and dtype, or a new array if it is None."""
    if out == c.NONE:
        nbytes = cast(DType, dtype).itemsize
        for dim in range(rank):
            if product_overflows(nbytes, max(shape[dim], 1)):
                return NULL
            nbytes *= max(shape[dim], 1)
        return allocate_beside(batch, like, allocator, rank, shape, dtype, nbytes)
    result = read_anywhere(batch, out, True)
    if not result or result.rank != rank or not are_equal(result.dtype, dtype):
        return NULL
    for dim in range(rank):
        if result.shape[dim] != shape[dim]:
            return NULL
    return result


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


def overlaps(batch: Batch, first: Strided, first_span: Span, second: Strided, second_span: Span) -> bool:
    spans_meet = first_span.low < second_span.high and second_span.low < first_span.high
    return spans_meet and call_with(batch, _MAY_OVERLAP, first.object, second.object) != c.FALSE


def add_if_safe(batch: DeviceBatch, nest: Nest, source: Strided, destination: Strided) -> bool:
    """Finish a nest and add it to the batch, unless the destination overlaps the source or itself."""
    size, read_span, written_span = nest.element.source_size, local(Span), local(Span)
    if cast(DType, source.dtype).itemsize != size:
        # A conversion may be narrower than the dtypes, such as that of each half of a complex number.
        add_loop(nest, cast(DType, source.dtype).itemsize // size, size, nest.element.destination_size, 0)
    merge_loops(nest)
    if not measure(nest, read_span, written_span) or overlaps(batch, source, read_span, destination, written_span):
        return False
    return add_between(batch, nest, source, destination, COPY)


def promote_all(batch: Batch, sources: Array[int], count: int) -> Object:
    """The dtype that the dtypes of all `sources` promote to. Each source is the address of a `Strided`."""
    dtypes, found, are_tensors = cast(Array[int], reserve(batch, count * WORD)), 0, True
    if not dtypes:
        return 0
    for position in range(count):
        source = cast(Strided, sources[position])
        are_tensors &= source.is_tensor != 0
        if not found or not are_equal(source.dtype, dtypes[found - 1]):
            dtypes[found], found = source.dtype, found + 1
    if found == 1:
        return dtypes[0]
    given = new_tuple(batch, dtypes, found)
    return call_with(batch, _PROMOTE, given, c.TRUE if are_tensors else c.FALSE) if given else 0


def is_apart(batch: Batch, out: Strided, sources: Array[int], count: int) -> bool:
    """Whether `out` overlaps neither itself nor any input. Each part is later checked against its own input only."""
    if is_empty(out):
        return True
    written, span = local(Span), local(Span)
    if not _span_of(out, written):
        return False
    for position in range(count):
        source = cast(Strided, sources[position])
        if not is_empty(source):
            _span_of(source, span)
            if overlaps(batch, source, span, out, written):
                return False
    return True


def _span_of(array: Strided, span: Span) -> bool:
    """Find the bytes that one array spans. False if its dims interleave, so that it might overlap itself."""
    element, nest = local(Element), local(Nest)
    element.source_size = element.destination_size = cast(DType, array.dtype).itemsize
    start_nest(nest, element, array.data, array.data)
    for dim in range(array.rank):
        add_loop(nest, array.shape[dim], array.strides[dim], array.strides[dim], 0)
    return measure(nest, span, span)
