"""Real checkpoints of torch.distributed.checkpoint: `python distributed_saves.py FOLDER`.

Each goes in FOLDER/<ranks>/<kind>, beside whole.pt, which has the same state as torch itself gathers it.
"""

import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

KINDS = "torch_save", "safetensors", "file_for_each_tensor", "hugging_face", "no_collectives"


def network():
    """No extent divides by 2 or 3, and the last layer leaves some ranks with nothing."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 11), torch.nn.Linear(11, 1))


def state_of(ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    model = fully_shard(network(), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 5)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    parallel = parallelize_module(network().bfloat16(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    grid = init_device_mesh("cpu", (2, 2) if ranks == 4 else (ranks, 1))
    plain = {
        "grid": distribute_tensor(torch.arange(105).reshape(3, 5, 7), grid, [Shard(2), Shard(0)]),
        "turned": torch.arange(12.0).reshape(3, 4).T,
        "empty": torch.ones(0, 3),
    }
    return {"model": weights, "optimizer": moments, "parallel": parallel.state_dict(), "plain": plain, "epoch": 3}


def gathered(state):
    if isinstance(state, dict):
        return {key: gathered(inner) for key, inner in state.items()}
    return state.full_tensor() if isinstance(state, DTensor) else state


def save(folder, rank, ranks):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
    state = state_of(ranks)
    dcp.save(state, checkpoint_id=folder / "torch_save")
    dcp.save(state, checkpoint_id=folder / "no_collectives", use_collectives=False)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "file_for_each_tensor", single_file_per_rank=False))
    whole = gathered(state)
    # safetensors takes only contiguous tensors, and Hugging Face's writer nothing but tensors.
    state["plain"]["turned"] = state["plain"]["turned"].contiguous()
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, storage_writer=writer)
    del state["epoch"], state["optimizer"]["param_groups"]
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "hugging_face"), save_distributed=True))
    if rank == 0:
        torch.save(whole, folder / "whole.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # The optimiser imports much on first use. Forked ranks share that work.
    torch.optim.AdamW(network().parameters()).step()
    context = multiprocessing.get_context("fork")
    for ranks in (2, 3, 4):
        (folder := Path(sys.argv[1], str(ranks)).absolute()).mkdir()
        processes = [context.Process(target=save, args=(folder, rank, ranks), daemon=True) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            assert process.exitcode == 0
