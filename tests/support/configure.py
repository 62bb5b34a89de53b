"""Running the CPU backend with other constants, thread counts and instruction sets."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import numpy as np

from restride.backends.cpu import launch, quantization, threads, tile_driver
from restride.backends.cpu.draft import Tools
from restride.backends.cpu.toolbox import host_toolbox
from restride.backends.cuda import bridge
from restride.backends.cuda import quantization as cuda_quantization
from restride.backends.cuda import tuning as cuda_tuning
from restride.backends.cuda.indexed import schedule_gather
from restride.backends.cuda.queue import queue_for
from restride.jit.target import host_target
from restride.runtime import context, dispatch
from restride.runtime.execute import prepared
from restride.runtime.native import repeat_cache

_features = host_target("host").features
CPU_LEVELS = ["host", *(level for level, needs in (("avx2", "+avx2"), ("baseline", "+sse2")) if needs in _features)]

_NEVER = 1 << 62
_SMALL = {
    "max_kernels": 1 << 30,
    "specialise_elements": 0,
    "memcpy_bytes": 0,
    "sliced_moves": 0,
    "cached_bytes": 0,
    "tiny_nanoseconds": 0,
    "piece_bytes": 256,
    "sweep_bytes": 256,
    "block_bytes": 1024,
    "thread_bytes": 64,
}
_STREAMED = {
    **_SMALL,
    "least_streamed_run_bytes": 128,
    "most_streamed_run_bytes": 256,
    "source_pages": 1,
    "stream_bytes": 0,
    "stream_rows": 1,
    "release_gil_bytes": 0,
}
_SMALL_TILES = {
    "RUN_TILE_BYTES": 512,
    "TILE_BYTES": 1024,
    "STAGED_TILE_BYTES": 2048,
    "MAX_TILE_BYTES": 4096,
    "STAGED_RUN_BYTES": 32,
    "MAX_ROWS": 40,
    "MAX_BLOCKS": 70,
}
# Each has the changes to the host's tuning.
TUNINGS = {
    "default": {},
    "direct": {**_SMALL, "run_bytes": 64, "cache_way_bytes": 1 << 40, "far_bytes": 4096, "peeled_bytes": 128},
    "cached": {**_SMALL, "cached_bytes": 1 << 40, "band_bytes": 64, "band_rows": 40, "prefetch_bytes": 2048},
    "staged": {**_SMALL, "staged_run_bytes": 128, "cache_way_bytes": 1, "release_gil_bytes": 0},
    "streamed": {**_STREAMED, "line_run_bytes": 1 << 40, "line_tiles": 0},
    "deferred": {**_STREAMED, "compile_nanoseconds": _NEVER},
    "lines": {**_STREAMED, "line_run_bytes": 32, "line_tiles": 64, "far_bytes": 0, "peeled_bytes": 128},
}

# Tests are about the best kernels, so the generic one never stands in unless a test asks for that.
_AT_ONCE = {"compile_nanoseconds": 0}

repeat_slots = np.ctypeslib.as_array(
    ctypes.cast(int(repeat_cache._SLOTS), ctypes.POINTER(ctypes.c_int64)),
    (1 << repeat_cache._SLOT_BITS, len(repeat_cache._Slot.FIELDS)),
).view([(name, np.int64) for name in repeat_cache._Slot.FIELDS])


def forget_plans():
    for cache in (
        prepared,
        queue_for.cache,
        bridge._buffers_of.cache,
        schedule_gather.cache,
        context.shared.queues,
        context.non_blocking.queues,
    ):
        cache.clear()


@contextmanager
def cuda_tuned(**changes):
    with mock.patch.dict(vars(cuda_tuning), changes):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


@contextmanager
def configured(level=None, tuned="default", thread_count=None):
    """`tuned` is a name in TUNINGS, or such a dict."""
    toolbox = launch.default_toolbox()
    changes = TUNINGS[tuned] if isinstance(tuned, str) else tuned
    wanted = host_toolbox(host_target(level) if level else toolbox.target, **_AT_ONCE | changes)
    # Otherwise the planner would take the best kernel wherever an earlier test has compiled it.
    find = (lambda key: bytearray(Tools.pack())) if changes.get("compile_nanoseconds") == _NEVER else toolbox._make
    with (
        mock.patch.dict(vars(toolbox), target=wanted.target, tuning=wanted.tuning, _make=find),
        mock.patch.object(threads, "_chosen", thread_count),
    ):
        _start_afresh(toolbox)
        try:
            yield
        finally:
            _start_afresh(toolbox)


@contextmanager
def small_tiles():
    """Small quantisations take many tiles, threads and streaming stores."""
    tuned = {"stream_bytes": 0, "thread_bytes": 64, "release_gil_bytes": 0}
    with (
        configured(tuned=tuned, thread_count=3),
        mock.patch.multiple(quantization, **_SMALL_TILES, STREAMED_RUN_BYTES=0),
        mock.patch.dict(tile_driver._plans, clear=True),
    ):
        yield


@contextmanager
def small_cuda_teams():
    """Small quantisations take the transposing copy, 64-bit offsets, and several items for a grid's block."""
    with (
        mock.patch.multiple(cuda_quantization, TRANSPOSED_BYTES=64, MAX_PARTS=2, USUAL_HELD=2, MAX_HELD=2),
        cuda_tuned(MAX_BLOCKS=2, MAX_32_BIT_COUNT=100),
        mock.patch.dict(cuda_quantization.plan_launches.cache, clear=True),
        mock.patch.dict(cuda_quantization._in_the_values_order.cache, clear=True),
    ):
        yield


@contextmanager
def python_engine():
    """Within it, Python checks and plans every call. Gives the kinds of the calls that reached it."""
    kinds, builtin = [], [context.load_parts(kind) for kind in range(context.INDEXED + 1)][-1]
    # The engine still launches an indexed copy on the CPU through the builtin, once it has checked it.
    with (
        mock.patch.multiple(context, run_parts=context._declining, load_parts=lambda kind: builtin),
        mock.patch.object(dispatch, "_retry", lambda _, kind, *rest: kinds.append(kind)),
    ):
        yield kinds


def _start_afresh(toolbox):
    toolbox.clear()
    repeat_slots["hash"] = 0
    threads.limit.launches_left = 0
