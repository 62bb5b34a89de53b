"""How each library does a case. A rival gives None for a case that it cannot do."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import restride
from restride.arrays.dtypes import to_torch
from restride.cli.bench.cases import Case

# Returns the result, which it writes to `out` if that was given.
Call = Callable[[], Any]
Rival = Callable[[Case, np.ndarray, np.ndarray | None, int], Call | None]


def _restride(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Call:
    restride.set_num_threads(threads)
    view, dtype = case.view(base), case.result_dtype if case.cast else None
    return lambda: restride.contiguous(view, out=out, dtype=dtype)


def _numpy(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Call:
    view, dtype = case.view(base), case.result_dtype

    def into_out() -> np.ndarray | None:
        np.copyto(out, view, casting="unsafe")  # type: ignore[arg-type]
        return out

    return into_out if out is not None else lambda: view.astype(dtype, order="C")


def _torch(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Call | None:
    torch = importlib.import_module("torch")
    torch.set_num_threads(threads)
    if not base.dtype.isnative:
        return None

    def wrap(array: np.ndarray) -> Any:
        return torch.from_numpy(array.view(np.uint8)).view(to_torch(array.dtype))

    # torch has no negative strides, so reversing is a copy of its own.
    reverses = case.index == np.s_[..., ::-1]
    tensor, dtype = wrap(base) if reverses else wrap(base)[case.index], to_torch(case.result_dtype)
    destination = None if out is None else wrap(out)
    permuted = tensor.permute(case.permutation) if case.permutation else tensor

    def call() -> Any:
        view = permuted
        if reverses:
            view = tensor.flip(-1).permute(case.permutation) if case.permutation else tensor.flip(-1)
        if destination is not None:
            return destination.copy_(view)
        return view.to(dtype, memory_format=torch.contiguous_format).contiguous()

    return call


def _opencv(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Call | None:
    cv2 = importlib.import_module("cv2")
    cv2.setNumThreads(threads)
    shape = case.view(base).shape
    if case.cast or base.itemsize > 8:
        return None
    kept = [dim for dim, extent in enumerate(base.shape) if extent > 1]
    order = tuple(kept.index(dim) for dim in case.permutation or range(base.ndim) if dim in kept)
    image = base.squeeze().view({1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}[base.itemsize])
    identity = tuple(range(image.ndim))

    def into(write: Callable[[np.ndarray], object]) -> Call:
        def call() -> np.ndarray:
            result = np.empty(shape, base.dtype) if out is None else out
            write(result.squeeze().view(image.dtype))
            return result

        return call

    if case.index == np.s_[..., ::-1] and order == identity:
        if image.shape[2:] == (3,) and image.itemsize < 8:
            return into(lambda result: cv2.cvtColor(image, cv2.COLOR_BGR2RGB, result))
        rows = image.reshape(-1, image.shape[-1])
        return into(lambda result: cv2.flip(rows, 1, result.reshape(rows.shape)))
    if case.index != (...,):
        return None
    if order == (2, 0, 1) and image.shape[2] <= 4:
        return into(lambda result: cv2.split(image, list(result)))
    if order == (1, 2, 0) and image.shape[0] <= 4:
        return into(lambda result: cv2.merge(list(image), result))
    if order == (1, 0) or (order == (1, 0, 2) and image.shape[2] <= 4):
        return into(lambda result: cv2.transpose(image, result))
    return None


def _ducc0(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Call | None:
    transpose = importlib.import_module("ducc0").misc.transpose
    view = case.view(base)
    if case.cast or base.dtype.name not in ("float32", "float64", "complex128"):
        return None
    return lambda: transpose(view, np.empty(view.shape, view.dtype) if out is None else out, threads)


def _xla(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Call | None:
    """XLA allocates its own results, and takes every core."""
    if out is not None or not base.dtype.isnative:
        return None
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    array = jax.device_put(base, jax.devices("cpu")[0])
    copy = jax.jit(lambda base: case.view(base).astype(case.result_dtype))
    return lambda: np.asarray(copy(array))


def installed_rivals() -> dict[str, Rival]:
    optional = {
        "torch": ("torch", _torch),
        "opencv": ("cv2", _opencv),
        "ducc0": ("ducc0", _ducc0),
        "xla": ("jax", _xla),
    }
    found = {name: rival for name, (module, rival) in optional.items() if importlib.util.find_spec(module)}
    return {"restride": _restride, "numpy": _numpy, **found}
