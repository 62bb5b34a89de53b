"""Folders of torch.distributed.checkpoint, as real ranks write them."""

import argparse
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file

import restride
from restride import rules

from support import distributed_saves
from support.checkpoints import MakesAFolder, assert_same_tensors, convert, flattened, inspect, refusal

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore:Values that are not tensors were not loaded"),
    pytest.mark.filterwarnings("ignore:.*do not record how many"),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    subprocess.run([sys.executable, distributed_saves.__file__, folder], check=True, timeout=400)
    return folder


@pytest.mark.parametrize("kind", distributed_saves.KINDS)
@pytest.mark.parametrize("ranks", ["2", "3", "4"])
def test_the_result_is_what_torch_gathers(saved, ranks, kind):
    expected = flattened(torch.load(saved / ranks / "whole.pt"))
    convert(str(saved / ranks / kind), "out.safetensors")
    assert_same_tensors(load_file("out.safetensors"), expected)
    listed = json.loads(inspect(str(saved / ranks / kind), "--json"))["tensors"]
    assert {each["name"]: tuple(each["shape"]) for each in listed} == {name: t.shape for name, t in expected.items()}
    into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    assert_same_tensors(restride.load(saved / ranks / kind, into=into), expected)


@pytest.mark.parametrize("kind", ["torch_save", "safetensors"])
def test_values_are_kept_unless_they_are_dropped(saved, kind):
    shutil.copytree(saved / "3" / kind, "in")
    Path("in/config.json").write_text("{}")
    assert "not tensors" in convert("in", "all")
    values = json.loads(safe_open("all/model.safetensors", "pt").metadata()["restride.values"])
    assert values["epoch"] == 3 and values["optimizer.param_groups.0.betas"] == [0.9, 0.999]
    restride.convert("in", "out", rules.drop(["optimizer.*", "p*", "epoch"]), rules.rename("model", ""))
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    assert_same_tensors(load_file("out/model.safetensors"), torch.load(saved / "3/whole.pt")["model"])
    assert safe_open("out/model.safetensors", "pt").metadata() == {"format": "pt"}


def test_rules_apply_to_whole_tensors(saved):
    steps = rules.drop("epoch"), rules.rearrange("a b c -> c (b a)", match="*.grid"), rules.shard("*.grid", dim=1)
    found = [restride.load(saved / "4/torch_save", *steps, rank=rank, world_size=3)["plain.grid"] for rank in range(3)]
    expected = torch.arange(105).reshape(3, 5, 7).permute(2, 1, 0).reshape(7, 15).chunk(3, 1)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]


@pytest.mark.parametrize(
    ("kind", "damage", "words"),
    [
        ("torch_save", lambda: os.remove("in/__1_0.distcp"), "does not exist"),
        ("torch_save", lambda: os.remove("in/.metadata"), "no .metadata"),
        ("torch_save", lambda: os.truncate("in/__1_0.distcp", 3000), "truncated"),
        ("safetensors", lambda: os.truncate("in/__1_0.distcp", os.path.getsize("in/__1_0.distcp") - 1), "truncated"),
        ("safetensors", lambda: shutil.copy("in/__0_0.distcp", "in/__1_0.distcp"), "cannot be read"),
        ("hugging_face", lambda: next(Path("in").glob("shard-00002*")).unlink(), "every rank"),
        ("no_collectives", lambda: os.remove("in/__2.metadata"), "every rank"),
        ("torch_save", lambda: Path("in/.metadata").write_bytes(pickle.dumps(MakesAFolder())), "not allowed"),
    ],
)
def test_an_unsound_folder_is_refused(saved, kind, damage, words):
    shutil.copytree(saved / "3" / kind, "in")
    damage()
    assert words in refusal("in", "out") and words in refusal("in", "out", "--dry-run")


def test_hugging_face_shards_are_counted(saved):
    shutil.copytree(saved / "3/hugging_face", "in")
    assert "files of 3 ranks" in convert("in", "out") and "files of 3 ranks" in inspect("in")
    with pytest.warns(UserWarning, match="files of 3 ranks"):
        restride.load("in")
    for shard in sorted(Path("in").glob("shard-*")):
        shard.rename(re.sub(r"of-\d+", "of-00009", str(shard)))
    assert "has no file *-model-0000" in refusal("in", "other")


def test_metadata_cannot_point_outside_the_folder():
    dcp.save({"x": torch.ones(2)}, checkpoint_id="in")
    assert "another destination" in refusal("in", "in")
    shutil.copy("in/__0_0.distcp", "outside")
    metadata = dcp.FileSystemReader("in").read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = "../outside"
    Path("in/.metadata").write_bytes(pickle.dumps(metadata))
    assert "points outside" in refusal("in", "out")


@pytest.mark.parametrize("value", [MakesAFolder(), argparse.Namespace(a=1)], ids=["code", "object"])
def test_an_object_is_refused_unless_it_is_dropped(value):
    dcp.save({"x": torch.ones(2), "loader": value}, checkpoint_id="in")
    assert "--drop 'loader'" in refusal("in", "out")
    assert "not allowed" in inspect("in")
    convert("in", "out", "--drop", "loader")
    assert sorted(os.listdir()) == ["in", "out"] and list(load_file("out/model.safetensors")) == ["x"]
