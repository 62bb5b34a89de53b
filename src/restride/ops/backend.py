"""What a backend offers, and loading one when it is first needed."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, cast

from restride import backends
from restride.jit.lock import compile_lock
from restride.plan.transfer import Transfer


class Backend(Protocol):
    """The module `restride.backends.<kind>.launch`, for devices named "<kind>" or "<kind>:<which>"."""

    def prepare(self, transfer: Transfer, device: str, available: Any) -> Callable[..., bool]:
        """Give `launch(source, destination, coefficients)`, or raise `NotALayoutError` to ask for a temporary.

        Its arguments are the operands' handles, and 0 or a NumPy table of scales and biases. It returns False, with
        nothing written, if the two sides may overlap; a fourth argument promises that they do not.
        """

    def preload(self, transfers: Sequence[Transfer], device: str) -> Hashable:
        """Compile for these and for any like them. `prepare` compiles nothing when given the result as `available`."""

    def describe(self, transfer: Transfer, device: str) -> tuple[dict[str, str], Callable[[], str]]:
        """The decisions that `prepare` would take, and a function that gives the generated code."""


@functools.cache
def backend_kinds() -> list[str]:
    packages = (module.name for module in pkgutil.iter_modules(backends.__path__))
    return [name for name in packages if name != "c"]  # C is exported, never launched


@functools.cache
def backend_for(device: str) -> Backend:
    with compile_lock:
        return cast(Backend, importlib.import_module(f"restride.backends.{device.partition(':')[0]}.launch"))
