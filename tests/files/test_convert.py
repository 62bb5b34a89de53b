import errno
import json
import os
import pickle
import random
import signal
import subprocess
import sys

import einops
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from restride.cli import app
from restride.files import tiles

from support.guarded import assert_same_bits


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(*arguments):
    result = CliRunner().invoke(app, ["convert", *arguments])
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


def refusal(*arguments):
    """The one line, after checking that no file has changed."""
    before = folder()
    result = CliRunner().invoke(app, ["convert", *arguments])
    assert result.exit_code == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert folder() == before
    return result.stderr


def folder():
    return {entry.name: entry.is_file() and np.fromfile(entry, "u1").tobytes() for entry in os.scandir()}


def test_random_patterns_in_small_tiles(monkeypatch):
    draw = random.Random(0)
    for _ in range(120):
        monkeypatch.setattr(tiles, "TILE_BYTES", draw.choice([16, 100, 1000, 1 << 20]))
        lengths = {name: draw.choice([1, 2, 3, 5, 7]) for name in "abcde"[: draw.randint(1, 5)]}

        def grouped(names):
            cuts = sorted({0, len(names), *draw.sample(range(len(names)), min(2, len(names)))})
            return [names[start:stop] for start, stop in zip(cuts, cuts[1:])]  # noqa: RUF007

        sides = grouped(list(lengths)), grouped(draw.sample(list(lengths), len(lengths)))
        pattern = " -> ".join(" ".join(f"({' '.join(group)})" for group in side) for side in sides)
        shape = [int(np.prod([lengths[name] for name in group])) for group in sides[0]]
        dtype, cast = draw.choice(["u1", ">i2", "<f4", ">f8"]), draw.choice([None, "float32"])
        array = (np.arange(np.prod(shape)) % 251).reshape(shape).astype(dtype, order=draw.choice("CF"))
        np.save("in.npy", array)
        options = [f"--axis={name}={length}" for name, length in lengths.items()] + [f"--cast={cast}"] * bool(cast)
        convert("in.npy", "out.npy", pattern, *options)
        result = np.load("out.npy")
        assert result.flags.c_contiguous
        assert_same_bits(result, einops.rearrange(array, pattern, **lengths).astype(cast or dtype))


@pytest.mark.parametrize(
    "array",
    [np.float32(3), np.zeros((0, 3)), np.array([["a", "bc"]]), np.ones((2, 3), [("x", "u1"), ("y", ">f8")])],
    ids=["scalar", "empty", "text", "structured"],
)
def test_unusual_arrays(array):
    np.save("in.npy", array)
    convert("in.npy", "out.npy", "a b -> b a" if array.ndim else "... -> ...")
    assert_same_bits(np.load("out.npy"), np.asarray(array.T))


def test_bfloat16_needs_its_name_only_for_a_cast():
    array = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    np.save("in.npy", array)
    assert "--dtype" in refusal("in.npy", "out.npy", "a b -> b a", "--cast", "float32")
    convert("in.npy", "out.npy", "a b -> b a", "--cast", " Float32", "--dtype", "BFloat16")
    assert np.load("out.npy").tolist() == array.T.tolist()


def test_in_place_through_a_link_keeps_the_link_and_the_mode():
    array = np.arange(6).reshape(2, 3)
    np.save("my data.npy", array)
    os.chmod("my data.npy", 0o640)
    os.symlink("my data.npy", "LINK.NPY")
    convert("LINK.NPY", "LINK.NPY", "a b -> b a")
    assert np.load("my data.npy").tolist() == array.T.tolist()
    assert os.path.islink("LINK.NPY") and os.stat("my data.npy").st_mode & 0o777 == 0o640 and len(folder()) == 2


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_halfway_loses_nothing(monkeypatch, failure):
    np.save("in.npy", np.arange(600).reshape(20, 30))
    before, write, calls = folder(), os.pwrite, iter(range(5))

    def failing(*arguments):
        if next(calls, None) is None:
            raise failure
        return write(*arguments)

    monkeypatch.setattr(tiles, "TILE_BYTES", 256)
    monkeypatch.setattr(os, "pwrite", failing)
    assert CliRunner().invoke(app, ["convert", "in.npy", "in.npy", "a b -> b a"]).exit_code != 0
    assert folder() == before


def test_termination_removes_the_partial_file():
    np.save("in.npy", np.arange(6).reshape(2, 3))
    before = folder()
    source = (
        "import os, signal; from restride.cli import app;"
        "os.pwrite = lambda *_: signal.raise_signal(signal.SIGTERM); app(['convert', 'in.npy', 'in.npy', 'a b -> b a'])"
    )
    assert subprocess.run([sys.executable, "-c", source]).returncode == 128 + signal.SIGTERM
    assert folder() == before


def truncated(save, keep):
    def make(path):
        save(path)
        os.truncate(path, keep if keep >= 0 else os.path.getsize(path) + keep)

    return make


def save_array(path):
    np.save(path, np.ones((4, 5)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "does not exist"),
        (os.mkdir, "not a regular file"),
        (lambda path: np.save(path, np.array([[{}]])), "pickled"),
        (lambda path: np.frombuffer(pickle.dumps([1] * 9), "u1").tofile(path), "a pickle"),
        (lambda path: torch.save(torch.ones(2), path), "zip archive"),
        (lambda path: np.frombuffer(b"x,y,z\n1,2,3\n", "u1").tofile(path), "another format"),
        (truncated(save_array, 0), "empty"),
        (truncated(save_array, 40), "truncated"),
        (truncated(save_array, -1), "truncated"),
    ],
)
def test_a_bad_file_gets_one_line(make, cause):
    make("in.npy")
    assert cause in refusal("in.npy", "out.npy", "a b -> b a")


def test_bad_arguments_get_one_line():
    save_array("in.npy")
    os.mkdir("folder")
    for arguments, cause in [
        (("out.npy", "a b c -> c b a"), "3"),
        (("out.npy", "(a p) b -> a p b", "--axis", "p=3"), "3"),
        (("out.npy", "a b -> b a", "--cast", "complex64"), "cannot cast"),
        (("out.npy", "a b -> b a", "--dtype", "float32"), "--cast converts"),
        (("out.npy", "a b -> b a", "--match", "x"), "one array"),
        (("out.safetensors", "a b -> b a"), "another format"),
        (("folder", "a b -> b a"), "folder"),
        (("missing/out.npy", "a b -> b a"), "not written"),
    ]:
        assert cause in refusal("in.npy", *arguments)


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    made = {
        "h.0.c_attn.weight": torch.randn(3, 5, generator=generator),
        "h.1.c_attn.weight": torch.randn(7, 1, generator=generator).bfloat16(),
        "h.0.c_attn.bias": torch.randn(5, generator=generator).double(),
        "ünïcode [0]": torch.arange(3, dtype=torch.uint8),
        "empty": torch.ones(0, 2),
    }
    save_file(made, "model.safetensors", {"format": "pt", "note": "é\n"})
    return made


@pytest.mark.parametrize("cast", [None, "float16"])
def test_other_tensors_and_metadata_pass_through(tensors, cast):
    options = ["--match", "*.c_attn.weight", *(["--cast", cast] if cast else [])]
    assert "2 of 5" in convert("model.safetensors", "out.safetensors", "i o -> o i", *options)
    expected = {
        name: tensor.T.to(getattr(torch, cast) if cast else tensor.dtype) if name.endswith("weight") else tensor
        for name, tensor in tensors.items()
    }
    torch.testing.assert_close(load_file("out.safetensors"), expected, rtol=0, atol=0)
    with safe_open("out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "é\n"}


def test_safetensors_refusals(tensors):
    files = "model.safetensors", "out.safetensors"
    assert "--match picks" in refusal(*files, "i o -> o i")
    assert "h.0.c_attn.weight" in refusal(*files, "i o -> o i", "--match", "C_ATTN.weight")
    os.truncate(files[0], os.path.getsize(files[0]) - 1)
    assert "truncated" in refusal(*files, "... -> ...")
    header = json.dumps({"x": {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4]}}).encode()
    np.frombuffer(len(header).to_bytes(8, "little") + header + bytes(4), "u1").tofile(files[0])
    assert "damaged" in refusal(*files, "... -> ...")
