"""PyTorch's view operations that are made from `View`'s own, with PyTorch's rules for their arguments."""

from collections.abc import Sequence

from restride.layout.expression import Size, maximum, minimum
from restride.plan.view import Axis, View


def unchanged(view: View) -> View:
    return view


def transpose(view: View, dim0: int, dim1: int) -> View:
    first, second = _as_vector(view).wrap(dim0, "dim0"), _as_vector(view).wrap(dim1, "dim1")
    return view.permute([second if dim == first else first if dim == second else dim for dim in range(view.rank)])


def narrow(view: View, dim: int, start: int, length: int) -> View:
    dim = view.wrap(dim)
    extent = view.extents[dim]
    if length < 0:
        raise ValueError(f"length={length} is negative: expected 0 or more")
    first = extent + start if start < 0 else start
    view = view.require(
        extent - abs(start),
        IndexError,
        lambda: f"start={start} is out of range for dim {dim}: expected {-extent} to {extent}",
    ).require(
        extent - first - length,
        ValueError,
        lambda: f"length={length} from start={start} runs past the end of dim {dim}: expected at most {extent - first}",
    )
    return view.window(dim, first, length)


def expand(view: View, size: Sequence[int]) -> View:
    def message() -> str:
        return (
            f"size={tuple(size)} does not fit: expected new dims first, then for each of the input's dims its extent "
            "or -1, or any extent in place of a 1"
        )

    added = len(size) - view.rank
    if added < 0 or any(extent < (0 if dim < added else -1) for dim, extent in enumerate(size)):
        raise ValueError(message())
    shape = [view.extents[dim - added] if extent == -1 else extent for dim, extent in enumerate(size)]
    return view.broadcast(shape, message)


def broadcast_to(view: View, shape: Sequence[int]) -> View:
    """NumPy's rule for an assignment, which also drops leading dims of extent 1."""
    while view.rank > len(shape) and view.extents[0] == 1:
        view = view.select(0, 0)
    return view.broadcast(shape, lambda: f"src does not broadcast to dst's shape {shape}: expected equal extents, or 1")


def unfold(view: View, dimension: int, size: int, step: int) -> View:
    vector = _as_vector(view)
    dim = vector.wrap(dimension, "dimension")
    axis = vector.axes[dim]
    if step <= 0:
        raise ValueError(f"step={step} is not positive: expected 1 or more")
    vector = vector.require(
        axis.extent - size if size >= 0 else -1,
        ValueError,
        lambda: f"size={size} does not fit dim {dim}: expected 0 to {axis.extent}",
    )
    windows = vector.window(dim, 0, (axis.extent - size) // step + 1, step)
    return windows.with_axes([*windows.axes[: view.rank], Axis(size, axis.steps)])


def diagonal(view: View, offset: int, dim1: int, dim2: int) -> View:
    rows, columns = view.wrap(dim1, "dim1"), view.wrap(dim2, "dim2")
    if rows == columns:
        raise ValueError(f"dim1={dim1} and dim2={dim2} are the same dim: expected two different ones")
    skipped, kept = (columns, rows) if offset > 0 else (rows, columns)
    length = minimum(view.extents[kept], view.extents[skipped] - abs(offset))
    view = view.window(skipped, abs(offset), length)
    others = [axis for dim, axis in enumerate(view.axes) if dim not in (rows, columns)]
    along = Axis(maximum(length, 0) if offset else length, view.axes[rows].steps + view.axes[columns].steps)
    return view.with_axes([*others, along])


def flip(view: View, dims: Sequence[int]) -> View:
    wrapped = [_as_vector(view).wrap(dim, f"dims[{position}]") for position, dim in enumerate(dims)]
    if len(set(wrapped)) != len(wrapped):
        raise ValueError(f"dims={tuple(dims)} repeats a dim: expected each at most once")
    for dim in wrapped if view.rank else ():
        view = view.window(dim, view.extents[dim] - 1, view.extents[dim], -1)
    return view


def repeat_interleave(view: View, repeats: int, dim: int | None) -> View:
    if repeats < 0:
        raise ValueError(f"repeats={repeats} is negative: expected 0 or more")
    if dim is None:
        return view.with_axes([*view.axes, Axis(repeats)]).merge([view.rank + 1])
    dim = view.wrap(dim)
    return view.replace(dim, [view.axes[dim], Axis(repeats)]).merge([1 + (at == dim) for at in range(view.rank)])


def split_sizes(shape: Sequence[int], sizes: int | Sequence[int], dim: int) -> list[int]:
    """The extents along `dim` of the pieces of `split_copy`."""
    extent = shape[View.whole(shape).wrap(dim)]
    if isinstance(sizes, Sequence):
        if any(size < 0 for size in sizes) or sum(sizes) != extent:
            raise ValueError(
                f"the sections {tuple(sizes)} do not make dim {dim}: expected sizes that add up to {extent}"
            )
        return list(sizes)
    if sizes < 0 or (sizes == 0 and extent != 0):
        raise ValueError(f"split_size={sizes} is not positive: expected 1 or more")
    return [min(sizes, extent - start) for start in range(0, extent, sizes)] if extent else [0]


def pixel_shuffle(view: View, upscale_factor: int) -> View:
    batch = _image_batch_rank(view, "upscale_factor", upscale_factor)
    view, channels = _divide(view, batch, upscale_factor**2, f"the square of upscale_factor={upscale_factor}")
    view = view.split(batch, (channels, upscale_factor, upscale_factor))
    return view.permute([*range(batch), *(batch + dim for dim in (0, 3, 1, 4, 2))]).merge([*[1] * batch, 1, 2, 2])


def pixel_unshuffle(view: View, downscale_factor: int) -> View:
    batch = _image_batch_rank(view, "downscale_factor", downscale_factor)
    for dim in (batch + 2, batch + 1):
        view, extent = _divide(view, dim, downscale_factor, f"downscale_factor={downscale_factor}")
        view = view.split(dim, (extent, downscale_factor))
    return view.permute([*range(batch), *(batch + dim for dim in (0, 2, 4, 1, 3))]).merge([*[1] * batch, 3, 1, 1])


def _as_vector(view: View) -> View:
    """Some operations take a 0-d array as having one dim."""
    return view if view.rank else view.with_axes([Axis(1)])


def _image_batch_rank(view: View, name: str, factor: int) -> int:
    if view.rank < 3:
        raise ValueError(f"input has {view.rank} dims: expected at least 3, as (..., channels, height, width)")
    if factor <= 0:
        raise ValueError(f"{name}={factor} is not positive: expected 1 or more")
    return view.rank - 3


def _divide(view: View, dim: int, divisor: int, what: str) -> tuple[View, Size]:
    extent = view.extents[dim]
    checked = view.require(
        -(extent % divisor), ValueError, lambda: f"dim {dim} has extent {extent}: expected a multiple of {what}"
    )
    return checked, extent // divisor


def given_view(whole: View, view: View) -> View:
    """The change of view for a caller that has worked out `view` already."""
    return view
