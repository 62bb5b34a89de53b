"""The command line and `convert`, on paths that are not ASCII."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from typer.testing import CliRunner

import restride
from restride.cli import app
from restride.cli.bench import command

from support.guarded import assert_same_bits

# Outside ASCII, and outside the code page of a western Windows.
NAME = "größe 行列"
MATRIX = np.arange(300 * 200, dtype="f4").reshape(300, 200) % 2039


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def save_tensor(path, name, array):
    header = json.dumps({name: {"dtype": "F32", "shape": array.shape, "data_offsets": [0, array.nbytes]}}).encode()
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header + array.tobytes())


def load_tensor(path, name, dtype):
    content = Path(path).read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    return np.frombuffer(content, dtype, offset=start).reshape(json.loads(content[8:start])[name]["shape"])


def test_a_file_is_converted_in_place():
    np.save(f"{NAME}.npy", MATRIX)
    run("convert", f"{NAME}.npy", f"{NAME}.npy", "a b -> b a")
    assert_same_bits(np.load(f"{NAME}.npy"), MATRIX.T)
    assert os.listdir() == [f"{NAME}.npy"]


def test_a_mapped_file_is_replaced_whole_or_left_alone():
    np.save("a.npy", MATRIX)
    mapped, expected = np.load("a.npy", mmap_mode="r"), MATRIX.T
    try:
        restride.convert("a.npy", "a.npy", restride.rules.rearrange("a b -> b a"))
    except OSError as error:
        assert sys.platform == "win32" and "a.npy was not written" in str(error)
        expected = MATRIX
    assert_same_bits(mapped, MATRIX)
    assert_same_bits(np.load("a.npy"), expected)
    assert os.listdir() == ["a.npy"]


def test_a_folder_is_converted_and_then_converted_in_place():
    Path("model/notes").mkdir(parents=True)
    shards, note = {NAME: "model-1-of-2.safetensors", "other": "model-2-of-2.safetensors"}, b"a\nb\r\n\x1a"
    for name, shard in shards.items():
        save_tensor(f"model/{shard}", name, MATRIX)
    index = json.dumps({"weight_map": shards}, ensure_ascii=False)
    Path("model/model.safetensors.index.json").write_text(index, encoding="utf-8")
    Path("model/notes/a.txt").write_bytes(note)
    restride.convert("model", NAME, restride.rules.rearrange("a b -> b a"))
    run("convert", NAME, NAME, "--cast", "float16")
    for name, shard in shards.items():
        assert_same_bits(load_tensor(f"{NAME}/{shard}", name, "f2"), MATRIX.T.astype("f2"))
    assert sorted(os.listdir(NAME)) == sorted(os.listdir("model")) and Path(NAME, "notes/a.txt").read_bytes() == note


@pytest.mark.skipif("RESTRIDE_TEST_EMULATOR" in os.environ, reason="starts too slowly under emulation")
def test_a_real_process_takes_wildcards_as_they_are_and_prints_any_name():
    save_tensor("a.safetensors", "weight", MATRIX)
    arguments = ["convert", "a.safetensors", f"{NAME}.safetensors", "--cast", "float16", "--match", "*"]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    result = subprocess.run([sys.executable, "-m", "restride", *arguments], capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert_same_bits(load_tensor(f"{NAME}.safetensors", "weight", "f2"), MATRIX.astype("f2"))


def test_info_layout_and_explain():
    assert "LLVM" in run("info")
    assert "31" in run("layout", "(4,8):(8,1)")
    run("layout", "(4,8):(8,1)", "--svg", f"{NAME}.svg")
    assert "<svg" in Path(f"{NAME}.svg").read_text("utf-8")
    assert "transpose" in run("explain", "--shape", "300,200", "--permute", "1,0")


@pytest.mark.parametrize(
    ("target", "file", "opening"), [("c", "k.c", b"/"), ("thumbv7em-none-eabi", "k.o", b"\x7fELF")]
)
def test_export(target, file, opening):
    run("export", "a b -> b a", "--name", "k", "--axis", "a=4", "--axis", "b=3", "--target", target, "-o", NAME)
    assert Path(NAME, file).read_bytes().startswith(opening) and b"\r" not in Path(NAME, "k.h").read_bytes()


def test_bench(monkeypatch):
    # The other libraries, where they are installed, take seconds to import.
    rivals = command.installed_rivals()
    monkeypatch.setattr(command, "installed_rivals", lambda: {name: rivals[name] for name in ("restride", "numpy")})
    assert "geometric mean" in run("bench", "--quick", "--match", "square_in_cache")


def program_that_permutes():
    """A .pte file with only the fields that restride reads. ExecuTorch's own serialiser needs torch."""
    builder = flatbuffers.Builder()

    def table(references, numbers=()):
        builder.StartObject(8)
        for slot, reference in references.items():
            builder.PrependUOffsetTRelativeSlot(slot, reference, 0)
        for slot, number in enumerate(numbers):
            builder.PrependUint8Slot(slot, number, 0)
        return builder.EndObject()

    def list_of(item):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    def vector(numbers, dtype):
        return builder.CreateNumpyVector(np.array(numbers, dtype))

    tensor = table({1: table({2: vector([3, 3], "i4"), 3: vector([0, 1], "u1")}, [6])}, [5])
    chain = table({2: list_of(table({1: table({1: vector([0, 0, 0], "i4")})}, [1]))})
    operator = table({0: builder.CreateString("aten::permute_copy"), 1: builder.CreateString("out")})
    builder.Finish(table({1: list_of(table({2: list_of(tensor), 5: list_of(chain), 6: list_of(operator)}))}), b"ET12")
    return builder.Output()


def test_executorch():
    Path("model.pte").write_bytes(program_that_permutes())
    assert "aten::permute_copy.out" in run("executorch", "model.pte", "-o", NAME)
    assert b"permute_copy_out" in Path(NAME, "restride_keys.inc").read_bytes()
