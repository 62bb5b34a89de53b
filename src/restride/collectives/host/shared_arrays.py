"""`Group.empty`: its arguments, the ranks' agreement, and a window as an array of the right library."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK
from restride.collectives.errors import CollectiveError, disagreement
from restride.collectives.host.channel import Channel
from restride.ops.arguments import integer, integers

# Far more than any machine has, and small enough that all ranks' parts fit a 64-bit offset.
_MOST_BYTES = 1 << 50


def shared_array(channel: Channel, shape: Any, given_dtype: Any) -> Any:
    """Needs the channel's lock."""
    shape = integers(shape, "shape") if isinstance(shape, Iterable) else (integer(shape, "shape"),)
    dtype, torch = to_dtype(given_dtype), sys.modules.get("torch")
    require_plain_bits(dtype, "the array")
    nonzero_bytes = math.prod(filter(None, shape)) * max(dtype.itemsize, 1)
    if min(shape, default=0) < 0 or len(shape) > MAX_RANK or nonzero_bytes > _MOST_BYTES:
        raise ValueError(
            f"shape={shape} is out of range: expected up to {MAX_RANK} sizes, none negative, and under 2**50 bytes"
        )
    window = _add_window(channel, f"empty({shape}, {dtype})", math.prod(shape) * dtype.itemsize)
    if torch is None or not isinstance(given_dtype, torch.dtype):
        return np.ndarray(shape, dtype, window)
    storage = torch.from_numpy(window).untyped_storage()
    return torch.empty(0, dtype=given_dtype, device="cpu").set_(storage, 0, shape)


def _add_window(channel: Channel, call: str, nbytes: int) -> np.ndarray:
    made: list[np.ndarray] = []

    def add() -> bytes:
        made.append(channel.windows.add(nbytes))
        return b""

    try:
        calls = [text.decode() for text in channel.exchange(call.encode())]
        if len(set(calls)) > 1:
            raise CollectiveError(disagreement(dict(zip(channel.labels, calls))))
        channel.together(add, OSError, f"cannot have {nbytes} bytes of shared memory in /dev/shm")
    except BaseException as error:
        made.clear()
        channel.abandon(error)
        raise
    return made[0]
