"""Facts for people: what a source holds, and what a plan changes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from restride.files import conventions
from restride.files.checkpoint import Checkpoint, Entry
from restride.files.lazy import Lazy
from restride.files.protocol import Plan, Source
from restride.files.quantization_config import descriptions

# What `checkpoint.label` gives.
_LABEL = re.compile(r"tensor '[^']*'")


class Form(NamedTuple):
    """A tensor's type, shape and size. Those of a quantised tensor are its format's, its values' and all its parts'."""

    type: str
    shape: tuple[int, ...]
    nbytes: int


class Fate(NamedTuple):
    """`after` is None for a tensor that is left out. `reason` is why it stays as it was, if it does."""

    name: str
    # The tensors that it is made from, and the form of the first.
    origins: tuple[str, ...]
    before: Form | None
    after: Form | None
    reason: str = ""


class Summary(NamedTuple):
    """`fates` are those of the first destination's tensors."""

    fates: Sequence[Fate]
    source_bytes: int
    result_bytes: int
    may_compress: bool
    notes: Sequence[str]


def form_of(checkpoint: Checkpoint, name: str) -> Form:
    entry = checkpoint.entries[name]
    if not isinstance(entry.tensor, Lazy):
        parts = conventions.taken_apart(replace(checkpoint, entries={name: entry})).values()
        return Form(entry.tensor.format, entry.tensor.shape, sum(map(_stored_bytes, parts)))
    if entry.packing:
        return Form(entry.packing.type, tuple(entry.packing.shape), entry.tensor.nbytes)
    if entry.is_packed:
        return Form(entry.header["dtype"], tuple(entry.header["shape"]), entry.tensor.nbytes)
    return Form(str(entry.tensor.dtype), entry.tensor.shape, entry.tensor.nbytes)


def _stored_bytes(entry: Entry) -> int:
    assert isinstance(entry.tensor, Lazy)
    return entry.tensor.nbytes


def prefixes(root: str, checkpoints: Sequence[Checkpoint]) -> list[str]:
    """What goes before the names of each checkpoint's tensors: in a pipeline, its component, such as "unet/"."""
    return ["" if Path(each.path) == Path(root) else f"{Path(each.path).name}/" for each in checkpoints]


def contents_of(source: Source) -> dict[str, Any]:
    """Every tensor as it is stored, with the totals, as plain JSON."""
    tensors, values, quantization = list[dict[str, Any]](), dict[str, Any](), []
    for prefix, checkpoint in zip(prefixes(source.path, source.checkpoints), source.checkpoints):
        for name in checkpoint.entries:
            dtype, shape, nbytes = form_of(checkpoint, name)
            tensors.append({"name": prefix + name, "dtype": dtype, "shape": list(shape), "bytes": nbytes})
        values |= {prefix + name: value for name, value in checkpoint.values.items()}
        quantization += _quantization(checkpoint)
    return {
        "path": source.path,
        "format": source.format,
        "tensors": tensors,
        "values": {name: str(value) if isinstance(value, ValueError) else value for name, value in values.items()},
        "quantization": quantization[0] if quantization else None,
        "total_tensors": len(tensors),
        "total_elements": sum(math.prod(tensor["shape"]) for tensor in tensors),
        "total_bytes": sum(tensor["bytes"] for tensor in tensors),
        "notes": [note for checkpoint in source.checkpoints for note in (*checkpoint.notes, *checkpoint.cautions)],
    }


def _quantization(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    if types := sorted({entry.packing.type for entry in checkpoint.entries.values() if entry.packing}):
        return [{"types": types}]
    if not checkpoint.holds_weights:
        return []
    if described := [each for each in descriptions(checkpoint).values() if each]:
        return described
    coded = [name for name in conventions.unpaired(checkpoint) if name]
    return [
        {"quant_method": "undescribed", "types": sorted({form_of(checkpoint, name).type for name in coded})}
    ] * bool(coded)


def summarise(source: Source, plan: Plan) -> Summary:
    results, fates, source_bytes = plan.results[0], list[Fate](), 0
    for prefix, stored, after in zip(prefixes(source.path, source.checkpoints), source.checkpoints, results):
        source_bytes += sum(form_of(each, name).nbytes for each in (stored, *stored.peers) for name in each.entries)
        for fate in _fates(after.before or stored, after):
            fates.append(fate._replace(name=prefix + fate.name, origins=tuple(prefix + name for name in fate.origins)))
    notes = _grouped(dict.fromkeys(note for checkpoint in results for note in checkpoint.notes))
    return Summary(fates, source_bytes, plan.nbytes, plan.may_compress, notes)


def _grouped(notes: Iterable[str]) -> list[str]:
    """One note for all that differ only in their tensor."""
    alike = defaultdict(list)
    for note in notes:
        alike[_LABEL.sub("", note, 1)].append(note)
    return [f"{first} The same holds for {len(rest)} more." if rest else first for first, *rest in alike.values()]


def _fates(before: Checkpoint, after: Checkpoint) -> Iterator[Fate]:
    used = set[str]()
    for name, entry in after.entries.items():
        origins = tuple(each for each in entry.origins or [name] if each in before.entries)
        former, form = form_of(before, origins[0]) if origins else None, form_of(after, name)
        stays = not entry.is_changed and origins == (name,) and former == form
        yield Fate(name, origins, former, form, after.reasons.get(name, "no rule applies") if stays else "")
        used.update(origins)
    yield from (Fate(name, (name,), form_of(before, name), None) for name in before.entries if name not in used)
