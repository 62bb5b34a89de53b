"""Damaged files of torch.save and of torch.distributed.checkpoint."""

import io
import os
import pickletools
import warnings
import zipfile
from pathlib import Path

import safetensors
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

from stress.damage import damaged_bytes
from stress.mutations import run_cases, succeeds

_NUMBERS = [0, 1, 2, 3, 7, -1, 2**31, 2**62, 2**63, 2**64]
_COMMANDS = [
    ["inspect", "--json"],
    ["inspect"],
    *[["convert", "out.safetensors"]] * 3,
    ["convert", "out.safetensors", "--cast", "float64", "--drop", "*epoch"],
    ["convert", "out.safetensors", "... -> (...)", "--dry-run"],
]


def pickles(count: int = 30_000, first_seed: int = 0):
    """`restride convert` and `inspect` on mutated state dicts and distributed checkpoints."""
    run_cases(_case, _sound_sources, count, first_seed)


def _sound_sources():
    base = torch.arange(24.0).reshape(4, 6)
    plain = {"a": base, "b": {"c": torch.ones(3, dtype=torch.uint16), "d": torch.tensor(1)}, "epoch": [1, b"x", {2.5}]}
    state = plain | {"views": [base.T, base[1:, ::2], torch.nn.Parameter(base[2])]}
    for name, options in {"zip": {}, "sequence": {"_use_new_zipfile_serialization": False}}.items():
        os.mkdir(name)
        torch.save(state, f"{name}/x.pt", **options)
    with warnings.catch_warnings(action="ignore"):
        for format in SerializationFormat:
            dcp.save(plain, storage_writer=dcp.FileSystemWriter(format.value, serialization_format=format))
        dcp.save(plain["b"], storage_writer=dcp.HuggingFaceStorageWriter("shards", save_distributed=True))
    return [{path.name: path.read_bytes() for path in sorted(folder.iterdir())} for folder in sorted(Path().iterdir())]


def _damaged_pickle(generator, data):
    """Whole instructions change, so that most results get past the parser."""
    stream, starts = io.BytesIO(data), []
    # Before torch 1.6, a file had five pickles.
    for _ in range(5 if data[2:4] == b"\x8a\x0a" else 1):
        starts += [position for _, _, position in pickletools.genops(stream)]
    codes = [data[start:end] for start, end in zip(starts, [*starts[1:], stream.tell()])]
    for _ in range(generator.choice([1, 1, 2, 3])):
        at, number = generator.randrange(len(codes)), generator.choice(_NUMBERS)
        value = generator.choice([b"N", b")", b"]", b"}", b"\x88", b"X\0\0\0\0", generator.choice(codes)])
        match generator.choice(["number", "number", "swap", "remove", "insert", "value"]):
            case "number":
                at = generator.choice([at for at, code in enumerate(codes) if code[:1] in b"KM"])
                codes[at] = b"\x8a\x09" + number.to_bytes(9, "little", signed=True)
            case "swap":
                codes[at] = generator.choice([code for code in codes if code[:1] == codes[at][:1]])
            case "remove":
                del codes[at]
            case "insert":
                codes.insert(at, value)
            case "value":
                codes[at] = value
    return b"".join(codes) + stream.read()


def _damaged(generator, name, data):
    if generator.random() < 0.3 or name.endswith((".distcp", ".safetensors")):
        return damaged_bytes(generator, data)
    if not data.startswith(b"PK"):
        return _damaged_pickle(generator, data)
    with zipfile.ZipFile(io.BytesIO(data)) as sound, zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for member in sound.namelist():
            contents = sound.read(member)
            archive.writestr(member, _damaged_pickle(generator, contents) if member.endswith(".pkl") else contents)
    return result.getvalue()


def _case(generator, samples):
    files = generator.choice(samples)
    victim = generator.choice(sorted(files))
    os.mkdir("in")
    for name, data in (files | {victim: _damaged(generator, victim, files[victim])}).items():
        Path("in", name).write_bytes(data)
    command, *options = generator.choice(_COMMANDS)
    if not succeeds(command, "in/x.pt" if victim == "x.pt" else "in", *options):
        return f"{victim.rpartition('.')[2]} refused"
    if os.path.exists("out.safetensors"):
        safetensors.deserialize(Path("out.safetensors").read_bytes())
    return f"{victim.rpartition('.')[2]} read"
