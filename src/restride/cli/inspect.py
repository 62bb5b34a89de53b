"""`restride inspect`."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from restride.cli.options import AsJson, one_line_errors, parse_integers
from restride.cli.tables import across_layers, counted, printable, table
from restride.files import file_formats
from restride.files.protocol import Options
from restride.files.summary import contents_of
from restride.files.type_names import parse_type

# The settings of a quantization_config that say what the format is. The rest are mostly lists of layers.
_SETTINGS = (
    *("quant_method", "quant_algo", "format", "fmt", "types", "bits", "num_bits", "type", "strategy", "group_size"),
    *("weight_block_size", "block_structure"),
)
_SHOWN_VALUES = 10


def inspect(
    path: Annotated[str, typer.Argument(help="Any file or folder that `convert` reads.")],
    as_json: AsJson = False,
    shape: Annotated[str | None, typer.Option(help="Read the input as raw data of this shape, and of --dtype.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The type of raw data.")] = None,
    offset: Annotated[int, typer.Option(help="The bytes to skip at the start of raw data.")] = 0,
) -> None:
    """Show the tensors that a file or a folder holds, reading only its headers."""
    with one_line_errors():
        if dtype is not None and shape is None:
            raise ValueError("--dtype is for raw input: expected --shape with it")
        options = Options(
            shape=None if shape is None else parse_integers(shape, "--shape"),
            dtype=None if dtype is None else parse_type(dtype, "--dtype", ".npy"),
            offset=offset,
        )
        contents = contents_of(file_formats.read(path, options))
        typer.echo(json.dumps(contents, indent=2) if as_json else "\n".join(_lines(contents)))


def _lines(contents: dict[str, Any]) -> Iterator[str]:
    tensors, values = contents["tensors"], contents["values"]
    groups = across_layers((each["name"], (each["dtype"], tuple(each["shape"]), each["bytes"])) for each in tensors)
    rows = [
        (name, f"{count:,}", kind, str(shape), decimal(count * size)) for name, count, (kind, shape, size) in groups
    ]
    yield table(["tensor", "count", "type", "shape", "size"], rows)
    yield ""
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor["dtype"]] += tensor["bytes"]
    totals = counted(len(tensors), "tensor"), counted(contents["total_elements"], "element")
    lines = [
        f"{contents['path']} ({contents['format']}): {', '.join(totals)}, {decimal(contents['total_bytes'])}",
        f"types: {', '.join(f'{kind} {decimal(size)}' for kind, size in sizes.most_common()) or 'none'}",
        f"quantisation: {_described(contents['quantization'])}",
        *(f"value {name:.100} = {json.dumps(values[name]):.200}" for name in list(values)[:_SHOWN_VALUES]),
    ]
    if len(values) > _SHOWN_VALUES:
        lines.append(f"and {counted(len(values) - _SHOWN_VALUES, 'more value')}, which --json lists")
    yield from map(printable, [*lines, *contents["notes"]])


def _described(quantization: dict[str, Any] | None) -> str:
    if quantization is None:
        return "none"
    groups = quantization.get("config_groups")
    inner = [each.get("weights") for each in groups.values() if isinstance(each, dict)] if type(groups) is dict else []
    levels = [level for level in (quantization, *inner) if isinstance(level, dict)]
    settings = (f"{key}={level[key]!s:.100}" for level in levels for key in _SETTINGS if level.get(key))
    return ", ".join(dict.fromkeys(settings)).replace("'", "") or "of an unknown kind, which --json shows"
