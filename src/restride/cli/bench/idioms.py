"""What people write today, beside restride's way: preparing an image, and unchanged torch code."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import restride
from restride.cli.bench.timing import time_in_turns

_BUDGET = 0.5
_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def measure_idioms() -> dict[str, float]:
    has_torch = importlib.util.find_spec("torch") is not None
    figures: dict[str, float] = {}
    for threads in sorted({1, restride.get_num_threads()}):
        restride.set_num_threads(threads)
        if has_torch:
            importlib.import_module("torch").set_num_threads(threads)
        speed_ups = _preprocessing(has_torch) | (_accelerated() if has_torch else {})
        figures |= {f"{name}, {threads} thread(s)": value for name, value in speed_ups.items()}
    return figures


def _preprocessing(has_torch: bool) -> dict[str, float]:
    image = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), dtype=np.uint8)
    scale, bias = 1 / (255 * _STD), -_MEAN / _STD

    def with_numpy() -> np.ndarray:
        planar = image.transpose(2, 0, 1).astype(np.float32, order="C")
        planar *= scale
        planar += bias
        return planar

    calls: dict[str, Callable[[], Any]] = {
        "restride": lambda: restride.permute_copy(image, (2, 0, 1), dtype="float32", scale=scale, bias=bias),
        "NumPy": with_numpy,
    }
    if has_torch:
        import torch

        pixels, mean, std = map(torch.from_numpy, (image, _MEAN, _STD))
        calls["torch"] = lambda: pixels.permute(2, 0, 1).contiguous().float().div_(255).sub_(mean).div_(std)
    for name, call in calls.items():
        if not np.allclose(np.asarray(call()), with_numpy(), atol=1e-5):
            raise ValueError(f"{name} gave a wrong result for the normalised image")
    seconds = time_in_turns(calls, _BUDGET)
    ours = seconds.pop("restride")
    return {f"1080p to normalised CHW float32, speed-up over {name}": time / ours for name, time in seconds.items()}


def _accelerated() -> dict[str, float]:
    import torch

    from restride.torch import accelerate

    nchw = torch.randn(1, 256, 256, 256).bfloat16().permute(0, 3, 1, 2)

    def accelerated() -> torch.Tensor:
        with accelerate():
            return nchw.contiguous()

    if not torch.equal(accelerated(), nchw):
        raise ValueError("accelerate gave a wrong result")
    seconds = time_in_turns({"torch": nchw.contiguous, "restride": accelerated}, _BUDGET)
    return {"NHWC to NCHW bfloat16, speed-up under accelerate()": seconds["torch"] / seconds["restride"]}
