"""A new HDF5 file that a full disk or Ctrl-C cannot break.

HDF5 does not recover from a failed write: the process crashes later, as the file closes. So it writes through a Python
object that keeps a failure to itself, and on a thread of its own, where no signal is raised.
"""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
from h5py._objects import phil

from restride import system
from restride.files import tiles
from restride.files.writer import EARLY_FLUSH_BYTES

# Calls a function of h5py's on the file's thread, and raises any failure to write.
Caller = Callable[..., Any]


class _Forgiving(io.RawIOBase):
    def __init__(self, file: io.FileIO) -> None:
        self.failure: OSError | None = None
        self._file, self._position, self._flushed = file, 0, 0
        # What could not be written, which HDF5 may read again.
        self._unwritten: list[tuple[int, bytes]] = []

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._file.seek(position, whence) if whence else position
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, view = self._position, memoryview(buffer).cast("B")
        count = system.read_some(self._file, view, start)
        view[count:] = bytes(len(view) - count)
        for position, data in self._unwritten:
            if (first := max(position, start)) < (end := min(position + len(data), start + len(view))):
                view[first - start : end - start] = data[first - position : end - position]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        start, view = self._position, memoryview(buffer).cast("B")
        self._position += len(view)
        self._attempt(tiles.write_at, self._file, view, start)
        if self.failure:
            self._unwritten.append((start, bytes(view)))
        elif self._position - self._flushed >= EARLY_FLUSH_BYTES:
            self._attempt(system.start_flushing, self._file, self._flushed, self._position - self._flushed)
            self._flushed = self._position
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._attempt(self._file.truncate, size)
        return size or 0

    def _attempt(self, function: Callable[..., object], *arguments: object) -> None:
        if self.failure is None:
            try:
                function(*arguments)
            except OSError as error:
                self.failure = error


@contextmanager
def new_file(path: Path, user_block: int) -> Iterator[tuple[Any, Caller]]:
    with open(path, "r+b", buffering=0) as plain, ThreadPoolExecutor(1, "restride-hdf5") as thread:
        forgiving = _Forgiving(plain)

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            result = thread.submit(_alone, function, *arguments).result()
            if forgiving.failure:
                raise forgiving.failure
            return result

        opening = thread.submit(_alone, created, forgiving, user_block)
        try:
            yield opening.result(), call
        finally:
            call(lambda: opening.result().close())


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    # HDF5 admits one thread at a time. Not all of h5py's functions take its lock, and a write lets other threads run.
    with phil:
        return function(*arguments)


def created(target: object, user_block: int) -> Any:
    """h5py's file, written to a Python file. Its format is that of HDF5 1.8, which admits attributes of any size."""
    creation, access = without_times(h5py.h5p.FILE_CREATE), h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    creation.set_userblock(user_block)
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V110)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, target)
    # Without a cache, closing a dataset has nothing left to write.
    access.set_cache(0, 1, 0, 0)
    return h5py.File(h5py.h5f.create(repr(target).encode(), h5py.h5f.ACC_TRUNC, creation, access))


def without_times(kind: Any) -> Any:
    """The properties of a new file or group. It keeps the order of its links and attributes, as netCDF needs."""
    properties, order = h5py.h5p.create(kind), h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED
    properties.set_obj_track_times(False)
    properties.set_link_creation_order(order)
    properties.set_attr_creation_order(order)
    return properties
