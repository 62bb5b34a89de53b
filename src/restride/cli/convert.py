"""`restride convert`."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated

import typer

from restride import rules
from restride.cli.cluster import dask_executor
from restride.cli.options import one_line_errors, parse_axes, parse_integers
from restride.cli.tables import fates_table, summary_lines
from restride.files.convert import convert_path, progress_bar, rehearse
from restride.files.file_formats import FILE_FORMATS, recognise
from restride.files.framing import format_suffix
from restride.files.gguf.mixes import MIXES
from restride.files.interrupts import Interrupts
from restride.files.protocol import Options
from restride.files.steps import Relayout, Rule
from restride.files.type_names import is_doubtful, parse_type
from restride.formats import FORMATS
from restride.plan.conversion import FLOATS
from restride.plan.pattern import check_lengths, parse_pattern


def convert(
    # Strings, since a Path drops the slash that makes "new/" a folder.
    input: Annotated[str, typer.Argument(help="A file or a folder of tensors.")],
    output: Annotated[str, typer.Argument(help="The file or folder to write, which may be the input.")],
    pattern: Annotated[str | None, typer.Argument(help="An einops pattern, such as 'z y x -> x y z'.")] = None,
    cast_to: Annotated[str | None, typer.Option("--cast", help="The result's type.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The input's type, if the file lacks it, such as bfloat16.")] = None,
    axis: Annotated[list[str] | None, typer.Option(help="The length of an axis, such as p=2. Repeatable.")] = None,
    match: Annotated[
        list[str] | None, typer.Option(help="Change only the tensors named like this, such as '*.weight'. Repeatable.")
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help=f"Quantise linear layers' weights: {', '.join(FORMATS)}. For GGUF: {', '.join(MIXES)}.",
        ),
    ] = None,
    block: Annotated[
        str | None, typer.Option(help="The rows and columns that share a scale, such as 128,128. -1 is all.")
    ] = None,
    dequantize: Annotated[bool, typer.Option("--dequantize", help="Turn quantised tensors back into floats.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Write into a folder that holds another model.")
    ] = False,
    drop: Annotated[
        list[str] | None, typer.Option(help="Leave out what is named like this, such as 'optimizer.*'. Repeatable.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Replace a part of names. 'module=' removes that part. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and show what would change.")] = False,
    chunks: Annotated[
        str | None, typer.Option(help="The result's chunks, such as 64,64,64. -1 is a whole dim.")
    ] = None,
    compression: Annotated[
        str | None, typer.Option(help="For HDF5 or zarr: none, gzip, zstd, blosc or lzf, or such as gzip:6.")
    ] = None,
    zarr_format: Annotated[int | None, typer.Option(help="2 or 3. The default is the input's, or 3.")] = None,
    shape: Annotated[str | None, typer.Option(help="Read the input as raw data of this shape, and of --dtype.")] = None,
    offset: Annotated[int, typer.Option(help="The bytes to skip at the start of raw data.")] = 0,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Have a Dask cluster do the work.")] = None,
    # People who know llama-quantize try this, and should learn more than that there is no such option.
    imatrix: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Rearrange, cast or quantise a file or a checkpoint, which may be larger than memory."""
    # A signal that comes once the result is in place is dropped, so that the report and the exit code tell the truth.
    with one_line_errors(), Interrupts() as interrupts:
        if imatrix is not None:
            raise ValueError("importance matrices are left out: make a 16-bit GGUF file, and give it to llama-quantize")
        options = Options(
            overwrite,
            None if chunks is None else parse_integers(chunks, "--chunks"),
            compression,
            zarr_format,
            shape=None if shape is None else parse_integers(shape, "--shape"),
            offset=offset,
        )
        suffix = ".safetensors" if FILE_FORMATS[recognise(input, options)].holds_weights else ".npy"
        relayout = Relayout(
            pattern,
            tuple(parse_axes(axis).items()),
            None if cast_to is None else parse_type(cast_to, "--cast", suffix),
            None if dtype is None else parse_type(dtype, "--dtype", suffix),
            tuple(match or ()),
        )
        if shape is not None:
            options, relayout = options._replace(dtype=relayout.dtype), replace(relayout, dtype=None)
        changes = _rules(relayout, quantize, block, dequantize)
        if chunks is not None or compression is not None or format_suffix(output) == ".npy":
            options = options._replace(matches=relayout.matches)
        elif match and not changes:
            raise ValueError(
                "--match picks tensors, but nothing changes them: expected a pattern, --cast or --quantize"
            )
        steps = [*_rules_for_names(drop or [], rename or []), *changes]
        if dry_run:
            summary = rehearse(input, output, steps, options)
            typer.echo(f"{fates_table(summary)}\n")
        else:
            try:
                with (
                    nullcontext() if scheduler is None else dask_executor(scheduler) as executor,
                    progress_bar() as progress,
                ):
                    summary = convert_path([input], [output], steps, progress, interrupts, options, executor)
            except MemoryError:
                raise OSError(f"{output} was not written: out of memory") from None
        if cast_to is not None and is_doubtful(cast_to, suffix):
            warning = f"warning: --cast {cast_to} could count bits or bytes, and was read as {relayout.cast_to}"
            typer.echo(warning, err=True)
        late = ["The conversion had already finished when it was interrupted."] * interrupts.has_held
        dry = ["This was a dry run: nothing was written."] * dry_run
        typer.echo("\n".join([*summary_lines(output, summary), *late, *dry]))


def _rules_for_names(drop: list[str], rename: list[str]) -> list[Rule]:
    found = [rules.drop(drop)] if drop else []
    for given in rename:
        old, equals, new = given.partition("=")
        if not equals:
            raise ValueError(f"--rename {given!r} lacks the new part: expected OLD=NEW, or OLD= to remove it")
        found.append(rules.rename(old, new))
    return found


def _rules(relayout: Relayout, quantize: str | None, block_text: str | None, dequantize: bool) -> list[Rule]:
    block, match = None if block_text is None else parse_integers(block_text, "--block"), relayout.matches or None
    if relayout.pattern is not None:
        check_lengths(parse_pattern(relayout.pattern), dict(relayout.axis_lengths))
    elif relayout.axis_lengths:
        raise ValueError("--axis gives the length of an axis, but there is no pattern")
    if block is not None and quantize is None and not dequantize:
        raise ValueError("--block is for --quantize or --dequantize, and neither was given")
    found = []
    if dequantize:
        dtype = relayout.cast_to if relayout.cast_to is not None and relayout.cast_to in FLOATS else None
        found.append(rules.dequantize(dtype, block=block if quantize is None else None, match=match))
    if any(option is not None for option in (relayout.pattern, relayout.cast_to, relayout.dtype)):
        found.append(Rule("rearrange", relayout))
    if quantize is not None:
        found.append(rules.quantize(quantize, block=block, match=match))
    return found
