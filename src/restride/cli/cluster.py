"""Connecting to a Dask scheduler."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        import distributed
    except ModuleNotFoundError:
        raise ModuleNotFoundError("--scheduler needs distributed: pip install 'restride[dask]'") from None
    # Without an address, Dask would start a cluster of its own.
    if not address.strip():
        raise ValueError("--scheduler is empty: expected an address, such as tcp://10.0.0.1:8786")
    connect: Any = distributed.Client
    with connect(address.strip(), set_as_default=False) as client:
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker:
            raise OSError("nothing was written: one task ended several workers, which may lack memory") from None
