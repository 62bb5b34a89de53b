"""Conversions on other processes give the bytes of a local run, whatever happens to a task."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import distributed
import h5py
import numpy as np
import pytest
import zarr
from safetensors.torch import save_file

import restride
from restride import rules
from restride.files import passes, tiles

from support.checkpoints import convert, llama, refusal, save_folder, tree
from support.gguf_models import save_gguf, shapes_of

pytestmark = pytest.mark.filterwarnings("ignore")
REVERSE = rules.rearrange("z y x -> x y z")
# The source, the destination, the rules and the options.
CONVERSIONS = {
    "npy": ("in.npy", "out.npy", [REVERSE, rules.cast("bfloat16")], {}),
    "hdf5": ("in.zarr", "out.h5", [REVERSE], {}),
    "plain_hdf5": ("in.npy", "out.h5", [REVERSE], {}),
    "lzf_hdf5": ("in.h5", "out.h5", [REVERSE], {"compression": "lzf"}),
    "sharded_zarr": ("in.zarr", "out.zarr", [REVERSE], {}),
    "two_passes": ("in.h5", "out.zarr", [REVERSE], {"chunks": (1, 16, 16), "zarr_format": 2}),
    "safetensors": ("in.safetensors", "out.safetensors", [rules.quantize("int8", match="*proj.weight")], {}),
    "folder": ("model", "out", [rules.quantize("mxfp4", match="*proj.weight")], {}),
    "nvfp4": ("model", "out", [rules.quantize("nvfp4", match="*proj.weight")], {}),
    "gguf": ("in.gguf", "out.gguf", [rules.quantize("q8_0")], {}),
    "ranks": ("model", ["out0", "out1"], [rules.shard("*q_proj.weight", dim=0)], {}),
}


@pytest.fixture(autouse=True)
def sources(in_a_folder, monkeypatch):
    for module, name, nbytes in [
        (tiles, "TILE_BYTES", 4096),
        (tiles, "LONG_RUN_BYTES", 1024),
        (passes, "SHORT_RUN_BYTES", 16),
    ]:
        monkeypatch.setattr(module, name, nbytes)
    volume = np.random.default_rng(0).integers(0, 999, (16, 16, 24)).astype(">i2")
    np.save("in.npy", volume)
    zarr.create_array("in.zarr", data=volume, chunks=(4, 4, 4), shards=(4, 8, 4), compressors=zarr.codecs.GzipCodec())
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("a/b", data=volume, chunks=(1, 16, 24), compression="gzip")
    save_file(llama(32, 32), "in.safetensors")
    save_folder("model", llama(32, 32))
    save_gguf("in.gguf", shapes_of(layers=1, width=32, inner=32))


def bytes_after(kind, **more):
    """All that is in the folder after a conversion, which is then undone."""
    source, destination, steps, options = CONVERSIONS[kind]
    restride.convert(source, destination, *steps, **options, **more)
    found = tree()
    for path in Path().glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return found


class Repeating(Executor):
    """Runs each task twice, in another folder, and keeps it for a third time."""

    def __init__(self):
        self.tasks = []

    def submit(self, function, *arguments):
        self.tasks.append(pickle.dumps(partial(function, *arguments)))
        self.run(self.tasks[-1])
        (future := Future()).set_result(self.run(self.tasks[-1]))
        return future

    def run(self, task):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(os.sep)
            return pickle.loads(pickle.dumps(pickle.loads(task)()))


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_a_task_that_runs_twice_or_late_changes_nothing(kind):
    source, destination, steps, options = CONVERSIONS[kind]
    expected = bytes_after(kind)
    restride.convert(source, destination, *steps, **options, executor=(executor := Repeating()))
    for task in executor.tasks:
        try:
            executor.run(task)
        except OSError as error:
            assert ".partial" in str(error) or "cannot see" in str(error)
    assert tree() == expected and len(executor.tasks) > 1


def test_a_pool_of_processes_that_breaks_leaves_nothing():
    before = tree()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = pool.submit(os.getpid).result()
        with pytest.raises(OSError, match="not written: the executor gave up"):
            bytes_after("sharded_zarr", executor=pool, progress=lambda done, _: done or os.kill(worker, signal.SIGTERM))
    assert tree() == before


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    # Without a dashboard the scheduler still serves HTTP, by default on a fixed port.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_a_dask_cluster_writes_the_bytes_of_a_local_run(client, kind):
    assert bytes_after(kind, executor=client.get_executor(pure=False)) == bytes_after(kind)


def test_the_command_connects_to_a_scheduler(client):
    expected = bytes_after("sharded_zarr")
    with distributed.get_task_stream(client) as stream:
        convert("in.zarr", "out.zarr", "z y x -> x y z", "--scheduler", client.scheduler.address)
    assert tree() == expected and stream.data
    assert "uint8" in refusal("in.zarr", "new.zarr", "--cast", "uint8", "--scheduler", client.scheduler.address)
    assert "is empty" in refusal("in.zarr", "new.zarr", "--scheduler", " ")
    with pytest.raises(TypeError, match="get_executor"):
        restride.convert("in.npy", "new.npy", executor=client)


def test_workers_that_lack_a_library_say_so_and_live_on(client):
    def hide(name):
        sys.hidden, sys.modules[name] = sys.modules.get(name), None

    def restore(name):
        sys.modules.update({name: sys.hidden}) if sys.hidden else sys.modules.pop(name)

    before, workers, name = tree(), client.run(os.getpid), "restride.files.volumes.zarr_chunks"
    client.run(hide, name)
    try:
        with pytest.raises(OSError, match=f"not written: a worker failed to import .*{name}"):
            bytes_after("hdf5", executor=client.get_executor(pure=False))
    finally:
        client.run(restore, name)
    assert tree() == before and client.run(os.getpid) == workers


@pytest.mark.skipif(not hasattr(os, "pwrite"), reason="kills a worker from within os.pwrite")
def test_a_worker_is_killed_halfway_through_a_chunk(client):
    def die_in_the_next_write():
        def write(*arguments):
            whole(arguments[0], arguments[1][:3], arguments[2])
            os.kill(os.getpid(), signal.SIGKILL)

        whole, os.pwrite = os.pwrite, write
        return os.getpid()

    expected, victim = bytes_after("two_passes"), next(iter(client.nthreads()))
    process = client.run(die_in_the_next_write, workers=[victim])[victim]
    assert bytes_after("two_passes", executor=client.get_executor(pure=False)) == expected
    assert process not in client.run(os.getpid, on_error="ignore").values()
