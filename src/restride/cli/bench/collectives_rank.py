"""One rank of a benchmark of the collectives. Rivals take turns, and a turn's time is that of the slowest rank."""

import importlib
import importlib.util
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from restride.cli.bench.cases import as_tensor
from restride.collectives import Group
from restride.dtype_names import DTypes
from restride.ops.quantization import listed_outputs, quantize

# Long enough to hide the ranks' different starting times, and to hold tens of gloo's calls.
_TURN_SECONDS = 0.02
_DTYPES = DTypes("float32", "bfloat16")

Calls = dict[str, Callable[[], object]]


class Rank(NamedTuple):
    """`mpi` is mpi4py's module, and `backends` are torch's groups, if those are installed."""

    group: Group
    mpi: Any
    backends: dict[str, Any]


class _CollectiveCase(NamedTuple):
    """`reset` restores the arrays before each turn. `is_right` checks what the first call after a reset returned."""

    title: str
    size: str
    array: np.ndarray
    calls: Calls
    reset: Callable[[], object]
    is_right: Callable[[Any], bool]


def main(job: dict[str, Any], identity: str) -> None:
    folder, world_size = Path(job["folder"]), job["world_size"]
    mpi = importlib.import_module("mpi4py.MPI") if identity == "mpi" else None
    rank = mpi.COMM_WORLD.rank if mpi else int(identity)
    suites: dict[str, Any] = {"all_reduce": _all_reduces, "exchange": _exchanges, "quantized_norm": _quantized_norms}
    suites["rms_norm"] = lambda me, shape: itertools.chain(_norms(me, shape), _quantized_norms(me, shape))
    with Group(str(folder), rank, world_size) as group:
        me = Rank(group, mpi, _backends(folder, group) if importlib.util.find_spec("torch") else {})
        rows = [
            {"title": case.title, "size": case.size, "dtype": case.array.dtype.name, "bytes": case.array.nbytes}
            | {"seconds": _time(group, case, job["turns"])}
            for size in job["sizes"]
            for case in suites[job["suite"]](me, size)
        ]
        group.barrier()
    if me.backends:
        sys.modules["torch.distributed"].destroy_process_group()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(rows))


def _backends(folder: Path, group: Group) -> dict[str, Any]:
    import torch.distributed as dist

    from restride.torch.distributed import NAME

    dist.init_process_group(NAME, init_method=(folder / "store").as_uri(), rank=group.rank, world_size=group.world_size)
    return {"dist": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}


def _pattern(shape: Any) -> np.ndarray:
    """Values so small that every order of adding is exact, even in bfloat16."""
    return np.resize(np.arange(1, 8, dtype=np.float32), shape)


def _all_reduces(me: Rank, nbytes: int) -> Iterator[_CollectiveCase]:
    group = me.group

    def case(dtype: np.dtype) -> _CollectiveCase:
        pattern = _pattern(nbytes // dtype.itemsize)
        own = (pattern + group.rank).astype(dtype)
        expected = (pattern * group.world_size + sum(range(group.world_size))).astype(dtype)
        x, shared = own.copy(), group.empty(own.shape, dtype)
        calls: Calls = {"Group": partial(group.all_reduce, x), "empty": partial(group.all_reduce, shared)}
        calls |= {name: partial(group.all_reduce, x, "sum", name) for name in ("one_shot", "two_shot")}
        if me.mpi and dtype == np.float32:
            calls["Open MPI"] = partial(me.mpi.COMM_WORLD.Allreduce, me.mpi.IN_PLACE, x)
        for name, backend in me.backends.items():
            calls[name] = partial(sys.modules["torch.distributed"].all_reduce, as_tensor(x), group=backend)

        def reset() -> None:
            x[:] = shared[:] = own

        return _CollectiveCase(
            dtype.name, f"{nbytes >> 10} KB", x, calls, reset, lambda _: _is_among(expected, x, shared)
        )

    return map(case, _DTYPES)


def _norms(me: Rank, shape: list[int]) -> Iterator[_CollectiveCase]:
    torch, group = importlib.import_module("torch"), me.group

    def steps(x: Any, residual: Any, weight: Any) -> Any:
        return torch.nn.functional.rms_norm(residual.add_(x), weight.shape, weight, 1e-6)

    def case(dtype: np.dtype) -> _CollectiveCase:
        own = _pattern(shape).astype(dtype)
        arrays = x, residual, weight = [as_tensor(each.copy()) for each in (own, own, own[0])]
        expected = steps(x * group.world_size, residual.clone(), weight)
        torch.compiler.reset()

        def after_all_reduce(finish: Callable[..., Any]) -> Any:
            group.all_reduce(x)
            return finish(*arrays)

        calls: Calls = {
            "fused": partial(group.all_reduce_rms_norm, *arrays),
            "torch": partial(after_all_reduce, steps),
            "compiled": partial(after_all_reduce, torch.compile(steps, dynamic=False)),
        }

        def reset() -> None:
            x[:] = residual[:] = as_tensor(own)

        return _CollectiveCase(
            dtype.name, "{} x {}".format(*shape), own, calls, reset, partial(torch.allclose, expected, rtol=0.02)
        )

    return map(case, _DTYPES)


def _quantized_norms(me: Rank, shape: list[int]) -> Iterator[_CollectiveCase]:
    own = np.random.default_rng(0).standard_normal(shape, np.float32).astype(_DTYPES[1])
    x, residual, weight, bias = (each.copy() for each in (own, own, own[0], own[-1]))
    norm = partial(me.group.all_reduce_rms_norm, x, residual, weight, bias=bias)

    def reset() -> None:
        residual[:] = own

    def case(title: str, format: str, block: tuple[int] | None, scale: float | None) -> _CollectiveCase:
        def contents(result: Any) -> list[bytes]:
            return [array.tobytes() for array in listed_outputs(result, format)]

        calls: Calls = {
            "fused": partial(norm, quantize=format, global_scale=scale),
            "two calls": lambda: quantize(norm(), format, block=block, global_scale=scale),
        }
        reset()
        expected, size = contents(calls["two calls"]()), "{} x {}".format(*shape)
        return _CollectiveCase(f"bfloat16 to {title}", size, own, calls, reset, lambda got: contents(got) == expected)

    yield case("float8", "float8_e4m3fn", (-1,), None)
    if shape[-1] % 16 == 0:
        yield case("NVFP4, scale given", "nvfp4", None, 100.0)
        yield case("NVFP4, scale measured", "nvfp4", None, None)


def _exchanges(me: Rank, nbytes: int) -> Iterator[_CollectiveCase]:
    group, rank, ranks, size = me.group, me.group.rank, me.group.world_size, f"{nbytes >> 10} KB"
    pattern, dist = _pattern((ranks, nbytes // 4 // ranks)), sys.modules.get("torch.distributed")
    x, out, shared = pattern + rank, np.empty_like(pattern), group.empty((2, *pattern.shape), "float32")
    shared[0] = x

    def reset() -> None:
        out[:] = shared[1] = 0

    def round_trip(send: Callable[..., Any], recv: Callable[..., Any], x: Any, out: Any) -> None:
        if rank == 0:
            send(x, 1)
            recv(out, 1)
        elif rank == 1:
            recv(out, 0)
            send(x, 0)

    ways = {"Group": (group.all_to_all, group.send, group.recv, x, out)}
    ways["empty"] = (group.all_to_all, group.send, group.recv, shared[0], shared[1])
    if me.mpi:
        ways["Open MPI"] = (me.mpi.COMM_WORLD.Alltoall, me.mpi.COMM_WORLD.Send, me.mpi.COMM_WORLD.Recv, x, out)
    exchanges: Calls = {name: partial(way[0], *way[3:]) for name, way in ways.items()}
    trips: Calls = {name: partial(round_trip, *way[1:]) for name, way in ways.items()}
    for name, backend in me.backends.items():
        assert dist is not None
        exchanges[name] = partial(dist.all_to_all_single, as_tensor(out), as_tensor(x), group=backend)
        send, recv = (partial(each, group=backend) for each in (dist.send, dist.recv))
        trips[name] = partial(round_trip, send, recv, as_tensor(x), as_tensor(out))
    exchanged, answer = pattern[rank] + np.arange(ranks)[:, None], pattern + 1 - rank
    yield _CollectiveCase("all-to-all", size, x, exchanges, reset, lambda _: _is_among(exchanged, out, shared[1]))
    yield _CollectiveCase("round trip", size, x, trips, reset, lambda _: rank > 1 or _is_among(answer, out, shared[1]))


def _is_among(expected: np.ndarray, *results: np.ndarray) -> bool:
    return any(np.array_equal(expected, result) for result in results)


def _time(group: Group, case: _CollectiveCase, turns: int) -> dict[str, float]:
    def turn(call: Callable[[], object], repeats: int) -> float:
        case.reset()
        group.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = np.array((time.perf_counter() - start) / repeats)
        group.all_reduce(seconds, "max")
        return float(seconds)

    best = {}
    for name, call in case.calls.items():
        case.reset()
        if not case.is_right(call()):
            raise RuntimeError(f"{name} gave a wrong result: {case.title}, {case.size}")
        best[name] = turn(call, 3)
    timed: dict[str, list[float]] = {name: [] for name in case.calls}
    for _ in range(turns):
        for name, call in case.calls.items():
            timed[name].append(turn(call, max(2, int(_TURN_SECONDS / min([best[name], *timed[name]])))))
    return {name: min(seconds) for name, seconds in timed.items()}


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
