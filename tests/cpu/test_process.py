"""Threads, fork, the disk cache and imports: what only shows in a whole process."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import restride

from support.configure import configured
from support.processes import run_python

COPY = """
    import numpy as np, restride
    array = np.arange(90000).reshape(300, 300)
    assert (restride.permute_copy(array, (1, 0)) == array.T).all()
"""


def test_importing_loads_nothing_heavy():
    heavy = "{'llvmlite', 'ml_dtypes', 'torch', 'wgpu', 'typer', 'rich'}"
    assert run_python(f"import restride, sys; print({heavy} & set(sys.modules))") == "set()"


def test_the_thread_count():
    source = "import os, restride; {}; print(restride.get_num_threads())"
    pinned = source.format("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    assert run_python(pinned, RESTRIDE_NUM_THREADS="") == "1"
    assert run_python(pinned, RESTRIDE_NUM_THREADS=" 3 ") == "3"
    assert run_python(source.format("restride.set_num_threads(5)"), RESTRIDE_NUM_THREADS=3) == "5"


def test_bad_thread_counts(monkeypatch):
    with pytest.raises(ValueError, match="1 to 1024"):
        restride.set_num_threads(0)
    monkeypatch.setenv("RESTRIDE_NUM_THREADS", "many")
    with configured(), pytest.raises(ValueError, match="RESTRIDE_NUM_THREADS='many'"):
        restride.get_num_threads()


def test_many_python_threads():
    def work(seed):
        generator = np.random.default_rng(seed)
        for _ in range(40):
            array = generator.integers(0, 99, generator.integers(1, 60, 3), dtype=generator.choice(["u1", "u4"]))
            dims = tuple(generator.permutation(3))
            assert np.array_equal(restride.permute_copy(array, dims), array.transpose(dims))

    with configured(tuned="streamed", thread_count=4), ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_the_gil_is_released():
    """Another thread gets to see a copy half done. It could not if the copy held the GIL."""
    source, out, seen = np.ones((3000, 3000), np.uint32).T, np.zeros((3000, 3000), np.uint32), threading.Event()
    stop = threading.Event()

    def watch():
        while not stop.is_set():
            first, last = out[0, 0], out[-1, -1]
            if first and not last:
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    with configured(thread_count=1):
        for _ in range(200):
            out[0, 0] = 0
            out[-1, -1] = 0
            restride.contiguous(source, out=out)
            if seen.is_set():
                break
    stop.set()
    watcher.join()
    assert seen.is_set()


def test_fork_while_other_threads_compile_and_copy(tmp_path):
    source = """
        import os, signal, threading, numpy as np, restride
        restride.set_num_threads(3)

        def copy(channels):
            array = np.arange(300_000 * channels, dtype="u2").reshape(-1, channels)
            return np.array_equal(restride.permute_copy(array, (1, 0)), array.T)

        busy = threading.Thread(target=lambda: [copy(channels) for channels in range(2, 9) for _ in range(3)])
        busy.start()
        for child in range(6):
            if (pid := os.fork()) == 0:
                signal.alarm(120)
                os._exit(not copy(2 + child))
            assert os.waitpid(pid, 0)[1] == 0
        busy.join()
    """
    run_python(source, RESTRIDE_CACHE_DIR=tmp_path)


def test_images_of_many_sizes_share_kernels():
    source = """
        import numpy as np, restride
        for height, width in np.random.default_rng(0).integers(300, 700, (30, 2)):
            restride.permute_copy(np.zeros((height, width, 3), np.uint8), (2, 0, 1))
        print(restride.cache_info().kernels)
    """
    assert 1 <= int(run_python(source)) <= 4


def test_a_second_process_generates_no_code(tmp_path):
    folder = tmp_path / "new"
    run_python(COPY, RESTRIDE_CACHE_DIR=folder)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))
    run_python("\n    from restride.jit.code import Code; Code.__init__ = None" + COPY, RESTRIDE_CACHE_DIR=folder)


def test_a_forked_child_reuses_what_its_parent_prepared():
    child = """
    import os
    from restride.jit import compiler
    from restride.jit import recipes
    if (pid := os.fork()) == 0:
        compiler.load_generated = recipes.extend = None
        os._exit(int((restride.permute_copy(array[7:, 9:], (1, 0)) != array[7:, 9:].T).any()))
    assert os.waitpid(pid, 0)[1] == 0
    """
    run_python(COPY + child)


def test_a_corrupt_cache_costs_a_recompile(tmp_path):
    run_python(COPY, RESTRIDE_CACHE_DIR=tmp_path)
    first, second, third, *_ = paths = sorted(tmp_path.iterdir())
    sound = [path.read_bytes() for path in paths]
    first.write_bytes(sound[1])
    second.write_bytes(sound[1][:100])
    third.write_bytes(sound[2][:200] + bytes(100) + sound[2][300:])
    run_python(COPY, RESTRIDE_CACHE_DIR=tmp_path)
    assert [path.read_bytes() for path in paths] == sound


def test_a_cache_that_cannot_be_written_costs_a_recompile(tmp_path):
    (tmp_path / "file").touch()
    run_python(COPY, RESTRIDE_CACHE_DIR=tmp_path / "file" / "cache")
    full = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    run_python(full + COPY, RESTRIDE_CACHE_DIR=tmp_path / "full", PYTHONDONTWRITEBYTECODE=1)
    assert not os.listdir(tmp_path / "full")


def test_a_cache_that_others_can_write_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    run_python(COPY, RESTRIDE_CACHE_DIR=tmp_path)
    assert not os.listdir(tmp_path)
