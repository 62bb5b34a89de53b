import threading
from pathlib import Path

import numpy as np
import pytest

from restride.files import tiles, workers, writer
from restride.files.lazy import Lazy


class Meeting(Lazy):
    """Zeros, of which a tile is given only once `parties` threads are each asking for one."""

    def __init__(self, shape, parties):
        super().__init__(shape, np.dtype("u1"), range(len(shape)), 1)
        self.barrier, self.threads = threading.Barrier(parties, timeout=60), set()

    def read(self, box):
        self.threads.add(threading.get_ident())
        self.barrier.wait()
        return np.zeros(tiles.extents_of(box), self.dtype)


@pytest.mark.parametrize(("cores", "at_once"), [(16, 16), (64, 64), (256, 64)])
def test_every_core_gets_a_tile_while_memory_allows(monkeypatch, cores, at_once):
    monkeypatch.setattr(workers, "get_num_threads", lambda: cores)
    monkeypatch.setattr(tiles, "TILE_BYTES", tiles.TILE_BYTES >> 12)
    monkeypatch.setattr(tiles, "LONG_RUN_BYTES", tiles.LONG_RUN_BYTES >> 12)
    tensor = Meeting((10 * at_once, 200), at_once)
    Path("out").touch()
    writer.write({Path("out"): writer.Contents(b"", [tensor])}, lambda done, total: None)
    assert at_once <= len(tensor.threads) < 2 * at_once
