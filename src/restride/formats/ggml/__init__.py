"""GGUF's block types, with the bytes of ggml's reference quantisers. Each is a short subclass of `GgmlFormat`."""

from typing import TYPE_CHECKING

from restride.caches import cached
from restride.locks import import_late

if TYPE_CHECKING:
    from restride.formats.ggml.format import GgmlFormat

GGML_NAMES = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k")


@cached
def ggml_format(name: str) -> "GgmlFormat":
    """The format for one of `GGML_NAMES`. Its class has that name, in capitals."""
    module = import_late(f"{__name__}.{'k_quants' if name.endswith('k') else 'small_blocks'}")
    format: GgmlFormat = getattr(module, name.upper())()
    return format
