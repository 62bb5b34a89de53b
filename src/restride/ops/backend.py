"""Loading a backend when it is first needed."""

import functools
import importlib
from types import ModuleType

from restride.jit.lock import compile_lock


@functools.cache
def backend_for(device: str) -> ModuleType:
    """The `launch` module of the backend for a device such as "cpu"."""
    with compile_lock:
        return importlib.import_module(f"restride.backends.{device.partition(':')[0]}.launch")
