"""Time merging a distributed checkpoint beside torch's own tool, and `restride.load` beside safetensors with `copy_`.

python benchmarks/sources.py merge --gigabytes 2 --folder /mnt/scratch
python benchmarks/sources.py load --gigabytes 1

A merge is a fresh process, and its time includes starting up and a final `sync`. The folder needs three times the size.
A load is timed within one process, from the page cache, into tensors that exist.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from checkpoint import BLOCK, measure

EXPERTS, ROWS, COLUMNS = 8, 2048, 4096
TORCH_MERGE = """
import sys, torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
source, out = sys.argv[1:]
dcp_to_torch_save(source, out + ".pt")
save_file(torch.load(out + ".pt"), out)
"""
TORCH_IMPORTS = "import safetensors.torch, torch.distributed.checkpoint.format_utils"


def save_rank(folder: Path, nbytes: float, rank: int, ranks: int) -> None:
    """Matrices of 32 MB that are sharded by rows, as FSDP2 does, or by columns."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=folder.with_name("store").as_uri(), rank=rank, world_size=ranks)
    mesh, state = init_device_mesh("cpu", (ranks,)), {}
    shares = [torch.randn(4096, 4096).bfloat16().chunk(ranks, dim)[rank].clone() for dim in (0, 1)]
    for number in range(max(1, int(nbytes) >> 25)):
        dim = int(number % 4 == 3)
        state[f"layers.{number}.weight"] = DTensor.from_local(
            shares[dim], mesh, [Shard(dim)], shape=torch.Size([4096, 4096]), stride=(4096, 1)
        )
        state[f"layers.{number}.bias"] = DTensor.from_local(torch.ones(1024), mesh, [Shard(0)])
    dcp.save(state, checkpoint_id=folder)
    dist.destroy_process_group()


def compare_merges(scratch: Path, options: argparse.Namespace) -> None:
    source, out = scratch / "source", scratch / "out.safetensors"
    # A child's peak memory starts from its parent's, so this process never imports torch.
    arguments = [(source, options.gigabytes * 1e9, rank, options.ranks) for rank in range(options.ranks)]
    with multiprocessing.get_context("spawn").Pool(options.ranks) as pool:
        pool.starmap(save_rank, arguments, chunksize=1)
    commands: dict[str, list[object]] = {
        "restride": [sys.executable, "-m", "restride", "convert", source, out],
        "dcp_to_torch_save, then save_file": [sys.executable, "-c", TORCH_MERGE, source, out],
        "only importing those": [sys.executable, "-c", TORCH_IMPORTS],
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for _ in range(options.repeats):
        for name, command in commands.items():
            results[name].append(measure(command, source, is_cold=False))
            for path in scratch.glob("out.*"):
                path.unlink()
    seconds = {name: statistics.median(run[0] for run in runs) for name, runs in results.items()}
    print("| job | median seconds | over restride | peak resident MB |\n" + "| --- " * 4 + "|")
    for name, runs in results.items():
        ratio, peak = seconds[name] / seconds["restride"], max(run[1] for run in runs)
        print(f"| {name} | {seconds[name]:.2f} | {ratio:.2f} | {peak:.0f} |")


def compare_loads(scratch: Path, options: argparse.Namespace) -> None:
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    import restride
    from restride import rules

    def dequantized(file, name):
        blocks = file.get_tensor(name).float().unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK))
        return (blocks * file.get_tensor(f"{name}_scale_inv")[:, :, None, :, None]).view(EXPERTS, ROWS, COLUMNS)

    def plain(file, name):
        return file.get_tensor(name)

    stack, turn = torch.randn(EXPERTS, ROWS, COLUMNS), rules.rearrange("... o i -> ... i o")
    half, float8, bfloat16 = stack.bfloat16(), stack.to(torch.float8_e4m3fn), torch.bfloat16
    scaled = {"": float8, "_scale_inv": torch.rand(EXPERTS, ROWS // BLOCK, COLUMNS // BLOCK)}
    # For each job: the tensors of a layer, the model's dtype, the rules, and what is given to `copy_`.
    jobs = {
        "plain": ({"": half}, bfloat16, [], plain),
        "plain, 1 MB each": ({"": half[0, :128]}, bfloat16, [], plain),
        "plain, 8 KB each": ({"": half[0, :1]}, bfloat16, [], plain),
        "float32 into bfloat16": ({"": stack[0]}, bfloat16, [], plain),
        "float32 into bfloat16, 128 KB each": ({"": stack[0, :8]}, bfloat16, [], plain),
        "half of the rows": (
            {"": half[0]},
            bfloat16,
            [rules.shard("*", dim=0)],
            lambda f, n: f.get_slice(n)[: ROWS // 2],
        ),
        "half of the columns": (
            {"": half[0]},
            bfloat16,
            [rules.shard("*", dim=1)],
            lambda f, n: f.get_slice(n)[:, : COLUMNS // 2],
        ),
        "transposed matrices": ({"": half[0]}, bfloat16, [turn], lambda *at: plain(*at).mT),
        "transposed float32": ({"": stack[0]}, torch.float32, [turn], lambda *at: plain(*at).mT),
        "transposed float8 experts": ({"": float8}, float8.dtype, [turn], lambda *at: plain(*at).mT),
        "dequantised": (scaled, bfloat16, [rules.dequantize()], dequantized),
        "dequantised and transposed": (scaled, bfloat16, [rules.dequantize(), turn], lambda *at: dequantized(*at).mT),
    }
    print("| job | restride, ms | safetensors, ms | times as fast |\n" + "| --- " * 4 + "|")
    for job, (layer, dtype, steps, fetch) in jobs.items():
        count = min(max(1, int(options.gigabytes * 1e9) // layer[""].nbytes), 5000)
        names = [f"layers.{number}.weight" for number in range(count)]
        described = {"quantization_config": json.dumps({"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})}
        tensors = {name + end: tensor.clone() for name in names for end, tensor in layer.items()}
        save_file(tensors, path := scratch / "model.safetensors", described if layer is scaled else None)
        del tensors
        os.sync()
        with safe_open(path, "pt") as file:
            expected = fetch(file, names[0]).to(dtype, copy=True).contiguous()
        into, ours, theirs = {name: torch.zeros_like(expected) for name in names}, [], []
        for repeat in range(options.repeats + 1):
            start = time.perf_counter()
            restride.load(path, *steps, into=into, world_size=2)
            ours.append(time.perf_counter() - start)
            assert repeat or torch.equal(into[names[-1]].view(torch.uint8), expected.view(torch.uint8))
            start = time.perf_counter()
            with safe_open(path, "pt") as file:
                for name, tensor in into.items():
                    tensor.copy_(fetch(file, name))
            theirs.append(time.perf_counter() - start)
        our_time, their_time = (1e3 * statistics.median(times[1:]) for times in (ours, theirs))
        print(f"| {job} | {our_time:.0f} | {their_time:.0f} | {their_time / our_time:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["merge", "load"])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to work: on a disk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        (compare_merges if options.job == "merge" else compare_loads)(Path(scratch).absolute(), options)


if __name__ == "__main__":
    main()
