"""Filling files with lazy tensors. Each of many threads reads, converts and writes a tile, so the three overlap."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from restride import system
from restride.files import passes, tiles
from restride.files.blocks import Encoded, Encoder
from restride.files.lazy import Lazy, Reshaped, Stored, Words, reshaped
from restride.files.tiles import Box
from restride.files.workers import Progress as Progress
from restride.files.workers import Task, Workers, working

# The disk is told to start on a run of this length at once, so that the final sync has little left to do.
EARLY_FLUSH_BYTES = 1 << 20


class Contents(NamedTuple):
    """A file: `header`, then the tensors one after another."""

    header: bytes
    tensors: Sequence[Lazy] = ()

    @property
    def data_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Filler(Protocol):
    """A file or a folder whose layout a library decides."""

    @property
    def data_bytes(self) -> int: ...

    def fill(self, path: Path, workers: Workers) -> None:
        """Write all of it, and sync it."""


class _Place(NamedTuple):
    tensor: Lazy
    offset: int


def write(files: Mapping[Path, Contents | Filler], progress: Progress, executor: Executor | None = None) -> None:
    """Fill files that exist and are empty, and sync them."""
    plain = {path: contents for path, contents in files.items() if isinstance(contents, Contents)}
    with working(executor, progress, sum(contents.data_bytes for contents in files.values())) as workers:
        # No two workers may write one file. So each takes whole files, or all send their tiles here.
        if workers.is_remote and len(large := [path for path in plain if plain[path].data_bytes]) > 1:
            for path in large:
                contents = plain.pop(path)
                workers.submit_files(partial(_write_alone, path.name, contents), path.parent, path, contents.data_bytes)
        for path, contents in plain.items():
            with open(path, "r+b", buffering=0) as file:
                # A full disk then shows at once, and scattered writes do not fragment the file.
                system.reserve_space(file, len(contents.header) + contents.data_bytes)
                tiles.write_at(file, memoryview(contents.header), 0)
        for path, contents in plain.items():
            place(contents.tensors, path, len(contents.header), workers)
        for path, filler in files.items():
            if not isinstance(filler, Contents):
                filler.fill(path, workers)
    for path in plain:
        sync(path)


def sync(path: str | Path) -> None:
    """Without this a power cut could leave the final name on unwritten data."""
    with open(path, "r+b", buffering=0) as file:
        system.sync(file)


def _write_alone(name: str, contents: Contents, folder: Path) -> list[str]:
    (folder / name).touch()
    write({folder / name: contents}, lambda done, total: None)
    return [name]


def place(tensors: Sequence[Lazy], path: Path, offset: int, workers: Workers) -> None:
    """Submit the tasks that write tensors one after another in a file, from `offset` on."""
    # Quantised data and its scales have one source, and so are computed together.
    places: dict[Lazy | Encoder, list[_Place]] = {}
    for tensor in tensors:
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
        if isinstance(source, Lazy):
            with passes.tiled(source, None, workers, path) as (readable, boxes):
                _submit(readable, boxes, path, its_places, workers)
        else:
            _submit(source, tiles.tiles_of(source.shape, source.order, source.element_bytes), path, its_places, workers)


def _submit(source: Lazy | Encoder, boxes: Iterable[Box], path: Path, places: list[_Place], workers: Workers) -> None:
    parts = [tensor.part if isinstance(tensor, Encoded) else 0 for tensor, _ in places]
    nbytes, elements, covered = sum(tensor.nbytes for tensor, _ in places), math.prod(source.shape), 0
    for box in boxes:
        count = math.prod(tiles.extents_of(box))
        share = nbytes * (covered + count) // elements - nbytes * covered // elements
        covered += count
        compute, store = partial(_compute, source, box, parts), partial(_store, path, places)
        workers.submit(Task(compute, store, share, count * source.element_bytes))


def _compute(source: Lazy | Encoder, box: Box, parts: list[int]) -> list[tuple[Box, np.ndarray]]:
    """For each place, a box and its elements as plain bytes, which pickling keeps as they are."""
    results = [(box, source.read(box))] if isinstance(source, Lazy) else source.encode(box)
    tiled = {part: tiles.dense(results[part][1]) for part in set(parts)}
    return [(results[part][0], tiled[part].view(f"V{tiled[part].itemsize}")) for part in parts]


def _store(path: Path, places: list[_Place], results: list[tuple[Box, np.ndarray]]) -> None:
    with open(path, "r+b", buffering=0) as file:
        for (tensor, offset), (box, array) in zip(places, results):
            for position, run in tiles.runs(array, box, tensor.shape):
                tiles.write_at(file, run, offset + position)
                if len(run) >= EARLY_FLUSH_BYTES:
                    system.start_flushing(file, offset + position, len(run))
