"""`restride bench --device cuda`: events around our kernels, a plain copy, torch, `torch.compile` and CuPy."""

import importlib
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import restride
from restride.arrays.dtypes import to_dtype, to_torch
from restride.cli.bench.cases import WORKLOADS, Case
from restride.cli.bench.copies import Measurement, Timed
from restride.cli.bench.quantize import CASES, BlockCase, dequantize_in_torch, quantize_in_torch
from restride.cli.bench.report import announced, print_measurements, with_progress

LARGE, SMALL, INDEXED = "over 16 MB", "smaller", "indexed and padded"
QUANTISING, CROSSING = "quantising", "host and device"

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WEIGHT_SHAPE = (4096, 7168)


class CudaCase(NamedTuple):
    """Calls that do the same work, and how many bytes a plain copy of equal traffic moves."""

    ours: Timed
    # None where torch has no such call.
    in_torch: Timed | None
    nbytes: int
    in_cupy: Timed | None = None
    # What gives the right bits, if not `in_torch`.
    reference: Timed | None = None
    # For a job between host and device, whether the data goes to the host.
    to_host: bool | None = None

    def rivals(self) -> dict[str, Timed]:
        if self.in_torch is None:
            return {}
        if self.to_host is not None:
            return {"torch": self.in_torch}
        # Each job gets a kernel of its own, as it would in a model.
        torch.compiler.reset()
        rivals = {"torch": self.in_torch, "torch.compile": torch.compile(self.in_torch, dynamic=False)}
        return {**rivals, "cupy": self.in_cupy} if self.in_cupy else rivals

    def is_right(self) -> bool:
        reference = self.reference or self.in_torch
        assert reference is not None
        pairs = zip(_tensors(self.ours()), _tensors(reference()), strict=True)
        return all(torch.equal(_bits(left), _bits(right).to(left.device)) for left, right in pairs)


def _tensors(result: Any) -> list[torch.Tensor]:
    return [tensor for part in result for tensor in _tensors(part)] if isinstance(result, tuple) else [result]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.itemsize])


def _in_cupy(name: str, *tensors: torch.Tensor, **options: Any) -> Timed | None:
    if not importlib.util.find_spec("cupy"):
        return None
    cupy = importlib.import_module("cupy")
    # CuPy lacks some of torch's types, so it moves integers of the same size.
    return partial(getattr(cupy, name), *(cupy.from_dlpack(_bits(tensor)) for tensor in tensors), **options)


def _values(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, device=device).uniform_(0, 250).to(dtype)


def _copy(case: Case, device: str) -> CudaCase:
    view = _values(device, *case.shape, dtype=to_torch(to_dtype(case.dtype)))[case.index]
    view = view.permute(case.permutation) if case.permutation else view
    ours, theirs = (torch.zeros(view.shape, dtype=to_torch(case.result_dtype), device=device) for _ in range(2))
    return CudaCase(
        lambda: restride.contiguous(view, out=ours, dtype=ours.dtype),
        lambda: theirs.copy_(view),
        (view.nbytes + ours.nbytes) // 2,
        None if case.cast else _in_cupy("copyto", theirs, view),
    )


def _allocating(ours: Timed, in_torch: Timed, in_cupy: Timed | None) -> CudaCase:
    return CudaCase(ours, in_torch, in_torch().nbytes, in_cupy)


def _select(input: torch.Tensor, dim: int, index: torch.Tensor) -> CudaCase:
    return _allocating(
        lambda: restride.index_select(input, dim, index),
        lambda: input.index_select(dim, index).contiguous(),
        _in_cupy("take", input, index, axis=dim),
    )


def _gather_blocks(device: str) -> CudaCase:
    return _select(_values(device, 2048, 16, 8, 128).transpose(1, 2), 0, torch.randperm(2048, device=device)[:1024])


def _gather_experts(device: str) -> CudaCase:
    return _select(_values(device, 4096, 7168), 0, torch.randperm(8 * 4096, device=device) // 8)


def _gather_columns(device: str) -> CudaCase:
    return _select(_values(device, 4096, 4096, dtype=torch.float32), 1, torch.randperm(4096, device=device)[:2048])


def _scatter(shape: tuple[int, ...], dim: int, device: str) -> CudaCase:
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

    return CudaCase(ours, in_torch, keys.nbytes)


def _pad(mode: str, device: str) -> CudaCase:
    frames, widths = _values(device, 4, 3, 720, 1280, dtype=torch.float32), (8, 8, 8, 8)
    return _allocating(
        lambda: restride.pad(frames, widths, mode),
        lambda: torch.nn.functional.pad(frames, widths, mode),
        _in_cupy("pad", frames, pad_width=((0, 0), (0, 0), (8, 8), (8, 8)), mode=mode),
    )


def _roll_windows(device: str) -> CudaCase:
    tokens = _values(device, 32, 56, 56, 96, dtype=torch.float32)
    return _allocating(
        lambda: restride.roll(tokens, (-3, -3), (1, 2)),
        lambda: tokens.roll((-3, -3), (1, 2)),
        _in_cupy("roll", tokens, shift=(-3, -3), axis=(1, 2)),
    )


def _gather_elements(device: str) -> CudaCase:
    values, index = _values(device, 4096, 4096, dtype=torch.float32), torch.randint(4096, (4096, 2048), device=device)
    in_cupy = _in_cupy("take_along_axis", values, index, axis=1)
    return _allocating(lambda: restride.gather(values, 1, index), lambda: values.gather(1, index), in_cupy)


def _split_qkv(device: str) -> CudaCase:
    values, sizes = _values(device, 4096, 6144), [4096, 1024, 1024]
    return CudaCase(
        lambda: restride.split_copy(values, sizes, 1),
        lambda: tuple(piece.contiguous() for piece in torch.split(values, sizes, 1)),
        values.nbytes,
    )


def _repeat_heads(device: str) -> CudaCase:
    keys = _values(device, 4096, 8, 128)
    in_cupy = _in_cupy("repeat", keys, repeats=4, axis=1)
    return _allocating(lambda: restride.repeat_interleave(keys, 4, 1), lambda: keys.repeat_interleave(4, 1), in_cupy)


def _im2col(device: str) -> CudaCase:
    maps = _values(device, 8, 64, 56, 56)
    return _allocating(
        lambda: restride.im2col(maps, 3, padding=1), lambda: torch.nn.functional.unfold(maps, 3, padding=1), None
    )


def _has_torch_rival(case: BlockCase) -> bool:
    """torch has no cast to 4 bits."""
    return not case.format.endswith("4")


def _quantize(case: BlockCase, device: str) -> CudaCase:
    values = _values(device, *_WEIGHT_SHAPE)
    data, scale = restride.quantize(values, case.format, block=case.block)
    out = torch.empty_like(data.t().contiguous().t() if case.transposed else data), scale
    return CudaCase(
        lambda: restride.quantize(values, case.format, block=case.block, out=out),
        (lambda: quantize_in_torch(values, case)) if _has_torch_rival(case) else None,
        (values.nbytes + data.nbytes) // 2,
        # On CUDA, torch divides by a number by multiplying with its inverse, which rounds differently.
        reference=lambda: restride.quantize(values.cpu(), case.format, block=case.block),
    )


def _dequantize(case: BlockCase, device: str) -> CudaCase:
    data, scale = restride.quantize(_values(device, *_WEIGHT_SHAPE), case.format, block=case.block)
    data = data.t().contiguous().t() if case.transposed else data
    given = _bits(scale) if case.format == "mxfp8" else scale
    on_host = tuple(plane.cpu() for plane in scale) if isinstance(scale, tuple) else scale.cpu()
    return CudaCase(
        lambda: restride.dequantize(data, scale, case.format, block=case.block),
        (lambda: dequantize_in_torch(data, given, case)) if _has_torch_rival(case) else None,
        (2 * math.prod(_WEIGHT_SHAPE) + data.nbytes) // 2,
        reference=lambda: restride.dequantize(data.cpu(), on_host, case.format, block=case.block),
    )


def _offload_blocks(device: str) -> CudaCase:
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

    return CudaCase(offload, in_torch, len(pairs) * cache[0].nbytes, to_host=True)


def _cross(to_host: bool, pinned: bool, device: str) -> CudaCase:
    """Images from HWC to CHW."""
    source = _values(device, 16, 1080, 1920, 3, dtype=torch.uint8)
    pinned = pinned and source.is_cuda
    if not to_host:
        source = source.cpu().pin_memory() if pinned else source.cpu()
    view = source.permute(0, 3, 1, 2)
    place: dict[str, Any] = {"pin_memory": pinned} if to_host else {"device": device}
    ours, theirs = (torch.zeros(view.shape, dtype=view.dtype, **place) for _ in range(2))
    # torch is fastest when the device does the rearranging.
    return CudaCase(
        lambda: restride.contiguous(view, out=ours), lambda: theirs.copy_(view.to(device)), view.nbytes, to_host=to_host
    )


def _suites() -> dict[str, dict[str, Callable[[str], CudaCase]]]:
    # torch has neither negative strides nor another byte order.
    copies = [case for case in WORKLOADS if case.index != np.s_[..., ::-1] and to_dtype(case.dtype).isnative]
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
            "gather_elements": _gather_elements,
            "split_qkv": _split_qkv,
            "repeat_heads": _repeat_heads,
            "im2col": _im2col,
        },
        QUANTISING: {
            **{f"to {case}": partial(_quantize, case) for case in CASES},
            **{f"from {case}": partial(_dequantize, case) for case in CASES},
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


# --- Timing.

DEVICE = "cuda"
# Filling this much empties the L2 cache, and lets the host queue the timed call while the GPU is still busy.
_FILLER_BYTES = 1 << 30


def run(quick: bool, as_json: bool, match: str) -> None:
    if not torch.cuda.is_available():
        raise ValueError("this benchmark needs an NVIDIA GPU, and a torch that is built for CUDA")
    # Small arrays measure the launch more than the kernel.
    names = [
        name for name, (suite, _) in JOBS.items() if match in f"{name}\n{suite}" and not (quick and suite == SMALL)
    ]
    rows = [announced(_measure(name, 5 if quick else 20)) for name in with_progress(names, match)]
    print_measurements(rows, as_json, torch.cuda.get_device_name())


def _measure(name: str, rounds: int) -> Measurement:
    suite, make = JOBS[name]
    job = make(DEVICE)
    if not job.is_right():
        raise AssertionError(f"restride gives a wrong result for {name}")
    mode = "beside a copy on the device" if job.to_host is None else "beside a copy of pinned memory"
    return Measurement(suite, mode, name, job.nbytes, race(job, job.rivals(), rounds))


def race(job: CudaCase, rivals: dict[str, Timed], rounds: int) -> dict[str, float]:
    """The best seconds of a plain copy, of restride and of each rival."""
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=DEVICE)
    plain = torch.zeros(job.nbytes, dtype=torch.uint8, device=DEVICE)
    other = plain.clone() if job.to_host is None else torch.zeros_like(plain, device="cpu", pin_memory=plain.is_cuda)
    destination, source = (other, plain) if job.to_host else (plain, other)
    calls: dict[str, Timed] = {"copy": lambda: destination.copy_(source), "restride": job.ours, **rivals}
    seconds = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            seconds[name] = min(seconds[name], _time(call, filler))
    return seconds


def _time(call: Timed, filler: torch.Tensor) -> float:
    start, end = (torch.Event(DEVICE, enable_timing=True) for _ in range(2))
    filler.zero_()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
