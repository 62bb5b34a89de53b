"""Commands on damaged GGUF files, and on damaged folders that are to become one."""

import os
import warnings
from pathlib import Path

from gguf import GGUFReader

import restride
from restride import rules

from stress.damage import damaged_bytes, damaged_json
from stress.mutations import run_cases, succeeds
from support.gguf_models import save_gguf, save_model, shapes_of

_CONVERSIONS = [
    [],
    ["--cast", "bf16"],
    ["--dequantize"],
    ["--quantize", "q4_k_m"],
    ["--dequantize", "--quantize", "q2_k"],
]


def gguf(count: int = 10_000, first_seed: int = 0):
    """`restride convert` and `inspect` on mutated GGUF headers, and on a folder's config and tokeniser."""
    run_cases(_case, _sound_samples, count, first_seed)


def _sound_samples():
    """For each sample, its files, each with the length of the part to damage."""
    for name in ("plain", "split", "quantized"):
        os.mkdir(name)
    save_gguf("plain/m.gguf", shapes_of(1, inner=32, experts=2), kv_heads=[2], edit=lambda it: it.add_array("a", [[1]]))
    save_gguf("split/m.gguf", shapes_of(1), split_max_tensors=6)
    with warnings.catch_warnings(action="ignore"):
        restride.convert("plain/m.gguf", "quantized/m.gguf", rules.quantize("q5_k_m"), progress=False)
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    save_model("folder", num_hidden_layers=1, rope_parameters=rope)
    return [
        {
            path.name: (path.read_bytes(), GGUFReader(path).data_offset if path.suffix == ".gguf" else None)
            for path in files
        }
        for files in (sorted(folder.iterdir()) for folder in sorted(Path().iterdir()))
    ]


def _case(generator, samples):
    files = generator.choice(samples)
    victim = generator.choice([name for name in files if name.endswith((".gguf", ".json"))])
    data, end = files[victim]
    os.mkdir("in")
    for name, (sound, _) in files.items():
        Path("in", name).write_bytes(sound)
    if end:
        Path("in", victim).write_bytes(damaged_bytes(generator, data[:end]) + data[end:])
        succeeds("inspect", f"in/{victim}")
    else:
        Path("in", victim).write_bytes(damaged_json(generator, data))
    kind = "header" if end else victim
    if not succeeds("convert", f"in/{victim}" if end else "in", "out.gguf", *generator.choice(_CONVERSIONS)):
        return f"{kind} refused"
    assert succeeds("convert", "out.gguf", "again.gguf")
    assert Path("again.gguf").read_bytes() == Path("out.gguf").read_bytes()
    return f"{kind} converted"
