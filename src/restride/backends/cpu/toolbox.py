"""The generated code that the native planner may choose from: it asks with a `Key`, and Python compiles."""

import sys
from collections.abc import Callable
from typing import TypeAlias

from restride.backends.cpu import draft
from restride.backends.cpu.batch import Piece
from restride.backends.cpu.copy_driver import GatherDriver, IndexedDriver, generate_driver
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.kernels.moves import Generic, Plain, Rows, StreamedRows
from restride.backends.cpu.kernels.shuffle import Shuffle, make_shuffle
from restride.backends.cpu.kernels.stores import Arguments, Hints, Stores
from restride.backends.cpu.kernels.strips import Strips
from restride.backends.cpu.kernels.transpose import Interleave, Transpose
from restride.backends.cpu.tuning import LINE, Tuning, tuning_for
from restride.backends.cpu.vectors import previous_power_of_two
from restride.backends.nest import conversions
from restride.caches import Cache
from restride.jit import cache, compiler
from restride.jit.code import I64, POINTER, VOID, Code
from restride.jit.target import Target, host_target

AnyKernel: TypeAlias = Shuffle | Transpose | Strips | Interleave | Rows | StreamedRows | Plain | Generic

# Code is never unloaded.
_kernels: dict[tuple[AnyKernel, Hints, Target], int] = {}


class Toolbox(Cache):
    """From a key's bytes to those of its `Tools`, or to None if the planner must choose again.

    A look-up compiles nothing: it finds the code that is loaded or on disk. The planner calls `compile` for the rest,
    once that pays. Given `drivers`, it offers only those drivers and the kernels that are loaded already.
    """

    def __init__(self, target: Target, tuning: bytes, drivers: frozenset[Flush | None] | None = None) -> None:
        super().__init__(lambda packed: self._find(packed, may_compile=drivers is not None))
        self.target, self.tuning, self._drivers = target, tuning, drivers

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def compile(self, packed: bytes, may_defer: bool) -> object:
        """Nothing can be compiled while Python exits. With `may_defer`, the tools then stay empty."""
        if may_defer and sys.is_finalizing():
            return self[packed]
        return self.store(packed, self._find(packed, may_compile=True))

    def _find(self, packed: bytes, may_compile: bool) -> bytearray | None:
        key = draft.Key.unpack(packed)
        if key.kind == draft.GATHER:
            chunk = previous_power_of_two(key.width)
            gather = GatherDriver(chunk, chunk == key.width, conversions[key.conversion], key.indexed == 2)
            return bytearray(draft.Tools.pack(driver=load_driver(gather, self.target, may_compile)))
        kernel, hints, flush = read_key(key)
        if self._drivers is not None and flush not in self._drivers:
            return None
        # Code is never unloaded, so past `max_kernels` a new pattern takes the nearest loaded kernel.
        is_full = (
            isinstance(kernel, Shuffle | Transpose | Strips | Interleave)
            and len(_kernels) >= Tuning.unpack(self.tuning).max_kernels
        )
        if not is_full and self._drivers is None:
            address = load_kernel(kernel, hints, self.target, may_compile)
        elif not (address := _nearest_loaded(kernel, hints, self.target)):
            return None
        driver = IndexedDriver(flush, key.indexed == 2) if key.indexed else flush
        return bytearray(
            draft.Tools.pack(driver=address and load_driver(driver, self.target, may_compile), kernel=address)
        )


def host_toolbox(target: Target | None = None, **changes: int) -> Toolbox:
    target = target or host_target()
    tuned = tuning_for(host_target("host").cpu) | changes
    return Toolbox(
        target, Tuning.pack(vector_bytes=target.vector_bytes, two_source_unit=target.two_source_unit, **tuned)
    )


def read_key(key: draft.Key) -> tuple[AnyKernel, Hints, Flush | None]:
    conversion, staged = conversions[key.conversion], key.stores >= draft.STAGED
    stores = Stores() if staged else Stores(conversion, key.stores == draft.LINES)
    kernel: AnyKernel
    match key.kind:
        case draft.SHUFFLE if key.rows:
            kernel = Interleave(key.width, key.rows, key.vector_bytes)
        case draft.SHUFFLE:
            kernel = make_shuffle(key, stores)
        case draft.TRANSPOSE if key.vector_bytes:
            kernel = Strips(key.width, key.rows, key.vector_bytes)
        case draft.TRANSPOSE:
            kernel = Transpose(key.width, key.step, key.rows, key.columns, min(key.stores, draft.STAGED))
        case draft.ROWS:
            kernel = StreamedRows(key.step, key.vector_bytes) if key.step else Rows(stores)
        case draft.GENERIC:
            kernel = Generic(stores.conversion)
        case _:
            kernel = kernel_for_any_strides(key.width)
    flush = Flush(conversion, key.stores == draft.STREAMED, bool(key.scatter), bool(key.varying))
    return kernel, Hints(key.level, bool(key.aligns), bool(key.writes_ahead)), flush if staged else None


def kernel_for_any_strides(width: int) -> AnyKernel:
    chunk = previous_power_of_two(width)
    return Rows(Stores()) if width >= LINE else Plain(chunk, chunk == width)


def _nearest_loaded(best: AnyKernel, hints: Hints, target: Target) -> int:
    ranked = [
        (
            kernel.rows * kernel.columns if isinstance(kernel, Transpose | Strips) else 0,
            kernel == best,
            its_hints == hints,
            address,
        )
        for (kernel, its_hints, its_target), address in _kernels.copy().items()
        if its_target == target and (kernel == best or _has_smaller_tiles(kernel, best))
    ]
    return max(ranked)[-1] if ranked else 0


def _has_smaller_tiles(kernel: AnyKernel, best: AnyKernel) -> bool:
    """Whether `kernel` is the transposition `best` with tiles no larger, and so can stand in for it."""
    return (
        isinstance(best, Transpose | Strips)
        and isinstance(kernel, Transpose | Strips)
        and (kernel.width, kernel.step) == (best.width, best.step)
        and draft.LINES not in (kernel.stores, best.stores)
        and kernel.rows <= best.rows
        and kernel.columns <= best.columns
    )


def kernel_code(kernel: AnyKernel, hints: Hints, target: Target) -> Code:
    code = Code()
    with code.function("fill", VOID, POINTER, POINTER, POINTER, I64, POINTER, I64, I64) as parameters:
        source, destination, piece, ahead, table, row, write_ahead = parameters
        kernel.generate(
            Arguments(source, destination, Piece.load(piece), ahead, table, row, write_ahead, hints), target
        )
    return code


def load_kernel(kernel: AnyKernel, hints: Hints, target: Target, may_compile: bool = True) -> int:
    address = _load(repr((kernel, hints)), lambda: str(kernel_code(kernel, hints, target)), target, "fill", may_compile)
    return address and _kernels.setdefault((kernel, hints, target), address)


def load_driver(driver: Flush | IndexedDriver | GatherDriver | None, target: Target, may_compile: bool = True) -> int:
    def generate() -> str:
        code = Code()
        if isinstance(driver, IndexedDriver | GatherDriver):
            driver.generate(code, target)
        else:
            generate_driver(code, driver, target)
        return str(code)

    return _load(repr(driver), generate, target, "drive", may_compile)


def _load(identity: str, generate: Callable[[], str], target: Target, name: str, may_compile: bool) -> int:
    """0 if the code would have to be compiled, and may not be."""
    if address := compiler.load_generated(identity, generate if may_compile else None, target, name):
        cache.loaded_kernels.add(address)
    return address
