"""What a backend offers."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from restride.arrays.operand import Operand
from restride.layout.core import Layout
from restride.plan.index import Gather
from restride.plan.plan import Transfer

if TYPE_CHECKING:
    from restride.formats.quantization import Quantization


class PreparedCopy(NamedTuple):
    """One copy of a launch: what `prepare` gave, the operands' handles, and the table of scales and biases.

    The table is a NumPy array, or a handle if the transfer says that it is on the device.
    """

    prepared: Any
    source: Any
    destination: Any
    table: Any = None


class Backend(Protocol):
    """The module `restride.backends.<kind>.launch`, for devices named "<kind>" or "<kind>:<which>"."""

    def prepare(self, transfer: Transfer, device: str, available: Any) -> object:
        """Do all that needs no addresses, or raise `TooManyPartsError` to ask for a temporary."""

    def launch(self, copies: Sequence[PreparedCopy], device: str) -> None:
        """Run the copies, in any order or all at once. None of them writes an element that any reads or writes."""

    def preload(self, transfers: Sequence[Transfer], device: str) -> Hashable:
        """Compile for `transfers`, and for other sizes of the first. Gives an `available` for `prepare`.

        With that, `prepare` compiles nothing.
        """

    def describe(self, transfer: Transfer, device: str) -> tuple[dict[str, str], Callable[[], str]]:
        """The decisions that a launch would take, and a function that gives the generated code."""


class GatheringBackend(Protocol):
    """The module `restride.backends.<kind>.gather` of a GPU: copies through an index."""

    def walks(self, layout: Layout, is_indexed: bool) -> bool:
        """Whether `run` takes an array with this nested layout. Any other goes through a temporary."""

    def run(
        self,
        job: Gather,
        handles: Sequence[Any],
        indices: Sequence[Any],
        table: Any,
        device: str,
        allocate: Callable[[int], Operand | None],
    ) -> None:
        """Queue the copy. `handles` and `indices` are the source's and the destination's.

        `table` is as in `PreparedCopy`.
        An index is None, a handle, or a C-ordered NumPy array. An item with an entry out of range is skipped, or
        zeros if the job `clears`, and a later call reports it. `allocate(nbytes)` gives memory from the arrays'
        library, or None if it cannot.
        """


class QuantizingBackend(Protocol):
    """The module `restride.backends.<kind>.quantization`, which a kind of device need not have."""

    def run(self, job: "Quantization", handles: Sequence[Any], device: str, allocate: Callable[[int], Any]) -> None:
        """`handles` are the values, the data and the planes, all apart. `allocate(nbytes)` gives a handle."""


class Buffer(Protocol):
    """Memory that data passes through between the host and a device. Only one of the two may use it at a time."""

    nbytes: int

    def for_host(self) -> np.ndarray:
        """Wait until the device is done with it, and give its bytes: to write, or after a download, to read."""

    def for_device(self, like: Any, uploaded: int) -> AbstractContextManager[Any]:
        """Gives a handle on the buffer, for use in the same launches as the handle `like`.

        The launches may read the first `uploaded` bytes that the host wrote. If `uploaded` is 0, they write what the
        host then reads.
        """

    def download(self, nbytes: int) -> None:
        """Start bringing the first `nbytes` that the device wrote to the host."""


class Bridge(Protocol):
    """The module `restride.backends.<kind>.bridge` of a GPU: its ways to and from host memory."""

    # Whether its kernels have all the casts that the CPU's have.
    HAS_EVERY_CAST: bool

    def map(self, address: int, span: tuple[int, int], like: Any, device: str) -> Any:
        """A handle on host memory, for use in the same launches as the handle `like`.

        None if kernels cannot reach it.
        """

    def settle(self, handles: Sequence[Any], hosts: Sequence[object], waits: bool, device: str) -> None:
        """After launches on handles from `map`: wait for them, or else keep `hosts` alive until they end."""

    def borrow(self, like: Any, device: str) -> AbstractContextManager[list[Buffer]]:
        """Gives two buffers. The borrower reorders the list, so that the one which was used last comes last."""
