"""The operations that copy into existing arrays, or take lists of arrays. Each list is one launch."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from restride.ops.arguments import array_tuple, integer
from restride.ops.tensor import Tensor, unwrapped
from restride.ops.torch.tracing import is_traced, must_record
from restride.runtime import context as native
from restride.runtime.calls import ArrayT, assign_now
from restride.runtime.joins import join_now
from restride.runtime.swizzled import assign_swizzled


def copyto(dst: Any, src: Any, *, non_blocking: bool = False) -> None:
    """Copy `src` into `dst`, broadcasting it by NumPy's rules and casting it to the dtype of `dst`.

    `src` may be a number, which must fit that dtype. One of the two may be on the host and the other on a GPU. With
    `non_blocking`, a copy between a GPU and pinned memory is only queued.
    """
    if type(dst) is not ndarray and is_traced(dst):
        from restride.ops.torch import calls

        calls.copyto((dst,), (src,))
    elif not native.copy_pairs(context := native.non_blocking if non_blocking else native.shared, (dst,), (src,), 0):
        if type(dst) is Tensor and (swizzled := dst._swizzled):
            done = native.copy_swizzled(context.toolbox, swizzled.plans[True], swizzled.array, src)
        elif type(src) is Tensor and (swizzled := src._swizzled):
            done = native.copy_swizzled(context.toolbox, swizzled.plans[False], dst, swizzled.array)
        else:
            return assign_now(context, (dst,), (src,))
        if not done:
            assign_swizzled(context, [unwrapped(dst)], [unwrapped(src)], ("src", "dst"))


def copyto_many(dsts: Sequence[Any], srcs: Sequence[Any], *, non_blocking: bool = False) -> None:
    """`copyto` for each pair in order, in one launch where nothing overlaps. All pairs are checked first.

    >>> pages = np.zeros((3, 2), int)
    >>> restride.copyto_many([pages[2], pages[0]], [np.array([1, 2]), np.array([3, 4])])
    >>> pages.tolist()
    [[3, 4], [0, 0], [1, 2]]
    """
    dsts, srcs = array_tuple(dsts, "dsts"), array_tuple(srcs, "srcs")
    if len(dsts) != len(srcs):
        raise ValueError(f"dsts has {len(dsts)} arrays and srcs has {len(srcs)}: expected one source for each")
    if dsts and is_traced(dsts[0]):
        from restride.ops.torch import calls

        calls.copyto(dsts, srcs)
    elif dsts:
        context = native.non_blocking if non_blocking else native.shared
        if native.copy_pairs(context, dsts, srcs, 0):
            return
        names = "srcs[{}]", "dsts[{}]"
        if any(type(side) is Tensor and side._swizzled for side in dsts + srcs):
            assign_swizzled(context, list(map(unwrapped, dsts)), list(map(unwrapped, srcs)), names)
        else:
            assign_now(context, dsts, srcs, names)


def cat(tensors: Sequence[ArrayT], dim: int = 0, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Join `tensors` along an existing dimension. Dtypes are promoted as in NumPy, or for torch tensors as in torch."""
    return _join(tensors, dim, False, out, dtype)


def stack(tensors: Sequence[ArrayT], dim: int = 0, *, out: ArrayT | None = None, dtype: Any = None) -> ArrayT:
    """Join `tensors`, all of one shape, along a new dimension. Dtypes are promoted as in `cat`."""
    return _join(tensors, dim, True, out, dtype)


def _join(tensors: Sequence[ArrayT], dim: int, new_dim: bool, out: ArrayT | None, dtype: Any) -> ArrayT:
    tensors = array_tuple(tensors, "tensors", may_be_empty=False)
    dim = integer(dim, "dim")
    # Try the builtin before `must_record`: it declines a tensor that needs a gradient, and checks faster than Python.
    result: ArrayT | None = None
    if not is_traced(tensors[0]):
        result = native.join(native.shared, tensors, dim, new_dim, out, dtype, None)
    if result is not None:
        return result
    if must_record(tensors[0], tensors):
        from restride.ops.torch import calls

        return calls.join(tensors, dim, new_dim, out, dtype)  # type: ignore[no-any-return]
    return join_now(tensors, dim, new_dim, out, dtype)  # type: ignore[no-any-return]
