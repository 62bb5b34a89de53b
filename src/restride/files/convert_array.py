"""A .npy file as a source and as a destination, and raw bytes as a source."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from restride.arrays.operand import MAX_RANK
from restride.files import npy
from restride.files.applying import apply_rules
from restride.files.array_info import ArrayInfo, info_of
from restride.files.atomic import replacing
from restride.files.checkpoint import Checkpoint, Entry, label
from restride.files.framing import format_suffix, opening_of, require_named_for
from restride.files.lazy import InputFile, Lazy, Stored
from restride.files.protocol import Options, Plan, Source
from restride.files.steps import Relayout, Rule
from restride.files.volumes.tree import Tree
from restride.files.writer import Contents


def read(path: str, options: Options) -> Source:
    with open(path, "rb") as file:
        return _source_of(path, "npy", npy.read(file))


def read_raw(path: str, options: Options) -> Source:
    shape, dtype, offset = options.shape or (), options.dtype, options.offset
    if dtype is None or dtype.hasobject or not dtype.itemsize or dtype.shape:
        raise ValueError("--shape is for raw input, which needs a type too: expected one such as --dtype uint16")
    opening_of(path)
    input = InputFile.of(path, os.stat(path))
    if offset not in range(input.version[0] + 1):
        raise ValueError(f"--offset {offset} is outside {path}: expected 0 to {input.version[0]}")
    if shape.count(-1) > 1 or min(shape, default=0) < -1 or len(shape) > MAX_RANK:
        raise ValueError(f"--shape {shape} is not a shape: expected up to {MAX_RANK} extents, of which one may be -1")
    held, known = input.version[0] - offset, abs(math.prod(shape)) * dtype.itemsize
    shape = tuple(held // max(known, 1) if extent == -1 else extent for extent in shape)
    if (nbytes := math.prod(shape) * dtype.itemsize) != held:
        raise ValueError(
            f"{path} has {held} bytes after --offset {offset}, and {shape} of {dtype} takes {nbytes}: expected as many"
        )
    return _source_of(path, "raw", Stored(input, offset, shape, dtype))


def _source_of(path: str, format: str, array: Lazy) -> Source:
    return Source(
        path, format, [Checkpoint(path, {Path(path).stem: Entry(array, "", {})}, {}, {"": {}}, holds_weights=False)]
    )


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    if source.checkpoints[0].holds_weights:
        raise ValueError(f"{destinations[0]} is named for another format: a checkpoint does not become a .npy file")
    for path in destinations if source.format == "raw" else ():
        if format_suffix(path) != ".npy":
            raise ValueError(f"{path} would not be raw data: expected a name that ends in .npy, .h5 or .zarr")
    require_named_for(".npy", source.path, destinations)
    if source.details is None:
        others = [rule.name for rule in rules if not isinstance(rule.apply, Relayout)]
        if others or options.matches or any(isinstance(each.apply, Relayout) and each.apply.matches for each in rules):
            raise ValueError(
                f"{(*others, '--match')[0]} is for named tensors, and {source.path} is a file of one array"
            )
    else:
        # The array is picked by its name after any renaming, and before a pattern that fits no other.
        at = next((at for at, rule in enumerate(rules) if isinstance(rule.apply, Relayout)), len(rules))
        rules = [*rules[:at], _picking(options.matches), *rules[at:]] if options.matches else rules
    results, files = apply_rules(rules, source.checkpoints, len(destinations)), {}
    for path, (result,) in zip(destinations, results):
        if len(result.entries) != 1:
            raise ValueError(f"{path} can hold one array: expected --match to pick one of {result.with_examples('')}")
        ((name, entry),) = result.entries.items()
        assert isinstance(entry.tensor, Lazy)
        if entry.tensor.dtype.hasobject:
            raise ValueError(f"{label(name)} has elements that vary in length, which a .npy file could only pickle")
        if source.details is not None:
            result.notes += _left_behind(source.details, info_of(entry) or ArrayInfo())
        files[path] = npy.contents(entry.tensor)

    @contextmanager
    def staged() -> Iterator[dict[Path, Contents]]:
        with ExitStack() as stack:
            yield {stack.enter_context(replacing(path)): contents for path, contents in files.items()}

    return Plan(results, sum(len(each.header) + each.data_bytes for each in files.values()), staged)


def _picking(matches: Sequence[str]) -> Rule:
    def pick(checkpoint: Checkpoint) -> None:
        checkpoint.entries = {name: checkpoint.entries[name] for name in checkpoint.choose(matches)}

    return Rule("drop", pick)


def _left_behind(tree: Tree, info: ArrayInfo) -> list[str]:
    keys = [repr(key)[:100] for attributes in (info.attributes, *tree.groups.values()) for key in attributes]
    things = [f"the attributes {', '.join(keys[:5])}{', ...' * (len(keys) > 5)}"] * bool(keys)
    things += [f"the names of the dims, {info.dim_names}"] * bool(info.dim_names) + tree.lost_elsewhere()
    return [f"A .npy file holds only values, so the result does not have {'; '.join(things)}."] * bool(things)
