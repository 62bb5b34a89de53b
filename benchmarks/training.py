"""Times a training step of a transformer with DDP and with FSDP2, on two processes, with restride's backend and gloo.

python benchmarks/training.py
"""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import restride.torch  # noqa: F401

RANKS = 2
BACKENDS = ("restride", "gloo")
LAYERS, HEAD_WIDTH = 4, 64
# Each rank's batch.
SEQUENCES, TOKENS = 4, 64
STEPS_PER_TURN = 2


def with_ddp(model, group):
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def with_fsdp2(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def transformer(width):
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, width // HEAD_WIDTH, 4 * width, 0, batch_first=True) for _ in range(LAYERS)
    ]
    return nn.Sequential(*layers)


def training_step(model, inputs, targets):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def best_seconds(steps, rounds):
    """The backends take turns, and each keeps its best. Unlike in `time_in_turns`, both ranks make the same calls."""
    best = dict.fromkeys(steps, math.inf)
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                step()
            dist.barrier()
            best[name] = min(best[name], (time.perf_counter() - start) / STEPS_PER_TURN)
    return best


def run_rank(rank, folder, widths, rounds):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=RANKS)
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
    for width in widths:
        batch = torch.randn(2, SEQUENCES, TOKENS, width, generator=torch.Generator().manual_seed(rank))
        millions = sum(parameter.numel() for parameter in transformer(width).parameters()) / 1e6
        for title, wrap in (("DDP", with_ddp), ("FSDP2", with_fsdp2)):
            steps = {name: training_step(wrap(transformer(width), group), *batch) for name, group in groups.items()}
            ours, theirs = ([step() for _ in range(3)] for step in steps.values())
            torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
            seconds = best_seconds(steps, rounds)
            for name, best in seconds.items() if rank == 0 else ():
                job = f"{title}, width {width}, {millions:.1f} M parameters"
                print(f"{job:40}{name:10}{best * 1e3:8.1f} ms {best / seconds['restride']:6.2f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 512], help="multiples of 64 (default: 128 512)")
    parser.add_argument("--rounds", type=int, default=10, help="turns for each backend (default: %(default)s)")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, arguments.widths, arguments.rounds), nprocs=RANKS)


if __name__ == "__main__":
    main()
