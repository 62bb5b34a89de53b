"""Running a call on arrays that the builtin cannot take as they are. `Group` and the torch backend both come here.

The arrays are NumPy views, and have passed their caller's checks.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from restride.arrays.dtypes import has_gaps
from restride.arrays.operand import Description, may_share_memory, numpy_address, view_memory
from restride.collectives.arguments import NormArguments, native_dtype
from restride.collectives.host.channel import Channel, Packer
from restride.collectives.host.structs import LINE
from restride.ops.assembly import copyto
from restride.runtime import context
from restride.runtime.dispatch import assign_now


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


def run_between(channel: Channel, call_spec: np.ndarray, dtype: np.dtype, source: np.ndarray, out: np.ndarray) -> None:
    dense, result = readable(source, dtype), writable(out, dtype)
    if channel.run(call_spec, dense, result) is None:
        # They overlap, and not as the call allows.
        channel.run(call_spec, _copy(dense, dtype), result)
    deliver(result, out)


def run_norm(channel: Channel, call_spec: np.ndarray, norm: NormArguments, values: np.ndarray) -> None:
    """`values` are the residual's. Under a lazy negative bit, they are not those in its memory."""
    dtype, scale = native_dtype(norm.x), norm.global_scale
    x, residual = readable(norm.x.to_numpy(), dtype), readable(values, dtype)
    weight, bias = (each and readable(each.to_numpy(), dtype) for each in (norm.weight, norm.bias))
    given = scale and _copy(scale.to_numpy(), np.dtype(np.float32))
    outs = [out.to_numpy(write=True) for out in norm.outs]
    if norm.options.format:
        # Codes and scales may be given as plain bytes, and a single scale may have any rank.
        outs = [out.view(kind).reshape(shape) for out, (shape, kind) in zip(outs, norm.kinds)]
    results = [writable(out, kind) for out, (_, kind) in zip(outs, norm.kinds)]
    data, *planes = [*results, None, None][:3]
    channel.run(call_spec, _apart(x, outs), data, residual, weight, bias, given, *planes, [])
    for result, out in zip([residual, *results], [norm.residual.to_numpy(write=True), *outs]):
        deliver(result, out)


def prepare_all_to_all(
    channel: Channel, call_spec: np.ndarray, sources: Sequence[np.ndarray], outs: Sequence[np.ndarray]
) -> Callable[[bool], bool]:
    """Gives `run(may_postpone)`, which sends `sources[r]` to each rank r and fills `outs[r]` from it."""
    sources = [_apart(source, outs) for source in sources]
    results = [writable(out, out.dtype) if has_gaps(out.dtype) else out for out in outs]
    words, packers = [], {}
    for key, piece in enumerate(piece for pair in zip(sources, results, strict=True) for piece in pair):
        if not piece.flags.c_contiguous:
            packers[key] = packer(piece, is_packing=key % 2 == 0)
        words += [0 if key in packers else numpy_address(piece), piece.nbytes]
    table = np.array([*words, max(sources[0].itemsize, 1)], np.int64)

    # `table` has only addresses, so `held` keeps the sources alive: some are copies.
    def run(may_postpone: bool, held: object = sources) -> bool:
        with channel.lock:
            channel.require_ready()
            channel.packers = packers
            try:
                if not channel.run(call_spec, table, may_postpone=may_postpone):
                    return False
            finally:
                channel.packers = {}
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


# --- Packing a strided array into shared memory, and unpacking it, a chunk at a time with the copy kernels.


def packer(array: np.ndarray, is_packing: bool) -> Packer:
    # Parts begin at multiples of a line, which would cut an element of another size.
    array = array[..., None].view(np.uint8) if LINE % array.itemsize else array.view(f"V{array.itemsize}")
    itemsize = array.itemsize

    def move(place: int, start: int, nbytes: int) -> None:
        flat = view_memory(place, Description((nbytes // itemsize,), (itemsize,), array.dtype), write=True)
        boxes, packed = tuple(_boxes(array, start // itemsize, (start + nbytes) // itemsize)), []
        for box in boxes:
            packed.append(flat[: box.size].reshape(box.shape))
            flat = flat[box.size :]
        assign_now(context.shared, *((tuple(packed), boxes) if is_packing else (boxes, tuple(packed))))

    return move


def _boxes(array: np.ndarray, start: int, stop: int) -> Iterator[np.ndarray]:
    """Views that hold the elements from `start` to `stop` in C order: at most two for each dim."""
    inner = array.size // len(array)
    (first, head), (last, tail) = divmod(start, inner), divmod(stop, inner)
    if first == last:
        yield from _boxes(array[first], head, tail)
        return
    if head:
        yield from _boxes(array[first], head, inner)
        first += 1
    if first < last:
        yield array[first:last]
    if tail:
        yield from _boxes(array[last], 0, tail)
