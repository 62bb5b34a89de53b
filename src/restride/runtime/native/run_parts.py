"""The builtin behind every view, `copyto`, join, assembly and indexed copy.

It reads the inputs, and calls the lister for that kind of call. A lister works out the result's shape, and hands each
part of the copy to the checker. The builtin then runs all parts in one launch.
"""

import sys
from collections.abc import Callable
from typing import Annotated, Any, cast

from restride.backends.cpu.batch import forget_copies
from restride.backends.cpu.indexing import has_failed_check
from restride.backends.cpu.launch import SHARED_FUNCTIONS
from restride.backends.cpu.pool import run_batch
from restride.backends.nest import Nest, add_loop, merge_loops, start_nest
from restride.caches import cached
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep, reserve
from restride.jit.builtin import Library, allocate_forever, as_builtin, redirect
from restride.jit.externs import Object
from restride.jit.native import NULL, address, call, local, python_object, symbol
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.locks import import_late
from restride.runtime.context import GATHER, INDEXED, JOIN, PAIRS, PLACEMENT, SPLIT, VIEW
from restride.runtime.native import checker
from restride.runtime.native.arrays import Strided, mark_written, new_integers, new_tuple
from restride.runtime.native.call_state import (
    CallState,
    add_between,
    allocate_beside,
    open_call,
    read_anywhere,
    run_anywhere,
    start_planning,
)
from restride.runtime.native.checker import add_part, copy_whole, is_empty, open_result, start_part
from restride.runtime.native.numpy_allocator import new_array
from restride.runtime.native.recipe_lookup import OutlineAxis, outline_of

# A program that makes fewer calls would not repay compiling the cache of repeated ones.
_CALLS_BEFORE_REPEAT_CACHE = 1000
# The listers that are compiled only when a program needs them. Each would add a tenth of a second to a first call.
_LATE_LISTERS = {
    PAIRS: ("assembly", "list_pairs"),
    JOIN: ("assembly", "list_join"),
    PLACEMENT: ("assembly", "list_placement"),
    INDEXED: ("indexed", "list_indexed"),
    GATHER: ("gather", "list_gather"),
    SPLIT: ("assembly", "list_split"),
}


class _Tables(Struct):
    # For each kind of call: the address of its lister, or 0 until that has been compiled.
    listers: Annotated[Array[int], Inline(len(_LATE_LISTERS) + 1)]
    # Counts towards `_CALLS_BEFORE_REPEAT_CACHE`.
    calls: int


class _ViewOutline(Struct):
    """What `context.outline` gives for a view. The shape is followed by the axes."""

    offset: int
    axis_count: int
    rank: int
    shape: Annotated[Array[int], Inline(0)]


@cached
def add_repeat_cache() -> None:
    """Put the cache of repeated calls in front of the builtin, compiled with LLVM's optimisation on."""
    front = import_late("restride.runtime.native.repeat_cache").run_or_repeat
    redirect(_builtin(), _library().link_optimised(front, (plan_and_run, run_batch, checker.find_span, new_array)))


def _try_repeat_cache() -> None:
    # Start the count again, so that other threads go on with their calls while this one compiles.
    _Tables(_TABLES).calls = 0
    # Nothing can be imported or compiled while Python exits, but a finaliser may still copy.
    if not sys.is_finalizing():
        add_repeat_cache()


_TABLES = symbol("run_parts", allocate_forever(_Tables.NBYTES))
_TRY_REPEAT_CACHE = python_object("try_repeat_cache", _try_repeat_cache)


def run_parts(_: Object, arguments: Array[int], count: int) -> Object:
    """Takes the fields of `CallArguments`, of which the last may be left out. Gives the result, or True for pairs."""
    state, tables = local(CallState), cast(_Tables, _TABLES)
    tables.calls += 1
    if tables.calls >= _CALLS_BEFORE_REPEAT_CACHE:
        done = c.PyObject_Vectorcall(_TRY_REPEAT_CACHE, NULL, 0, NULL)
        if not done:
            return 0
        c.Py_DecRef(done)
    return close_arena(state, plan_and_run(state) if open_call(state, arguments, count) else 0)


def plan_and_run(state: CallState) -> Object:
    lister = cast(_Tables, _TABLES).listers[state.kind]
    if not lister or not start_planning(state):
        return 0
    if not call(lister, state):
        if not state.found_overlap or state.gpu or c.PyErr_Occurred():
            return 0
        forget_copies(state)
        state.uses_temporary, state.can_repeat = True, False
        if not call(lister, state):
            return 0
    if not run_anywhere(state, state.most_threads, address(state.result) != 0 or not state.needs_spans):
        return 0
    if has_failed_check(state.indexing):
        return 0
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
    *(
        run_parts,
        plan_and_run,
        new_array,
        list_view,
        open_result,
        start_part,
        add_part,
        is_empty,
        checker.check_apart,
        checker.find_span,
    ),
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


@cached
def _builtin() -> Callable[..., Any]:
    return as_builtin(_library().addresses[run_parts], "run_parts")


def load(kind: int) -> Callable[..., Any]:
    """The builtin, with the lister for `kind` compiled."""
    library, listers = _library(), _Tables(_TABLES).listers
    listers[VIEW] = library.addresses[list_view]
    if kind != VIEW:
        module = import_late(f"restride.runtime.native.{_LATE_LISTERS[kind][0]}")
        listers[kind] = library.link(getattr(module, _LATE_LISTERS[kind][1]), getattr(module, "OPTIMISED", ()))
    return _builtin()
