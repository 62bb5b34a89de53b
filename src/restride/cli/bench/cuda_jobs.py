"""The jobs of `restride bench --device cuda`. Each is made on the device that it is given."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import restride
from restride.arrays.dtypes import to_torch
from restride.cli.bench.cases import WORKLOADS, Case
from restride.cli.bench.quantize import CASES, BlockCase, dequantize_in_torch, quantize_in_torch

LARGE, SMALL, INDEXED = "over 16 MB", "smaller", "indexed and padded"
QUANTISING, CROSSING = "quantising", "host and device"

# A call gives a tensor, or a tuple of them.
Call = Callable[[], Any]
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WEIGHT_SHAPE = (4096, 7168)


class Job(NamedTuple):
    """Calls that do the same work, and how many bytes a plain copy of equal traffic moves."""

    ours: Call
    in_torch: Call
    nbytes: int
    in_cupy: Call | None = None
    # What gives the right bits, if not `in_torch`.
    reference: Call | None = None
    # For a job between host and device, whether the data goes to the host.
    to_host: bool | None = None

    def rivals(self) -> dict[str, Call]:
        if self.to_host is not None:
            return {"torch": self.in_torch}
        # Each job gets a kernel of its own, as it would in a model.
        torch.compiler.reset()
        rivals = {"torch": self.in_torch, "torch.compile": torch.compile(self.in_torch, dynamic=False)}
        return {**rivals, "cupy": self.in_cupy} if self.in_cupy else rivals

    def is_right(self) -> bool:
        results = [call() for call in (self.ours, self.reference or self.in_torch)]
        ours, expected = (result if isinstance(result, tuple) else (result,) for result in results)
        return all(torch.equal(_bits(left), _bits(right).to(left.device)) for left, right in zip(ours, expected))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.itemsize])


def _in_cupy(name: str, *tensors: torch.Tensor, **options: Any) -> Call | None:
    if not importlib.util.find_spec("cupy"):
        return None
    cupy = importlib.import_module("cupy")
    # CuPy lacks some of torch's types, so it moves integers of the same size.
    return partial(getattr(cupy, name), *(cupy.from_dlpack(_bits(tensor)) for tensor in tensors), **options)


def _values(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, device=device).uniform_(0, 250).to(dtype)


def _copy(case: Case, device: str) -> Job:
    view = _values(device, *case.shape, dtype=to_torch(np.dtype(case.dtype)))[case.index]
    view = view.permute(case.permutation) if case.permutation else view
    ours, theirs = (torch.zeros(view.shape, dtype=to_torch(case.result_dtype), device=device) for _ in range(2))
    return Job(
        lambda: restride.contiguous(view, out=ours, dtype=ours.dtype),
        lambda: theirs.copy_(view),
        (view.nbytes + ours.nbytes) // 2,
        None if case.cast else _in_cupy("copyto", theirs, view),
    )


def _allocating(ours: Call, in_torch: Call, in_cupy: Call | None) -> Job:
    return Job(ours, in_torch, in_torch().nbytes, in_cupy)


def _select(input: torch.Tensor, dim: int, index: torch.Tensor) -> Job:
    return _allocating(
        lambda: restride.index_select(input, dim, index),
        lambda: input.index_select(dim, index).contiguous(),
        _in_cupy("take", input, index, axis=dim),
    )


def _gather_blocks(device: str) -> Job:
    return _select(_values(device, 2048, 16, 8, 128).transpose(1, 2), 0, torch.randperm(2048, device=device)[:1024])


def _gather_experts(device: str) -> Job:
    return _select(_values(device, 4096, 7168), 0, torch.randperm(8 * 4096, device=device) // 8)


def _gather_columns(device: str) -> Job:
    return _select(_values(device, 4096, 4096, dtype=torch.float32), 1, torch.randperm(4096, device=device)[:2048])


def _scatter(shape: tuple[int, ...], dim: int, device: str) -> Job:
    """Tokens into a cache of `shape`, in which `dim` counts a block's slots."""
    caches = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for _ in range(2)]
    keys = _values(device, 10_000, *shape[1:dim], *shape[dim + 1 :])
    slots = torch.randperm(shape[0] * shape[dim], device=device)[: len(keys)]

    def ours() -> torch.Tensor:
        restride.index_copyto(caches[0], (0, dim), slots, keys)
        return caches[0]

    def in_torch() -> torch.Tensor:
        caches[1].movedim(dim, 1)[slots // shape[dim], slots % shape[dim]] = keys
        return caches[1]

    return Job(ours, in_torch, keys.nbytes)


def _pad(mode: str, device: str) -> Job:
    frames, widths = _values(device, 4, 3, 720, 1280, dtype=torch.float32), (8, 8, 8, 8)
    return _allocating(
        lambda: restride.pad(frames, widths, mode),
        lambda: torch.nn.functional.pad(frames, widths, mode),
        _in_cupy("pad", frames, pad_width=((0, 0), (0, 0), (8, 8), (8, 8)), mode=mode),
    )


def _roll_windows(device: str) -> Job:
    tokens = _values(device, 32, 56, 56, 96, dtype=torch.float32)
    return _allocating(
        lambda: restride.roll(tokens, (-3, -3), (1, 2)),
        lambda: tokens.roll((-3, -3), (1, 2)),
        _in_cupy("roll", tokens, shift=(-3, -3), axis=(1, 2)),
    )


def _quantize(case: BlockCase, device: str) -> Job:
    values = _values(device, *_WEIGHT_SHAPE)
    data, scale = restride.quantize(values, case.format, block=case.block)
    out = torch.empty_like(data.t().contiguous().t() if case.transposed else data), torch.empty_like(scale)
    return Job(
        lambda: restride.quantize(values, case.format, block=case.block, out=out),
        lambda: quantize_in_torch(values, case),
        (values.nbytes + data.nbytes) // 2,
        # On CUDA, torch divides by a number by multiplying with its inverse, which rounds differently.
        reference=lambda: restride.quantize(values.cpu(), case.format, block=case.block),
    )


def _dequantize(case: BlockCase, device: str) -> Job:
    data, scale = restride.quantize(_values(device, *_WEIGHT_SHAPE), case.format, block=case.block)
    data = data.t().contiguous().t() if case.transposed else data
    given = _bits(scale) if case.format == "mxfp8" else scale
    return Job(
        lambda: restride.dequantize(data, scale, case.format, block=case.block),
        lambda: dequantize_in_torch(data, given, case),
        3 * data.nbytes // 2,
    )


def _offload_blocks(device: str) -> Job:
    cache = _values(device, 2048, 16, 8, 128)
    ours, theirs = (torch.zeros(cache.shape, dtype=cache.dtype, pin_memory=cache.is_cuda) for _ in range(2))
    slots, blocks = (torch.randperm(len(cache))[:1024] for _ in range(2))
    pairs = list(zip(slots.tolist(), blocks.tolist()))

    def offload() -> torch.Tensor:
        restride.index_copyto(ours, 0, slots, cache, src_index=blocks)
        return ours

    def in_torch() -> torch.Tensor:
        for slot, block in pairs:
            theirs[slot].copy_(cache[block], non_blocking=True)
        # A copy that blocks waits for all those before it.
        theirs[pairs[0][0]].copy_(cache[pairs[0][1]])
        return theirs

    return Job(offload, in_torch, len(pairs) * cache[0].nbytes, to_host=True)


def _cross(to_host: bool, pinned: bool, device: str) -> Job:
    """Images from HWC to CHW."""
    source = _values(device, 16, 1080, 1920, 3, dtype=torch.uint8)
    pinned = pinned and source.is_cuda
    if not to_host:
        source = source.cpu().pin_memory() if pinned else source.cpu()
    view = source.permute(0, 3, 1, 2)
    place: dict[str, Any] = {"pin_memory": pinned} if to_host else {"device": device}
    ours, theirs = (torch.zeros(view.shape, dtype=view.dtype, **place) for _ in range(2))
    # torch is fastest when the device does the rearranging.
    return Job(
        lambda: restride.contiguous(view, out=ours), lambda: theirs.copy_(view.to(device)), view.nbytes, to_host=to_host
    )


def _suites() -> dict[str, dict[str, Callable[[str], Job]]]:
    # torch has neither negative strides nor another byte order, nor a cast to 4 bits.
    copies = [case for case in WORKLOADS if case.index != np.s_[..., ::-1] and np.dtype(case.dtype).isnative]
    blocks = [case for case in CASES if case.format != "mxfp4"]
    return {
        LARGE: {case.name: partial(_copy, case) for case in copies if case.nbytes > 16_000_000},
        SMALL: {case.name: partial(_copy, case) for case in copies if case.nbytes <= 16_000_000},
        INDEXED: {
            "gather_blocks": _gather_blocks,
            "gather_experts": _gather_experts,
            "gather_columns": _gather_columns,
            "scatter_slots": partial(_scatter, (1024, 8, 16, 128), 2),
            "scatter_vllm_keys": partial(_scatter, (1024, 8, 16, 16, 8), 3),
            "pad_constant": partial(_pad, "constant"),
            "pad_reflect": partial(_pad, "reflect"),
            "roll_windows": _roll_windows,
        },
        QUANTISING: {
            **{f"to {case}": partial(_quantize, case) for case in blocks},
            **{f"from {case}": partial(_dequantize, case) for case in blocks},
        },
        CROSSING: {
            "offload_blocks": _offload_blocks,
            **{
                f"{direction}_{memory}": partial(_cross, direction == "download", memory == "pinned")
                for direction in ("upload", "download")
                for memory in ("pinned", "pageable")
            },
        },
    }


# A job's suite, and what makes it.
JOBS = {name: (suite, make) for suite, jobs in _suites().items() for name, make in jobs.items()}
