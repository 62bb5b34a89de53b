"""`restride convert` on Hugging Face folders: what is copied, what is refused, and what a failure leaves."""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import restride
from restride import rules
from restride.files import tiles

from support.checkpoints import (
    INDEX,
    assert_same_tensors,
    config_of,
    convert,
    llama,
    load_folder,
    refusal,
    save_folder,
    tree,
)
from support.processes import run_python

FIRST = "model-00001-of-00003.safetensors"


@pytest.fixture
def tensors():
    save_folder("in", made := llama())
    return made


def as_half(tensors):
    return {name: tensor.half() for name, tensor in tensors.items()}


@pytest.mark.parametrize("shards", [0, 1, 3])
def test_a_cast_updates_the_index_and_the_config_and_other_files_are_copied(shards):
    save_folder("my model", tensors := llama(), shards, text_config={"dtype": "bfloat16"}, note="é")
    for name in ("original/deep/params.json", ".gitattributes", ".git/HEAD", ".cache/x", "pytorch_model.bin"):
        Path("my model", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my model", name).write_text(name)
    Path("my model/empty").touch()
    assert "such as pytorch_model.bin" in convert("my model/", "out/", "--cast", "F32")
    assert_same_tensors(load_folder("out"), {name: tensor.float() for name, tensor in tensors.items()})
    assert config_of("out") == {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "note": "é"}
    assert set(os.listdir("out")) == set(os.listdir("my model")) - {".git", ".cache"}
    assert Path("out/original/deep/params.json").read_text() == "original/deep/params.json"
    with safe_open(next(Path("out").glob("*.safetensors")), "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_match_need_fit_only_one_shard(tensors):
    name = "model.layers.1.mlp.down_proj.weight"
    assert "1 of 17" in convert("in", "out", "o i -> i o", "--match", "*1.mlp.down*", "--cast", "F8_E4M3")
    assert_same_tensors(load_folder("out"), tensors | {name: tensors[name].T.to(torch.float8_e4m3fn)})
    assert Path("out/config.json").read_bytes() == Path("in/config.json").read_bytes()
    assert name[:6] in refusal("in", "out", "o i -> i o", "--match", "down_proj")


def test_a_folder_of_the_hubs_cache_is_links_and_its_blobs_are_never_written(tensors):
    Path("blobs").mkdir()
    for path in list(Path("in").iterdir()):
        blob = path.rename(Path("blobs", hashlib.sha256(path.read_bytes()).hexdigest()))
        path.symlink_to(".." / blob)
    blobs = {path: path.read_bytes() for path in Path("blobs").iterdir()}
    for destination in ("out", "in"):
        convert("in", destination, "--cast", "float16")
        assert_same_tensors(load_folder(destination), as_half(tensors))
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    assert {path: path.read_bytes() for path in Path("blobs").iterdir()} == blobs


@pytest.mark.parametrize("shards", [0, 2, 3])
def test_an_existing_folder_loses_its_old_weights_and_nothing_else(tensors, shards, monkeypatch):
    save_folder("out", {"old": torch.ones(2), "older": torch.ones(2)}, shards)
    Path("out/notes.txt").write_text("mine")
    os.chmod("out/config.json", 0o640)
    monkeypatch.chdir("out")
    assert "--overwrite" in refusal("../in", ".", "--cast", "float16")
    convert("../in", ".", "--cast", "float16", "--overwrite")
    assert_same_tensors(load_folder("."), as_half(tensors))
    assert set(os.listdir()) == {*os.listdir("../in"), "notes.txt"} and os.stat("config.json").st_mode & 0o777 == 0o640


def test_a_destination_inside_the_source_is_not_copied_into_itself(tensors):
    for _ in range(2):
        convert("in", "in/half", "--cast", "float16")
    assert set(os.listdir("in/half")) == set(os.listdir("in")) - {"half"}


def test_a_destination_that_holds_the_sources_files_is_refused(tensors):
    os.mkdir("out")
    os.rename("in/tokenizer.json", "out/tokenizer.json")
    os.symlink("../out/tokenizer.json", "in/tokenizer.json")
    assert "would be lost" in refusal("in", "out")


def rewrite_index(change):
    index = json.loads(Path("in", INDEX).read_text())
    index["weight_map"] = {name: change(file) for name, file in index["weight_map"].items()}
    Path("in", INDEX).write_text(json.dumps(index), "utf-8-sig")


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "a/../../x.safetensors", "{}/x.safetensors", "..\\x", "link", "up/x.safetensors"]
)
def test_a_name_that_points_outside_the_folder_is_refused(tensors, name):
    os.rename(f"in/{FIRST}", "x.safetensors")
    os.symlink("../x.safetensors", "in/link")
    os.symlink("..", "in/up")
    rewrite_index(lambda file: name.format(os.getcwd()) if file == FIRST else file)
    assert "points outside" in refusal("in", "out")


def test_an_index_with_a_bom_and_untidy_names(tensors):
    rewrite_index(lambda file: f".//{file}")
    convert("in", "out")
    assert_same_tensors(load_folder("out"), tensors)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: os.remove(f"in/{FIRST}"), "does not exist"),
        (lambda: os.truncate(f"in/{FIRST}", 5000), "truncated"),
        (lambda: Path("in", FIRST).write_text("version https://git-lfs.example/spec"), "LFS pointer"),
        (lambda: save_file({"a": torch.ones(1)}, f"in/{FIRST}"), "does not hold it"),
        (lambda: save_file(llama(), f"in/{FIRST}"), "is in both"),
        (lambda: save_file(llama(), "in/model.safetensors"), "one checkpoint"),
        (lambda: Path("in", INDEX).write_text('{"weight_map": {"a": 1}}'), "expected a weight_map"),
        (lambda: Path("in", INDEX).write_text("[" * 100_000), "damaged"),
        (lambda: Path("in/config.json").write_text("[]"), "JSON object"),
        (lambda: Path("in/config.json").write_text('{"quantization_config": 1}'), "JSON object"),
        (lambda: os.symlink("gone", "in/vocab.txt"), "broken link"),
        (lambda: os.mkfifo("in/pipe"), "regular file"),
        (lambda: os.symlink(".", "in/loop"), "around it"),
        (lambda: Path("out").touch(), "not a folder"),
        (lambda: os.makedirs("out/config.json"), "not a file"),
    ],
)
def test_a_bad_folder_gets_one_line(tensors, damage, cause):
    damage()
    assert cause in refusal("in", "out", "--cast", "float16")


def test_bad_arguments_get_one_line(tensors):
    for arguments, cause in [
        (("out.safetensors",), "not a folder"),
        (("missing/out",), "not written"),
        (("out", "--axis", "p=2"), "no pattern"),
        (("out", "--match", "*"), "nothing changes"),
        (("out", "--block", "128,128"), "--quantize"),
        (("out", "--quantize", "fp3"), "mxfp4"),
        (("out", "--quantize", "int8", "--block", "0,1"), "cannot describe"),
        (("out", "--quantize", "mxfp4", "--block", "128,128"), "always"),
        (("out", "--quantize", "int8", "--match", "*norm*"), "two or more dims"),
        (("out", "--dequantize"), "nothing is quantised"),
    ]:
        assert cause in refusal("in", *arguments)


@pytest.mark.parametrize("destinations", [["new"], ["old"], ["in"], ["old", "new"]], ids="+".join)
@pytest.mark.parametrize("function", ["posix_fallocate", "pwrite", "fsync", "rename"])
def test_a_failure_at_any_call_leaves_everything_as_it_was(tensors, monkeypatch, function, destinations):
    if not hasattr(os, function):
        pytest.skip("this system lacks the call")
    save_folder("old", {"old": torch.ones(2)}, 0)
    before, real, failures = tree(), getattr(os, function), 0

    def failing(*arguments, **keywords):
        if next(calls) == failures * (7 if function == "pwrite" else 1):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **keywords)

    monkeypatch.setattr(os, function, failing)
    while True:
        calls = iter(range(1000))
        try:
            restride.convert("in", destinations, rules.cast("float16"), overwrite=True)
            break
        except OSError as error:
            assert "No space" in str(error) and tree() == before
            failures += 1
    assert failures > 0 and not [name for name in tree() if "partial" in name]
    assert_same_tensors(load_folder(destinations[0]), as_half(tensors))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_everything_as_it_was(tensors, number):
    before = tree()
    source = (
        "import os, signal; from restride.cli import app; read = os.preadv;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); once = iter([True]);"
        f"os.preadv = lambda *given: next(once, False) and os.kill(os.getpid(), {int(number)}) or read(*given);"
        "app(['convert', 'in', 'in', '--cast', 'F32'])"
    )
    assert subprocess.run([sys.executable, "-c", source]).returncode == 128 + number
    assert tree() == before


def test_a_source_that_changes_meanwhile_is_noticed(tensors):
    with pytest.raises(ValueError, match="changed while"):
        restride.convert("in", "out", progress=lambda done, total: os.utime(f"in/{FIRST}", (0, 0)))
    assert os.listdir() == ["in"]


def test_a_tile_is_read_while_another_is_written_and_progress_adds_up(tensors, monkeypatch):
    read, write, was_read, seen = os.preadv, os.pwrite, threading.Semaphore(0), []
    first = iter([True])

    def writing(*arguments):
        if threading.current_thread() is not threading.main_thread() and next(first, False):
            assert all(was_read.acquire(timeout=60) for _ in range(10))
        return write(*arguments)

    monkeypatch.setattr(os, "preadv", lambda *arguments: was_read.release() or read(*arguments))
    monkeypatch.setattr(os, "pwrite", writing)
    monkeypatch.setattr(tiles, "LONG_RUN_BYTES", 1000)
    restride.convert("in", "out", progress=lambda *counts: seen.append(counts))
    assert next(first, None) is None and seen == sorted(seen) and seen[0][0] == 0 and seen[-1][0] == seen[-1][1]
    assert_same_tensors(load_folder("out"), tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_follows_the_tiles_and_not_the_tensor():
    header = json.dumps({"a.weight": {"dtype": "F32", "shape": [4096, 16384], "data_offsets": [0, 256 << 20]}}).encode()
    Path("in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("in.safetensors", 8 + len(header) + (256 << 20))
    save_file({"a.weight": torch.ones(512, 512)}, "small.safetensors")
    source = """
        import re, restride
        from restride import rules
        from restride.files import tiles

        tiles.TILE_BYTES = 8 << 20
        for name in ("small", "in"):
            steps = rules.cast("float16"), rules.rearrange("(o p) i -> i (p o)", p=2), rules.quantize("mxfp4")
            restride.convert(f"{name}.safetensors", "out.safetensors", *steps)
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    before, after = map(int, run_python(source).split())
    assert after - before < 100 << 10
