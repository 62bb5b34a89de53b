"""Which ranks share memory. Host names do not tell: containers may share a name and no memory, or the reverse."""

import contextlib
import math
import os
import secrets
from typing import NamedTuple

import torch
import torch.distributed as dist

from restride.collectives.host.segment import path_for
from restride.collectives.host.structs import MAX_RANKS

_TOKEN_BYTES = 16


class Host(NamedTuple):
    """Ranks that all see each other's shared memory, and a name that no other group has."""

    name: str
    ranks: list[int]


def find_hosts(gloo: dist.ProcessGroupGloo) -> list[Host]:
    """Each rank leaves an empty file where segments go, and looks for those of the others."""
    names = [token.hex() for token in _gather(gloo, secrets.token_bytes(_TOKEN_BYTES))]
    probes = [path_for(f"probe {name}") for name in names]
    try:
        with contextlib.suppress(OSError):  # then this rank is a host of its own
            probes[gloo.rank()].touch(0o600, exist_ok=False)
        _gather(gloo, b"\0")
        sees = _gather(gloo, bytes(map(os.path.exists, probes)))
    finally:
        with contextlib.suppress(OSError):
            probes[gloo.rank()].unlink()
    return [Host(names[ranks[0]], ranks) for ranks in partition(sees)]


def partition(sees: list[bytes]) -> list[list[int]]:
    """Sets of ranks that all see each other, split evenly where they are too large for one group."""
    machines: list[list[int]] = []
    for rank in range(len(sees)):
        for machine in machines:
            if all(sees[rank][other] and sees[other][rank] for other in machine):
                machine.append(rank)
                break
        else:
            machines.append([rank])
    sizes = [math.ceil(len(machine) / math.ceil(len(machine) / MAX_RANKS)) for machine in machines]
    return [
        machine[start : start + size]
        for machine, size in zip(machines, sizes)
        for start in range(0, len(machine), size)
    ]


def _gather(gloo: dist.ProcessGroupGloo, message: bytes) -> list[bytes]:
    own = torch.tensor(list(message), dtype=torch.uint8, device="cpu")
    gathered = [torch.empty_like(own) for _ in range(gloo.size())]
    gloo.allgather([gathered], [own]).wait()  # type: ignore[attr-defined]
    return [bytes(tensor.tolist()) for tensor in gathered]
