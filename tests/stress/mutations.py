"""Commands on damaged files. Each must succeed, or refuse in one clear line with nothing written."""

import contextlib
import functools
import io
import json
import os
import random
import shutil
import tempfile
import traceback
import warnings
from pathlib import Path

import safetensors
import torch
import typer

import restride
from restride import rules
from restride.cli import app

from stress.capped import run_capped
from stress.damage import damaged_bytes, damaged_json, damaged_safetensors
from support import published
from support.checkpoints import INDEX, llama, save_folder, tree

_LONGEST_ERROR = 800
_CONVERSIONS = [
    [],
    ["--cast", "float16"],
    ["a b -> b a", "--match", "*q_proj.weight"],
    ["--dequantize"],
    ["--dequantize", "--quantize", "int8"],
    ["--quantize", "float8_e4m3fn", "--block", "32,32"],
    ["--quantize", "mxfp4"],
    ["--dequantize", "--quantize", "nvfp4"],
    ["--quantize", "int4"],
    ["--rename", "mlp=ffn"],
]
_command = typer.main.get_command(app)


def checkpoints(count: int = 30_000, first_seed: int = 0):
    """`restride convert` on mutated indexes, config.json files and safetensors headers."""
    run_cases(_checkpoint_case, _sound_checkpoints, count, first_seed)


def programs(count: int = 10_000, first_seed: int = 0):
    """`restride executorch` on mutated .pte files."""
    run_cases(_program_case, _sound_programs, count, first_seed)


def run_cases(case, make_samples, count, first_seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        samples = make_samples()

        def in_a_new_folder(seed):
            shutil.rmtree("case", ignore_errors=True)
            os.mkdir("case")
            with contextlib.chdir("case"):
                return case(random.Random(seed), samples)

        outcomes, failures = run_capped(in_a_new_folder, range(first_seed, first_seed + count))
    for seed, failure in failures.items():
        print(f"{failure}\nrepeat with --first-seed {seed} --count 1")
    print(f"{outcomes.total()} passed: {dict(sorted(outcomes.items()))}")
    assert not failures, f"{len(failures)} failed"


def succeeds(*arguments):
    """Run a command, and check its refusal if there is one."""
    before = tree()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            _command.main(list(arguments))
        except SystemExit as exit:
            status, cause = exit.code, exit
    if status == 0:
        return True
    message = stderr.getvalue()
    while isinstance(cause, SystemExit | typer.Exit):
        cause = cause.__context__
    shown = f"{arguments}: {message[: 2 * _LONGEST_ERROR]!r}"
    assert status == 1 and message.startswith("error: ") and message.count("\n") == 1, shown
    assert len(message) <= _LONGEST_ERROR and message[:-1].isprintable() and "out of memory" not in message, shown
    # A stray TypeError or IndexError is printed as one line too, but says nothing about the file.
    origin = traceback.extract_tb(cause.__traceback__)[-1]
    if not (origin.line.startswith("raise ") and Path(origin.filename).is_relative_to(Path(restride.__file__).parent)):
        raise AssertionError(f"not restride's own message: {shown}") from cause
    assert tree() == before, f"files have changed: {shown}"
    return False


def _sound_checkpoints():
    """The files of folders with and without an index, plain and in each quantised format."""
    tensors = {name: tensor for name, tensor in llama(32, 64).items() if ".1." not in name}
    save_folder("sharded", tensors, shards=2, vocab_size=50, text_config={"dtype": "bfloat16"})
    save_folder(
        "single", tensors | {"model.layers.0.mlp.experts.down_proj": torch.ones(2, 32, 32).bfloat16()}, shards=0
    )
    os.mkdir("without config")
    with warnings.catch_warnings(action="ignore"):
        float8 = rules.quantize("float8_e4m3fn", block=(32, 32))
        convert = functools.partial(restride.convert, progress=False)
        convert("sharded", "float8", float8)
        convert("sharded", "int8", rules.quantize("int8"))
        convert("sharded", "mxfp8", rules.quantize("mxfp8"))
        for format in ("int4", "int4_asymmetric", "nvfp4"):
            convert("sharded", format, rules.quantize(format))
        convert("single", "mxfp4", rules.quantize("mxfp4"))
        convert("single/model.safetensors", "without config/model.safetensors", float8)
    for kind, make in published.LAYERS.items():
        parts, _, described = make()
        layer = {f"model.layers.0.mlp.down_proj.{leaf}": part for leaf, part in parts.items()}
        save_folder(f"published {kind}", layer, shards=0, quantization_config=described)
    return [{path.name: path.read_bytes() for path in sorted(folder.iterdir())} for folder in sorted(Path().iterdir())]


def _checkpoint_case(generator, samples):
    kind = generator.choice(["index.json", "config.json", ".safetensors", ".safetensors"])
    files, victim = generator.choice([(files, name) for files in samples for name in files if name.endswith(kind)])
    damaged = (damaged_safetensors if kind == ".safetensors" else damaged_json)(generator, files[victim])
    os.mkdir("in")
    for name, data in (files | {victim: damaged}).items():
        Path("in", name).write_bytes(data)
    paths = ["in", generator.choice(["in", "out", "out"])]
    if kind == ".safetensors" and generator.random() < 0.3:
        paths = [f"in/{victim}", "out.safetensors"]
    if not succeeds("convert", *paths, *generator.choice(_CONVERSIONS)):
        return f"{kind} refused"
    _check_readable(Path(paths[1]))
    return f"{kind} converted"


def _check_readable(result):
    """By the safetensors library, and with an index that is true."""
    held = {
        name: path.name
        for path in (result.glob("*.safetensors") if result.is_dir() else [result])
        for name, _ in safetensors.deserialize(path.read_bytes())
    }
    if (result / INDEX).exists():
        assert json.loads((result / INDEX).read_bytes())["weight_map"].items() <= held.items()


def _sound_programs():
    from executorch_kernels.programs import Case, program_bytes  # takes seconds to import

    matrix, image = torch.zeros(2, 3), torch.zeros(1, 4, 2, 2, dtype=torch.uint8)
    cases = [
        Case("aten::permute_copy.out", (matrix, [1, 0]), matrix.T),
        Case("aten::cat.out", ([matrix, matrix], 0), torch.zeros(4, 3)),
        Case("aten::constant_pad_nd.out", (image, [0, 0], 1.0), image),  # codespell:ignore
        Case("aten::flip.out", (image.contiguous(memory_format=torch.channels_last), [1]), image),
        Case("aten::relu.out", (matrix,), matrix),
    ]
    return [program_bytes(cases), *(program_bytes([case]) for case in cases[:4])]


def _program_case(generator, samples):
    Path("model.pte").write_bytes(damaged_bytes(generator, generator.choice(samples)))
    if not succeeds("executorch", "model.pte", "-o", "out"):
        return "refused"
    assert "RESTRIDE_KERNEL" in Path("out/restride_keys.inc").read_text()
    return "written"
