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
from restride.runtime.prepared import backend_for
from restride.runtime.request import Change

_LAUNCHER = "restride.backends.cuda.launcher"


class Context:
    """`admit(description, address)` may refuse an input by raising. The sizes that it compares are traced too.

    `kernels` limits a GPU as `toolbox` may limit the CPU. Unless it `waits`, a copy between a GPU and pinned memory is
    only queued.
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
        self.launchers = Cache(lambda ordinal: import_late(_LAUNCHER).launcher_for(f"cuda:{ordinal}", kernels))

    def learn(self, key: tuple[Any, ...], arguments: tuple[Hashable, ...], rank: int, gpu: int, inputs: bytes) -> bytes:
        """The recipe under `key`, extended to a call that it does not cover. It is empty if that call is refused."""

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
    """The first element's offset, the number of axes, the result's rank and shape, and then each axis."""
    view: View | Assembly = change(View.whole(source.shape), *arguments)
    if isinstance(view, Assembly):
        return _outline_assembly(view, source.strides)
    shape, (offset, *strides) = view.shape, view.addresses(source.strides)
    if len(shape) > MAX_RANK:
        raise ValueError
    axes = zip(view.extents, strides, view.destination().axes)
    return [offset, view.rank, len(shape), *shape, *(n for *read, axis in axes for n in (*read, *axis.steps[0]))]


def _outline_assembly(assembly: Assembly, strides: Any) -> list[Any]:
    """The rank and the shape, and the number of parts. Then for each part: whether it is a fill, its offset in the
    input, its number of axes, where it begins in the result, and each axis."""
    if len(assembly.shape) > MAX_RANK:
        raise ValueError
    numbers = [len(assembly.shape), *assembly.shape, len(assembly.parts)]
    for source, destination in assembly.parts:
        offset, *steps = source.addresses(strides) if source else [0] * (1 + destination.rank)
        numbers += [int(source is None), offset, destination.rank, *destination.origin]
        numbers += [n for axis, step in zip(destination.axes, steps) for n in (axis.extent, step, *axis.steps[0])]
    return numbers


def _find_element(key: tuple[np.dtype, Any, bool]) -> tuple[bytes, np.dtype | None] | None:
    """A native `Element`, and the dtype that `wanted` names. If it is one itself, each call's own object is used."""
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
# Until `load` has been called for one, it leaves every call to Python. So a program compiles only those that it uses.
copy_view = copy_pairs = join = assemble = copy_indexed = copy_swizzled = _declining
_MODULES = {
    "copy_view": "views",
    "copy_pairs": "lists",
    "join": "lists",
    "assemble": "assemble",
    "copy_indexed": "indexed",
    "copy_swizzled": "swizzled",
}
# Each lets native code read a library's arrays, if the program has imported that by now.
_connections: list[Callable[[], None]] = []


def load(name: str) -> Callable[..., Any]:
    """One of the builtins."""
    if globals()[name] is _declining:
        _load(name)
    for connect in _connections:
        connect()
    return globals()[name]  # type: ignore[no-any-return]


@uninterrupted
def _load(name: str) -> None:
    cpu: Any = backend_for("cpu")
    module = import_late(f"restride.runtime.native.{_MODULES[name]}")
    objects, cupy = (import_late(f"restride.runtime.native.{library}") for library in ("objects", "cupy"))
    _connections[:] = objects.connect_torch, cupy.connect_cupy
    shared.toolbox = non_blocking.toolbox = cpu.default_toolbox()
    globals()[name] = cpu.load_builtin(getattr(module, name), *getattr(module, "OPTIMISED", ()))
