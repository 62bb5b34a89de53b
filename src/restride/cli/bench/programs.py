"""The indexed, padded and repeated copies of real programs, beside torch, einops and NumPy. One thread."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import restride
from restride import arrays
from restride.cli.bench.copies import INTO_EXISTING, Measurement, memcpy_operands
from restride.cli.bench.timing import time_in_turns

ALLOCATING = "one thread, allocating the result"
_BUDGET = 0.3


class _ProgramCase(NamedTuple):
    """`ours` takes `out=`, unless the program has a `cache` that it writes. The rivals are what people write."""

    name: str
    ours: Callable[..., Any]
    rivals: dict[str, Callable[[], Any]]
    cache: torch.Tensor | None = None
    nbytes: int = 0


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    tensor = restride.expand_copy(torch.zeros((), dtype=dtype), shape)
    period = (torch.rand(100_003) * 250).to(dtype)
    for part in torch.split(tensor.view(-1), len(period)):
        part.copy_(period[: len(part)])
    return tensor


def _plain(tensor: Any) -> np.ndarray:
    return arrays.operand(tensor).to_numpy(write=True)


def _blocks() -> _ProgramCase:
    cache, blocks = _random(1024, 16, 8, 128).transpose(1, 2), torch.randperm(1024)[:256]
    rivals = {"torch": lambda: cache[blocks].contiguous(), "numpy": lambda: _plain(cache).take(blocks.numpy(), 0)}
    return _ProgramCase("kv_blocks_nhd_hnd", lambda **out: restride.index_select(cache, 0, blocks, **out), rivals)


def _tokens(name: str, count: int, cache: torch.Tensor, within: int) -> _ProgramCase:
    """`within` is the dim of the cache that counts the tokens of a block."""
    slots, keys = torch.randperm(16 * len(cache))[:count], _random(count, *cache.select(within, 0).shape[1:])

    def assign(cache: Any, slots: Any, keys: Any) -> None:
        cache[(slots // 16, *[slice(None)] * (within - 1), slots % 16)] = keys

    in_numpy = _plain(cache), slots.numpy(), _plain(keys)
    rivals = {"torch": lambda: assign(cache, slots, keys), "numpy": lambda: assign(*in_numpy)}
    return _ProgramCase(
        name, lambda: restride.index_copyto(cache, (0, within), slots, keys), rivals, cache, keys.nbytes
    )


def _selection(name: str, matrix: torch.Tensor, dim: int, index: torch.Tensor) -> _ProgramCase:
    rivals = {
        "torch": lambda: matrix.index_select(dim, index),
        "numpy": lambda: _plain(matrix).take(index.numpy(), dim),
    }
    return _ProgramCase(name, lambda **out: restride.index_select(matrix, dim, index, **out), rivals)


def _reflection(name: str, frame: torch.Tensor) -> _ProgramCase:
    rivals = {
        "torch": lambda: torch.nn.functional.pad(frame, (16,) * 4, "reflect"),
        "numpy": lambda: np.pad(frame.numpy(), ((0, 0), (16, 16), (16, 16)), "reflect"),
    }
    return _ProgramCase(name, lambda **out: restride.pad(frame, (16,) * 4, "reflect", **out), rivals)


def _windows() -> _ProgramCase:
    maps, shift = _random(8, 56, 56, 96, dtype=torch.float32), ((-3, -3), (1, 2))
    rivals = {"torch": lambda: maps.roll(*shift), "numpy": lambda: np.roll(maps.numpy(), *shift)}
    return _ProgramCase("roll_swin", lambda **out: restride.roll(maps, *shift, **out), rivals)


def _upsampling(name: str, frame: torch.Tensor, pattern: str, first: int) -> _ProgramCase:
    rivals = {
        "torch": lambda: frame.repeat_interleave(2, first + 1).repeat_interleave(2, first),
        "numpy": lambda: frame.numpy().repeat(2, first + 1).repeat(2, first),
    }
    if importlib.util.find_spec("einops"):
        einops = importlib.import_module("einops")
        rivals["einops"] = lambda: einops.repeat(frame, pattern)
    return _ProgramCase(name, lambda **out: restride.repeat(frame, pattern, **out), rivals)


def _collation() -> _ProgramCase:
    images = [_random(*torch.randint(160, 257, (2,)).tolist(), 3, dtype=torch.uint8).numpy() for _ in range(32)]
    scale, bias = (np.array(values, np.float32).reshape(3, 1, 1) for values in ([0.017, 0.018, 0.02], [-2.1, -2, -1.8]))

    def with_numpy() -> np.ndarray:
        batch = np.zeros((len(images), 3, 256, 256), np.float32)
        for slot, image in zip(batch, images):
            slot[:, : image.shape[0], : image.shape[1]] = image.transpose(2, 0, 1) * scale + bias
        return batch

    options: dict[str, Any] = {"size": (3, 256, 256), "dtype": "float32", "scale": scale, "bias": bias}
    return _ProgramCase(
        "collate", lambda **out: restride.collate(images, "h w c -> c h w", **options, **out), {"numpy": with_numpy}
    )


def _programs() -> Iterator[_ProgramCase]:
    single, byte = torch.float32, torch.uint8
    yield _blocks()
    yield _tokens("kv_tokens_hnd", 5000, _random(1024, 8, 16, 128), 2)
    yield _tokens("kv_tokens_vllm_keys", 5000, _random(1024, 8, 16, 16, 8), 3)
    yield _selection("moe_routing", _random(4096, 7168), 0, torch.randperm(8 * 4096) // 8)
    yield _selection("columns", _random(4096, 4096, dtype=single), 1, torch.randperm(4096)[:2048])
    yield _reflection("reflect_float32", _random(3, 720, 1280, dtype=single))
    yield _reflection("reflect_uint8", _random(3, 720, 1280, dtype=byte))
    yield _windows()
    yield _upsampling("upsample_hwc_uint8", _random(720, 1280, 3, dtype=byte), "h w c -> (h 2) (w 2) c", 0)
    yield _upsampling("upsample_chw_float32", _random(3, 720, 1280, dtype=single), "c h w -> c (h 2) (w 2)", 1)
    yield _collation()
    yield _tokens("append_8_tokens", 8, _random(64, 8, 16, 128), 2)


def measure_programs(match: str) -> Iterator[Measurement]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    restride.set_num_threads(1)
    for program in _programs():
        if match not in program.name:
            continue
        result = _checked_result(program)
        plain, plain_copy = memcpy_operands(program.nbytes or result.nbytes)
        calls: dict[str, Any] = {"memcpy": lambda: np.copyto(plain_copy, plain), "restride": program.ours}  # noqa: B023
        if program.cache is None:
            seconds = time_in_turns({**calls, "memcpy": plain.copy, **program.rivals}, _BUDGET)
            yield Measurement("programs", ALLOCATING, program.name, plain.nbytes, seconds)
            calls["restride"] = lambda: program.ours(out=result)  # noqa: B023
        seconds = time_in_turns(calls if program.cache is None else calls | program.rivals, _BUDGET)
        suite = "programs" if plain.nbytes > 1 << 20 else "small"
        yield Measurement(suite, INTO_EXISTING, program.name, plain.nbytes, seconds)


def _checked_result(program: _ProgramCase) -> Any:
    def outcome(call: Callable[[], Any]) -> Any:
        if program.cache is None:
            return call()
        program.cache.zero_()
        call()
        return program.cache.clone()

    result = outcome(program.ours)
    for name, rival in program.rivals.items():
        if not np.array_equal(_plain(result), _plain(outcome(rival))):
            raise ValueError(f"restride and {name} disagree on {program.name}")
    return result
