import errno
import io
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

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

from support.checkpoints import convert, refusal, tree
from support.guarded import assert_same_bits
from support.processes import run_python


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
    assert os.path.islink("LINK.NPY") and os.stat("my data.npy").st_mode & 0o777 == 0o640 and len(tree()) == 2


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_halfway_loses_nothing(monkeypatch, failure):
    np.save("in.npy", np.arange(600).reshape(20, 30))
    before, write, calls = tree(), os.pwrite, iter(range(5))

    def failing(*arguments):
        if next(calls, None) is None:
            raise failure
        return write(*arguments)

    monkeypatch.setattr(tiles, "TILE_BYTES", 256)
    monkeypatch.setattr(os, "pwrite", failing)
    assert CliRunner().invoke(app, ["convert", "in.npy", "in.npy", "a b -> b a"]).exit_code != 0
    assert tree() == before


def test_termination_removes_the_partial_file():
    np.save("in.npy", np.arange(6).reshape(2, 3))
    before = tree()
    source = (
        "import os, signal; from restride.cli import app;"
        "os.pwrite = lambda *_: signal.raise_signal(signal.SIGTERM); app(['convert', 'in.npy', 'in.npy', 'a b -> b a'])"
    )
    assert subprocess.run([sys.executable, "-c", source]).returncode == 128 + signal.SIGTERM
    assert tree() == before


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
        (lambda path: zipfile.ZipFile(path, "w").writestr("a.npy", "x"), "zip archive"),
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
        (("out.npy", "a b -> b a", "--cast", "F8_E8M0"), "cannot cast"),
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


def write_safetensors(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path("in.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_safetensors(path):
    contents = Path(path).read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    return json.loads(contents[8:end]), contents[end:]


def entry(start=0, end=2, dtype="U8", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def write_npy(header, data=b""):
    Path("in.npy").write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + data)


def npy_bytes(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


@pytest.mark.parametrize("first", [np.ones((2, 3)), np.ones((0, 3)), np.array(1)], ids=["matrix", "empty", "scalar"])
@pytest.mark.parametrize("rest", [npy_bytes(np.arange(3)), b"\0"], ids=["array", "byte"])
def test_bytes_after_an_array_are_refused(first, rest):
    Path("in.npy").write_bytes(npy_bytes(first) + rest)
    assert f"{len(rest)} trailing bytes" in refusal("in.npy", "in.npy", "... -> ...")


@pytest.mark.parametrize(
    ("header", "nbytes", "cause"),
    [
        ({"a": entry()}, 3, "1 trailing bytes"),
        ({}, 1, "1 trailing bytes"),
        ({"a": entry(1, 3)}, 3, "1 bytes before tensor 'a'"),
        ({"a": entry(), "b": entry(4, 6)}, 6, "2 bytes before tensor 'b'"),
        ({"a": entry(), "b": entry(1, 3)}, 3, "overlaps"),
        (json.dumps({"a": entry(), "b": entry(dtype="I8")}).replace('"b"', r'"\u0061"'), 2, "'a' is a duplicate"),
        ('{"__metadata__": {"k": "1", "k": "2"}}', 0, "'k' is a duplicate"),
        ('{"__metadata__": {"k": "1"}, "__metadata__": {}}', 0, "duplicate"),
        ('{"__metadata__": {"k": 1}}', 0, "map of strings"),
        ('{"__metadata__": []}', 0, "map of strings"),
        (r'{"__metadata__": {"k": "\ud800"}}', 0, "surrogate"),
        ("{} {}", 0, "Extra data"),
        (" []", 0, "JSON object"),
        pytest.param('{"a":' + "[" * 100_000, 0, "damaged", id="deep"),
        ({"a": entry(dtype="U7")}, 2, "unknown dtype"),
        ({"a": entry(shape=[3])}, 2, "do not fit"),
        *(({"a": entry(shape=shape)}, 2, "lacks a valid") for shape in ([-1, -2], [2.0], [True, 2], 2, "2")),
        ({"a": None}, 0, "lacks a valid"),
    ],
)
def test_a_bad_safetensors_header_is_refused(header, nbytes, cause):
    write_safetensors(header, bytes(nbytes))
    assert cause in refusal("in.safetensors", "in.safetensors", "... -> ...")


@pytest.mark.parametrize("space", [" ", "\n", "\t", "\r\n" * 100], ids=["space", "newline", "tab", "long"])
def test_json_may_have_whitespace(space):
    header = {"__metadata__": None, "a": entry(0, 4, shape=[2, 2]) | {"note": [1.5]}}
    write_safetensors(space + json.dumps(header, indent=1) + space, b"abcd")
    convert("in.safetensors", "out.safetensors", "a b -> b a")
    assert read_safetensors("out.safetensors") == (header, b"acbd")


def test_packed_floats_only_pass_through():
    write_safetensors({"a": entry(0, 3, "F6_E2M3", [4]), "b": entry(3, 4, "F4"), "c": entry(4, 6)}, b"aaab\1\2")
    assert "whole bytes" in refusal("in.safetensors", "out.safetensors", "... -> ...")
    convert("in.safetensors", "out.safetensors", "... -> ...", "--match", "c", "--cast", "U16")
    assert read_safetensors("out.safetensors")[1] == b"\1\0\2\0aaab"


@pytest.mark.parametrize("options", [("--cast", "bfloat16"), ("--cast", "BF16", "--dtype", "F32")])
def test_a_cast_to_a_float_spares_integers_unless_they_are_matched(options):
    tensors = {"ids": torch.arange(512).view(2, -1), "mask": torch.eye(2, 3).bool(), "weight": torch.eye(3, 2)}
    save_file(tensors, "in.safetensors")
    arguments = "in.safetensors", "out.safetensors", "a b -> b a"
    assert "left integer and bool tensors alone: 2, such as 'ids'" in convert(*arguments, *options)
    expected = {name: tensor.T.bfloat16() if name == "weight" else tensor.T for name, tensor in tensors.items()}
    torch.testing.assert_close(load_file("out.safetensors"), expected, rtol=0, atol=0)
    for explicit, dtype in [(("--cast", "BF16", "--match", "*"), torch.bfloat16), (("--cast", "I32"), torch.int32)]:
        assert "alone" not in convert(*arguments, *explicit)
        assert {tensor.dtype for tensor in load_file("out.safetensors").values()} == {dtype}


CASTABLE = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
CASTABLE += ["float8_e4m3fn", "float8_e5m2"]
UNCASTABLE = ["complex64", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("dtype", CASTABLE + UNCASTABLE)
def test_the_names_that_safetensors_writes_mean_the_same_here(dtype):
    save_file({"a": torch.ones(2).to(getattr(torch, dtype))}, "typed.safetensors")
    save_file({"a": torch.ones(2)}, "float.safetensors")
    expected = read_safetensors("typed.safetensors")
    name = expected[0]["a"]["dtype"]
    np.save("in.npy", np.ones(2).astype(dtype))
    for spelling in (name, name.lower(), f" {name.title()} "):
        convert("typed.safetensors", "out.safetensors", "a -> a", "--dtype", spelling, "--cast", spelling)
        assert read_safetensors("out.safetensors") == expected
        if dtype in CASTABLE:
            convert("float.safetensors", "out.safetensors", "a -> a", "--cast", spelling)
            assert read_safetensors("out.safetensors") == expected
        if spelling not in ("i8", "u8"):
            assert f" {dtype} " in convert("in.npy", "out.npy", "a -> a", "--dtype", spelling, "--cast", spelling)
            assert np.load("out.npy").tobytes() == expected[1]


@pytest.mark.parametrize(
    ("path", "quiet", "warned"),
    [
        ("in.npy", {"i8": "int64", "u8": "uint64", "f8": "float64", "f4": "float32"}, {"I8": "int8", "U8": "uint8"}),
        ("in.safetensors", {"I8": "int8", "U8": "uint8"}, {"i8": "int8", "f8": "float64", "f4": "float32"}),
    ],
)
def test_a_name_that_could_count_bits_or_bytes(path, quiet, warned):
    save_array("in.npy")
    save_file({"a": torch.ones(2)}, "in.safetensors")
    for name, dtype in (quiet | warned).items():
        result = CliRunner().invoke(app, ["convert", path, "out", "... -> ...", "--cast", name])
        assert result.stdout.startswith(f"out: {dtype} ") and (f"read as {dtype}" in result.stderr) == (name in warned)
    for name in ("F4", "F8", "f6_e2m3"):
        assert "bits" in refusal(path, "out", "... -> ...", "--cast", name)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    ("dtype", "version"),
    [
        *(("<f4", version) for version in [(1, 0), (2, 0), (3, 0)]),
        *(([(f"field{index}", "u1") for index in range(count)], None) for count in (600, 5000)),
        ([("é", "u1"), ("<f1", "u1")], None),
        ([("温度\\", "u1"), ("🙂", ">i2", (2,))], None),
        ([(("title", "a"), "u1"), ("b", [("c", "<M8[s]")])], None),
        (np.dtype([("a", "u1"), ("b", "<i4"), ("c", "u1")], align=True), None),
    ],
)
def test_a_header_of_any_version_becomes_the_one_that_numpy_writes(dtype, version):
    dtype = np.dtype(dtype)
    elements = np.frombuffer(random.Random(0).randbytes(6 * dtype.itemsize), f"V{dtype.itemsize}").reshape(2, 3)
    Path("in.npy").write_bytes(npy_bytes(elements.view(dtype), version))
    convert("in.npy", "out.npy", "a b -> b a")
    result, transposed = Path("out.npy").read_bytes(), elements.T.copy()
    assert result == npy_bytes(transposed.view(dtype))[: -elements.nbytes] + transposed.tobytes()


def test_a_header_from_python_2():
    write_npy("{'descr': '|u1', 'fortran_order': False, 'shape': (2L, 2L), }\n", b"abcd")
    convert("in.npy", "out.npy", "a b -> b a")
    assert np.load("out.npy").tobytes() == b"acbd"


@pytest.mark.parametrize(
    ("descr", "shape"),
    [("'u1'", "(-1, -2)"), ("'u1'", f"(0, {1 << 70})"), ("'u1'", "(2,"), ("'x'", "(2,)"), ("()", "()"), ("{[]}", "()")],
)
def test_a_bad_npy_header_is_refused(descr, shape):
    write_npy(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", b"ab")
    assert "damaged header" in refusal("in.npy", "in.npy", "... -> ...")


def test_float8_e5m2_which_numpy_saves_but_cannot_load():
    array = np.arange(6).reshape(2, 3).astype(ml_dtypes.float8_e5m2)
    np.save("in.npy", array)
    for options in [(), ("--dtype", "float8_e5m2")]:
        convert("in.npy", "out.npy", "a b -> b a", *options)
        assert np.load("out.npy").tobytes() == array.T.tobytes()
        convert("in.npy", "out.npy", "a b -> b a", "--cast", "float32", *options)
        assert np.load("out.npy").tolist() == array.T.tolist()
    assert "holds float8_e5m2" in refusal("in.npy", "out.npy", "a b -> b a", "--dtype", "F8_E4M3")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the size of the address space from /proc")
@pytest.mark.parametrize("path", ["in.npy", "in.safetensors"])
def test_a_file_larger_than_the_free_address_space(path):
    nbytes = 96 << 20
    write_npy(f"{{'descr': '|u1', 'fortran_order': False, 'shape': (2, {nbytes // 2})}}")
    write_safetensors({"a": entry(0, nbytes, shape=[2, nbytes // 2])})
    os.truncate(path, os.path.getsize(path) + nbytes)
    source = """
        import resource, sys
        from restride.cli import app
        from restride.files import tiles
        from typer.testing import CliRunner

        def convert(tile_bytes):
            tiles.LONG_RUN_BYTES, tiles.TILE_BYTES = 128 << 20, tile_bytes
            return CliRunner().invoke(app, ["convert", sys.argv[1], "out", "a b -> b a"]).output

        # LLVM ends the process if it runs out of memory, so it compiles before the limit is set.
        convert(4 << 20)
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (64 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print(convert(128 << 20), convert(4 << 20), sep="")
    """
    lines = run_python(source, path, RESTRIDE_NUM_THREADS=1).splitlines()
    assert lines[:2] == ["error: out was not written: out of memory", f"out: uint8 ({nbytes // 2}, 2)"]
    os.remove("out")


@pytest.mark.parametrize(
    "output", ["new/", "new//", "new/.", "new/..", "folder/", "folder/.", "in.npy/", "in.npy/.", ".", "", "to_folder"]
)
def test_an_output_that_names_a_folder_is_refused(output):
    save_array("in.npy")
    os.mkdir("folder")
    os.symlink("new/", "to_folder")
    assert "folder" in refusal("in.npy", output, "a b -> b a")


def test_paths_mean_what_they_mean_to_the_system():
    save_array("in.npy")
    os.symlink("loop", "loop")
    assert "not written" in refusal("in.npy", "new/../in.npy", "a b -> b a")
    assert "does not exist" in refusal("in.npy/", "out.npy", "a b -> b a")
    assert "not written" in refusal("in.npy", "loop", "a b -> b a") and os.path.islink("loop")
