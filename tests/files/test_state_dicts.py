"""Files of torch.save, alone and in Hugging Face folders."""

import argparse
import collections
import json
import os
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import restride
from restride import rules
from restride.files import state_dict, tiles

from support.checkpoints import (
    MakesAFolder,
    assert_same_tensors,
    config_of,
    convert,
    flattened,
    llama,
    load_folder,
    refusal,
)

WAYS = {
    "zip": {},
    "protocol 5": {"pickle_protocol": 5},
    "before 1.6": {"_use_new_zipfile_serialization": False},
    "before 1.6, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=list(WAYS))


def with_pickle(pickled):
    with zipfile.ZipFile("in.pt", "w") as archive:
        archive.writestr("in/data.pkl", pickled)


@each_way
def test_every_type_and_kind_of_view(way):
    base = torch.arange(120.0).reshape(4, 5, 6)
    marked = torch.ones(2)
    marked.note = "an attribute"
    state = {
        **{str(dtype): base[1].to(getattr(torch, dtype[6:])) for dtype in state_dict.DTYPES if "128" not in dtype},
        "base": base,
        "tied": base,
        "turned": base.permute(2, 0, 1),
        "rows": base[1:3],
        "scalar": base[1, 2, 3],
        "gaps": base[:, 1::2, 2:5],
        "diagonal": base.diagonal(0, 1, 2),
        "windows": base.flatten().unfold(0, 7, 3),
        "repeated": base[0, :, :1].expand(3, 5, 4),
        "empty": base[:0],
        "marked": marked,
        "nested": [{"parameter": torch.nn.Parameter(base[2].T)}, (base[3],)],
    }
    torch.save(state, "in.pt", **way)
    convert("in.pt", "out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), {name: t.detach() for name, t in flattened(state).items()})


@pytest.mark.parametrize("seed", range(4))
def test_random_strides_in_small_tiles(seed, monkeypatch):
    monkeypatch.setattr(tiles, "LONG_RUN_BYTES", 64)
    generator, storage, state = random.Random(seed), torch.arange(5000, dtype=torch.int16), {}
    for number in range(20):
        shape = [generator.randint(1, 7) for _ in range(generator.randint(1, 4))]
        strides = [generator.choice([0, 1, 2, 7, 49, generator.randrange(200)]) for _ in shape]
        state[str(number)] = storage.as_strided(shape, strides, generator.randrange(100))
    torch.save(state, "in.pt")
    restride.convert("in.pt", "out.safetensors", rules.rearrange("a ... -> (... a)"))
    assert_same_tensors(load_file("out.safetensors"), {name: t.movedim(0, -1).flatten() for name, t in state.items()})
    copies = pickle.loads(pickle.dumps(state_dict.read(Path("in.pt")).tensors))
    assert all(copies[name].read(tiles.whole(t.shape)).tolist() == t.tolist() for name, t in state.items())


@each_way
def test_values_that_are_not_tensors_are_kept(way):
    optimizer = torch.optim.Adam((model := torch.nn.Linear(2, 3)).parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    odd = {"best": float("inf"), "none": None, "dtype": torch.half, "steps": collections.Counter([5]), "empty": {}}
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 7, "name": "é", **odd}
    torch.save(state, "in.pt", **way)
    assert "Values that are not tensors" in convert("in.pt", "out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), flattened(state))
    values = json.loads(safe_open("out.safetensors", "pt").metadata()["restride.values"])
    assert values.pop("optimizer.param_groups")[0]["lr"] == 0.001
    assert values == {
        "epoch": 7, "name": "é", "best": "inf", "none": None, "dtype": "torch.float16", "steps.5": 1, "empty": {}
    }  # fmt: skip
    convert("in.pt", "out.safetensors", "--drop", "[!m]*", "--rename", "model=")
    assert_same_tensors(load_file("out.safetensors"), model.state_dict())
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "pt"}


def test_a_bare_tensor_is_named_for_its_file_and_no_torch_is_needed():
    torch.save(torch.arange(3), "ids.pt")
    program = "import restride, sys; print(restride.load('ids.pt'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "{'ids': array([0, 1, 2])} False\n"


@each_way
@pytest.mark.parametrize(
    "value",
    [MakesAFolder(), eval, torch.load, argparse.Namespace(), np.ones(2), torch.nn.ReLU(), torch.eye(2).to_sparse()],
    ids=["call", "eval", "torch.load", "namespace", "array", "module", "sparse"],
)
def test_any_other_name_is_refused(value, way):
    torch.save({"x": torch.ones(2), "other": value}, "in.pt", **way)
    assert "not allowed" in refusal("in.pt", "out.safetensors")
    with pytest.raises(ValueError, match="not allowed"):
        restride.load("in.pt")
    assert os.listdir() == ["in.pt"]


@pytest.mark.parametrize(
    ("pickled", "words"),
    [
        (b"(X\x08\0\0\0code ranios\nmkdir\n.", "instruction INST"),
        (b"\x80\x02\x82\x01.", "instruction EXT1"),
        (b"\x80\x04\x8c\x05torch\x8c\x0dSize.__init__\x93.", "not allowed"),
        (b"ctorch\nSize\n}b.", "damaged"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"), "damaged"),
        (b"})" + b"\x85" * 200_000 + b"Ns.", "nested tuple"),
        (b"]q\0h\0a.", "contains itself"),
        (b"]" + b"q\0h\0\x86" * 50 + b".", "too often"),
    ],
    ids=["inst", "extension", "attribute", "state", "length", "hash", "cycle", "growth"],
)
def test_a_hostile_pickle_is_refused(pickled, words):
    with_pickle(pickled)
    assert words in refusal("in.pt", "out.safetensors")


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"a.b": torch.ones(1), "a": {"b": 1}}, "would be lost"),
        ({"x": torch.ones(2, dtype=torch.complex64).conj()}, "resolve_conj"),
        ({"x": torch.ones(2, dtype=torch.complex128)}, "safetensors lacks"),
        ({"epoch": 1}, "no tensors"),
    ],
)
def test_what_would_come_out_wrong_is_refused(state, words):
    torch.save(state, "in.pt")
    assert words in refusal("in.pt", "out.safetensors")


@each_way
def test_a_damaged_file_is_refused(way):
    torch.save({"x": torch.ones(77)}, "in.pt", **way)
    assert "no longer load" in refusal("in.pt", "in.pt") and "another format" in refusal("in.pt", "out.pt")
    sound = Path("in.pt").read_bytes()
    Path("in.pt").write_bytes(sound[:-30])
    assert "truncated" in refusal("in.pt", "out.safetensors")
    Path("in.pt").write_bytes(sound.replace(b"KM\x85", b"KN\x85"))
    assert "does not fit its storage" in refusal("in.pt", "out.safetensors")


def save_pickled_folder(tensors, shards, name="pytorch_model.bin", index="pytorch_model.bin.index.json"):
    Path("in").mkdir(exist_ok=True)
    files = [name.replace(".bin", f"-{at + 1:05}-of-{shards:05}.bin") for at in range(shards)] or [name]
    weight_map = {key: files[number % len(files)] for number, key in enumerate(tensors)}
    for file in files:
        torch.save({key: tensors[key] for key in tensors if weight_map[key] == file}, f"in/{file}")
    if shards:
        Path("in", index).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))


@pytest.mark.parametrize("shards", [0, 3])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_folder_loads_in_transformers(shards, is_tied):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=is_tied, **sizes))
    save_pickled_folder(model.state_dict(), shards)
    model.config.save_pretrained("in")
    for _ in range(2):
        convert("in", "out")
    assert not [name for name in os.listdir("out") if "bin" in name]
    assert_same_tensors(load_folder("out"), model.state_dict())
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == is_tied
    assert torch.equal(loaded(torch.arange(5)[None]).logits, model(torch.arange(5)[None]).logits)


def test_a_pickled_folder_takes_rules_in_place_and_keeps_its_files():
    save_pickled_folder(llama(), 2)
    Path("in/config.json").write_text('{"torch_dtype": "bfloat16"}')
    before = set(os.listdir("in"))
    with pytest.warns(UserWarning, match="unchanged"):
        restride.convert("in", "in", rules.cast("float32"))
    assert before < set(os.listdir("in")) and config_of("in") == {"torch_dtype": "float32"}
    assert_same_tensors(load_folder("in"), {name: tensor.float() for name, tensor in llama().items()})


@pytest.mark.parametrize(
    ("name", "shards", "index", "expected"),
    [
        ("adapter_model.bin", 0, "", ["adapter_model.safetensors"]),
        ("diffusion_pytorch_model.fp16.bin", 0, "", ["diffusion_pytorch_model.fp16.safetensors"]),
        (
            "pytorch_model.fp16.bin",
            1,
            "pytorch_model.bin.index.fp16.json",
            ["model.fp16-00001-of-00001.safetensors", "model.safetensors.index.fp16.json"],
        ),
    ],
)
def test_the_result_has_the_names_that_loaders_look_for(name, shards, index, expected):
    save_pickled_folder({"x": torch.ones(2)}, shards, name, index)
    convert("in", "out")
    assert sorted(os.listdir("out")) == expected


def test_an_index_must_fit_its_shards():
    save_pickled_folder(llama(), 2)
    torch.save({}, "in/pytorch_model-00002-of-00002.bin")
    assert "00002-of-00002.bin, which does not hold it" in refusal("in", "out")
