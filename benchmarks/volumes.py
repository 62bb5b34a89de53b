"""Time `restride convert` as it transposes a volume, beside dask and, with compression, TensorStore.

python benchmarks/volumes.py --gigabytes 2 --folder /mnt/scratch

Each is a fresh process, and its time includes starting up and a final `sync`. The folder needs three times the size.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# For each case, the name of the volume, whether it is compressed, and the rivals.
CASES = {
    "zarr": ("volume.zarr", False, ["dask"]),
    "hdf5": ("volume.h5", False, ["dask"]),
    "npy": ("volume.npy", False, ["dask"]),
    "zstd": ("volume.zarr", True, ["dask", "tensorstore"]),
}
# dask takes several chunks in a task, as its documentation advises.
DASK_BLOCK = 256


def create(path: Path, shape: tuple[int, ...], chunk: int, is_compressed: bool):
    if path.suffix == ".npy":
        from numpy.lib.format import open_memmap

        return open_memmap(path, "w+", "u2", shape)
    if path.suffix == ".h5":
        import h5py

        return h5py.File(path, "w").create_dataset("data", shape, "u2", chunks=(chunk,) * 3)
    import zarr

    compressors = zarr.codecs.ZstdCodec(level=1) if is_compressed else None
    return zarr.create_array(path, shape=shape, dtype="u2", chunks=(chunk,) * 3, compressors=compressors)


def opened(path: Path):
    if path.suffix == ".npy":
        import numpy as np

        return np.load(path, mmap_mode="r")
    if path.suffix == ".h5":
        import h5py

        return h5py.File(path)["data"]
    import zarr

    return zarr.open_array(path, mode="r")


def make(path: Path, side: int, chunk: int, is_compressed: bool) -> None:
    """Six bits of noise on a slope, which zstd halves."""
    import numpy as np

    volume = create(path, (side,) * 3, chunk, is_compressed)
    slab = np.random.default_rng(0).integers(0, 64, (chunk, side, side), "u2") + np.arange(side, dtype="u2")
    for start in range(0, side, chunk):
        volume[start : start + chunk] = slab[: side - start] + start


def with_dask(source: Path, destination: Path, chunk: int, is_compressed: bool) -> None:
    import dask.array

    volume = dask.array.from_array(opened(source), chunks=max(DASK_BLOCK // chunk, 1) * chunk, name=False).T
    dask.array.store(volume, create(destination, volume.shape, chunk, is_compressed), lock=False)


def with_tensorstore(source: Path, destination: Path) -> None:
    import tensorstore

    volume = tensorstore.open({"driver": "zarr3", "kvstore": source.as_uri()}).result()
    spec = {"driver": "zarr3", "kvstore": destination.as_uri()}
    tensorstore.open(spec, create=True, schema=volume.schema).result().write(volume.T.translate_to[0]).result()


def check(source: Path, destination: Path) -> None:
    assert (opened(destination)[5:9, -40:, :50] == opened(source)[:50, -40:, 5:9].T).all()


def run(*arguments: object) -> tuple[float, float]:
    """The seconds that a process took, and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    os.sync()
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def call(function: str, *arguments: object) -> tuple[float, float]:
    """In a process of its own, so that this one stays small: a child starts with its parent's peak."""
    source = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); from pathlib import *; import volumes"
    return run("-c", f"{source}; volumes.{function}(*{arguments!r})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--chunk", type=int, default=128, help="the extent of a chunk along each dim")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["zarr", "zstd"])
    parser.add_argument("--repeats", type=int, default=1, help="the best of this many counts")
    parser.add_argument("--folder")
    options = parser.parse_args()
    side, chunk = round((options.gigabytes * 2**30 / 2) ** (1 / 3)), options.chunk
    print(f"uint16 {(side,) * 3} in chunks of {(chunk,) * 3}, 'z y x -> x y z'")
    for case in options.cases:
        name, is_compressed, rivals = CASES[case]
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source, results = Path(folder, name).resolve(), dict[str, list[tuple[float, float]]]()
            call("make", source, side, chunk, is_compressed)
            for tool in ["restride", *rivals] * options.repeats:
                (destination := source.parent / tool / name).parent.mkdir()
                if tool == "restride":
                    command = "from restride.cli import app; app()"
                    measured = run("-c", command, "convert", source, destination, "z y x -> x y z")
                else:
                    measured = call(f"with_{tool}", source, destination, *[chunk, is_compressed] * (tool == "dask"))
                results.setdefault(tool, []).append(measured)
                call("check", source, destination)
                shutil.rmtree(destination.parent)
        for tool, measured in results.items():
            (seconds, peak), ours = min(measured), min(results["restride"])[0]
            print(
                f"{case:5} {tool:12} {seconds:6.2f} s  {seconds / ours:5.1f} x restride's  {peak:6.0f} MB", flush=True
            )


if __name__ == "__main__":
    main()
