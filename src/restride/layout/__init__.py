"""CuTe-style layouts."""

from restride.layout.core import Layout

__all__ = ["Layout"]
