"""Times the kernels of `restride executorch` beside the portable ones, in ExecuTorch's runtime.

    PYTHONPATH=tests python benchmarks/executorch_runtime.py [--threads 2] [--group G] [--model facebook/dinov2-small]

A method keeps the kernels that it was loaded with, so each is loaded once before the library and once after. Each
repeats its call, which leaves out the cost of reaching the runtime from Python. A model needs `transformers`.
"""

import ctypes
import functools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import typer
from executorch.exir import to_edge
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime
from executorch_kernels.calls import case, dim_order_copy
from executorch_kernels.programs import program_bytes
from rich.console import Console
from rich.table import Table

from restride.cli.bench.timing import time_in_turns


def cases():
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype)

    byte, half = functools.partial(ones, dtype=torch.uint8), functools.partial(ones, dtype=torch.float16)
    strided = {
        "to channels last, 6.4 MB": case("permute_copy", ones(8, 64, 56, 56), [0, 2, 3, 1]),
        "attention heads": case("permute_copy", ones(1, 257, 6, 64), [0, 2, 1, 3]),
        "keys transposed": case("permute_copy", half(1, 8, 200, 64), [0, 1, 3, 2]),
        "weights": case("permute_copy", ones(1536, 384), [1, 0]),
        "weights, int8": case("transpose_copy", byte(2048, 2048), 0, 1),
        "weights, 64 MB": case("t_copy", ones(4096, 4096)),
        "image to planes": case("permute_copy", byte(1, 480, 640, 3), [0, 3, 1, 2]),
        "planes to image": case("permute_copy", byte(1, 3, 480, 640), [0, 2, 3, 1]),
        "rotated image": case("permute_copy", byte(480, 640, 3), [1, 0, 2]),
        "five short dims": case("permute_copy", ones(5, 6, 7, 5, 6, dtype=torch.int64), [4, 1, 0, 3, 2]),
        "mirror": case("flip", byte(3, 480, 640), [2]),
        "RGB to BGR": case("flip", byte(480, 640, 3), [2]),
        "every other": case("slice_copy", ones(64, 4000), 1, 0, None, 2),
        "every fifth": case("slice_copy", half(64, 4000), 1, 0, None, 5),
        "one channel": case("select_copy", ones(224, 224, 3), 2, 1),
        "pixel shuffle": case("pixel_shuffle", ones(1, 48, 90, 160), 2),
        "pixel unshuffle": case("pixel_unshuffle", ones(1, 3, 360, 639), 3),
        "dim order": dim_order_copy("_to_dim_order_copy", ones(1, 32, 56, 56), True),
    }
    others = {
        "slice of rows": case("slice_copy", ones(1, 257, 384), 1, 1, None, 1),
        "slice of columns": case("slice_copy", ones(1, 257, 1152), 2, 384, 768, 1),
        "half of each head": case("slice_copy", half(8, 200, 64), 2, 32, None, 1),
        "select a row": case("select_copy", ones(64, 20, 128), 1, -1),
        "expand a mask": case("expand_copy", ones(1, 1, 257, 257), [1, 6, 257, 257]),
        "expand a column": case("expand_copy", ones(500, 1), [500, 300]),
        "expand nothing": case("expand_copy", ones(1, 6, 257, 64), [1, 6, 257, 64]),
        "cat rows": case("cat", [ones(1, 1, 384), ones(1, 256, 384)], 1),
        "cat heads": case("cat", [half(8, 200, 32)] * 2, 2),
        "cat columns, 32 MB": case("cat", [ones(40_000, 100)] * 2, 1),
        "cat 64 small": case("cat", [ones(1, 16)] * 64, 0),
        "pad": case("constant_pad_nd", ones(1, 64, 56, 56), [1, 1, 1, 1], 0.0),
        "pad, 34 MB": case("constant_pad_nd", ones(8, 16, 256, 256), [1, 1, 1, 1], 0.0),
        "pad a sequence": case("constant_pad_nd", ones(80, 3000), [0, 200], 0.0),
        "clone": dim_order_copy("_clone_dim_order", ones(1, 257, 6, 64), False),
        "tiny permute": case("permute_copy", ones(2, 3), [1, 0]),
        "tiny slice": case("slice_copy", ones(4, 8), 0, 1, 3, 1),
        "tiny select": case("select_copy", ones(4, 8), 0, 1),
        "tiny cat": case("cat", [ones(4), ones(2)], 0),
        "tiny pad": case("constant_pad_nd", ones(3, 4), [1, 1], 0.0),
    }
    return {"strided": strided, "rows": others, **gathering_cases()}


def gathering_cases():
    ones, byte = torch.ones, functools.partial(torch.ones, dtype=torch.uint8)
    generator, split = torch.Generator().manual_seed(0), functools.partial(case, "split_with_sizes_copy")

    def index(extent, *shape, dtype=torch.int64):
        return torch.randint(extent, shape, generator=generator, dtype=dtype)

    def cast(source, dtype, channels_last=False):
        return dim_order_copy("_to_dim_order_copy", source, channels_last, dtype)

    indexed = {
        "embed a prompt": case("embedding", ones(8000, 576), index(8000, 1, 128)),
        "embed a token": case("embedding", ones(8000, 576), index(8000, 1, 1)),
        "embed short rows": case("embedding", ones(1000, 8), index(1000, 4096, dtype=torch.int32)),
        "gather columns": case("gather", ones(64, 1000), 1, index(1000, 64, 500)),
        "gather tokens": case("gather", ones(2, 197, 192), 1, index(197, 2, 50, 1).repeat(1, 1, 192)),
        "select rows": case("index_select", ones(1000, 256), 0, index(1000, 300)),
        "select columns": case("index_select", ones(256, 1000), 1, index(1000, 300)),
        "index heads": case("index", ones(8, 200, 64), [None, index(200, 100)]),
        "index by a matrix": case("index", ones(169, 12), [index(169, 49, 49)]),
        "two indices": case("index", ones(4, 128), [index(4, 4, 1, 1), index(128, 1, 32, 128)]),
        "a mask": case("index", ones(200, 16), [index(2, 200).bool()]),
        "tiny embedding": case("embedding", ones(4, 2), index(4, 1)),
        "tiny gather": case("gather", ones(4), 0, index(4, 1)),
        "tiny index_select": case("index_select", ones(4, 2), 0, index(4, 2)),
        "tiny index": case("index", ones(4, 2), [index(4, 2)]),
    }
    in_parts = {
        "split q, k and v": split(ones(1, 257, 1152), [384] * 3, 2),
        "split rows": split(ones(300, 256), [100, 200], 0),
        "split boxes": split(ones(8400, 6), [2, 2, 1, 1], 1),
        "stack images": case("stack", [ones(3, 64, 64)] * 8, 0),
        "stack pairs": case("stack", [ones(8, 200, 32)] * 2, 3),
        "stack 64 small": case("stack", [ones(9, 2)] * 64, 1),
        "repeat a batch": case("repeat", ones(1, 100, 256), [4, 1, 1]),
        "repeat heads": case("repeat", ones(4, 1, 100, 64), [1, 4, 1, 1]),
        "repeat a pixel": case("repeat", byte(3), [480, 640]),
        "reflect audio": case("reflection_pad1d", ones(1, 1, 160_000), [200, 200]),
        "reflect an image": case("reflection_pad2d", ones(1, 64, 56, 56), [1] * 4),
        "reflect small planes": case("reflection_pad2d", ones(1, 512, 4, 4), [1] * 4),
        "replicate an image": case("replication_pad2d", byte(3, 480, 640), [4] * 4),
        "replicate far": case("replication_pad1d", ones(256, 4), [100, 100]),
        "replicate a video": case("replication_pad3d", ones(1, 8, 8, 32, 32), [1, 1, 1, 1, 2, 0]),
        "tiny split": split(ones(2, 4), [1, 3], 1),
        "tiny stack": case("stack", [ones(2)] * 2, 0),
        "tiny repeat": case("repeat", ones(2, 2), [1, 2]),
        "tiny reflection": case("reflection_pad1d", ones(1, 3), [1, 1]),
        "tiny replication": case("replication_pad2d", ones(1, 2, 2), [1] * 4),
    }
    casts = {
        "bytes to float": cast(byte(1, 3, 224, 224), torch.float32),
        "float to half": cast(ones(257, 384), torch.float16),
        "bfloat16 to float": cast(ones(257, 384, dtype=torch.bfloat16), torch.float32),
        "mask to float": cast(ones(128, 128, dtype=torch.bool), torch.float32),
        "image to channels last": cast(byte(1, 3, 224, 224), torch.float32, True),
        "features to channels last": cast(ones(1, 64, 64, 64), torch.float16, True),
        "a scalar": cast(torch.tensor(1), torch.float32),
        "tiny cast": cast(ones(1, 2, dtype=torch.int64), torch.float32),
    }
    return {"indexed": indexed, "parts": in_parts, "casts": casts}


def exported_model(name):
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    # At any other size dinov2 permutes a tensor that is channels last, which the portable kernel refuses.
    image = torch.randn(1, 3, model.config.image_size, model.config.image_size)
    return to_edge(torch.export.export(model, (image,), {"return_dict": False})).to_executorch().buffer, image


def both_ways(data, names):
    """Each method with the portable kernels, and with restride's."""
    programs = [Runtime.get().load_program(data) for _ in range(2)]
    portable = [programs[0].load_method(name) for name in names]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.pte").write_bytes(data)
        command = [sys.executable, "-m", "restride", "executorch", f"{folder}/model.pte", "-o", folder, "--build"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        ctypes.CDLL(f"{folder}/librestride_kernels.so")
    return list(zip(portable, (programs[1].load_method(name) for name in names))), programs


def time_both(methods, inputs, budget):
    results = [method.execute(inputs) for method in methods]
    assert all(torch.equal(*pair) for pair in zip(*results)), "the outputs differ"
    # The inner method runs without taking its inputs again, or copying its outputs.
    calls = {name: method._method.execute for name, method in zip(("portable", "restride"), methods)}
    return time_in_turns(calls, budget).values()


def main(model: str | None = None, threads: int = 1, group: list[str] | None = None, seconds: float = 0.3) -> None:
    """The groups are strided, rows, indexed, parts and casts. Each case is timed for `seconds`."""
    _unsafe_reset_threadpool(threads)
    if model:
        data, image = exported_model(model)
        (methods,), _programs = both_ways(data, ["forward"])
        inputs = [image, False]
        portable, ours = time_both(methods, inputs, 20)
        print(f"{model}: {portable * 1e3:.0f} ms with the portable kernels, {ours * 1e3:.0f} ms with restride's")
        return
    groups = [calls for name, calls in cases().items() if not group or name in group]
    calls = [call for named in groups for call in named.values()]
    repeats = [max(1, 200_000 // (sum(result.nbytes for result in call.results) + 200)) for call in calls]
    methods, _programs = both_ways(program_bytes(calls, slack=0, repeats=repeats), list(map(str, range(len(calls)))))
    pending = zip(methods, repeats)
    for named in groups:
        table, gains = Table("case", "portable us", "restride us", "speed-up", box=None), []
        for (name, call), (pair, count) in zip(named.items(), pending):
            portable, ours = (taken / count * 1e6 for taken in time_both(pair, call.inputs, seconds))
            gains.append(portable / ours)
            table.add_row(name, f"{portable:.3f}", f"{ours:.3f}", f"{gains[-1]:.2f}")
        Console().print(table, f"geometric mean {statistics.geometric_mean(gains):.1f}, least {min(gains):.2f}\n")


if __name__ == "__main__":
    typer.run(main)
