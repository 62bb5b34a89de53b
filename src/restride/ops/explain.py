"""What the library would do, and what it has compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple

from restride import arrays
from restride.arrays.dtypes import to_dtype
from restride.jit import cache
from restride.ops.tensor import require_unswizzled
from restride.plan.changes import unchanged
from restride.plan.nesting import TooManyPartsError
from restride.plan.plan import format_decisions
from restride.runtime import context
from restride.runtime.execute import backend_for, backend_kinds, prepared
from restride.runtime.request import Request, check


class Explanation:
    """`str()` gives the plan's decisions."""

    def __init__(self, decisions: dict[str, str], generate: Callable[[], str]) -> None:
        self._decisions, self._generate = decisions, generate

    @property
    def source(self) -> str:
        """The generated code: for the CPU, assembly."""
        return self._generate()

    def __repr__(self) -> str:
        return format_decisions(self._decisions)


class CacheInfo(NamedTuple):
    kernels: int
    plans: int


def explain(input: Any, *, out: Any = None, target: str = "cpu", dtype: Any = None) -> Explanation:
    """Say how `contiguous(input, out=out, dtype=dtype)` would run, without running it."""
    for name, given in ("input", input), ("out", out):
        require_unswizzled(given, name, "explain")
    source = arrays.operand(input).description
    destination = None if out is None else arrays.operand(out, "out", write=True).description
    return explain_request(
        Request(unchanged, (), source, destination, None if dtype is None else to_dtype(dtype)), target
    )


def explain_request(request: Request, target: str = "cpu") -> Explanation:
    device = str(target).strip().lower()
    if device.partition(":")[0] not in backend_kinds():
        raise ValueError(f"target={target!r} is unknown: expected one of {', '.join(backend_kinds())}")
    if request.source.device != "cpu" and device in ("cpu", request.source.device.partition(":")[0]):
        device = request.source.device
    try:
        return Explanation(*backend_for(device).describe(check(request), device))
    except TooManyPartsError as reason:
        return Explanation({"kernel": f"one copy to a C-ordered temporary and one from it: {reason}"}, str)


def cache_info() -> CacheInfo:
    """`kernels`: distinct kernels that this process has compiled or loaded. `plans`: recipes and copies it holds."""
    return CacheInfo(len(cache.loaded_kernels), len(prepared) + len(context.shared.recipes))
