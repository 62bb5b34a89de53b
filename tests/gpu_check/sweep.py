"""Time other values of the tuning constants, one constant at a time. Every result is checked.

A row gives the time over that with today's constants, so below 1 is better. The row "noise" changes nothing.
"""

import statistics
from contextlib import contextmanager
from unittest import mock

import typer

from restride.backends.cuda import driver, kernel, quantization, tuning
from restride.backends.vulkan import schedule
from restride.backends.vulkan.device import open_device
from restride.cli.bench import cuda, vulkan

from support.configure import forget_plans

_TILED = ("square_pow2", "square_odd", "mlp_weight_bf16", "fp8_transpose", "nifti_f_to_c", "short_dims_6d")
_BOXED = ("kv_nhd_hnd", "coco_hwc_chw", "qwen_patchify", "qubits_22", "scatter_slots")
_ITEMS = ("gather_blocks", "gather_experts", "scatter_slots", "scatter_vllm_keys")
_BLOCKS = tuple(name for name in cuda.JOBS if name.startswith("to float8"))

# A constant's module and name, the values to try, and the jobs that it bears on.
CUDA = [
    (tuning, "TILE_BYTES", (32 << 10,), _TILED),
    (tuning, "BYTES_IN_FLIGHT", (16, 64), _BOXED),
    (tuning, "MAX_BOXES_PER_THREAD", (1, 8), _BOXED),
    (tuning, "MAX_BLOCKS", (1 << 10, 1 << 13), (*_TILED[:3], *_BOXED[:2])),
    (tuning, "LONG_AXIS", (128, 2048), ("nifti_f_to_c", "short_dims_6d", "ort_reverse_3d", "nhwc_nchw_diffusers")),
    (tuning, "SHORT_EXTENT", (4, 16), ("qwen_patchify", "short_dims_6d", "qubits_22", "coco_hwc_chw")),
    (tuning, "OWN_BLOCKS_BYTES", (2 << 10, 256 << 10), _ITEMS),
    (tuning, "OWN_LAUNCH_BYTES", (64 << 10, 1 << 30), ("pad_constant", "pad_reflect", "roll_windows")),
    (quantization, "USUAL_HELD", (2, 8), _BLOCKS),
    (tuning, "BUFFER_BYTES", (1 << 20, 16 << 20), ("upload_pageable", "download_pageable")),
]
_SHADED = ("coco_hwc_chw", "batched_transpose_bf16", "qwen_patchify", "zarr_chunk", "rotate_rgb")
VULKAN = [
    (schedule, "_LONG_RUN_BYTES", (16,), _SHADED),
    (schedule, "_SHORT_ROW", (2, 64), _SHADED),
    (schedule, "_FULL_RUN", (32,), _SHADED),
]


@contextmanager
def changed(module, name, value):
    def forget():
        forget_plans()
        for cached in (driver.device_named, kernel.generate, quantization.plan_launches):
            cached.cache.clear()

    with mock.patch.object(module, name, value):
        forget()
        yield
    forget()


def sweep(constants, measure):
    """`measure(job's name)` gives its time over a plain copy's, or raises if its result is wrong. Gives the rows."""
    usual = {name: measure(name) for name in dict.fromkeys(name for *_, names in constants for name in names)}

    def compared(names):
        ratios = {name: measure(name) / usual[name] for name in names}
        each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        return f"{statistics.geometric_mean(ratios.values()):.2f} ({each})"

    yield f"noise: {compared(constants[0][-1])}"
    for module, constant, values, names in constants:
        for value in values:
            title = f"{constant} = {value}, from {getattr(module, constant)}"
            with changed(module, constant, value):
                try:
                    row = compared(names)
                except Exception as error:
                    row = f"FAILED with {error!r}"
            yield f"{title}: {row}"


def _measure_on_cuda(name):
    job = cuda.JOBS[name][1](cuda.DEVICE)
    assert job.is_right(), f"a wrong result for {name}"
    seconds = cuda.race(job, {}, 5)
    return seconds["restride"] / seconds["copy"]


def _measure_on_vulkan(name):
    (job,) = (job for job in vulkan._JOBS if job.case.name == name)
    return vulkan._measure(job, open_device(), rounds=3).ratio("restride")


def main(device: str):
    print(__doc__)
    for row in sweep(*{"cuda": (CUDA, _measure_on_cuda), "vulkan": (VULKAN, _measure_on_vulkan)}[device]):
        print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
