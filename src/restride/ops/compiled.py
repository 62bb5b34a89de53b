"""`restride.compile`: an operation bound to a layout, with all of its code ready."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.layout.core import Layout
from restride.locks import import_late
from restride.ops.routes import Call, Probe
from restride.ops.tensor import Tensor, from_dlpack, require_unswizzled
from restride.plan.nesting import TooManyPartsError
from restride.runtime import context as native
from restride.runtime.admission import Admission, spread
from restride.runtime.coefficients import fit_coefficients, read_coefficients, require_in_range, without_repeats
from restride.runtime.context import VIEW
from restride.runtime.dispatch import ArrayT, copy_declined
from restride.runtime.execute import backend_for
from restride.runtime.request import Request, changed_view, check

_NOT_ONE_VIEW = [f"restride.ops.{module}" for module in ("assembly", "indexed", "quantization")]


class Kernel:
    """Call it with any array that `layout` admits. It never compiles again, and can be pickled."""

    def __init__(self, call: Call, example: Any) -> None:
        require_unswizzled(example, "example", "compile")
        description = arrays.operand(example, "example").description
        if not isinstance(example, Tensor) and isinstance(description.strides, tuple):
            example = from_dlpack(example)
        admission = Admission(description, description.layout)
        if isinstance(example, Tensor):
            use_32bit_stride = bool(example._marked and example._marked.use_32bit_stride)
            admission = Admission(description, example.layout, use_32bit_stride, example.assumed_align or 1)
        given = read_coefficients(call.scale, call.bias)
        if given and any(without_repeats(values) is not values for values in given):
            given = fit_coefficients(given, changed_view(call.change, call.arguments, description).shape)
        scale, bias = (values.astype("float64") for values in given) if given else (None, None)
        dtype = None if call.dtype is None else to_dtype(call.dtype)
        require_in_range(given, description.dtype, description.dtype if dtype is None else dtype)
        self.__setstate__((call._replace(dtype=dtype, scale=scale, bias=bias), admission))

    def __getstate__(self) -> tuple[Call, Admission]:
        return self._call, self._admission

    def __setstate__(self, state: tuple[Call, Admission]) -> None:
        self._call, self._admission = call, admission = state
        shapes = None if call.scale is None else (call.scale.shape, call.bias.shape)
        request = Request(call.change, call.arguments, admission.example, dtype=call.dtype, coefficient_shapes=shapes)
        transfers, device, available = [check(request)], admission.example.device, None
        for similar in spread(admission.example, admission.layout):
            with contextlib.suppress(ValueError, IndexError):
                transfers.append(check(request._replace(source=similar)))
        with contextlib.suppress(TooManyPartsError):
            available = backend_for(device).preload(transfers, device)
        self._request = request._replace(available=available)
        self._run_parts = None
        if available is not None and device.startswith(("cpu", "cuda")):
            self._run_parts = native.load_parts(VIEW)
            import_late("restride.runtime.native.run_parts").add_repeat_cache()
            toolbox, kernels = (available, None) if device == "cpu" else (native.shared.toolbox, available)
            self._context = native.Context(toolbox, admission.require, kernels)

    @property
    def layout(self) -> Layout:
        """The layout, in elements, of the arrays that the kernel takes."""
        return self._admission.layout

    def __call__(self, array: ArrayT, out: ArrayT | None = None) -> ArrayT:
        change, arguments, _, dtype, scale, bias = self._call
        result: ArrayT | None = None
        if self._run_parts:
            result = self._run_parts(self._context, VIEW, array, out, change, arguments, dtype, scale, bias)
        if result is not None:
            return result
        require_unswizzled(array, "array", "a compiled kernel")
        source = arrays.operand(array, "array")
        self._admission.require(source.description, source.address if self._admission.alignment > 1 else 0)
        context = self._context if self._run_parts else native.shared
        return copy_declined(context, source, change, arguments, out, dtype, scale, bias, self._request.available)  # type: ignore[no-any-return]

    def export(
        self, folder: str | os.PathLike[str], name: str, target: str = "c", cpu: str | None = None
    ) -> list[Path]:
        """Write `name`.c, or `name`.o for an object target, and `name`.h into `folder`. Gives the two paths."""
        planning = import_late("restride.export.planning")
        coefficients = read_coefficients(self._call.scale, self._call.bias)
        job = planning.make_job(self._request, self.layout, coefficients, self._admission.alignment)
        return planning.write_files(job, folder, name, target, cpu)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        change, arguments, source, *_ = self._request
        return f"Kernel({change.__name__}{arguments} of {source.dtype} {self.layout})"


def compile(operation: Callable[..., Any], example: Any, /, *args: Any, **kwargs: Any) -> Kernel:
    """Compile `operation(array, *args, **kwargs)` for every array that the layout of `example` admits.

    `example` is a tensor from `from_dlpack`, or an array, whose layout is then all static.

    >>> images = restride.from_dlpack(np.empty((4, 6, 3), np.uint8)).mark_compact_shape_dynamic(mode=0)
    >>> to_planar = restride.compile(restride.permute_copy, images, (2, 0, 1))
    >>> to_planar(np.zeros((100, 6, 3), np.uint8)).shape
    (3, 100, 6)
    """
    name = getattr(operation, "__name__", repr(operation))
    single = callable(operation) and getattr(operation, "__module__", None) not in _NOT_ONE_VIEW
    call = operation(Probe(), *args, **kwargs) if single else None
    if not isinstance(call, Call):
        raise TypeError(f"operation={name} cannot be compiled: expected a single-input view, as permute_copy is")
    if call.out is not None:
        raise TypeError("out= belongs to each call of the kernel, not to compile")
    return Kernel(call, example)
