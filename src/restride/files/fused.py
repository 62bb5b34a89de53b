"""The parts of fused tensors, of which `shard` gives each rank a share. A file's metadata remembers them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from restride.files.checkpoint import Checkpoint, Entry, Parts
from restride.plan.pattern import ELLIPSIS, parse_pattern

KEY = "restride.fused"


def recall(checkpoint: Checkpoint) -> None:
    for shard in checkpoint.rests:
        # Another program may have changed the tensors and kept the metadata.
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            for name, (dim, extents) in json.loads(checkpoint.metadata(shard).get(KEY, "{}")).items():
                entry, is_valid = checkpoint.entries.get(name), all(type(each) is int and each > 0 for each in extents)
                if entry and is_valid and (dim is None or (dim >= 0 and entry.tensor.shape[dim] == sum(extents))):
                    checkpoint.entries[name] = entry._replace(parts=Parts(dim, tuple(extents)))


def in_metadata(entries: Mapping[str, Entry]) -> dict[str, str]:
    found = {name: entry.parts for name, entry in entries.items() if entry.parts}
    return {KEY: json.dumps(found)} if found else {}


def joined(entries: Sequence[Entry], dim: int) -> Parts | None:
    """The parts of a tensor that is fused from these, which may be fused themselves."""
    if any(entry.parts and entry.parts.dim != dim for entry in entries):
        return Parts(None, ())
    extents = (entry.parts.extents if entry.parts else [entry.tensor.shape[dim]] for entry in entries)
    found = tuple(filter(None, itertools.chain(*extents)))
    return Parts(dim, found) if len(found) > 1 else None


def after_pattern(parts: Parts | None, text: str, rank: int) -> Parts | None:
    """The parts survive in a dim that has the same axes, with the same one outermost."""
    if parts is None or parts.dim is None:
        return parts
    pattern = parse_pattern(text)
    unnamed = [(f"dim {number}",) for number in range(rank - len(pattern.inputs) + 1)]
    inputs, outputs = (
        [each for group in side for each in (unnamed if group == ELLIPSIS else [group])] for side in pattern
    )
    axes = inputs[parts.dim]
    same = (dim for dim, group in enumerate(outputs) if group[:1] == axes[:1] and sorted(group) == sorted(axes))
    return parts._replace(dim=next(same, None))


def extents_along(checkpoint: Checkpoint, name: str, dim: int) -> tuple[int, ...]:
    """The ratio of a tensor's parts along `dim`. Publishers' own fused tensors are told by their names."""
    entry, layer = checkpoint.entries[name], name.split(".")[-2:-1]
    if entry.parts is not None:
        if entry.parts.dim is None:
            raise ValueError("it was fused and then rearranged: expected a ratio, or ratio=[1] for plain equal shares")
        return entry.parts.extents if entry.parts.dim == dim else (1,)
    if dim == 0 and layer == ["gate_up_proj"]:
        return 1, 1
    if dim == 1 and name.endswith(".gate_up_proj") and checkpoint.model.expert_parts(name):
        return 1, 1
    if dim == 0 and layer == ["qkv_proj"]:
        raise ValueError("it holds queries, keys and values: expected their ratio, or ratio=[1] for plain equal shares")
    return (1,)
