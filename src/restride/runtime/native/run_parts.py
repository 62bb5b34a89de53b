"""The builtin behind every view, `copyto`, join, assembly and indexed copy.

It reads the inputs, and calls the lister for that kind of call. A lister works out the result's shape, and hands each
part of the copy to the checker. The builtin then runs all parts in one launch.
"""

from collections.abc import Callable
from typing import Annotated, Any, cast

from restride.backends.cpu.batch import clear_batch, forget_copies
from restride.backends.cpu.launch import SHARED_FUNCTIONS
from restride.backends.nest import Nest, add_loop, merge_loops, start_nest
from restride.caches import cached
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep, reserve
from restride.jit.builtin import Library, allocate_forever, as_builtin
from restride.jit.externs import Object, Tuple
from restride.jit.native import address, call, local, place_of, symbol
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.locks import import_late
from restride.runtime.context import INDEXED, JOIN, PAIRS, PLACEMENT, VIEW
from restride.runtime.native import checker
from restride.runtime.native.arrays import Strided, mark_written, new_integers, new_tuple
from restride.runtime.native.call_state import (
    CallArguments,
    CallState,
    add_between,
    allocate_beside,
    open_call,
    read_anywhere,
    read_inputs,
    run_anywhere,
)
from restride.runtime.native.checker import add_part, copy_whole, is_empty, open_result, start_part
from restride.runtime.native.recipe_lookup import OutlineAxis, outline_of
from restride.runtime.native.repeat_cache import CallKey, find_key, remember, repeat

_ARGUMENTS = len(CallArguments.FIELDS)
# The listers that are compiled only when a program needs them. Each would add a tenth of a second to a first call.
_LATE_LISTERS = {
    PAIRS: ("assembly", "list_pairs"),
    JOIN: ("assembly", "list_join"),
    PLACEMENT: ("assembly", "list_placement"),
    INDEXED: ("indexed", "list_indexed"),
}


class _Tables(Struct):
    # For each kind of call: the address of its lister, or 0 until that has been compiled.
    listers: Annotated[Array[int], Inline(len(_LATE_LISTERS) + 1)]
    defaults: Annotated[CallArguments, Inline()]


class _ViewOutline(Struct):
    """What `context.outline` gives for a view. The shape is followed by the axes."""

    offset: int
    axis_count: int
    rank: int
    shape: Annotated[Array[int], Inline(0)]


_TABLES = symbol("run_parts", allocate_forever(_Tables.NBYTES))
_Tables(_TABLES).defaults.update(**dict.fromkeys(CallArguments.FIELDS, c.NONE))


def run_parts(_: Object, arguments: Array[int], count: int) -> Object:
    """Takes the fields of `CallArguments`, of which the last may be left out. Gives the result, or True for pairs."""
    state, key, tables = local(CallState), local(CallKey), cast(_Tables, _TABLES)
    clear_batch(state)
    state.given = tables.defaults
    c.memcpy(address(state.given), address(arguments), min(count, _ARGUMENTS) * WORD)
    kind, key.length = c.PyLong_AsSsize_t(state.given.kind), 0
    result = repeat(state, key) if kind == VIEW and find_key(key, state.given) else 0
    if not result and tables.listers[kind] and not c.PyErr_Occurred() and open_call(state):
        inputs, input_count = cast(Array[int], place_of(state.given.inputs)), 1
        if kind != VIEW and kind != INDEXED:
            inputs, input_count = cast(Tuple, state.given.inputs).items, cast(Tuple, state.given.inputs).length
        # The parts of one result are known to be apart. The cache of repeats keeps a copy's spans.
        state.needs_spans = key.length or (kind == PAIRS and input_count > 1)
        result = _list_and_run(state, tables.listers[kind], key) if read_inputs(state, inputs, input_count) else 0
    return close_arena(state, result)


def _list_and_run(state: CallState, lister: int, key: CallKey) -> Object:
    if not call(lister, state):
        if not state.found_overlap or state.gpu or c.PyErr_Occurred():
            return 0
        forget_copies(state)
        state.uses_temporary, key.length = True, 0
        if not call(lister, state):
            return 0
    if not run_anywhere(state, state.most_threads, address(state.result) != 0 or not state.needs_spans):
        return 0
    if key.length and state.count and not state.gpu:
        remember(state, key)
    if state.out and state.out != state.result and not copy_whole(state, state.result, state.out):
        return 0
    for position in range(state.destination_count):
        written = cast(Strided, state.destinations[position])
        if written.is_tensor and not mark_written(state, written):
            return 0
    if c.PyErr_Occurred():
        return 0
    return state.out.object if state.out else state.result.object if state.result else c.TRUE


def list_view(state: CallState) -> bool:
    """One part: the view `operation(input, *arguments)`, to all of the result."""
    given, source, nest = state.given, cast(Strided, state.sources[0]), local(Nest)
    outline = cast(_ViewOutline, outline_of(state, given.context, given.operation, address(given.arguments), source))
    if not outline or not open_result(state, outline.rank, outline.shape, False):
        return False
    result, axes = state.result, cast(Array[OutlineAxis], address(outline.shape) + outline.rank * WORD)
    if is_empty(result):
        return True
    start_part(state, nest, source, result)
    nest.source, row_steps = nest.source + outline.offset, state.factors.row_steps
    for position in range(outline.axis_count - 1, -1, -1):
        axis = axes[position]
        add_loop(nest, axis.extent, axis.source, axis.step * result.strides[axis.dim], axis.step * row_steps[axis.dim])
    return add_part(state, nest, source, result)


# What the late listers call, and need not compile again.
_EXPORTED: tuple[Callable[..., Any], ...] = (
    *(run_parts, list_view, open_result, start_part, add_part, is_empty, checker.check_apart, checker.find_span),
    *(
        checker.prepare_elements,
        checker.new_temporary,
        checker.write_into,
        copy_whole,
        outline_of,
        read_anywhere,
        add_between,
    ),
    *(allocate_beside, new_tuple, new_integers, keep, reserve, start_nest, add_loop, merge_loops),
)


@cached
def _library() -> Library:
    return Library.of(_EXPORTED, SHARED_FUNCTIONS)


def load(kind: int) -> Callable[..., Any]:
    """The builtin, with the lister for `kind` compiled."""
    library, listers = _library(), _Tables(_TABLES).listers
    listers[VIEW] = library.addresses[list_view]
    if kind != VIEW:
        module = import_late(f"restride.runtime.native.{_LATE_LISTERS[kind][0]}")
        listers[kind] = library.link(getattr(module, _LATE_LISTERS[kind][1]), getattr(module, "OPTIMISED", ()))
    return as_builtin(library.addresses[run_parts], "run_parts")
