"""Indexes and headers that parse, but name files or shapes that no real checkpoint has."""

import json
from pathlib import Path

import pytest

from support.checkpoints import INDEX, convert, llama, refusal, save_folder


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_weight(shape, data, **other_keys):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, len(data)], **other_keys}
    header = json.dumps({"a.weight": entry}).encode()
    Path("in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)


@pytest.mark.parametrize("name", ["\x1b[2J", "\ud800", "x" * 5000], ids=["escape", "surrogate", "long"])
def test_the_name_of_a_missing_shard_is_short_and_printable(name):
    save_folder("in", llama())
    Path("in", INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    message = refusal("in", "out").strip()
    assert "does not exist" in message and message.isprintable() and len(message) < 400


def test_an_empty_tensor_with_a_huge_extent_is_quantised():
    save_weight([2**63, 0], b"")
    convert("in.safetensors", "out.safetensors", "--quantize", "int8")
    assert b"a.weight_scale" in Path("out.safetensors").read_bytes()


def test_too_many_dims_to_cast():
    save_weight([1] * 66, bytes(4))
    assert "has a tensor of 66 dims" in refusal("in.safetensors", "out.safetensors", "--cast", "float16")


def test_a_number_that_no_loader_could_read_is_not_passed_on():
    save_weight([1], bytes(4), note=10**400)
    assert "out of range" in refusal("in.safetensors", "out.safetensors")
