"""Filling files with lazy tensors. Each of many threads reads, converts and writes a tile, so the three overlap."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from restride import system
from restride.backends.cpu.threads import get_num_threads
from restride.files import tiles
from restride.files.blocks import Encoded, Encoder
from restride.files.lazy import Lazy, Reshaped, Stored, Words, reshaped
from restride.files.tiles import Box

# Beside a thread for each core: one that waits for the disk to read, and one that waits for it to write.
WAITING_THREADS = 2
# The disk is told to start on a run of this length at once, so that the final sync has little left to do.
EARLY_FLUSH_BYTES = 1 << 20

# Is told of the bytes written so far, and of how many there will be.
Progress = Callable[[int, int], object]


class Contents(NamedTuple):
    """A file: `header`, then the tensors one after another."""

    header: bytes
    tensors: Sequence[Lazy] = ()

    @property
    def data_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class _Place(NamedTuple):
    tensor: Lazy
    offset: int


class _TileWrite(NamedTuple):
    """One box of `source`, which gives a tile of each of the tensors in `places`."""

    path: Path
    source: Lazy | Encoder
    box: Box
    places: list[_Place]

    @property
    def memory(self) -> int:
        return math.prod(tiles.extents_of(self.box)) * self.source.element_bytes


def write(files: Mapping[Path, Contents], progress: Progress) -> None:
    """Fill files that exist and are empty, and sync them."""
    for path, contents in files.items():
        with open(path, "r+b", buffering=0) as file:
            # A full disk then shows at once, and scattered writes do not fragment the file.
            system.reserve_space(file, len(contents.header) + contents.data_bytes)
            tiles.write_at(file, memoryview(contents.header), 0)
    done, total = 0, sum(contents.data_bytes for contents in files.values())
    progress(done, total)
    threads = get_num_threads() + WAITING_THREADS
    tasks = (task for path, contents in files.items() for task in _tasks(path, contents))
    with ThreadPoolExecutor(threads, "restride-convert") as pool:
        for nbytes in _run_all(pool, threads, tasks):
            progress(done := done + nbytes, total)
    for path in files:
        # Without this a power cut could leave the final name on unwritten data.
        with open(path, "r+b", buffering=0) as file:
            system.sync(file)


def _tasks(path: Path, contents: Contents) -> Iterator[_TileWrite]:
    # Quantised data and its scales have one source, and so are computed together.
    places: dict[Lazy | Encoder, list[_Place]] = {}
    offset = len(contents.header)
    for tensor in contents.tensors:
        if tensor.nbytes:
            # A file's bytes are the same whatever their shape.
            tensor = tensor.input if isinstance(tensor, Words) else tensor
            if isinstance(tensor, Stored):
                tensor = reshaped(tensor, [math.prod(tensor.shape)])
            tensor = tensor.input if isinstance(tensor, Reshaped) else tensor
            source = tensor.encoder if isinstance(tensor, Encoded) else tensor
            places.setdefault(source, []).append(_Place(tensor, offset))
        offset += tensor.nbytes
    for source, its_places in places.items():
        for box in tiles.tiles_of(source.shape, source.order, source.element_bytes):
            yield _TileWrite(path, source, box, its_places)


def _run_all(pool: ThreadPoolExecutor, threads: int, tasks: Iterator[_TileWrite]) -> Iterator[int]:
    """The bytes that each task wrote, as it ends."""
    running: dict[Future[int], int] = {}
    # Room for a usual tile on each of up to 64 cores. Cores beyond those help with the tiles that are under way.
    room = min(max(threads * tiles.LONG_RUN_BYTES, tiles.TILE_BYTES), 2 * tiles.TILE_BYTES)

    def ended() -> Iterator[int]:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            del running[future]
            yield future.result()

    for task in tasks:
        while running and (len(running) > threads or sum(running.values()) + task.memory > room):
            yield from ended()
        # The kernels spread a large tile over the cores. It needs no thread, nor the address space of one.
        if 2 * task.memory > tiles.TILE_BYTES:
            yield _run(task)
        else:
            running[pool.submit(_run, task)] = task.memory
    while running:
        yield from ended()


def _run(task: _TileWrite) -> int:
    if isinstance(task.source, Encoder):
        encoded = task.source.encode(task.box)
        results = [encoded[tensor.part] for tensor, _ in task.places if isinstance(tensor, Encoded)]
    else:
        results = [(task.box, tiles.dense(task.source.read(task.box)))] * len(task.places)
    with open(task.path, "r+b", buffering=0) as file:
        for (tensor, offset), (box, array) in zip(task.places, results):
            for position, run in tiles.runs(array, box, tensor.shape):
                tiles.write_at(file, run, offset + position)
                if len(run) >= EARLY_FLUSH_BYTES:
                    system.start_flushing(file, offset + position, len(run))
    return sum(array.nbytes for _, array in results)
