"""What Python tells the native builtins, once for each kind of call, and loading those when they are first needed."""

import array
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from restride.arrays.dtypes import has_gaps, require_plain_bits, to_dtype
from restride.arrays.operand import MAX_RANK, Description
from restride.caches import Cache
from restride.jit import recipes
from restride.locks import import_late, uninterrupted
from restride.plan.assembly import Assembly
from restride.plan.conversion import find_conversion
from restride.plan.view import View
from restride.runtime.execute import backend_for
from restride.runtime.request import Change

_CUDA_QUEUE = "restride.backends.cuda.queue"

# The kinds of call that `run_parts` takes, and its `inputs`, `out`, `operation` and `arguments` for each.
(
    VIEW,  # the input, an array or None, a change of view, its arguments
    PAIRS,  # the sources, a tuple of destinations, None, None or (the most threads,)
    JOIN,  # the inputs, an array or None, None, (dim, whether that is a new dim)
    PLACEMENT,  # the inputs, an array or None, a placement, its arguments
    # In place of the operation, True says that the source's index holds a count for each item.
    INDEXED,  # the source, an array or None, None, (dims, the source's index, the destination's, the ignored entry)
    GATHER,  # the input, an array or None, None, (dim, the index)
    SPLIT,  # (the input,), a tuple of arrays or None, a list that gets the new pieces, (a size or a tuple of them, dim)
) = range(7)


class Context:
    """What a builtin looks up, or asks Python for: recipes, conversions and GPU queues.

    A compiled `Kernel` has a context of its own. Its `toolbox` has the CPU kernels that it may use, and `kernels` the
    GPU's. Its `admit(description, address)` raises to refuse an input, and is traced into the recipe.

    Unless the context `waits`, a copy between a GPU and pinned memory is only queued.
    """

    def __init__(
        self,
        toolbox: object = None,
        admit: Callable[[Description, int], None] | None = None,
        kernels: Hashable = None,
        waits: bool = True,
    ) -> None:
        self.toolbox, self._admit, self.waits = toolbox, admit, waits
        self.recipes, self.elements = Cache(lambda key: b""), Cache(_find_element)
        self.queues = Cache(lambda ordinal: import_late(_CUDA_QUEUE).queue_for(f"cuda:{ordinal}", kernels))

    def learn(self, key: tuple[Any, ...], arguments: tuple[Hashable, ...], rank: int, gpu: int, inputs: bytes) -> bytes:
        """The recipe under `key`, extended to a call that it does not cover, or empty if that call is refused.

        Native code calls this. `key` begins with the change and the dtype. `gpu` is the device's ordinal plus 1,
        or 0 for the CPU. `inputs` are int64s: the address, shape, strides and integer arguments.
        """

        def traced(numbers: Iterator[int]) -> list[Any]:
            address, *sizes = (next(numbers) for _ in range(1 + 2 * rank))
            source = Description(tuple(sizes[:rank]), tuple(sizes[rank:]), key[1], f"cuda:{gpu - 1}" if gpu else "cpu")
            if self._admit:
                self._admit(source, address)
            return outline(key[0], recipes.with_numbers(arguments, numbers), source)

        try:
            recipe = recipes.extend(self.recipes[key], traced, array.array("q", inputs))
        except (ValueError, IndexError, TypeError, OverflowError):
            return b""
        self.recipes.store(key, recipe)
        return recipe


def outline(change: Change, arguments: Any, source: Any) -> list[Any]:
    """A recipe's outputs, for native code to read.

    They are the first element's offset, the number of axes, the result's rank and shape, and then an `OutlineAxis` for
    each axis.
    """
    view: View | Assembly = change(View.whole(source.shape), *arguments)
    if isinstance(view, Assembly):
        return _outline_assembly(view, source.strides)
    shape, (offset, *strides) = view.shape, view.addresses(source.strides)
    if len(shape) > MAX_RANK:
        raise ValueError
    axes = zip(view.extents, strides, view.destination().axes)
    return [offset, view.rank, len(shape), *shape, *(n for *read, axis in axes for n in (*read, *axis.steps[0]))]


def _outline_assembly(assembly: Assembly, strides: Any) -> list[Any]:
    """An `_AssemblyOutline` of `native/assembly.py`, and a `_PartOutline` for each part."""
    if len(assembly.shape) > MAX_RANK:
        raise ValueError
    numbers = [len(assembly.parts), len(assembly.shape), *assembly.shape]
    for source, destination in assembly.parts:
        offset, *steps = source.addresses(strides) if source else [0] * (1 + destination.rank)
        numbers += [int(source is None), offset, destination.rank, *destination.origin]
        numbers += [n for axis, step in zip(destination.axes, steps) for n in (axis.extent, step, *axis.steps[0])]
    return numbers


def _find_element(key: tuple[np.dtype, Any, bool]) -> tuple[bytes, np.dtype | None] | None:
    """The bytes of a native `Element`, and the result's dtype. None leaves the call to Python.

    The dtype is None if `wanted` is a NumPy dtype already: the caller's own object is then used, with its metadata.
    """
    source, wanted, affine = key
    # Other ways to name a dtype may change their meaning.
    if not isinstance(wanted, str | type | np.dtype | getattr(sys.modules.get("torch"), "dtype", str)):
        return None
    try:
        require_plain_bits(source, "input")
        result = to_dtype(wanted)
        conversion = find_conversion(source, result, affine)
    except TypeError:
        return None
    is_object = isinstance(wanted, np.dtype)
    if source.itemsize == 0 or has_gaps(result) or (result.names and not is_object):
        return None
    sizes = (dtype.itemsize for dtype in (conversion or (source, result))[:2])
    return array.array(
        "q", (*sizes, import_late("restride.backends.nest").number_of(conversion))
    ).tobytes(), None if is_object else result


def _declining(*arguments: Any) -> Any:
    return None


shared, non_blocking = Context(), Context(waits=False)
# A builtin starts as a stub that declines every call, until it is loaded. So a program compiles only what it uses.
run_parts = copy_swizzled = _declining
_MODULES = {"copy_swizzled": "swizzled"}
_loaded_kinds: set[int] = set()
# Each lets native code read a library's arrays, if the program has imported that by now.
_connections: list[Callable[[], None]] = []


def load_parts(kind: int) -> Callable[..., Any]:
    """`run_parts`, ready for this kind of call."""
    if kind not in _loaded_kinds:
        _load_kind(kind)
    _connect()
    return run_parts


def load(name: str) -> Callable[..., Any]:
    """The other builtin called `name`."""
    if globals()[name] is _declining:
        _load(name)
    _connect()
    return globals()[name]  # type: ignore[no-any-return]


@uninterrupted
def _load_kind(kind: int) -> None:
    _prepare_cpu()
    globals()["run_parts"] = import_late("restride.runtime.native.run_parts").load(kind)
    _loaded_kinds.add(kind)


@uninterrupted
def _load(name: str) -> None:
    module = import_late(f"restride.runtime.native.{_MODULES[name]}")
    globals()[name] = _prepare_cpu().load_builtin(getattr(module, name), *getattr(module, "OPTIMISED", ()))


def _prepare_cpu() -> Any:
    cpu: Any = backend_for("cpu")
    arrays = import_late("restride.runtime.native.arrays")
    _connections[:] = arrays.connect_torch, arrays.connect_cupy
    shared.toolbox = non_blocking.toolbox = cpu.default_toolbox()
    return cpu


def _connect() -> None:
    for connect in _connections:
        connect()
