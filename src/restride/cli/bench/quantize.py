"""Quantising and dequantising bfloat16 weights on one thread, beside memcpy, torch and `torch.compile`."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import restride
from restride.arrays.dtypes import to_dtype
from restride.cli.bench.cases import as_tensor
from restride.cli.bench.timing import time_in_turns
from restride.layout.rounding import round_up

# Two of DeepSeek-V3's matrices. The second ends in partial blocks.
_SHAPES = ((4096, 7168), (2112, 7168))
_QUICK_SHAPES = ((320, 1024),)
_BUDGET, _QUICK_BUDGET = 0.5, 0.01


class BlockCase(NamedTuple):
    format: str
    block: tuple[int, int]
    # Whether the data is written in the other order than the values.
    transposed: bool = False

    def __str__(self) -> str:
        return f"{self.format} in {self.block[0]} x {self.block[1]}" + ", transposed" * self.transposed


CASES = (
    *(
        BlockCase("float8_e4m3fn", block, transposed)
        for transposed in (False, True)
        for block in ((1, 128), (128, 128))
    ),
    BlockCase("int8", (1, 128)),
    BlockCase("mxfp8", (1, 32)),
    BlockCase("mxfp4", (1, 32)),
    BlockCase("int4", (1, 128)),
    BlockCase("nvfp4", (1, 16)),
)


def measure_quantize(quick: bool = False) -> dict[str, float]:
    """Each time is over that of a memcpy of the bfloat16 matrix. `quick` takes a small one, and compiles nothing."""
    restride.set_num_threads(1)
    figures = {}
    for shape in _QUICK_SHAPES if quick else _SHAPES:
        values = np.random.default_rng(0).standard_normal(shape, np.float32).astype(to_dtype("bfloat16"))
        for case in CASES:
            for action, calls in _calls(values, case, compiles=not quick).items():
                seconds = time_in_turns(calls, _QUICK_BUDGET if quick else _BUDGET)
                memcpy = seconds.pop("memcpy")
                for name, time in seconds.items():
                    figures[f"{action} {shape}, {case}: {name} over memcpy"] = time / memcpy
    return figures


def _calls(values: np.ndarray, case: BlockCase, compiles: bool) -> dict[str, dict[str, Callable[[], Any]]]:
    format, block, transposed = case
    data, scale = restride.quantize(values, format, block=block)
    data = np.asfortranarray(data) if transposed else data
    back = restride.dequantize(data, scale, format, block=block)
    memcpy = functools.partial(np.copyto, np.empty(values.shape, np.uint16), values.view(np.uint16))
    forth: dict[str, Callable[[], Any]] = {
        "restride": lambda: restride.quantize(values, format, block=block, out=(data, scale))
    }
    reverse: dict[str, Callable[[], Any]] = {
        "restride": lambda: restride.dequantize(data, scale, format, block=block, out=back)
    }
    # torch has no cast to 4 bits.
    if not format.endswith("4") and importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(1)
        torch.compiler.reset()
        x, codes, scales = map(as_tensor, (values, data, scale))
        # Inductor's CPU kernels cannot read E8M0.
        given = scales.view(torch.uint8) if format == "mxfp8" else scales
        for name in ("torch", "torch.compile") if compiles else ("torch",):
            disable = name == "torch"
            forth[name] = functools.partial(torch.compile(quantize_in_torch, disable=disable), x, case)
            reverse[name] = functools.partial(torch.compile(dequantize_in_torch, disable=disable), codes, given, case)
        results = (*forth["torch"](), reverse["torch"]())
        for ours, theirs in zip((codes, scales, as_tensor(back)), results):
            if not torch.equal(ours.float(), theirs.float()):
                raise ValueError(f"restride and torch differ for {case}")
    return {"quantise": {"memcpy": memcpy, **forth}, "dequantise": {"memcpy": memcpy, **reverse}}


def _in_blocks(matrix: Any, block: tuple[int, int]) -> Any:
    import torch

    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, round_up(rows, block[0]) - rows)) if rows % block[0] else matrix
    return padded.reshape(-1, block[0], columns // block[1], block[1])


def quantize_in_torch(x: Any, case: BlockCase) -> tuple[Any, Any]:
    import torch

    blocks = _in_blocks(x.float(), case.block)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    if case.format == "mxfp8":
        scale = (((amax.view(torch.int32) >> 23) - 8).clamp(min=1) << 23).view(torch.float32)
    else:
        scale = amax / 127 if case.format == "int8" else amax.clamp(min=1e-4) / 448
    scaled = (blocks * (1 / scale)).view(-1, x.shape[1])[: x.shape[0]]
    if case.format == "mxfp8":
        # Before 2.13, torch's cast does not saturate.
        scaled = scaled.clamp(-448, 448)
    data = scaled.round().to(torch.int8) if case.format == "int8" else scaled.to(torch.float8_e4m3fn)
    return data.t().contiguous().t() if case.transposed else data, scale[:, 0, :, 0]


def dequantize_in_torch(data: Any, scale: Any, case: BlockCase) -> Any:
    import torch

    if case.format == "mxfp8":
        scale = (scale.int() << 23).view(torch.float32)
    products = _in_blocks(data.float(), case.block) * scale[:, None, :, None]
    return products.reshape(-1, data.shape[1])[: data.shape[0]].bfloat16().contiguous()
