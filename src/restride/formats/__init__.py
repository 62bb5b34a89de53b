"""The quantised formats. Each is a short subclass of `Format`, from which every backend generates its code."""

from restride.caches import OnDemand, cached
from restride.formats.format import FLOAT32, Format, RoundedFormat
from restride.locks import import_late

__all__ = ["FLOAT32", "FORMATS", "PAIRS", "Format", "format_name", "load_format"]


@cached
def load_format(path: str) -> Format:
    """The one instance of a class of this package, such as "int8.Int8"."""
    module, name = path.split(".")
    kind = getattr(import_late(f"restride.formats.{module}"), name)
    return kind(FLOAT32) if issubclass(kind, RoundedFormat) else kind()  # type: ignore[no-any-return]


# A format's module is imported when it is first used, since some need ml_dtypes.
FORMATS = OnDemand(
    {
        "float8_e4m3fn": "float8.Float8",
        "int8": "int8.Int8",
        "mxfp8": "microscaling.Mxfp8",
        "mxfp4": "microscaling.Mxfp4",
        "int4": "int4.Int4",
        "int4_asymmetric": "int4.AsymmetricInt4",
        "nvfp4": "nvfp4.Nvfp4",
    },
    load_format,
)
# The formats whose scale is a pair, and what its second array is.
PAIRS = {"int4_asymmetric": "zero_point", "nvfp4": "global_scale"}


def format_name(given: object, others: tuple[str, ...] = ()) -> str:
    """The key in `FORMATS`, or one of `others`, for a name as it may be typed or a torch dtype that has such a name."""
    name = str(given).strip().lower().removeprefix("torch.")
    if name not in FORMATS.names and name not in others:
        raise ValueError(f"format={given!r} is unknown: expected one of {', '.join([*FORMATS.names, *others])}")
    return name
