"""What a kernel is asked, and what it answers."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from restride.backends.cpu.boxes import Loop
from restride.jit.code import Value
from restride.jit.target import Target


class Problem(NamedTuple):
    """`loops` are in destination order, innermost first, and copy elements of `width` bytes.

    The first `contiguous` loops together walk through the destination without a gap. If `staged`, the kernel
    writes to scratch, which is aligned and in L1.
    """

    loops: Sequence[Loop]
    width: int
    contiguous: int
    run_bytes: int
    staged: bool
    target: Target
    # The kernels that may be used, if no more may be compiled.
    available: Collection[object] | None


class Kernel(Protocol):
    """A hashable description of generated code. `str()` says what it does."""

    @property
    def kind(self) -> str: ...

    def __hash__(self) -> int: ...

    def generate(self, source: Value, destination: Value, arguments: Value, ahead: Value, target: Target) -> None: ...


class Fit(NamedTuple):
    """A kernel, the smallest piece that suits it, and how to pack its arguments for that piece or a larger one."""

    kernel: Kernel
    piece: list[int]
    pack: Callable[[Sequence[Loop], int], list[int]]
