"""The lister of `gather`."""

from typing import cast

from restride.backends.cpu.batch import forget_copies
from restride.backends.cpu.gather_elements import add_elements
from restride.backends.cpu.pool import run_batch
from restride.backends.nest import Nest, add_loop, merge_loops
from restride.jit.externs import Object
from restride.jit.native import local
from restride.jit.structs import Struct
from restride.runtime.native.arrays import Strided
from restride.runtime.native.call_state import CallState, read_anywhere
from restride.runtime.native.checker import are_equal, is_apart_from_out, is_empty, open_result, start_part
from restride.runtime.native.indexed import INT32, INT64
from restride.runtime.native.recipe_lookup import integer_of


class _GatherArguments(Struct):
    dim: Object
    index: Object


def list_gather(state: CallState) -> bool:
    """One part, with the index's shape. Python takes the calls on a GPU."""
    given, source = cast(_GatherArguments, state.given.arguments.items), cast(Strided, state.sources[0])
    entries, dim, index = (
        read_anywhere(state, given.index, False),
        integer_of(given.dim),
        state.indexing_in_place.source,
    )
    dim += source.rank if dim < 0 else 0
    if not entries or entries.rank != source.rank or not 0 <= dim < source.rank or state.gpu:
        return False
    index.is_wide, index.has_stray_entry, state.can_repeat = are_equal(entries.dtype, INT64), False, False
    index.extent, index.strides[0] = source.shape[dim], source.strides[dim]
    if not (index.is_wide or are_equal(entries.dtype, INT32)):
        return False
    for other in range(source.rank):
        if other != dim and entries.shape[other] > source.shape[other]:
            return False
    if not open_result(state, entries.rank, entries.shape, True) or state.gpu:
        return False
    result, nest = state.result, local(Nest)
    if is_empty(result):
        return True
    if not index.extent:
        return False
    if result == state.out and not (is_apart_from_out(state, source) and is_apart_from_out(state, entries)):
        return False
    start_part(state, nest, source, result)
    nest.coefficient = entries.data
    for axis in range(source.rank - 1, -1, -1):
        read = 0 if axis == dim else source.strides[axis]
        add_loop(nest, entries.shape[axis], read, result.strides[axis], entries.strides[axis])
    merge_loops(nest)
    # A new result can be dropped, so only `out` needs a pass over the index before the copy.
    if result == state.out:
        is_checked = add_elements(state, nest, index, True) and run_batch(state, 0, True)
        forget_copies(state)
        if not is_checked or index.has_stray_entry:
            return False
    if not add_elements(state, nest, index, False):
        return False
    # This has the builtin look at `has_stray_entry` after the copy.
    state.indexing, state.indexing_in_place.is_in_range = state.indexing_in_place, 0
    return True
