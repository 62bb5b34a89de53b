"""The parts of fused tensors, of which `shard` gives each rank a share. A file's metadata remembers them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from restride.files.checkpoint import Checkpoint, Entry, FusedParts
from restride.files.loaders import splits_experts
from restride.plan.pattern import ELLIPSIS, parse_pattern

KEY = "restride.fused"


def recall(checkpoint: Checkpoint) -> None:
    for shard in checkpoint.rests:
        # Another program may have changed the tensors and kept the metadata.
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            for name, (dim, extents) in json.loads(checkpoint.metadata(shard).get(KEY, "{}")).items():
                entry, is_valid = checkpoint.entries.get(name), all(type(each) is int and each > 0 for each in extents)
                if entry and is_valid and (dim is None or (dim >= 0 and entry.tensor.shape[dim] == sum(extents))):
                    checkpoint.entries[name] = entry._replace(parts=FusedParts(dim, tuple(extents)))


def in_metadata(entries: Mapping[str, Entry]) -> dict[str, str]:
    found = {name: entry.parts for name, entry in entries.items() if entry.parts}
    return {KEY: json.dumps(found)} if found else {}


def joined(entries: Sequence[Entry], dim: int) -> FusedParts | None:
    """The parts of a tensor that is fused from these, which may be fused themselves."""
    if any(entry.parts and entry.parts.dim != dim for entry in entries):
        return FusedParts(None, ())
    extents = (entry.parts.extents if entry.parts else [entry.tensor.shape[dim]] for entry in entries)
    found = tuple(filter(None, itertools.chain(*extents)))
    return FusedParts(dim, found) if len(found) > 1 else None


def after_pattern(parts: FusedParts | None, text: str, rank: int) -> FusedParts | None:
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


def parts_of(checkpoint: Checkpoint, name: str) -> FusedParts | None:
    """Publishers' own fused tensors are told by their names. Parts with no dim are of unknown place or size."""
    entry, model, layer = checkpoint.entries[name], checkpoint.model, name.split(".")[-2:-1]
    shape = entry.tensor.shape
    if entry.parts is not None or not shape:
        return entry.parts
    if name.endswith(".gate_up_proj") and len(shape) == 3:
        if model.type == "gpt_oss":  # It alternates gate and up.
            return None
        dim = 1 if model.expert_parts(name) else 2 if splits_experts(model) else None
    elif layer in (["gate_up_proj"], ["qkv_proj"]):
        dim = 0 if layer == ["gate_up_proj"] and shape[0] % 2 == 0 else None
    else:
        return None
    return FusedParts(dim, () if dim is None else (shape[dim] // 2,) * 2)


def extents_along(checkpoint: Checkpoint, name: str, dim: int) -> tuple[int, ...]:
    """The ratio of a tensor's parts along `dim`."""
    parts, entry = parts_of(checkpoint, name), checkpoint.entries[name]
    # As it was published, a stack is not fused along its experts, nor a matrix along its inputs.
    may_be_fused = entry.parts is not None or (dim > 0) == (len(entry.tensor.shape) == 3)
    if parts is not None and parts.dim is None and may_be_fused:
        raise ValueError("its fused parts are not known: expected their ratio, or ratio=[1] for plain equal shares")
    return parts.extents if parts is not None and parts.dim == dim else (1,)
