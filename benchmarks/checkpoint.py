"""Time `restride convert` on a synthetic checkpoint, beside `cp -r` and a script on torch or compressed-tensors.

python benchmarks/checkpoint.py --gigabytes 4 --folder /mnt/scratch

Each is a fresh process, and its time includes starting up and a final `sync`. The folder needs four times the size.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

INDEX = "model.safetensors.index.json"
BLOCK = 128
FOUR_BITS, METHODS = ["int4", "nvfp4"], ["gptq", "awq"]
# The first two are of block float8. A job "from-X" dequantises X, and has no script to rival it.
JOBS = ["quantize", "dequantize", "transpose", *FOUR_BITS, *(f"from-{name}" for name in (*FOUR_BITS, *METHODS))]


def make_checkpoint(folder: Path, nbytes: int, shards: int) -> None:
    """Layers shaped like Llama's. They are narrower in a small checkpoint, so that each shard has one."""
    import torch
    from safetensors.torch import save_file

    hidden = max(BLOCK, min(4096, int((nbytes / shards / 26) ** 0.5) // BLOCK * BLOCK))
    shapes = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"} | {"input_layernorm": (hidden,)}
    shapes |= {"mlp.gate_proj": (3 * hidden, hidden), "mlp.up_proj": (3 * hidden, hidden)}
    shapes |= {"mlp.down_proj": (hidden, 3 * hidden)}
    layer = {name: torch.randn(shape).mul_(0.02).bfloat16() for name, shape in shapes.items()}
    named, total = {}, 0
    while total < nbytes:
        number, (name, tensor) = len(named) // len(layer), list(layer.items())[len(named) % len(layer)]
        shard = f"model-{total * shards // nbytes + 1:05}-of-{shards:05}.safetensors"
        named[f"model.layers.{number}.{name}.weight"], total = (shard, tensor), total + tensor.nbytes
    folder.mkdir()
    weight_map = {name: shard for name, (shard, _) in named.items()}
    for file in set(weight_map.values()):
        save_file({name: tensor.clone() for name, (shard, tensor) in named.items() if shard == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16"}))


def convert_with_torch(job: str, source: Path, destination: Path) -> None:
    """What people write: load a shard, change its tensors, and save it."""
    import torch
    from safetensors.torch import load_file, save_file

    def in_blocks(matrix: torch.Tensor) -> torch.Tensor:
        return matrix.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))

    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors"))
    for path in sorted(source.glob("*.safetensors")):
        tensors = load_file(path)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors[name]
            if job == "quantize":
                blocks = in_blocks(weight)
                scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
                tensors[name] = (blocks * (1 / scale)).to(torch.float8_e4m3fn).view(weight.shape)
                tensors[f"{name}_scale_inv"] = scale[:, 0, :, 0].contiguous()
            elif job == "dequantize":
                scale = tensors.pop(f"{name}_scale_inv")[:, None, :, None]
                tensors[name] = (in_blocks(weight) * scale).bfloat16().view(weight.shape)
            else:
                tensors[name] = weight.T.contiguous()
        save_file(tensors, destination / path.name)


def quantize_with_compressed_tensors(format: str, source: Path, destination: Path) -> None:
    """Plain rounding, by the package's own functions."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from safetensors.torch import load_file, save_file

    scheme = preset_name_to_scheme("W4A16" if format == "int4" else "NVFP4A16", ["Linear"])
    compressor = BaseCompressor.get_value_from_registry(
        "pack-quantized" if format == "int4" else "nvfp4-pack-quantized"
    )
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors"))
    for path in sorted(source.glob("*.safetensors")):
        tensors = load_file(path)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            state = {"weight": tensors.pop(name)}
            low, high = state["weight"].unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
            if format == "nvfp4":
                state["weight_global_scale"] = generate_gparam(low.min(), high.max())
            state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
            stored = compressor.compress(state, scheme)
            tensors |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in stored.items()}
        save_file(tensors, destination / path.name)


def as_gptq_or_awq(method: str, source: Path, destination: Path) -> None:
    """Random codes in that method's shapes."""
    import torch
    from safetensors.torch import load_file, save_file

    destination.mkdir()
    for path in sorted(source.glob("*.safetensors")):
        tensors = load_file(path)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            (rows, columns), stem = tensors.pop(name).shape, name.removesuffix("weight")
            shapes = {"qweight": (columns // 8, rows) if method == "gptq" else (columns, rows // 8)}
            for leaf, shape in (shapes | {"qzeros": (columns // BLOCK, rows // 8)}).items():
                tensors[stem + leaf] = torch.randint(1 << 31, shape, dtype=torch.int32)
            tensors[stem + "scales"] = torch.rand(columns // BLOCK, rows).div(100).half()
        save_file(tensors, destination / path.name)
    described = {"quant_method": method, "bits": 4, "group_size": BLOCK}
    (destination / "config.json").write_text(json.dumps({"torch_dtype": "float16", "quantization_config": described}))


def measure(command: list[object], source: Path, is_cold: bool) -> tuple[float, float]:
    """Seconds, and peak resident MB."""
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            if is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not is_cold and file.read(1 << 20):
                pass
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    os.sync()
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def compare(scratch: Path, options: argparse.Namespace) -> None:
    plain, out = scratch / "plain", scratch / "out"
    restride, script = [sys.executable, "-m", "restride", "convert"], [sys.executable, __file__]
    # A child's peak memory starts from its parent's, so this process never imports torch.
    subprocess.run(
        [*script, "--make", plain, f"--gigabytes={options.gigabytes}", f"--shards={options.shards}"], check=True
    )
    commands: dict[str, tuple[Path, list[object]]] = {"cp -r": (plain, ["cp", "-r", plain, out])}
    for job in options.jobs:
        format = "float8_e4m3fn" if job.endswith("quantize") else job.removeprefix("from-")
        source, arguments = plain, ["--quantize", format]
        if job == "transpose":
            arguments = ["o i -> i o", "--match", "*_proj.weight"]
        elif job == "dequantize" or job.startswith("from-"):
            source = scratch / format
            making = (
                [*script, "--torch", format, plain, source]
                if format in METHODS
                else [*restride, plain, source, *arguments]
            )
            subprocess.run(making, check=True, stdout=subprocess.DEVNULL)
            arguments = ["--dequantize"]
        commands[f"{job}, restride"] = source, [*restride, source, out, *arguments]
        if not job.startswith("from-"):
            commands[f"{job}, script"] = source, [*script, "--torch", job, source, out]
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for _ in range(options.repeats):
        for name, (source, command) in commands.items():
            results[name].append(measure(command, source, options.cold))
            shutil.rmtree(out)
    seconds = {name: statistics.median(run[0] for run in runs) for name, runs in results.items()}
    print("| job | median seconds | over `cp -r` | peak resident MB |\n" + "| --- " * 4 + "|")
    for name, runs in results.items():
        ratio, peak = seconds[name] / seconds["cp -r"], max(run[1] for run in runs)
        print(f"| {name} | {seconds[name]:.2f} | {ratio:.2f} | {peak:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--cold", action="store_true", help="read the source from the disk, not from the page cache")
    parser.add_argument("--folder", help="where to work: on a disk, and not one on which cp only links the data")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--torch", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make:
        make_checkpoint(options.make, int(options.gigabytes * 1e9), options.shards)
    elif options.torch:
        scripts = dict.fromkeys(FOUR_BITS, quantize_with_compressed_tensors) | dict.fromkeys(METHODS, as_gptq_or_awq)
        scripts.get(options.torch[0], convert_with_torch)(options.torch[0], *map(Path, options.torch[1:]))
    else:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            compare(Path(scratch), options)


if __name__ == "__main__":
    main()
