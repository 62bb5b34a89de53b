"""Carrying out a call that autograd and tracers need not see.

It goes to a native builtin first. If that declines, the arrays are described in full. Strided ones on the CPU then go
to the builtin once more, as plain NumPy arrays. What is left is checked and planned in Python, which raises any error.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import Operand
from restride.arrays.torch import has_lazy_bit
from restride.plan.changes import broadcast_to, unchanged
from restride.runtime import context as native
from restride.runtime.coefficients import fill_bytes, read_coefficients, require_in_range, shapes_of
from restride.runtime.context import Context
from restride.runtime.execute import Task, allocate_and_run, prepared
from restride.runtime.host_device import map_to, run_anywhere
from restride.runtime.request import Change, Request

ArrayT = TypeVar("ArrayT")


def as_ndarrays(operands: Sequence[Operand], write: bool = False) -> tuple[np.ndarray, ...] | None:
    """Views of their memory, if all are on the CPU and have strides."""
    if all(side.description.device == "cpu" and isinstance(side.description.strides, tuple) for side in operands):
        return tuple([side.to_numpy(write) for side in operands])
    return None


def load_for_cuda(name: str, *operands: Operand | None) -> None:
    """If an operand is on a CUDA device, load the builtin `name`, so that the next such call need not come here."""
    if any(operand and operand.description.device.startswith("cuda") for operand in operands):
        native.load(name)


class Allocator:
    """Makes a result in the library of `like`, such as torch.

    A builtin that was given NumPy views of that library's arrays calls this, or it would allocate a NumPy array.
    """

    def __init__(self, like: Operand) -> None:
        self._like = like

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self.allocate(shape, dtype).to_numpy(write=True)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Operand:
        self.result = self._like.adapter.allocate(self._like, shape, dtype)
        return self.result

    def publish(self) -> Any:
        return self._like.adapter.publish(self.result, self._like)


def copy_now(
    input: ArrayT,
    change: Change,
    arguments: tuple[Hashable, ...],
    out: Any = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
) -> ArrayT:
    """Copy `change(view of input, *arguments)` to `out`, or to a new array."""
    result: ArrayT | None = native.copy_view(native.shared, input, out, change, arguments, dtype, scale, bias, None)
    if result is not None:
        return result
    source = arrays.operand(input)
    return cast(ArrayT, copy_described(native.shared, source, change, arguments, out, dtype, scale, bias))


def copy_described(
    context: Context,
    source: Operand,
    change: Change,
    arguments: tuple[Hashable, ...],
    out: Any,
    dtype: Any,
    scale: Any,
    bias: Any,
    available: Hashable = None,
) -> Any:
    """Carry out a call that the builtin has declined. `available` is as in `Request`."""
    destination = None if out is None else arrays.operand(out, "out", write=True)
    read, written = as_ndarrays([source]), as_ndarrays([destination], write=True) if destination else (None,)
    if read and written:
        allocator, copy_view = Allocator(source), native.load("copy_view")
        if copy_view(context, *read, *written, change, arguments, dtype, scale, bias, allocator) is not None:
            return finish(destination, out) if destination else allocator.publish()
        if destination and source.adapter.may_overlap(source, destination):
            whole = copy_view(context, *read, None, change, arguments, dtype, scale, bias, None)
            wanted = destination.description
            fits = whole is not None and (whole.shape, whole.dtype) == (wanted.shape, wanted.dtype)
            if fits and native.load("copy_pairs")(native.shared, written, (whole,), 0):
                return finish(destination, out)

    load_for_cuda("copy_view", source, destination)
    coefficients = read_coefficients(scale, bias, source.description.device if available is None else "cpu")
    request = Request(
        change,
        arguments,
        source.description,
        destination and destination.description,
        None if dtype is None else to_dtype(dtype),
        coefficients and shapes_of(coefficients),
        available=available,
    )
    require_in_range(coefficients, source.description.dtype, request.result_dtype)
    if destination is None:
        return source.adapter.publish(allocate_and_run(request, source, coefficients), source)
    run_anywhere([Task(request, source, destination, coefficients)])
    return finish(destination, out)


def assign_now(
    context: Context, dsts: tuple[Any, ...], srcs: tuple[Any, ...], names: tuple[str, str] = ("src", "dst")
) -> None:
    """`copyto` for each pair in order. `names` may have a `{}` for the pair's position."""
    if native.copy_pairs(context, dsts, srcs, 0):
        return
    destinations = [arrays.operand(dst, names[1].format(position), write=True) for position, dst in enumerate(dsts)]
    writes_host = any(destination.description.device == "cpu" for destination in destinations)
    sources = [source_for(*pair, names[0].format(at), writes_host) for at, pair in enumerate(zip(srcs, destinations))]
    # torch's lazy conjugate or negative bit is resolved into a temporary before a source is read, and applied to a
    # destination after the copy. One launch would then lose the order of the pairs.
    in_turn = len(dsts) > 1 and any(map(has_lazy_bit, dsts + srcs))
    if in_turn or not _assign_natively(destinations, sources):
        load_for_cuda("copy_pairs", *destinations, *sources)
        tasks = list(map(assignment, destinations, sources))
        for position, task in enumerate(tasks):
            try:
                prepared[task.request]
            except (ValueError, TypeError) as error:
                raise error if len(tasks) == 1 else type(error)(f"pair {position}: {error}") from None
        if in_turn:
            for dst, src in zip(dsts, srcs):
                assign_now(native.shared, (dst,), (src,))
            return
        # A destination's lazy bit can be applied only once the copy has ended.
        run_anywhere(tasks, waits=context.waits or any(map(has_lazy_bit, dsts)))
    for destination in destinations:
        destination.adapter.written(destination)


def source_for(src: Any, destination: Operand, name: str, writes_host: bool) -> Operand:
    """The operand to read for `src`. `writes_host` says whether any pair of the call writes to the host.

    A number is cast here and becomes a constant on the destination's device. So does a 0-d host array that is bound for
    a device, if nothing can change it before the copy runs.
    """
    _, _, dtype, device = destination.description
    if is_number(src):
        require_plain_bits(dtype, "dst")
        element = np.ndarray((), dtype, fill_bytes(src, dtype, name))
    else:
        source = arrays.operand(src, name)
        if device == "cpu" or source.description.device != "cpu" or source.description.shape:
            return source
        # An earlier pair may write it, and so may queued work if it is pinned.
        if not isinstance(src, np.generic) and (writes_host or map_to(source, destination)):
            return source
        element = copy_now(source.to_numpy(), unchanged, (), None, dtype)
    return arrays.operand(element) if device == "cpu" else destination.adapter.constant(destination, element)


def is_number(given: Any) -> bool:
    """Whether it is one of Python's numbers, which have no dtype. NumPy's float64 and complex128 only subclass them."""
    return isinstance(given, (int, float, complex)) and not isinstance(given, np.generic)


def _assign_natively(destinations: list[Operand], sources: list[Operand]) -> bool:
    read, written = as_ndarrays(sources), as_ndarrays(destinations, write=True)
    if read is None or written is None:
        return False
    copy_pairs = native.load("copy_pairs")
    if copy_pairs(native.shared, written, read, 0):
        return True
    if len(read) > 1 or not sources[0].adapter.may_overlap(sources[0], destinations[0]):
        return False
    whole = native.load("copy_view")(native.shared, *read, None, unchanged, (), None, None, None, None)
    return whole is not None and bool(copy_pairs(native.shared, written, (whole,), 0))


def assignment(destination: Operand, source: Operand) -> Task:
    target = destination.description
    request = Request(broadcast_to, (target.shape,), source.description, target, target.dtype, names=("src", "dst"))
    return Task(request, source, destination)


def finish(destination: Operand, out: ArrayT) -> ArrayT:
    destination.adapter.written(destination)
    return out
