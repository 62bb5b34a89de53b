"""One rank of the all-reduce benchmark. The rivals take turns, and each keeps its best turn on the slowest rank."""

import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from restride.collectives import Group

# Long enough to hide the ranks' different starting times, and to hold tens of gloo's calls.
_TURN_SECONDS = 0.02
_DTYPES = (np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16))

# Gives the call that reduces an array in place, or None if the rival lacks its dtype.
Rival = Callable[[np.ndarray], Callable[[], object] | None]


def main(job: dict[str, Any], identity: str) -> None:
    folder, world_size = Path(job["folder"]), job["world_size"]
    mpi = importlib.import_module("mpi4py.MPI") if identity == "mpi" else None
    rank = mpi.COMM_WORLD.rank if mpi else int(identity)
    with Group(str(folder), rank, world_size) as group:
        rivals: dict[str, Rival] = {
            "Group": lambda x: partial(group.all_reduce, x),
            "one_shot": lambda x: partial(group.all_reduce, x, "sum", "one_shot"),
            "two_shot": lambda x: partial(group.all_reduce, x, "sum", "two_shot"),
        }
        if mpi:
            in_place = partial(mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE)
            rivals["Open MPI"] = lambda x: partial(in_place, x) if x.dtype == np.float32 else None
        if importlib.util.find_spec("torch"):
            rivals |= _torch_rivals(folder, rank, world_size)
        rows = [
            {"dtype": dtype.name, "bytes": size, "seconds": _time(group, rivals, dtype, size, job["turns"])}
            for dtype in _DTYPES
            for size in job["sizes"]
        ]
        group.barrier()
    if "gloo" in rivals:
        sys.modules["torch.distributed"].destroy_process_group()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps(rows))


def _torch_rivals(folder: Path, rank: int, world_size: int) -> dict[str, Rival]:
    import torch
    import torch.distributed as dist

    from restride.torch.distributed import NAME

    dist.init_process_group(NAME, init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)

    def on(group: Any, x: np.ndarray) -> Callable[[], object]:
        tensor = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
        return partial(dist.all_reduce, tensor, group=group)

    return {"dist": partial(on, dist.group.WORLD), "gloo": partial(on, dist.new_group(backend="gloo"))}


def _time(group: Group, rivals: dict[str, Rival], dtype: np.dtype, nbytes: int, turns: int) -> dict[str, float]:
    # Small enough that every order of adding is exact, even in bfloat16.
    pattern = np.resize(np.arange(1, 8, dtype=np.float32), nbytes // dtype.itemsize)
    own = (pattern + group.rank).astype(dtype)
    expected = (pattern * group.world_size + sum(range(group.world_size))).astype(dtype)
    x = own.copy()
    calls = {name: call for name, rival in rivals.items() if (call := rival(x))}

    def turn(call: Callable[[], object], repeats: int) -> float:
        x[:] = own
        group.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = np.array((time.perf_counter() - start) / repeats)
        group.all_reduce(seconds, "max")
        return float(seconds)

    best = {}
    for name, call in calls.items():
        turn(call, 1)
        if x.tobytes() != expected.tobytes():
            raise RuntimeError(f"{name} gave a wrong sum of {nbytes} bytes of {dtype}")
        best[name] = turn(call, 3)
    timed: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            timed[name].append(turn(call, max(2, int(_TURN_SECONDS / min([best[name], *timed[name]])))))
    return {name: min(seconds) for name, seconds in timed.items()}


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
