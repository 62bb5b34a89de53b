"""An HDF5 file as a destination. Only this process opens it with h5py, and it adds chunks in one order, so that every
run gives the same bytes."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from restride import system
from restride.files import chunked, passes, tiles, writer
from restride.files.atomic import replacing
from restride.files.chunked import Codec, Index
from restride.files.file_formats import HDF5_SUFFIXES
from restride.files.lazy import Lazy
from restride.files.protocol import Options, Plan, Source
from restride.files.steps import Rule
from restride.files.tiles import Box
from restride.files.volumes.hdf5_file import Caller, created, new_file
from restride.files.volumes.hdf5_layout import Layout
from restride.files.volumes.hdf5_source import (
    File,
    codecs_of,
)
from restride.files.volumes.tree import Array, Prepared, fill_of, prepare
from restride.files.workers import Task, Workers


class _NewFile(NamedTuple):
    source: Source
    prepared: Prepared
    data_bytes: int

    def fill(self, path: Path, workers: Workers) -> None:
        user_block = native.user_block if isinstance(native := self.prepared.tree.native, File) else 0
        offsets = []
        with new_file(path, user_block) as (file, call):
            datasets = call(Layout(self.source.path, self.prepared, file, notes=None).build)
            for name, dataset in datasets.items():
                array, codecs = self.prepared.arrays[name], call(codecs_of, dataset)
                is_plain = codecs is not None and not user_block
                if is_plain and (offset := call(dataset.id.get_offset)) is not None:
                    offsets.append((array.tensor, offset))
                elif array.tensor.nbytes:
                    with passes.tiled(array.tensor, dataset.chunks, workers, path) as (tensor, boxes):
                        _submit(array._replace(tensor=tensor), boxes, dataset, codecs, call, workers)
            workers.drain()
        with open(path, "r+b", buffering=0) as plain:
            system.reserve_space(plain, path.stat().st_size if offsets else 0)
            if user_block:
                with open(self.source.path, "rb") as source:
                    tiles.write_at(plain, memoryview(source.read(user_block)), 0)
        # An array without chunks is one run of the file, as in a .npy file.
        for tensor, offset in offsets:
            writer.place([tensor], path, offset, workers)
        workers.drain()
        writer.sync(path)


def _submit(
    array: Array, boxes: Iterator[Box], dataset: Any, codecs: Sequence[Codec] | None, call: Caller, workers: Workers
) -> None:
    tensor, chunks = array.tensor, dataset.chunks
    for batch, count in passes.batched(boxes, tensor.element_bytes, tiles.LONG_RUN_BYTES):
        compute: Callable[[], object]
        if codecs is not None and chunks:
            compute = partial(_encode, tensor, batch, chunks, codecs, fill_of(array))
            store = partial(call, _add_chunks, dataset)
        else:
            compute, store = partial(_read, tensor, batch), partial(call, _add_values, dataset)
        workers.submit(Task(compute, store, count * tensor.dtype.itemsize, count * tensor.element_bytes, True))


def _encode(
    tensor: Lazy, boxes: Sequence[Box], chunks: Sequence[int], codecs: Sequence[Codec], fill: np.ndarray
) -> list[tuple[Index, np.ndarray]]:
    """The first element and the bytes of each chunk that has more than the fill value."""
    made = (each for box in boxes for each in chunked.encode(tensor.read(box), box, chunks, fill, codecs))
    return [(tuple(at * size for at, size in zip(index, chunks)), data) for index, data in made]


def _add_chunks(dataset: Any, made: list[tuple[Index, np.ndarray]]) -> None:
    for corner, data in made:
        dataset.id.write_direct_chunk(corner, data)


def _read(tensor: Lazy, boxes: Sequence[Box]) -> list[tuple[Box, np.ndarray]]:
    return [(box, tiles.dense(tensor.read(box))) for box in boxes]


def _add_values(dataset: Any, made: list[tuple[Box, np.ndarray]]) -> None:
    dtype, space = dataset.dtype, dataset.id.get_space()
    # With the file's own type HDF5 converts nothing, and so cuts no string short.
    type = None if dtype.hasobject else dataset.id.get_type()
    for box, values in made:
        if box:
            space.select_hyperslab(tuple(indices.start for indices in box), values.shape)
        dataset.id.write(
            h5py.h5s.create_simple(values.shape), space, values.astype(dtype, copy=False).view(dtype), type
        )


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    prepared, path = prepare(source, destinations, rules, options, HDF5_SUFFIXES), destinations[0]
    if not isinstance(prepared.tree.native, File):
        prepared.result.notes.extend(f"The result does not have {thing}." for thing in prepared.tree.lost_elsewhere())
    # A trial without any values meets every refusal.
    with created(io.BytesIO(), 0) as trial:
        Layout(source.path, prepared, trial, prepared.result.notes).build()

    @contextmanager
    def staged() -> Iterator[dict[Path, writer.Filler]]:
        with replacing(path) as partial_path:
            yield {partial_path: _NewFile(source, prepared, prepared.nbytes)}

    return Plan([[prepared.result]], prepared.nbytes, staged, may_compress=True)
