"""Running a call on arrays that the builtin cannot take as they are. `Group` and the torch backend both come here.

The arrays are NumPy views, and have passed their caller's checks.
"""

from collections.abc import Callable, Sequence

import numpy as np

from restride.arrays.dtypes import has_gaps
from restride.arrays.operand import may_share_memory, numpy_address
from restride.collectives.host.channel import Channel
from restride.collectives.host.strided import mover
from restride.ops.lists import copyto


def readable(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` if it is dense and has `dtype`, and otherwise such a copy."""
    return array if _is_dense(array, dtype) else _copy(array, dtype)


def writable(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` if it is dense and has `dtype`, and otherwise a stand-in for `deliver`."""
    return array if _is_dense(array, dtype) else np.empty(array.shape, dtype)


def deliver(result: np.ndarray, destination: np.ndarray | None) -> None:
    if destination is not None and result is not destination and not _is_same_view(result, destination):
        copyto(destination, result)


def run_in_place(
    channel: Channel, call_spec: np.ndarray, dtype: np.dtype, values: np.ndarray, destination: np.ndarray | None
) -> None:
    """Run an in-place collective on `values`. `destination` takes the result, and is None if this rank gets none."""
    dense = readable(values, dtype)
    channel.run(call_spec, dense, dense)
    deliver(dense, destination)


def run_between(
    channel: Channel, call_spec: np.ndarray, dtype: np.dtype, source: np.ndarray, out: np.ndarray, *others: np.ndarray
) -> None:
    """Run a call from `source` to `out`. `others`, a norm's residual and weight, are dense and overlap nothing."""
    dense, result = readable(source, dtype), writable(out, dtype)
    if channel.run(call_spec, dense, result, *others) is None:
        # They overlap, and not as the call allows.
        channel.run(call_spec, _copy(dense, dtype), result, *others)
    deliver(result, out)


def dealer(
    channel: Channel, call_spec: np.ndarray, sources: Sequence[np.ndarray], outs: Sequence[np.ndarray]
) -> Callable[[bool], bool]:
    """Gives `run(may_postpone)`, which sends `sources[r]` to each rank r and fills `outs[r]` from it."""
    sources = [_apart(source, outs) for source in sources]
    results = [writable(out, out.dtype) if has_gaps(out.dtype) else out for out in outs]
    words, movers = [], {}
    for key, piece in enumerate(piece for pair in zip(sources, results, strict=True) for piece in pair):
        if not piece.flags.c_contiguous:
            movers[key] = mover(piece, is_packing=key % 2 == 0)
        words += [0 if key in movers else numpy_address(piece), piece.nbytes]
    table = np.array([*words, max(sources[0].itemsize, 1)], np.int64)

    # `table` has only addresses, so `held` keeps the sources alive: some are copies.
    def run(may_postpone: bool, held: object = sources) -> bool:
        with channel.lock:
            channel.require_ready()
            channel.movers = movers
            try:
                if not channel.run(call_spec, table, may_postpone=may_postpone):
                    return False
            finally:
                channel.movers = {}
        for result, out in zip(results, outs):
            deliver(result, out)
        return True

    return run


def _apart(source: np.ndarray, outs: Sequence[np.ndarray]) -> np.ndarray:
    return _copy(source, source.dtype) if any(may_share_memory(source, out) for out in outs) else source


def _is_same_view(first: np.ndarray, second: np.ndarray) -> bool:
    return numpy_address(first) == numpy_address(second) and (first.strides, first.dtype) == (
        second.strides,
        second.dtype,
    )


def _is_dense(array: np.ndarray, dtype: np.dtype) -> bool:
    # The gaps of a structured dtype may be another view's fields.
    return array.dtype == dtype and array.flags.c_contiguous and not has_gaps(dtype)


def _copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    copyto(copy := np.empty(array.shape, dtype), array)
    return copy
