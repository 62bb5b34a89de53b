"""`restride inspect`, `--dry-run`, and the summary of a conversion."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.filesize import decimal
from safetensors.torch import save_file

import restride
from restride import rules
from restride.files.lazy import Stored

from support.checkpoints import convert, inspect, llama, load_folder, refusal, save_folder, tree


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_inspect_groups_layers_and_reads_no_data(monkeypatch):
    save_folder("in", llama() | {"model.layers.5.input_layernorm.weight": torch.ones(64).bfloat16()})
    convert("in", "int8", "--quantize", "int8", "--block", "1,32")
    monkeypatch.delattr(Stored, "read")
    shown = rows(inspect("in"))
    assert "model.layers.{0-1}.mlp.down_proj.weight 2 bfloat16 (64, 160) 41.0 kB" in shown
    assert "model.layers.{0-1,5}.input_layernorm.weight 3 bfloat16 (64,) 384 bytes" in shown
    assert "in (folder): 18 tensors, 69,440 elements, 138.9 kB" in shown and "quantisation: none" in shown
    assert "quantisation: quant_method=compressed-tensors" in inspect("int8") and "num_bits=8" in inspect("int8")
    listed, stored = json.loads(inspect("int8", "--json")), load_folder("int8")
    assert {each.pop("name"): each for each in listed["tensors"]} == {
        name: {"dtype": str(t.dtype)[6:], "shape": list(t.shape), "bytes": t.nbytes} for name, t in stored.items()
    }
    assert listed["total_bytes"] == sum(tensor.nbytes for tensor in stored.values())


def test_inspect_shows_arrays_values_and_odd_names():
    np.save("volume.npy", np.zeros((2, 3), "u2"))
    assert "volume 1 uint16 (2, 3) 12 bytes" in rows(inspect("volume.npy"))
    torch.save({"[red]\x1b[2J": torch.ones(()), "epoch": 3}, "in.pt")
    assert {r"[red]\x1b[2J 1 float32 () 4 bytes", "value epoch = 3"} <= set(rows(inspect("in.pt")))
    save_file({}, "empty.safetensors")
    assert "0 tensors" in inspect("empty.safetensors")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--cast", "float16"], "ids 1 int64 (3,) int64 (3,) 24 bytes stays: a cast leaves integer and bool tensors"),
        (["--cast", "bf16"], "stays: already bfloat16"),
        (["o i -> i o", "--match", "*down*"], "2 bfloat16 (64, 160) bfloat16 (160, 64) 41.0 kB changes"),
        (["o i -> i o", "--match", "*down*"], "stays: --match does not name it"),
        (["--quantize", "int8"], "2 bfloat16 (64, 160) int8 (64, 160) 21.0 kB changes"),
        (["--quantize", "int8"], "stays: embeddings, heads and routers stay precise"),
        (
            ["--rename", "mlp=ffn"],
            "ffn.gate.weight 2 bfloat16 (4, 64) bfloat16 (4, 64) 1.0 kB made from model.layers.*",
        ),
        (["--drop", "ids"], "ids 1 int64 (3,) - left out"),
        (["--rename", "ids=x"], "x 1 int64 (3,) int64 (3,) 24 bytes made from ids"),
    ],
)
def test_a_dry_run_writes_nothing_and_foretells_the_real_one(options, expected):
    save_folder("in", llama() | {"ids": torch.arange(3)})
    before = tree()
    foretold = convert("in", "out", *options, "--dry-run")
    assert tree() == before and any(expected in row for row in rows(foretold))
    summary = convert("in", "out", *options)
    assert summary in foretold and summary.count("\n") < 8
    assert f"{decimal(sum(path.stat().st_size for path in Path('out').iterdir()))} of files out" in summary


@pytest.mark.parametrize(
    "arguments",
    [
        ("in", "out", "--match", "nothing", "--cast", "float16"),
        ("in", "out", "a b c -> c b a"),
        ("in", "missing/out"),
        ("in", "other"),
        ("in", "out", "--rename", "model"),
        ("in/model.safetensors", "missing/out.safetensors"),
        ("in/model.safetensors", "other"),
    ],
    ids=" ".join,
)
def test_a_dry_run_refuses_what_the_real_one_does(arguments):
    save_folder("in", llama(), shards=0)
    save_folder("other", {"x": torch.ones(1)})
    assert refusal(*arguments, "--dry-run") == refusal(*arguments)
    assert sorted(os.listdir()) == ["in", "other"]


def test_a_dry_run_sees_that_the_disk_is_too_small():
    torch.save({"x": torch.ones(1).expand(1 << 55)}, "in.pt")
    assert "its disk has" in refusal("in.pt", "out.safetensors", "--dry-run")


def test_a_volume_is_inspected_rehearsed_and_loaded_like_any_source():
    h5py = pytest.importorskip("h5py")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("scans/0", data=(volume := np.arange(60, dtype="i2").reshape(3, 4, 5)), chunks=(2, 2, 2))
    assert "scans/0 1 int16 (3, 4, 5) 120 bytes" in rows(inspect("in.h5"))
    assert "int16 (5, 4, 3)" in convert("in.h5", "out.h5", "z y x -> x y z", "--dry-run") and os.listdir() == ["in.h5"]
    assert np.array_equal(restride.load("in.h5", rules.rearrange("z y x -> x y z"))["scans/0"], volume.T)
