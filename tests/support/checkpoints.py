"""Small Hugging Face folders, written and read with the safetensors library."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from restride.cli import app

INDEX = "model.safetensors.index.json"


def llama(hidden=64, inner=160):
    generator = torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens.weight": (50, hidden)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {
            f"{layer}.input_layernorm.weight": (hidden,),
            **{f"{layer}.self_attn.{part}_proj.weight": (hidden // (1 + (part in "kv")), hidden) for part in "qkvo"},
            f"{layer}.mlp.gate.weight": (4, hidden),
            f"{layer}.mlp.gate_proj.weight": (inner, hidden),
            f"{layer}.mlp.down_proj.weight": (hidden, inner),
        }
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def save_folder(path, tensors, shards=3, **config):
    """Neighbouring tensors go to different shards. With none, there is one file and no index."""
    (path := Path(path)).mkdir()
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)] or ["model.safetensors"]
    weight_map = {name: files[number % len(files)] for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        held = {name: tensor.clone().contiguous() for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(held, path / file, {"format": "pt"})
    if shards:
        (path / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    (path / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16", **config}))
    (path / "tokenizer.json").write_text("{}")


def load_folder(path):
    """Also checks that the index is true."""
    files = {file.name: load_file(file) for file in Path(path).glob("*.safetensors")}
    tensors = {name: tensor for held in files.values() for name, tensor in held.items()}
    if Path(path, INDEX).exists():
        index = json.loads(Path(path, INDEX).read_text())
        assert index["weight_map"] == {name: file for file, held in files.items() for name in held}
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


def config_of(path):
    return json.loads(Path(path, "config.json").read_text())


def assert_same_tensors(found, expected):
    def described(tensors):
        dense = {name: t.flatten().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
        return {name: (t.dtype, t.shape, dense[name].view(torch.uint8).tolist()) for name, t in tensors.items()}

    found, expected = described(found), described(expected)
    assert [name for name in found | expected if found.get(name) != expected.get(name)] == []


def tree():
    paths = [Path(folder, name) for folder, folders, files in os.walk(".") for name in folders + files]
    return {str(path): (path.is_symlink(), path.is_file() and path.read_bytes()) for path in paths}


def convert(*arguments):
    result = CliRunner().invoke(app, ["convert", *arguments])
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


def inspect(*arguments):
    result = CliRunner().invoke(app, ["inspect", *arguments])
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


def flattened(state, prefix=""):
    """The tensors in nested dicts and lists, under dotted names."""
    if not isinstance(state, dict | list | tuple):
        return {prefix[:-1]: state} if isinstance(state, torch.Tensor) else {}
    items = state.items() if isinstance(state, dict) else enumerate(state)
    return {name: tensor for key, inner in items for name, tensor in flattened(inner, f"{prefix}{key}.").items()}


class MakesAFolder:
    """Unpickling it runs code, which leaves a trace."""

    def __reduce__(self):
        return os.mkdir, ("code ran",)


def refusal(*arguments):
    """The one line, after checking that no file has changed."""
    before = tree()
    result = CliRunner().invoke(app, ["convert", *arguments])
    assert result.exit_code == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert tree() == before
    return result.stderr
