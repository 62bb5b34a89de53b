"""HDF5, zarr and raw data, read back by h5py, zarr and xarray."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import einops
import h5py
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import xarray
import zarr
from typer.testing import CliRunner

import restride
from restride import rules
from restride.cli import app
from restride.files import chunked, passes, tiles
from restride.files.volumes import zarr_chunks

from support.checkpoints import convert, refusal, tree
from support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore")
REVERSE = "z y x -> x y z"
VOLUME = np.arange(5 * 6 * 7, dtype="<f4").reshape(5, 6, 7)


def save_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=array, **options)


def save_zarr(path, array, **options):
    zarr.create_array(path, shape=array.shape, dtype=array.dtype, **options)[...] = array


def values(path):
    if path.endswith(".h5"):
        with h5py.File(path) as file:
            return file["data"][...]
    if path.endswith(".zarr"):
        return np.asarray((node["data"] if isinstance(node := zarr.open(path, mode="r"), zarr.Group) else node)[...])
    return np.load(path)


def shrink_tiles(monkeypatch, nbytes):
    monkeypatch.setattr(tiles, "TILE_BYTES", nbytes)
    monkeypatch.setattr(tiles, "LONG_RUN_BYTES", nbytes // 32)
    monkeypatch.setattr(passes, "SHORT_RUN_BYTES", 16)
    monkeypatch.setattr(passes, "WANTED_RUN_BYTES", 64)


def doubled(chunks):
    return tuple(2 * size for size in chunks)


SOURCES = {
    "plain.npy": lambda path, array, chunks: np.save(path, array),
    "plain.h5": lambda path, array, chunks: save_hdf5(path, array),
    "chunked.h5": lambda path, array, chunks: save_hdf5(path, array, chunks=chunks, fillvalue=3),
    "gzip.h5": lambda path, array, chunks: save_hdf5(path, array, chunks=chunks, compression="gzip", shuffle=True),
    "lzf.h5": lambda path, array, chunks: save_hdf5(path, array, chunks=chunks, compression="lzf", fletcher32=True),
    "plain.zarr": lambda path, array, chunks: save_zarr(path, array, chunks=chunks, compressors=None, fill_value=3),
    "sharded.zarr": lambda path, array, chunks: save_zarr(path, array, chunks=chunks, shards=doubled(chunks)),
    "blosc.zarr": lambda path, array, chunks: save_zarr(
        path, array, chunks=chunks, compressors=[zarr.codecs.BloscCodec(), zarr.codecs.Crc32cCodec()]
    ),
    "big_endian.zarr": lambda path, array, chunks: save_zarr(
        path, array, chunks=chunks, serializer=zarr.codecs.BytesCodec(endian="big"), compressors=zarr.codecs.GzipCodec()
    ),
    "indexed_first.zarr": lambda path, array, chunks: save_zarr(
        path, array, chunks=chunks, shards={"shape": doubled(chunks), "index_location": "start"}
    ),
    "2.zarr": lambda path, array, chunks: save_zarr(
        path, array, chunks=chunks, zarr_format=2, compressors=numcodecs.Zlib(), filters=[numcodecs.Delta(array.dtype)]
    ),
    "fortran.zarr": lambda path, array, chunks: save_zarr(path, array, chunks=chunks, zarr_format=2, order="F"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_direction_pattern_and_chunks(monkeypatch, source):
    draw = random.Random(source)
    shape = draw.choice([4, 6]), draw.randint(3, 7), draw.randint(1, 9)
    array = (np.arange(np.prod(shape)).reshape(shape) % 101 + 1).astype(draw.choice(["u1", ">i2", "<f4", "<u8"]))
    array[:2], array[-2:, :4] = 3, 0
    SOURCES[source](source, array, tuple(draw.randint(min(2, extent), extent) for extent in shape))
    for number, suffix in enumerate([".npy", ".h5", ".zarr", ".zarr"] * 2):
        shrink_tiles(monkeypatch, draw.choice([512, 2048, 1 << 20]))
        pattern = draw.choice([REVERSE, "z ... -> ... z", "z y x -> z x y", "z y x -> (x z) y", "(z p) y x -> p x z y"])
        lengths, cast = {"p": 2} if "p" in pattern else {}, draw.choice([None, None, "float32"])
        expected = einops.rearrange(array, pattern, **lengths).astype(cast or array.dtype)
        options = {"zarr_format": draw.choice([None, 2, 3])} if suffix == ".zarr" else {}
        if suffix != ".npy" and draw.random() < 0.6:
            options["chunks"] = [draw.choice([-1, 2, 3, 100]) for _ in expected.shape]
        steps = [rules.rearrange(pattern, **lengths), *([rules.cast(cast)] if cast else [])]
        restride.convert(source, path := f"out{number}{suffix}", *steps, **options)
        result = values(path)
        assert result.dtype.name == expected.dtype.name and np.array_equal(result, expected), (pattern, options)
    assert len(os.listdir()) == 9


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.zeros((0, 3)),
        np.array([[True, False]]),
        np.array([[1 + 2j, -0.0]]),
        np.array([[b"ab", b""]]),
        np.array([[(1, 2.5), (0, 0)]], [("x", "u1"), ("y", "<f8")]),
        np.array([[-0.0, -0.0]], "f2"),
    ],
    ids=["scalar", "empty", "bool", "complex", "bytes", "structured", "negative_zero"],
)
def test_unusual_arrays_go_there_and_back(array, suffix):
    np.save("in.npy", array)
    convert("in.npy", f"one{suffix}", "a b -> b a" if array.ndim else "... -> ...", "--compression", " GZip:1")
    convert(f"one{suffix}", f"two{suffix}", "a b -> b a" if array.ndim else "... -> ...")
    convert(f"two{suffix}", "out.npy")
    for found in (values(f"one{suffix}").T, values(f"two{suffix}"), np.load("out.npy")):
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("side", [24, 40])
@pytest.mark.parametrize(
    ("before", "after", "pattern"),
    [
        ((1, -1, -1), (1, -1, -1), REVERSE),
        ((7, 9, 5), (8, 8, 8), REVERSE),
        ((1, -1, -1), None, REVERSE),
        ((8, 8, 8), (64, 8), "z y x -> (x z) y"),
    ],
    ids=["planes_to_planes", "misaligned", "planes_to_npy", "reshaped"],
)
def test_chunks_are_written_once_and_decoded_a_few_times(monkeypatch, side, before, after, pattern):
    array = np.random.default_rng(0).integers(1, 256, (side,) * 3, "u1")
    save_zarr("in.zarr", array, chunks=[side if size < 0 else size for size in before])
    decoded, written, tile_bytes = [], [], []
    read, encode = zarr_chunks.StoredChunks.read_chunk, chunked.encode

    def encoding(tile, *rest):
        made = encode(tile, *rest)
        written.extend(index for index, _ in made), tile_bytes.append(tile.nbytes)
        return made

    monkeypatch.setattr(zarr_chunks.StoredChunks, "read_chunk", lambda *given: decoded.append(given[1]) or read(*given))
    monkeypatch.setattr(chunked, "encode", encoding)
    shrink_tiles(monkeypatch, 16 << 10)
    restride.convert("in.zarr", path := "out.zarr" if after else "out.npy", rules.rearrange(pattern), chunks=after)
    assert np.array_equal(values(path), einops.rearrange(array, pattern)) and len(os.listdir()) == 2
    assert len(decoded) <= passes.MAX_DECODES * len(set(decoded)) and max(Counter(decoded).values()) <= 8
    if after:
        assert len(written) == len(set(written)) == zarr.open(path).nchunks and max(tile_bytes) <= 16 << 10


def test_storage_is_permuted_with_the_array():
    options = {"compressors": zarr.codecs.ZstdCodec(level=7), "fill_value": 9, "attributes": {"a": {"b": [1, None]}}}
    save_zarr("in.zarr", VOLUME, chunks=(1, 2, 3), shards=(2, 6, 3), dimension_names=("z", None, "x"), **options)
    convert("in.zarr", "out.zarr", REVERSE)
    before, after = zarr.open("in.zarr"), zarr.open("out.zarr")
    assert (after.chunks, after.shards, after.metadata.dimension_names) == ((3, 2, 1), (3, 6, 2), ("x", None, "z"))
    assert (after.compressors, after.fill_value, dict(after.attrs)) == (before.compressors, 9, dict(before.attrs))
    printed = convert("out.zarr", "out.h5", REVERSE)
    assert "in place of zstd" in printed and "JSON text" in printed
    with h5py.File("out.h5") as file:
        data = file["data"]
        assert (data.chunks, data.compression, data.fillvalue) == ((1, 2, 3), "gzip", 9) and list(file) == ["data"]
        assert [dim.label for dim in data.dims] == ["z", "", "x"] and json.loads(data.attrs["a"]) == {"b": [1, None]}
    assert "the attributes 'a'" in convert("out.h5", "out.npy")


def test_dims_of_one_element_keep_their_names():
    save_zarr("in.zarr", np.ones((1, 1, 2)), dimension_names=("t", "c", "x"))
    convert("in.zarr", "out.zarr", "a b c -> b c a")
    assert zarr.open("out.zarr").metadata.dimension_names == ("c", "x", "t")


def test_chunks_that_hold_only_the_fill_value_are_not_stored():
    zarr.create_array("in.zarr", shape=(40, 40), chunks=(10, 10), dtype="f4", fill_value=np.nan)[12, 3] = 0
    convert("in.zarr", "out.h5", "a b -> b a")
    convert("out.h5", "out.zarr")
    assert zarr.open("out.zarr")["data"].nchunks_initialized == 1
    assert np.array_equal(values("out.zarr"), values("in.zarr").T, equal_nan=True)


def weather():
    heat = np.where(VOLUME % 11 == 0, np.nan, VOLUME.astype("f8"))
    dims = "time", "y", "x"
    variables = {"heat": (dims, heat, {"units": "K", "range": [0.5, 2.5]}), "packed": (dims, heat), "crs": ((), 7)}
    variables["count"] = ("time", "y"), np.arange(30, dtype="i2").reshape(5, 6)
    coordinates = {"time": np.arange(5).astype("M8[D]").astype("M8[ns]"), "y": list("abcdéf")}
    data = xarray.Dataset(variables, coordinates, {"title": "été", "empty": ""})
    data["packed"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}
    data["heat"].encoding = {"_FillValue": 1e20}
    return data


def opened(path):
    return xarray.load_dataset(path, engine="zarr" if path.endswith(".zarr") else "h5netcdf")


@pytest.mark.parametrize("result", ["2.zarr", "3.zarr", "out.nc"])
@pytest.mark.parametrize("source", [2, 3, "netcdf"])
def test_xarray_opens_what_it_opened_before(source, result):
    path = "in.nc" if source == "netcdf" else "in.zarr"
    weather().to_netcdf(path, engine="h5netcdf") if source == "netcdf" else weather().to_zarr(path, zarr_format=source)
    steps = [
        rules.rearrange("t y x -> x t y", match=["heat", "packed"]),
        rules.cast("float32", match="heat"),
        rules.rearrange("t (y p) -> t y p", match="count", p=2),
    ]
    restride.convert(path, result, *steps, zarr_format=int(result[0]) if result.endswith("zarr") else None)
    expected = opened(path).transpose("x", "time", "y")
    expected["count"] = ("time", "y_", "p"), expected["count"].values.reshape(5, 3, 2)
    xarray.testing.assert_identical(opened(result), expected)
    assert opened(result)["heat"].dtype == np.float32 and opened(result)["count"].dtype == np.int16


def test_match_picks_arrays_and_a_cast_spares_coordinates():
    weather().to_zarr("in.zarr")
    assert "--match picks" in refusal("in.zarr", "out.zarr", REVERSE)
    assert "--match to pick" in refusal("in.zarr", "out.npy")
    assert "left coordinates" in convert("in.zarr", "cast.zarr", "--cast", "float32")
    assert zarr.open("cast.zarr")["time"].dtype == np.int64 and zarr.open("cast.zarr")["count"].dtype == np.float32
    convert("in.zarr", "out.zarr", "--match", "he*", "--chunks", "2 x 2 x -1")
    assert (zarr.open("out.zarr")["heat"].chunks, zarr.open("out.zarr")["packed"].chunks) == ((2, 2, 7), (5, 6, 7))
    convert("in.zarr", "out.npy", "a b -> b a", "--match", "count")
    assert np.array_equal(np.load("out.npy"), weather()["count"].T)


@pytest.mark.parametrize("source", ["gzip.h5", "sharded.zarr"])
def test_load_and_inspect(source):
    SOURCES[source](source, VOLUME, (2, 3, 4))
    assert np.array_equal(restride.load(source, rules.rearrange(REVERSE))["data"], VOLUME.T)
    printed = CliRunner().invoke(app, ["inspect", source]).stdout
    assert "(5, 6, 7)" in printed and "chunks (2, 3, 4)" in printed


def test_a_plain_chunk_larger_than_a_tile_is_read_in_parts(monkeypatch):
    save_zarr("in.zarr", VOLUME, chunks=VOLUME.shape, compressors=None)
    shrink_tiles(monkeypatch, 256)
    sizes, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(len(given[1][0])) or read(*given))
    assert "bound on memory" in convert("in.zarr", "out.zarr", REVERSE)
    assert np.array_equal(values("out.zarr"), VOLUME.T) and max(sizes) <= 256


def test_a_mark_of_missing_values_never_comes_to_match_others():
    save_zarr("in.zarr", VOLUME, fill_value=np.nan, attributes={"missing_value": 0.5})
    assert "cannot tell" in refusal("in.zarr", "out.zarr", "--cast", "int16")
    zarr.open("in.zarr").attrs["missing_value"] = 1e20
    printed = convert("in.zarr", "out.zarr", "--cast", "int16")
    assert "loses its missing_value" in printed and "loses its fill value" in printed
    assert np.array_equal(values("out.zarr"), VOLUME)


def test_hdf5_keeps_what_only_it_has():
    with h5py.File("in.h5", "w", userblock_size=512, track_order=True) as file:
        data = file.create_dataset("z/été", data=VOLUME, chunks=(2, 3, 7), maxshape=(None, 6, 7), compression=7)
        file["x"], file["plain"], file["type"] = np.arange(7), VOLUME, np.dtype("<i2,<f4")
        file["x"].make_scale("along x"), data.dims[2].attach_scale(file["x"])
        data.dims[0].label = "depth"
        file["soft"], file["hard"], file["z/up"] = h5py.SoftLink("/z/été"), data, file["z"]
        file["outer"], file["nothing"] = h5py.ExternalLink("other.h5", "/a"), h5py.Empty("f4")
        file["words"] = np.array([["a", "é"]], h5py.string_dtype())
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[1] = [1, 2, 3]
        file.create_dataset("colours", data=[1, 0], dtype=h5py.enum_dtype({"red": 0, "blue": 1}, "u1"))
        file.attrs.update(small=np.float16(2), fixed=np.bytes_(b"abc"), none=h5py.Empty("i2"), large=np.arange(20000))
    with open("in.h5", "r+b") as file:
        file.write(b"MATLAB")
    assert "other.h5" in convert("in.h5", "out.h5", REVERSE, "--match", "z/*", "--match", "plain")
    with h5py.File("in.h5") as before, h5py.File("out.h5") as file:
        data = file["z/été"]
        assert np.array_equal(data, VOLUME.T) and np.array_equal(file["plain"], VOLUME.T) and set(file) == set(before)
        assert (data.chunks, data.maxshape, data.compression_opts) == ((7, 3, 2), (7, 6, None), 7)
        assert data.dims[0]["along x"] == file["x"] and data.dims[2].label == "depth" and not data.dims[2]
        assert file["soft"] == file["hard"] == file["z/up/été"] == data and file["type"].dtype == "<i2,<f4"
        assert file.get("outer", getlink=True).filename == "other.h5" and file["nothing"].shape is None
        assert file["words"].asstr()[...].tolist() == [["a", "é"]] and file["ragged"][1].tolist() == [1, 2, 3]
        assert h5py.check_enum_dtype(file["colours"].dtype) == {"red": 0, "blue": 1}
        assert repr(dict(file.attrs)) == repr(dict(before.attrs))
    assert Path("out.h5").read_bytes().startswith(b"MATLAB")
    assert "zarr cannot hold" in refusal("in.h5", "out.zarr")


def test_hdf5_reads_on_some_threads_while_it_writes_on_another(monkeypatch):
    array = np.arange(40**3).reshape(40, 40, 40)
    save_hdf5("in.h5", array, chunks=(8, 8, 8), compression="lzf")
    shrink_tiles(monkeypatch, 64 << 10)
    convert("in.h5", "out.h5", REVERSE, "--compression", "gzip")
    assert np.array_equal(values("out.h5"), array.T)


def test_strings_that_fill_their_type_are_not_cut_short():
    (type := h5py.h5t.C_S1.copy()).set_size(2)
    with h5py.File("in.h5", "w") as file:
        data = file.create_dataset("data", (2,), h5py.Datatype(type), fletcher32=True)
        data.id.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([b"ab", b"c"]), type)
        h5py.h5a.create(data.id, b"units", type, h5py.h5s.create(h5py.h5s.SCALAR)).write(np.array(b"km"), type)
    convert("in.h5", "out.h5")
    with h5py.File("out.h5") as file:
        assert file["data"][...].tolist() == [b"ab", b"c"] and file["data"].attrs["units"] == b"km"


def add_virtual(file):
    layout = h5py.VirtualLayout((1,), "f4")
    layout[:] = h5py.VirtualSource("missing.h5", "a", (1,))
    file.create_virtual_dataset("a", layout)


@pytest.mark.parametrize("result", ["out.h5", "out.zarr"])
@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (lambda file: file.attrs.create("a", file["data"].ref), "references"),
        (lambda file: file["data"].attrs.create("a", file["data"].regionref[:1]), "references"),
        (lambda file: file.create_dataset("a", (1,), h5py.ref_dtype), "references"),
        (add_virtual, "other files"),
        (lambda file: file.create_dataset("a", (1,), "u1", external="raw"), "other files"),
        (lambda file: file.create_dataset("a", (1,), compression=32999, allow_unknown_filter=True), "32999"),
    ],
    ids=["reference", "region", "references", "virtual", "external", "filter"],
)
def test_what_cannot_carry_over_is_refused(add, cause, result):
    with h5py.File("in.h5", "w") as file:
        file["data"] = VOLUME
        add(file)
    assert cause in refusal("in.h5", result) and cause in refusal("in.h5", result, "--dry-run")
    convert("in.h5", "out.npy", "--match", "data")


@pytest.mark.parametrize("name", ["..", "a/../b", "zarr.json", "a\\b"])
def test_a_name_never_becomes_another_path(name):
    with h5py.File("in.h5", "w") as file:
        file[name] = VOLUME
    assert "cannot be a path" in refusal("in.h5", "out.zarr")


def test_a_store_keeps_its_groups_and_other_files_in_place():
    root = zarr.create_group("in.zarr", attributes={"multiscales": []})
    root.create_group("OME"), root.create_array("a/b", data=VOLUME)
    Path("in.zarr/OME/METADATA.xml").write_text("<a/>")
    assert "METADATA.xml" in convert("in.zarr", "out.h5")
    assert "'multiscales' is unchanged" in convert("in.zarr/", "in.zarr/", REVERSE)
    assert np.array_equal(zarr.open("in.zarr")["a/b"], VOLUME.T) and sorted(os.listdir()) == ["in.zarr", "out.h5"]
    assert Path("in.zarr/OME/METADATA.xml").read_text() == "<a/>"


def test_a_destination_loses_nothing_unasked():
    weather().to_zarr("old.zarr")
    save_zarr("in.zarr", VOLUME)
    Path("notes.zarr").mkdir(), Path("notes.zarr/a.txt").touch(), Path("file.zarr").touch()
    for arguments, cause in [
        (("in.zarr", "old.zarr"), "--overwrite"),
        (("in.zarr", "notes.zarr", "--overwrite"), "other files"),
        (("in.zarr", "file.zarr"), "is a file"),
        (("in.zarr", "in.zarr/c"), "inside"),
        (("old.zarr/heat", "old.zarr", "--overwrite"), "inside"),
        (("in.zarr", "old.zarr/heat", "--overwrite"), "consolidated"),
        (("in.zarr", "missing/out.zarr"), "not written"),
    ]:
        assert cause in refusal(*arguments)
    convert("in.zarr", "old.zarr", "--overwrite")
    assert sorted(os.listdir("old.zarr")) == ["c", "zarr.json"]


def test_bad_options_get_one_line():
    np.save("in.npy", VOLUME), np.save("times.npy", np.zeros(2, "M8[s]"))
    for arguments, cause in [
        (("in.npy", "out.npy", "--chunks", "1,1,1"), "does not apply"),
        (("in.npy", "out.h5", "--zarr-format", "2"), "does not apply"),
        (("in.npy", "out.zarr", "--zarr-format", "4"), "2 or 3"),
        (("in.npy", "out.zarr", "--chunks", "1,1"), "each dim"),
        (("in.npy", "out.zarr", "--chunks", "1,0,1"), "below 1"),
        (("in.npy", "out.zarr", "--compression", "zip"), "unknown"),
        (("in.npy", "out.zarr", "--compression", "gzip:10"), "0 to 9"),
        (("in.npy", "out.zarr", "--compression", "lzf"), "for HDF5"),
        (("in.npy", "out.h5", "--compression", "zstd"), "for zarr"),
        (("in.npy", "out.h5", "--quantize", "int8"), "for checkpoints"),
        (("in.npy", "out.h5", "--cast", "bfloat16"), "bfloat16"),
        (("in.npy", "out.zarr", "--cast", "float8_e5m2"), "float8_e5m2"),
        (("times.npy", "out.h5"), "datetime64"),
    ]:
        assert cause in refusal(*arguments)


def test_raw_input():
    Path("in.raw").write_bytes(b"header!" + VOLUME.astype(">u2").tobytes())
    convert("in.raw", "out.h5", REVERSE, "--shape", "-1,6,7", "--dtype", ">u2", "--offset", "7")
    restride.convert("in.raw", "out.npy", rules.cast("float32"), shape=(5, 6, 7), dtype=">u2", offset=7)
    assert np.array_equal(values("out.h5"), VOLUME.T) and np.array_equal(values("out.npy"), VOLUME)
    for options, cause in [
        ((), "--shape"),
        (("--shape", "5,6,7"), "--dtype"),
        (("--offset", "7"), "--shape"),
        (("--shape", "5,6,7", "--dtype", "uint16"), "427 bytes"),
        (("--shape", "-1,-1", "--dtype", "uint8"), "not a shape"),
        (("--shape", "1", "--dtype", "uint8", "--offset", "-1"), "outside"),
    ]:
        assert cause in refusal("in.raw", "new.npy", *options)
    Path("in.raw").write_bytes(VOLUME.astype(ml_dtypes.bfloat16).tobytes())
    convert("in.raw", "out.npy", "--shape", "5x6x7", "--dtype", "bfloat16", "--cast", "float32")
    assert np.array_equal(values("out.npy"), VOLUME)


@pytest.mark.parametrize("source", ["plain.zarr", "sharded.zarr", "blosc.zarr", "2.zarr", "fortran.zarr", "gzip.h5"])
def test_a_truncated_source_gets_one_line(source):
    SOURCES[source](source, VOLUME, (5, 6, 7))
    path = max((each for each in Path(source).rglob("0*") if each.is_file()), default=Path(source))
    for length in (path.stat().st_size - 3, 12):
        os.truncate(path, length)
        assert source in refusal(source, "out.zarr", REVERSE)


def test_damaged_or_dangerous_metadata_gets_one_line():
    save_zarr("in.zarr", VOLUME, zarr_format=2)
    good = json.loads(Path("in.zarr/.zarray").read_text())
    for change, cause in [
        ({"filters": [{"id": "pickle"}]}, "pickle"),
        ({"compressor": {"id": "pickle"}}, "pickle"),
        ({"compressor": {"id": "unheard"}}, "unheard"),
        ({"shape": [1 << 40] * 3}, "1 PB"),
        ({"shape": [1 << 10] * 3, "chunks": [1] * 3}, "at most"),
        ({"chunks": [0] * 3}, "in.zarr"),
        ({"dtype": 7}, "damaged"),
    ]:
        Path("in.zarr/.zarray").write_text(json.dumps(good | change))
        assert cause in refusal("in.zarr", "out.h5")


def test_a_source_that_vanishes_is_not_read_as_its_fill_value():
    save_zarr("in.zarr", VOLUME)
    with pytest.raises(OSError, match="not written"):
        restride.convert("in.zarr", "out.npy", progress=lambda *_: shutil.rmtree("in.zarr", ignore_errors=True))
    assert os.listdir() == []


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("share", [0.2, 0.8], ids=["first_pass", "second_pass"])
@pytest.mark.parametrize("path", ["gzip.h5", "plain.zarr"])
def test_a_failure_halfway_loses_nothing(monkeypatch, path, share, failure):
    SOURCES[path](path, np.ones((16, 16, 16), "u1"), (1, 16, 16))
    shrink_tiles(monkeypatch, 1024)
    before = tree()

    def progress(done, total):
        if done > share * 2 * 16**3:
            raise failure

    with pytest.raises(type(failure)):
        restride.convert(path, path, rules.rearrange(REVERSE), chunks=(1, 16, 16), progress=progress)
    assert tree() == before


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
def test_a_full_disk_and_termination_leave_nothing():
    np.save("in.npy", np.random.default_rng(0).random((200, 200)))
    before = tree()
    source = """
import os, resource, signal, restride
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for path, compression in [("out.h5", "none"), ("out.h5", "gzip"), ("out.h5", "lzf"), ("out.zarr", "none")]:
    try:
        restride.convert("in.npy", path, compression=compression)
    except OSError as error:
        print(str(error).split()[:4], flush=True)
terminate = lambda done, total: done and signal.raise_signal(signal.SIGTERM)
restride.convert("in.npy", "out.zarr", chunks=(9, 9), progress=terminate)
"""
    # Under that limit, Python would leave truncated bytecode in the libraries that it imports.
    result = subprocess.run([sys.executable, "-B", "-c", source], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("'not', 'written:'"), result.stderr) == (128 + signal.SIGTERM, 4, "")
    assert tree() == before


def test_a_missing_library_names_its_extra():
    np.save("in.npy", VOLUME)
    source = """
        import sys
        sys.modules.update(h5py=None, zarr=None, distributed=None)
        from restride.cli import app
        from typer.testing import CliRunner
        for arguments in (["out.h5"], ["out.zarr"], ["out.npy", "--scheduler", "tcp://127.0.0.1:1"]):
            print(CliRunner().invoke(app, ["convert", "in.npy", *arguments]).output, end="")
    """
    for line, extra in zip(run_python(source).splitlines(), ["hdf5", "zarr", "dask"], strict=True):
        assert f"restride[{extra}]" in line


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_files_among_the_chunks_follow_their_array(zarr_format):
    zarr.create_group("in.zarr", zarr_format=zarr_format).create_array("a", data=VOLUME, chunks=(2, 3, 4))
    Path("in.zarr/a/c").mkdir(exist_ok=True)
    for name in ("notes.txt", "c/0.json"):
        Path("in.zarr/a", name).write_text(name)
    convert("in.zarr", "in.zarr", REVERSE, "--rename", "a=data")
    assert np.array_equal(values("in.zarr"), VOLUME.T)
    assert all(Path("in.zarr/data", name).read_text() == name for name in ("notes.txt", "c/0.json"))
    assert all("data/notes.txt" in convert("in.zarr", name) for name in ("out.h5", "out.npy"))
    Path("in.zarr/data", "0.0.0" if zarr_format == 3 else "c/0/0/0").parent.mkdir(parents=True, exist_ok=True)
    Path("in.zarr/data", "0.0.0" if zarr_format == 3 else "c/0/0/0").touch()
    assert "is no chunk" in refusal("in.zarr", "out.zarr", "--zarr-format", str(5 - zarr_format))


def test_many_chunks_are_synced_at_once(monkeypatch):
    np.save("in.npy", array := np.arange(1, 301))
    monkeypatch.setattr(os, "fsync", (synced := []).append)
    convert("in.npy", "out.zarr", "--chunks", "1")
    assert np.array_equal(values("out.zarr"), array) and (len(synced) < 10) == (sys.platform == "linux")


def test_raw_data_does_not_become_npy_under_another_name():
    VOLUME.tofile("in.raw")
    for name in ("in.raw", "out"):
        assert "would not be raw" in refusal("in.raw", name, "--shape", "5,6,7", "--dtype", "<f4")


@pytest.mark.parametrize("path", ["in.zarr", "in.nc"])
def test_a_cast_spares_auxiliary_coordinates_and_bounds(path):
    seconds = np.array([[2**30 + 1, 2**30 + 3]])
    coordinates = {"t": ("t", [2**30 + 2], {"bounds": "edges"}), "lat": (("t", "x"), [[0.1, 0.2]])}
    xarray.Dataset({"v": (("t", "x"), [[1.0, 2.0]]), "edges": (("t", "x"), seconds)}, coordinates).to_zarr("a.zarr")
    summary = convert("a.zarr", path)
    assert path == "in.zarr" or (summary.count("in place of zstd") == 1 and "holds for 3 more" in summary)
    convert(path, "out.zarr", "--cast", "float32")
    assert [zarr.open("out.zarr")[name].dtype for name in ("v", "lat", "edges")] == ["f4", "f8", "i8"]
    assert "no longer the coordinate" in convert("a.zarr", "renamed.zarr", "--rename", "t=time")
    assert "--drop 'w' fits no" in refusal(path, "other.zarr", "--drop", "w")


def test_a_conversion_imports_only_what_it_needs():
    np.save("in.npy", VOLUME)
    run_python(
        """
        import sys
        from restride.cli import app
        app(["convert", "in.npy", "out.npy", "z y x -> x y z"], standalone_mode=False)
        assert not {"ml_dtypes", "rich.progress", "restride.cli.bench", "restride.cli.export"} & set(sys.modules)
        """
    )
