"""Applying a list of rules to checkpoints, and laying out the files that result."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from restride.files import conventions, experts, fused, merging, quantization_config, safetensors
from restride.files.checkpoint import Checkpoint, Entry, NothingToChange
from restride.files.quantization_config import KEY, METADATA_KEYS, Config, description_in, descriptions
from restride.files.safetensors_header import METADATA
from restride.files.steps import Relayout, Rule
from restride.files.writer import Contents

VALUES_KEY = "restride.values"
# Readers of safetensors refuse a header of over 100 MB, and escaping can double this.
_MAX_VALUES_BYTES = 32 << 20


class Result(NamedTuple):
    """A checkpoint after the rules: its tensors as they are stored, the files that hold them, and its config."""

    checkpoint: Checkpoint
    stored: dict[str, Entry]
    files: dict[str, Contents]
    config: Config
    has_config_file: bool
    # Whether the description of its quantisation is not the source's.
    is_described_anew: bool


def apply_rules(rules: Sequence[Rule], sources: Sequence[Checkpoint], ranks: int) -> list[list[Checkpoint]]:
    """For each rank, the checkpoints after the rules. Only `rules.shard` makes the ranks differ."""
    prepare(rules, sources)
    return [apply_for_rank(rules, sources, rank, ranks) for rank in range(ranks)]


def prepare(rules: Sequence[Rule], sources: Sequence[Checkpoint]) -> None:
    """Join quantised data to its scales, so that rules see one tensor."""
    only_relayouts = all(isinstance(rule.apply, Relayout) for rule in rules)
    for source in (each for first in sources for each in (first, *first.peers)):
        # Patterns and casts have no need to guess the blocks of a checkpoint that does not describe them.
        if source.holds_weights and (any(descriptions(source).values()) or not only_relayouts):
            conventions.pair_up(source, next((rule.source_block for rule in rules if rule.source_block), None))
        fused.recall(source)


def apply_for_rank(rules: Sequence[Rule], sources: Sequence[Checkpoint], rank: int, ranks: int) -> list[Checkpoint]:
    checkpoints = [_copy_for(source, rank, ranks) for source in sources]
    # Up to the last merge, a rule applies to each of a list of sources. A drop just after it still saves a comparison.
    united_at = max((number + 1 for number, rule in enumerate(rules) if rule.name == "merge"), default=0)
    while united_at < len(rules) and rules[united_at].name == "drop":
        united_at += 1
    for rule in rules[:united_at]:
        _apply(rule, checkpoints)
    for checkpoint in checkpoints:
        if checkpoint.peers:
            merging.unite(checkpoint)
    for rule in rules[united_at:]:
        _apply(rule, checkpoints)
    for checkpoint in checkpoints:
        for name, value in checkpoint.values.items():
            if isinstance(value, ValueError):
                raise ValueError(f"{value}. --drop {name!r:.200}, or rules.drop, leaves that value out")
    return checkpoints


def _copy_for(source: Checkpoint, rank: int, ranks: int) -> Checkpoint:
    entries = {name: entry._replace(origins=(name,)) for name, entry in source.entries.items()}
    peers = [_copy_for(peer, rank, ranks) for peer in source.peers]
    copy = replace(source, entries=entries, values=dict(source.values), peers=peers, reasons={})
    return replace(copy, notes=list(source.cautions), before=source, rank=rank, ranks=ranks)


def _apply(rule: Rule, checkpoints: Sequence[Checkpoint]) -> None:
    if rule.name != "merge":
        checkpoints = [each for checkpoint in checkpoints for each in (checkpoint, *checkpoint.peers)]
    names = {name for each in checkpoints for name in each.entries} if len(checkpoints) > 1 else ()
    misses = []
    for checkpoint in checkpoints:
        checkpoint.names_elsewhere = names
        try:
            rule.apply(checkpoint)
        except NothingToChange as miss:
            misses.append(miss)
    if len(misses) == len(checkpoints):
        raise ValueError(str(misses[0]))


def lay_out(before: Checkpoint, after: Checkpoint, has_config_file: bool) -> Result:
    """Without a config.json, each file's metadata describes the quantisation."""
    describes_itself = any(description_in(before.metadata(shard)) for shard in before.rests)
    # Loaders look only in config.json, so a description moves there from a file that was converted alone.
    is_anew = quantization_config.is_outdated(before, after) or (
        has_config_file and describes_itself and bool(before.quantized)
    )
    if is_anew:
        experts.arrange_for_loader(after)
    config = quantization_config.with_dtype(after)
    if is_anew or config != before.config:
        quantization_config.fit_dtype_to_mx(config, after)
        experts.round_scales(after, quantization_config.loaded_dtype(config, after))
    stored, files = conventions.taken_apart(after), {}
    joined_in, stored_in = _by_shard(after.entries), _by_shard(stored)
    described = quantization_config.describe(after) if is_anew else {}
    if is_anew:
        config = quantization_config.with_description(config, described)
    elif not has_config_file and after.quantized:
        described = quantization_config.description(config)
    values = _values_as_metadata(after)
    for shard, rest in after.rests.items():
        former = after.metadata(shard)
        metadata = {key: text for key, text in former.items() if key not in (fused.KEY, *METADATA_KEYS * is_anew)}
        metadata |= fused.in_metadata(joined_in[shard])
        if stored_in[shard]:
            metadata, values = metadata | values, {}
        if described and not has_config_file:
            metadata.setdefault(KEY, json.dumps(described))
        files[shard] = safetensors.contents(stored_in[shard], rest if metadata == former else {METADATA: metadata})
    return Result(after, stored, files, config, has_config_file, is_anew)


def _values_as_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    if not (values := checkpoint.values):
        return {}
    if len(text := json.dumps(values)) > _MAX_VALUES_BYTES:
        largest = max(values, key=lambda name: len(json.dumps(values[name])))
        raise ValueError(
            f"the values that are not tensors take over {_MAX_VALUES_BYTES >> 20} MB, which is too much for a header: "
            f"leave out the largest with --drop {largest!r:.200}"
        )
    checkpoint.notes.append(
        f"Values that are not tensors are kept as JSON in the metadata, under {VALUES_KEY}: {len(values)}, such as "
        f"{next(iter(values))!r:.100}."
    )
    return {VALUES_KEY: text}


def _by_shard(entries: dict[str, Entry]) -> dict[str, dict[str, Entry]]:
    found: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        found[entry.shard][name] = entry
    return found
