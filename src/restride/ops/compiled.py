"""`restride.compile`: an operation bound to a layout, with all of its code ready."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy import ndarray

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import Description
from restride.jit.lock import compile_lock
from restride.layout.core import Layout
from restride.ops import repeats
from restride.ops.admission import require_admitted, spread
from restride.ops.backend import backend_for
from restride.ops.coefficients import read_coefficients
from restride.ops.dispatch import ArrayT, deliver, prepare
from restride.ops.request import CACHED_PLANS, Prepared, Request, check
from restride.ops.routes import Call, Probe
from restride.ops.tensor import Tensor, from_dlpack, require_alignment
from restride.plan.storage import NotALayoutError


class Kernel:
    """Call it with any array that `layout` admits. It never compiles again."""

    def __init__(self, call: Call, example: Any) -> None:
        description = arrays.operand(example, "example").description
        if not isinstance(example, Tensor) and isinstance(description.strides, tuple):
            example = from_dlpack(example)
        tensor = example if isinstance(example, Tensor) else None
        self._layout = tensor.layout if tensor else description.layout
        self._alignment = tensor and tensor.assumed_align
        self._use_32bit_stride = bool(tensor and tensor._marked and tensor._marked.use_32bit_stride)
        given = read_coefficients(call.scale, call.bias)
        self._coefficients = given and (given[0].copy(), given[1].copy())
        request = Request(
            call.change,
            call.arguments,
            description,
            dtype=None if call.dtype is None else to_dtype(call.dtype),
            coefficient_shapes=given and (given[0].shape, given[1].shape),
        )
        transfers = [check(request)]
        for similar in spread(description, self._layout):
            with contextlib.suppress(ValueError, IndexError):
                transfers.append(check(request._replace(source=similar)))
        with contextlib.suppress(NotALayoutError):
            request = request._replace(available=backend_for(description.device).preload(transfers, description.device))
        self._request = request
        self._plain = given is None and self._alignment is None
        self._prepare = functools.lru_cache(maxsize=CACHED_PLANS)(self._admit)
        self._repeatable: repeats.Table = {}
        repeats.load()

    @property
    def layout(self) -> Layout:
        """The layout, in elements, of the arrays that the kernel takes."""
        return self._layout

    def __call__(self, array: ArrayT, out: ArrayT | None = None) -> ArrayT:
        found = None
        if type(array) is ndarray and self._plain:
            found = repeats.repeat(self._repeatable, array, out)
            if type(found) is ndarray:
                return found  # type: ignore[return-value]
        source = arrays.operand(array, "array")
        destination = None if out is None else arrays.operand(out, "out", write=True)
        request, prepared = self._prepare(source.description, destination and destination.description)
        repeats.remember(self._repeatable, found, prepared, array, out)
        if self._alignment:
            require_alignment(source, self._alignment)
        return deliver(request, prepared, source, destination, self._coefficients, out)

    def export(
        self, folder: str | os.PathLike[str], name: str, target: str = "c", cpu: str | None = None
    ) -> list[Path]:
        """Write `name`.c, or `name`.o for an object target, and `name`.h into `folder`. Gives the two paths."""
        with compile_lock:
            from restride.ops.export import make_job, write_files

        job = make_job(self._request, self._layout, self._coefficients, self._alignment or 1)
        return write_files(job, folder, name, target, cpu)

    def __repr__(self) -> str:
        change, arguments, source, *_ = self._request
        return f"Kernel({change.__name__}{arguments} of {source.dtype} {self._layout})"

    def _admit(self, source: Description, destination: Description | None) -> tuple[Request, Prepared]:
        require_admitted(source, self._request.source, self._layout, self._use_32bit_stride)
        request = self._request._replace(source=source, destination=destination)
        return request, prepare(request)


def compile(operation: Callable[..., Any], example: Any, /, *args: Any, **kwargs: Any) -> Kernel:
    """Compile `operation(array, *args, **kwargs)` for every array that the layout of `example` admits.

    `example` is a tensor from `from_dlpack`, or an array, whose layout is then all static.

    >>> images = restride.from_dlpack(np.empty((4, 6, 3), np.uint8)).mark_compact_shape_dynamic(mode=0)
    >>> to_planar = restride.compile(restride.permute_copy, images, (2, 0, 1))
    >>> to_planar(np.zeros((100, 6, 3), np.uint8)).shape
    (3, 100, 6)
    """
    name = getattr(operation, "__name__", repr(operation))
    single = callable(operation) and name not in ("cat", "stack", "copyto")
    call = operation(Probe(), *args, **kwargs) if single else None
    if not isinstance(call, Call):
        raise TypeError(f"operation={name} cannot be compiled: expected one of restride's single-input operations")
    if call.out is not None:
        raise TypeError("out= belongs to each call of the kernel, not to compile")
    return Kernel(call, example)
