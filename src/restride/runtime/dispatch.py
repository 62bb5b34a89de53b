"""The way in for every copy that autograd and tracers need not see.

A call goes to the builtin `run_parts`. If that declines, adapters describe the arrays once, and `_retry` enters the
builtin once more with NumPy views of them. What is left goes to the Python engine, which raises any error.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from restride import arrays
from restride.arrays.dtypes import require_plain_bits, to_dtype
from restride.arrays.operand import Operand
from restride.arrays.torch import TorchAdapter, has_lazy_bit
from restride.caches import Cache
from restride.plan.assembly import Placement
from restride.plan.changes import broadcast_to, unchanged
from restride.plan.conversion import promote
from restride.runtime import context as native
from restride.runtime.assembly import check_inputs, run_join, run_placement, run_split
from restride.runtime.coefficients import fill_bytes, read_coefficients, require_in_range, shapes_of, without_repeats
from restride.runtime.context import GATHER, INDEXED, JOIN, PAIRS, PLACEMENT, SPLIT, VIEW, Context
from restride.runtime.execute import Task, allocate_and_run, prepared
from restride.runtime.gather import run_gather
from restride.runtime.host_device import map_to, run_anywhere
from restride.runtime.indexed import Dims, read_index, run_scatter, run_selection
from restride.runtime.indexed_transfer import find_route
from restride.runtime.request import Change, Request, check

ArrayT = TypeVar("ArrayT")

_checked = Cache(check)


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
    result = native.run_parts(native.shared, VIEW, input, out, change, arguments, dtype, scale, bias)
    if result is None:
        result = copy_declined(native.shared, arrays.operand(input), change, arguments, out, dtype, scale, bias)
    return result  # type: ignore[no-any-return]


def copy_declined(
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
    """The rest of `copy_now`, after the builtin has declined. `available` is as in `Request`."""
    destination = _describe_out(out)
    if result := _retry(context, VIEW, [source], destination, change, arguments, dtype, scale, bias):
        return _hand_over(result, source, out)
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
    if coefficients:
        _checked[request]  # the shapes must fit as they were given
        coefficients = without_repeats(coefficients[0]), without_repeats(coefficients[1])
        request = request._replace(coefficient_shapes=shapes_of(coefficients))
    if destination:
        run_anywhere([Task(request, source, destination, coefficients)])
    return _hand_over(destination or allocate_and_run(request, source, coefficients), source, out)


def assign_now(
    context: Context, dsts: tuple[Any, ...], srcs: tuple[Any, ...], names: tuple[str, str] = ("src", "dst")
) -> None:
    """`copyto` for each pair in order. `names` may have a `{}` for the pair's position."""
    if dsts and not native.run_parts(context, PAIRS, srcs, dsts):
        assign_declined(context, dsts, srcs, names)


def assign_declined(context: Context, dsts: tuple[Any, ...], srcs: tuple[Any, ...], names: tuple[str, str]) -> None:
    """The rest of `assign_now`, after the builtin has declined."""
    destinations = [arrays.operand(dst, names[1].format(position), write=True) for position, dst in enumerate(dsts)]
    writes_host = any(destination.description.device == "cpu" for destination in destinations)
    sources = [source_for(*pair, names[0].format(at), writes_host) for at, pair in enumerate(zip(srcs, destinations))]
    # torch's lazy conjugate or negative bit is resolved into a temporary before a source is read, and applied to a
    # destination after the copy. One launch would then lose the order of the pairs.
    in_turn = len(dsts) > 1 and any(map(has_lazy_bit, dsts + srcs))
    if in_turn or not _retry(context, PAIRS, sources, destinations):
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


def join_now(tensors: Sequence[Any], dim: int, new_dim: bool, out: Any, dtype: Any) -> Any:
    """`cat`, or with `new_dim`, `stack`."""
    result = native.run_parts(native.shared, JOIN, tuple(tensors), out, None, (dim, new_dim), dtype)
    return join_declined(tensors, dim, new_dim, out, dtype) if result is None else result


def join_declined(tensors: Sequence[Any], dim: int, new_dim: bool, out: Any, dtype: Any) -> Any:
    """The rest of `join_now`, after the builtin has declined."""
    sources, dtype = _describe_inputs(tensors, [f"tensors[{position}]" for position in range(len(tensors))], dtype)
    destination = _describe_out(out)
    result = _retry(native.shared, JOIN, sources, destination, None, (dim, new_dim), dtype)
    return _hand_over(result or run_join(sources, destination, dim, new_dim, dtype), sources[0], out)


def assemble_now(
    inputs: Sequence[Any],
    placement: Placement,
    arguments: tuple[Hashable, ...],
    out: Any = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    value: Any = None,
) -> Any:
    """`scale` and `bias` broadcast against the result, and leave alone what is filled with `value`."""
    made = native.run_parts(
        native.shared, PLACEMENT, tuple(inputs), out, placement, arguments, dtype, scale, bias, value
    )
    if made is not None:
        return made
    names = ["input"] if len(inputs) == 1 else [f"arrays[{position}]" for position in range(len(inputs))]
    (sources, dtype), destination = _describe_inputs(inputs, names, dtype), _describe_out(out)
    options = placement, arguments, dtype, scale, bias, value
    result = _retry(native.shared, PLACEMENT, sources, destination, *options)
    return _hand_over(result or run_placement(sources, destination, *options), sources[0], out)


def split_declined(input: Any, sizes: Any, dim: int, outs: tuple[Any, ...] | None, dtype: Any) -> tuple[Any, ...]:
    """`split_copy`, after the builtin has declined it, perhaps only because it had not been loaded."""
    source, made = arrays.operand(input), list[Any]()
    is_native = source.description.device.startswith(("cpu", "cuda"))
    if is_native and native.load_parts(SPLIT)(native.shared, SPLIT, (input,), outs, made, (sizes, dim), dtype):
        return outs or tuple(made)
    given = None if outs is None else [arrays.operand(out, f"out[{at}]", write=True) for at, out in enumerate(outs)]
    pieces = run_split(source, given, sizes, dim, dtype)
    return tuple([_hand_over(piece, source, out) for piece, out in zip(pieces, outs or [None] * len(pieces))])


def gather_now(input: Any, dim: int, index: Any, out: Any, dtype: Any) -> Any:
    made = native.run_parts(native.shared, GATHER, input, out, None, (dim, index), dtype)
    if made is not None:
        return made
    source, destination = arrays.operand(input), _describe_out(out)
    route = find_route(source, destination or source)
    entries = read_index(index, "index", route)
    result = _retry(native.shared, GATHER, [source], destination, None, (dim, _index_on_host(entries)), dtype)
    return _hand_over(result or run_gather(source, destination, route, dim, entries, dtype), source, out)


def index_select_now(
    input: Any, dim: Dims, index: Any, out: Any = None, dtype: Any = None, scale: Any = None, bias: Any = None
) -> Any:
    made = native.run_parts(native.shared, INDEXED, input, out, None, (dim, index, None, None), dtype, scale, bias)
    if made is not None:
        return made
    source, destination = arrays.operand(input), _describe_out(out)
    route = find_route(source, destination or source)
    entries = read_index(index, "index", route)
    arguments = dim, _index_on_host(entries), None, None
    result = _retry(native.shared, INDEXED, [source], destination, None, arguments, dtype, scale, bias)
    return _hand_over(
        result or run_selection(source, destination, route, dim, entries, dtype, scale, bias), source, out
    )


def index_copyto_now(
    dst: Any,
    dim: Dims,
    index: Any,
    src: Any,
    src_index: Any,
    ignore_index: int | None,
    scale: Any,
    bias: Any,
    non_blocking: bool = False,
) -> None:
    context, arguments = native.non_blocking if non_blocking else native.shared, (dim, src_index, index, ignore_index)
    # To the builtin, None would mean no index or a result to allocate.
    is_scatter = dst is not None and index is not None
    if is_scatter and native.run_parts(context, INDEXED, src, dst, None, arguments, None, scale, bias) is dst:
        return
    destination = arrays.operand(dst, "dst", write=True)
    source = source_for(src, destination, "src", False) if is_number(src) else arrays.operand(src, "src")
    if is_number(src) and destination.description.device.startswith("cuda"):
        # A constant travels among a plain copy's parameters, where an indexed kernel cannot read it.
        constant, source = source, source.adapter.allocate(source, (), source.description.dtype)
        run_anywhere([assignment(source, constant)])
    if has_lazy_bit(destination.owner):
        # `written` conjugates or negates all of a tensor, so all of it has to be written.
        if destination.owner is not dst:
            raise ValueError("the buffer of dst is a lazy conjugate or negative: expected a resolved tensor")
        resolved = dst.resolve_conj().resolve_neg()
        index_copyto_now(resolved, dim, index, src, src_index, ignore_index, scale, bias)
        return assign_now(native.shared, (dst,), (resolved,))
    device = destination.description.device
    if source.description.device != device and "cpu" not in (source.description.device, device):
        raise ValueError(f"src is on {source.description.device}: expected {device}, like dst, or the host")
    route = find_route(source, destination)
    entries = read_index(index, "index", route)
    rows = None if src_index is None else read_index(src_index, "src_index", route)
    arguments = dim, rows and _index_on_host(rows), _index_on_host(entries), ignore_index
    if not _retry(context, INDEXED, [source], destination, None, arguments, None, scale, bias):
        run_scatter(source, destination, route, dim, rows, entries, ignore_index, scale, bias, context.waits)
    destination.adapter.written(destination)


def _retry(
    context: Context,
    kind: int,
    sources: list[Operand],
    destination: Operand | list[Operand] | None,
    operation: Any = None,
    arguments: Any = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    value: Any = None,
) -> Operand | None:
    """The one fallback: enter the builtin with NumPy views of the arrays, if all are on the CPU and have strides.

    Gives the array that it wrote, which for pairs is the first, or None if the call is left to the Python engine.
    """
    destinations = destination if isinstance(destination, list) else [destination] if destination else []
    described = [side.description for side in sources + destinations]
    if not all(device == "cpu" and isinstance(strides, tuple) for _, strides, _, device in described):
        if any(device.startswith("cuda") for *_, device in described):
            # The builtin reads torch's and CuPy's arrays itself, so the next such call need not come here.
            native.load_parts(kind)
        return None
    inputs = (
        sources[0].to_numpy() if kind in (VIEW, INDEXED, GATHER) else tuple([source.to_numpy() for source in sources])
    )
    outs = tuple([side.to_numpy(write=True) for side in destinations])
    out, results = outs if kind == PAIRS else outs[0] if outs else None, list(destinations)

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The result belongs to the first input's library, which the builtin cannot tell from a NumPy view."""
        results.append(sources[0].adapter.allocate(sources[0], shape, dtype))
        return results[-1].to_numpy(write=True)

    options = operation, arguments, dtype, scale, bias, value, allocate
    return None if native.load_parts(kind)(context, kind, inputs, out, *options) is None else results[0]


def _describe_inputs(inputs: Sequence[Any], names: list[str], dtype: Any) -> tuple[list[Operand], Any]:
    """The operands, and the result's dtype. How dtypes are promoted depends on the inputs' library."""
    sources = list(map(arrays.operand, inputs, names))
    check_inputs(sources, names)
    if dtype is None:
        are_tensors = all(isinstance(source.adapter, TorchAdapter) for source in sources)
        dtype = promote([source.description.dtype for source in sources], are_tensors)
    return sources, dtype


def _describe_out(out: Any) -> Operand | None:
    return None if out is None else arrays.operand(out, "out", write=True)


def _index_on_host(index: Operand) -> Any:
    """A NumPy view for `_retry`. An index on a GPU stays an operand, which the builtin declines."""
    return index.to_numpy() if index.description.device == "cpu" else index


def _hand_over(result: Operand, like: Operand, out: Any) -> Any:
    """What the call returns: `out`, or the new `result` as an array of the library of `like`."""
    if out is None:
        return like.adapter.publish(result, like)
    return finish(result, out)


def finish(destination: Operand, out: ArrayT) -> ArrayT:
    destination.adapter.written(destination)
    return out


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


def assignment(destination: Operand, source: Operand) -> Task:
    target = destination.description
    request = Request(broadcast_to, (target.shape,), source.description, target, target.dtype, names=("src", "dst"))
    return Task(request, source, destination)
