"""The short way for a call on NumPy arrays that has been made before."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.jit.lock import compile_lock
from restride.ops.request import CACHED_PLANS, Prepared

Table = dict[bytes, tuple[Any, ...]]


@functools.cache
def load() -> Callable[..., Any]:
    global repeat
    with compile_lock:
        from restride.jit.repeat import load_repeat
        from restride.jit.target import host_target

        repeat = load_repeat(host_target())
    return repeat


# `repeat(table, input, out, *others)` gives the result, or else a key for `remember`.
repeat: Callable[..., Any] = lambda *arguments: load()(*arguments)  # noqa: E731


def remember(
    table: Table, key: bytes | None, prepared: Prepared, input: Any, out: Any, arguments: object = (), dtype: Any = None
) -> None:
    # A structured dtype may have gaps to leave alone, and other ways to name a dtype may change their meaning.
    if key is None or prepared.dtype.names or not (dtype is None or isinstance(dtype, str | type | np.dtype)):
        return
    if len(table) >= CACHED_PLANS:
        table.clear()
    table[key] = (
        prepared.launch,
        prepared.shape,
        prepared.dtype,
        input.dtype,
        out is None or out.dtype,
        arguments,
        dtype,
    )
