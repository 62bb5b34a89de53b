"""The quantised formats. Each is a short subclass of `Format`, from which every backend generates its code."""

from restride.formats.float8 import Float8
from restride.formats.format import E8M0, FLOAT32, Format
from restride.formats.int4 import AsymmetricInt4, Int4
from restride.formats.int8 import Int8
from restride.formats.microscaling import Mxfp4, Mxfp8
from restride.formats.nvfp4 import Nvfp4

__all__ = ["E8M0", "FLOAT32", "FORMATS", "Format", "format_name"]

FORMATS: dict[str, Format] = {
    "float8_e4m3fn": Float8(),
    "int8": Int8(),
    "mxfp8": Mxfp8(),
    "mxfp4": Mxfp4(),
    "int4": Int4(FLOAT32),
    "int4_asymmetric": AsymmetricInt4(FLOAT32),
    "nvfp4": Nvfp4(FLOAT32),
}


def format_name(given: object, others: tuple[str, ...] = ()) -> str:
    """The key in `FORMATS`, or one of `others`, for a name as it may be typed or a torch dtype that has such a name."""
    name = str(given).strip().lower().removeprefix("torch.")
    if name not in FORMATS and name not in others:
        raise ValueError(f"format={given!r} is unknown: expected one of {', '.join([*FORMATS, *others])}")
    return name
