"""Running the CPU backend with other constants, thread counts and instruction sets."""

from contextlib import contextmanager
from unittest import mock

from restride.backends.cpu import launch, threads
from restride.backends.cpu.tuning import Tuning
from restride.jit.target import host_target
from restride.ops import dispatch, families, routes, torch_repeats

_features = host_target("host").features
CPU_LEVELS = ["host", *(level for level, needs in (("avx2", "+avx2"), ("baseline", "+sse2")) if needs in _features)]

_SMALL = {
    "max_kernels": 1 << 30,
    "specialise_elements": 0,
    "piece_bytes": 256,
    "sweep_bytes": 256,
    "block_bytes": 1024,
    "thread_bytes": 64,
}
TUNINGS = {
    "default": Tuning(),
    "direct": Tuning(**_SMALL, run_bytes=64, cache_way_bytes=1 << 40),
    "staged": Tuning(**_SMALL, staged_run_bytes=128, cache_way_bytes=1, release_gil_bytes=0),
    "streamed": Tuning(
        **_SMALL,
        streamed_piece_bytes=256,
        streamed_run_bytes=(128, 256),
        source_pages=1,
        stream_bytes=0,
        release_gil_bytes=0,
    ),
}


def forget_plans():
    families.family_of.cache_clear()
    dispatch.prepare.cache_clear()
    routes.repeatable.clear()
    torch_repeats.prepare_for_tensors.cache_clear()


@contextmanager
def configured(level=None, tuned="default", thread_count=None):
    """`tuned` is a name in TUNINGS, or a Tuning."""
    target = host_target(level) if level else launch.host_target()
    with (
        mock.patch.object(launch, "host_target", lambda: target),
        mock.patch.object(launch, "host_tuning", lambda: TUNINGS.get(tuned, tuned)),
        mock.patch.object(threads, "_chosen", thread_count),
    ):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()
