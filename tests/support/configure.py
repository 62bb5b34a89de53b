"""Running the CPU backend with other constants, thread counts and instruction sets."""

from contextlib import contextmanager
from unittest import mock

from restride.backends.cpu import launch, threads
from restride.backends.cpu.toolbox import host_toolbox
from restride.backends.cuda import bridge
from restride.backends.cuda import tuning as cuda_tuning
from restride.backends.cuda.gather.schedule import schedule_gather
from restride.backends.cuda.launcher import launcher_for
from restride.jit.target import host_target
from restride.runtime import context
from restride.runtime.execute import prepared
from restride.runtime.native import repeat_cache

_features = host_target("host").features
CPU_LEVELS = ["host", *(level for level, needs in (("avx2", "+avx2"), ("baseline", "+sse2")) if needs in _features)]

_SMALL = {
    "max_kernels": 1 << 30,
    "specialise_elements": 0,
    "memcpy_bytes": 0,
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
# Each has the changes to the host's tuning.
TUNINGS = {
    "default": {},
    "direct": {**_SMALL, "run_bytes": 64, "cache_way_bytes": 1 << 40, "far_bytes": 4096, "peeled_bytes": 128},
    "staged": {**_SMALL, "staged_run_bytes": 128, "cache_way_bytes": 1, "release_gil_bytes": 0},
    "streamed": {**_STREAMED, "line_run_bytes": 1 << 40, "line_tiles": 0},
    "lines": {**_STREAMED, "line_run_bytes": 32, "line_tiles": 64, "far_bytes": 0, "peeled_bytes": 128},
}

_repeats = [
    repeat_cache._RememberedCall(repeat_cache._TABLE + at * repeat_cache._RememberedCall.NBYTES).signature
    for at in range(1 << repeat_cache._PLACE_BITS)
]


def forget_plans():
    for cache in (
        prepared,
        launcher_for.cache,
        bridge._buffers_of.cache,
        schedule_gather.cache,
        context.shared.launchers,
        context.non_blocking.launchers,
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
    wanted = host_toolbox(host_target(level) if level else toolbox.target, **changes)
    with (
        mock.patch.dict(vars(toolbox), target=wanted.target, tuning=wanted.tuning),
        mock.patch.object(threads, "_chosen", thread_count),
    ):
        _start_afresh(toolbox)
        try:
            yield
        finally:
            _start_afresh(toolbox)


def _start_afresh(toolbox):
    toolbox.clear()
    for entry in _repeats:
        entry.length = 0
    threads.limit.launches_left = 0
