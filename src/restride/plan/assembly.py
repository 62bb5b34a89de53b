"""Results that are put together from parts: padded, rolled, or made from a list of arrays.

A placement, such as `padded`, says where one input goes. Like a change of view, the same code runs on integers, traced
integers and torch's symbols.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from restride.layout.expression import product
from restride.plan import pattern as patterns
from restride.plan.view import Axis, View

MAX_PARTS = 4096
PAD_MODES = ("constant", "reflect", "replicate", "circular")
NUMPY_PAD_MODES = ("edge", "wrap", "symmetric")


class Part(NamedTuple):
    """Two views with the same extents. Without a source, the destination is filled with a constant."""

    source: View | None
    destination: View


class Assembly(NamedTuple):
    """The shape of the result, and the parts of it that one input accounts for. No two parts meet."""

    shape: tuple[Any, ...]
    parts: list[Part]


# `placement(view, position, count, within, *arguments)`, for the input at `position` in a list of `count`. `within` is
# empty, unless the inputs have asked for different shapes: then it is the largest extent of each dim.
Placement = Callable[..., Assembly]


class _Band(NamedTuple):
    """Along one dim, `length` places of the result from `place` on take the input's `start`, `start + step`, ..."""

    place: Any
    length: Any
    start: Any
    step: int = 1


def padded(view: View, position: int, count: int, within: Any, pad: Sequence[Any], mode: str) -> Assembly:
    pairs, extents = pad_pairs(pad, view.rank), cast(Any, view.extents)
    if mode in NUMPY_PAD_MODES and len(pad) == 2 and view.rank > 1 and not _is_nested(pad):
        raise ValueError(
            f"pad={tuple(pad)} with mode={mode!r} is ambiguous, since NumPy pads every dim by it and torch the last: "
            f"expected {(tuple(pad),)} for every dim, or a pair for each, such as ((0, 0), (1, 2))"
        )
    # torch refuses to reflect more than once, and NumPy goes on.
    is_periodic = mode in ("wrap", "symmetric") or (mode == "reflect" and _is_nested(pad))
    pad_dim, mode = _repeat_dim if is_periodic else _pad_dim, "replicate" if mode == "edge" else mode
    bands = [pad_dim(dim, extent, pair[0], pair[1], mode) for dim, (extent, pair) in enumerate(zip(extents, pairs))]
    shape = tuple(extent + before + after for extent, (before, after) in zip(extents, pairs))
    parts = _crossed(view, shape, bands)
    if mode == "constant":
        parts += _fills_around(View.whole(shape), [body[:2] for (body,) in bands])
    return Assembly(shape, parts)


def pad_pairs(pad: Sequence[Any], rank: int) -> list[Any]:
    """The widths before and after each dim, from torch's flat `pad` or from NumPy's pairs."""
    if _is_nested(pad):
        if len(pad) not in (1, rank) or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pad):
            raise ValueError(f"pad={tuple(pad)} does not fit: expected a pair for each of the {rank} dims, or one pair")
        if any(width < 0 for pair in pad for width in pair):
            raise ValueError(f"pad={tuple(pad)} has a negative width: expected 0 or more (only a flat pad crops)")
        return list(pad) * (rank if len(pad) == 1 else 1)
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise ValueError(f"pad={tuple(pad)} has {len(pad)} entries: expected a pair for each of up to {rank} dims")
    return [(0, 0)] * (rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]


def _is_nested(pad: Sequence[Any]) -> bool:
    return any(isinstance(entry, tuple) for entry in pad)


def _repeat_dim(dim: int, extent: Any, before: Any, after: Any, mode: str) -> list[_Band]:
    """NumPy's modes that lay copies of the dim side by side, as many as it takes. Two mirror every other copy."""
    if before < 0 or after < 0:
        raise ValueError(f"pads of {before} and {after} crop dim {dim}: expected 0 or more with mode={mode!r}")
    if extent == 0 and (before > 0 or after > 0):
        raise ValueError(f"dim {dim} is empty, so mode={mode!r} has nothing to pad it with: expected pads of 0")
    if extent <= 1:
        return _pad_dim(dim, extent, before, after, "replicate")
    # A reflection leaves out the element at the mirror.
    skipped = int(mode == "reflect")
    period, bands = extent - skipped, [_Band(before, extent, 0)]
    _limit_parts((before + after) // period)
    for width, is_before in ((before, True), (after, False)):
        done, is_mirrored = 0, mode != "wrap"
        while done < width:
            length = min(period, width - done)
            if is_before:
                start = skipped + length - 1 if is_mirrored else period - length
            else:
                start = period - 1 if is_mirrored else skipped
            place = before - done - length if is_before else before + extent + done
            bands.append(_Band(place, length, start, -1 if is_mirrored else 1))
            done, is_mirrored = done + length, mode != "wrap" and not is_mirrored
    return bands


def _pad_dim(dim: int, extent: Any, before: Any, after: Any, mode: str) -> list[_Band]:
    start, end = max(-before, 0), extent + min(after, 0)
    if extent + before + after < 0 or (end < start and mode in ("constant", "circular")):
        raise ValueError(f"pads of {before} and {after} crop more than dim {dim} has: its extent is {extent}")
    bands = [_Band(max(before, 0), max(end - start, 0), start)]
    if mode == "constant" or (before <= 0 and after <= 0):
        return bands
    most = extent - 1 if mode == "reflect" else end - start if mode == "circular" else None if extent else 0
    if most is not None and max(before, after) > most:
        raise ValueError(f"pads of {before} and {after} are too wide to {mode} dim {dim}: expected at most {most}")
    # A crop may reach into the other side's padding.
    head, tail = before + min(end, 0), after - max(start - extent, 0)
    if mode == "reflect":
        starts, step = (before, extent - 2 - after + tail), -1
    else:
        starts, step = ((0, extent - 1), 0) if mode == "replicate" else ((end - before, start), 1)
    edges = _Band(0, head, starts[0], step), _Band(extent + before + after - tail, tail, starts[1], step)
    return bands + [edge for edge in edges if edge.length > 0]


def rolled(view: View, position: int, count: int, within: Any, shifts: Sequence[int], dims: Sequence[int]) -> Assembly:
    """Without `dims`, the elements move as if the array were flat."""
    if len(shifts) != max(len(dims), 1):
        wanted = f"one shift for each of dims={tuple(dims)}" if dims else "one shift, without dims"
        raise ValueError(f"shifts={tuple(shifts)} has {len(shifts)} entries: expected {wanted}")
    shape: Any = view.extents
    totals = [0] * view.rank
    for shift, dim in zip(shifts, dims):
        totals[view.wrap(dim)] += shift
    if 0 in shape:
        return Assembly(shape, [])
    if dims:
        return Assembly(shape, _crossed(view, shape, [_roll_dim(n, total % n) for n, total in zip(shape, totals)]))
    # Add the shift to each index, digit by digit. What wraps around in one dim moves one further in the next.
    rest: Any = shifts[0]
    boxes: list[tuple[list[_Band], int]] = [([], 0)]
    for extent in reversed(shape):
        digit, rest = rest % extent, rest // extent
        boxes = [
            ([band, *inner], wraps)
            for inner, carry in boxes
            for wraps, band in enumerate(_roll_dim(extent, digit + carry))
            if band.length
        ]
        _limit_parts(len(boxes))
    return Assembly(shape, [_part(view, shape, box) for box, _ in boxes])


def rolled_in_memory(view: View, position: int, count: int, within: Any, shift: Any) -> Assembly:
    """`rolled` without dims, as two long runs along the innermost dim.

    The runs go past that dim's extent and on through memory, so both arrays must be C-ordered.
    """
    size: Any = product(view.extents)
    # A dim of extent 1 may have any stride, even in a C-ordered array.
    dim = next((dim for dim in reversed(range(view.rank)) if view.extents[dim] != 1), 0)

    def run(start: Any, length: Any) -> View:
        return View((Axis(length, ((dim, 1),)),), (*view.origin[:dim], start, *view.origin[dim + 1 :]))

    bands = _roll_dim(size, shift % size) if size else []
    return Assembly(view.extents, [Part(run(start, length), run(place, length)) for place, length, start, _ in bands])


def _roll_dim(extent: Any, shift: Any) -> list[_Band]:
    return [_Band(shift, extent - shift, 0), *([_Band(0, shift, extent - shift)] if shift else [])]


def unfolded(view: View, position: int, count: int, within: Any, *windows: Sequence[Any]) -> Assembly:
    """`im2col`. `windows` has the kernel's size, the dilation, the padding and the stride, for height and for width."""
    extents: Any = view.extents
    if view.rank not in (3, 4) or 0 in extents[-3:]:
        raise ValueError("input is no image: expected (channels, height, width), none of them 0, or a batch of such")
    for name, values, least in zip(("kernel_size", "dilation", "padding", "stride"), windows, (1, 1, 0, 1)):
        if len(values) != 2 or values[0] < least or values[1] < least:
            raise ValueError(f"{name}={tuple(values)} does not fit: expected one or two integers of {least} or more")
    shape, channel, dims = unfolded_shape(extents, *windows), view.rank - 3, list(zip(extents[-2:], *windows))
    counts = [_count_windows(*dim) for dim in dims]
    if counts[0] < 1 or counts[1] < 1:
        raise ValueError(f"kernel_size={tuple(windows[0])}, dilated, does not fit the padded input: expected less")
    # The axes end in: channel, the kernel's row and column, and the window's row and column.
    whole = View.whole(shape).split(channel + 1, counts).split(channel, (extents[channel], *windows[0]))
    rows, columns = bands = [_window_bands(*dim) for dim in dims]
    _limit_parts(len(rows) * len(columns))
    parts = []
    for box in itertools.product(*bands):
        source, block = view, whole
        for at, (first, length, first_tap, taps) in reversed(list(enumerate(box))):
            (_, _, dilation, padding, stride), axis = dims[at], view.axes[channel + 1 + at]
            axes = axis.scaled(taps, dilation), axis.scaled(length, stride)
            source = source.replace(channel + 1 + at, axes, first * stride + first_tap * dilation - padding)
            block = block.window(channel + 3 + at, first, length)
        body = [*((0, extent) for extent in extents[: channel + 1]), *(band[2:] for band in box)]
        parts += _fills_around(block, body)
        if all(taps > 0 for *_, taps in box):
            block = block.window(channel + 1, *box[0][2:]).window(channel + 2, *box[1][2:])
            parts.append(Part(source.permute([*range(channel + 1), *(channel + at for at in (1, 3, 2, 4))]), block))
    return Assembly(shape, parts)


def unfolded_shape(shape: Sequence[Any], *windows: Sequence[Any]) -> tuple[Any, ...]:
    rows, columns = (_count_windows(*dim) for dim in zip(shape[-2:], *windows))
    return *shape[:-3], shape[-3] * windows[0][0] * windows[0][1], rows * columns


def _count_windows(extent: Any, size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    return (extent + 2 * padding - dilation * (size - 1) - 1) // stride + 1


def _window_bands(extent: Any, size: Any, dilation: Any, padding: Any, stride: Any) -> list[tuple[Any, Any, Any, Any]]:
    """Runs of windows that have the same taps inside the input: the first window and their number, and so for taps."""
    bands: list[tuple[Any, Any, Any, Any]] = []
    window, count = 0, _count_windows(extent, size, dilation, padding, stride)
    while window < count:
        start = window * stride - padding
        first, end = (min(max(-((start - edge) // dilation), 0), size) for edge in (0, extent))
        # The run ends where the tap before `first` enters the input, or the one before `end` leaves it.
        taps = [(tap - 1, edge) for tap, edge in ((first, 0), (end, extent)) if tap > 0]
        stop = min([count, *(-((tap * dilation - padding - edge) // stride) for tap, edge in taps)])
        bands.append((window, stop - window, first, end - first))
        _limit_parts(len(bands))
        window = stop
    return bands


def stacked(
    view: View, position: Any, count: int, within: Any, first: Sequence[int], text: str, lengths: Any, repeats: int
) -> Assembly:
    """`rearrange`, or with `repeats` `repeat`, of a list that stands for the first dim of the pattern `text`.

    `first` is the shape of the first input.
    """
    if view.extents != tuple(first):
        raise ValueError(f"its shape is {view.extents}: expected {tuple(first)}, like the first array")
    # Treat the position in the list as one more coordinate of the input. Then fix the axes that walk along it at
    # `position`, which leaves this input's part.
    listed = view.rank
    stack = View((Axis(count, ((listed, 1),)), *view.axes), (*view.origin, 0))
    source = (patterns.repeat if repeats else patterns.rearrange)(stack, text, lengths)
    shape, destination = source.shape, source.destination()
    for at, (extent, steps) in reversed(list(enumerate(source.axes))):
        if steps and steps[0][0] == listed:
            source, destination = source.replace(at, []), destination.replace(at, [], position // steps[0][1] % extent)
    return Assembly(shape, [Part(View(source.axes, source.origin[:-1]), destination)])


def collated(
    view: View, position: int, count: int, within: Any, text: str | None, lengths: Any, size: Sequence[int] | None
) -> Assembly:
    source = view if text is None else patterns.rearrange(view, text, lengths)
    item: Any = source.shape
    size = tuple(within[1:] or item if size is None else size)
    if len(size) != len(item) or any(extent > most for extent, most in zip(item, size)):
        raise ValueError(f"it gives an item of shape {item}: expected one that fits in {size}")
    slot = body = View.whole((count, *size)).replace(0, [], position)
    for dim, extents in reversed(list(enumerate(source.grouped_extents()))):
        body = body.window(dim, 0, item[dim]).split(dim, extents)
    fills = _fills_around(slot, [(0, extent) for extent in item])
    return Assembly((count, *size), [Part(source.with_axes(source.axes), body), *fills])


def _crossed(view: View, shape: Sequence[Any], bands: list[list[_Band]]) -> list[Part]:
    """A part for each way to choose one band along every dim."""
    _limit_parts(math.prod(map(len, bands)))
    return [_part(view, shape, box) for box in itertools.product(*bands)]


def _limit_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise ValueError(f"the result would have over {MAX_PARTS} parts: expected narrower pads, or fewer dims")


def _part(source: View, shape: Sequence[Any], box: Sequence[_Band]) -> Part:
    destination = View.whole(shape)
    for dim, (place, length, start, step) in enumerate(box):
        source = source.replace(dim, [source.axes[dim].scaled(length, step) if step else Axis(length)], start)
        destination = destination.window(dim, place, length)
    return Part(source, destination)


def _fills_around(whole: View, body: Sequence[tuple[Any, Any]]) -> list[Part]:
    """The fills that cover `whole` outside `body`, which has a start and a length for each dim.

    Outer dims are filled first, across the full width of the inner ones, which gives the longest runs.
    """
    fills = []
    for dim, (start, length) in enumerate(body):
        for first, count in ((0, start), (start + length, whole.extents[dim] - start - length)):
            if count > 0:
                fills.append(Part(None, whole.window(dim, first, count)))
        whole = whole.window(dim, start, length)
    return fills


# A custom op of torch cannot take a function, so it takes a placement's name. Exported programs store these names.
PLACEMENTS: dict[str, Placement] = {
    placement.__name__: placement for placement in (padded, rolled, unfolded, stacked, collated)
}


def place_all(placement: Placement, arguments: Sequence[Any], shapes: Sequence[Sequence[Any]]) -> list[Assembly]:
    """One assembly for each input, all with the same shape."""

    def place(position: int, within: tuple[Any, ...]) -> Assembly:
        try:
            return placement(View.whole(shapes[position]), position, len(shapes), within, *arguments)
        except (ValueError, IndexError) as error:
            name = f"array {position} of the list" if placement in (stacked, collated) else "input"
            raise type(error)(f"{error} ({name} has shape {tuple(shapes[position])})") from None

    assemblies = [place(position, ()) for position in range(len(shapes))]
    if all(assembly.shape == assemblies[0].shape for assembly in assemblies):
        return assemblies
    if len(ranks := {len(assembly.shape) - 1 for assembly in assemblies}) > 1:
        raise ValueError(f"the arrays give items of {min(ranks)} and of {max(ranks)} dims: expected the same number")
    largest = tuple(map(max, zip(*(assembly.shape for assembly in assemblies))))
    return [place(position, largest) for position in range(len(shapes))]
