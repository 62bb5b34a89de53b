"""A GGUF file as a destination, of another or of a Hugging Face folder."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, Keys, LlamaFileType

from restride.files import lazy
from restride.files.applying import apply_rules
from restride.files.atomic import replacing
from restride.files.checkpoint import UNMATCHED, Checkpoint, NothingToChange, label, naming
from restride.files.framing import require_named_for
from restride.files.gguf import architectures, mixes, tensors, tokenizer
from restride.files.gguf.header import MAX_DIMS, Field, Metadata, TensorInfo, alignment_of, encode_header
from restride.files.gguf.mixes import MIXES, Mix
from restride.files.gguf.tensors import DTYPES, info_of
from restride.files.lazy import Constant, Lazy
from restride.files.protocol import Options, Plan, Source
from restride.files.steps import Relayout, Rule
from restride.files.writer import Contents
from restride.plan.conversion import FLOATS

# llama.cpp refuses a file with a longer name of a tensor.
_MAX_NAME_BYTES = 63
_KEPT_PRECISE = "llama.cpp keeps vectors, routers and the like precise"
_FLOAT_FILE_TYPES = {"f32": LlamaFileType.ALL_F32, "f16": LlamaFileType.MOSTLY_F16, "bf16": LlamaFileType.MOSTLY_BF16}


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    require_named_for(".gguf", source.path, destinations)
    mix = _mix_of(rules)
    if source.format == "gguf":
        _require_parts_kept(source.details.paths, destinations)
        metadata = source.details.metadata
        steps = [_for_gguf(rule, source.path, metadata) for rule in rules]
    elif source.format in ("folder", "distributed"):
        metadata, steps = _steps_for_folder(source, rules)
    else:
        raise ValueError(
            f"{source.path} lacks the config and the tokeniser that a GGUF file holds: expected a model's whole folder"
        )
    results, files = apply_rules(steps, source.checkpoints[:1], len(destinations)), {}
    for path, (result,) in zip(destinations, results):
        infos = [info_of(name, entry) for name, entry in result.entries.items()]
        _require_loadable(infos, source.checkpoints[0])
        files[path] = _contents(_with_file_type(metadata, mix, source, infos), infos, result)

    @contextmanager
    def staged() -> Iterator[dict[Path, Contents]]:
        with ExitStack() as stack:
            yield {stack.enter_context(replacing(path)): contents for path, contents in files.items()}

    return Plan(results, sum(len(each.header) + each.data_bytes for each in files.values()), staged)


def _mix_of(rules: Sequence[Rule]) -> Mix | None:
    for rule in rules:
        if rule.name == "quantize" and not isinstance(rule.apply, Mix):
            raise ValueError(f"GGUF has formats of its own: expected --quantize with one of {', '.join(MIXES)}")
    if any(isinstance(rule.apply, Mix) for rule in rules[:-1]):
        raise ValueError("a rule follows the one that quantises to GGUF: expected that one last")
    return rules[-1].apply if rules and isinstance(rules[-1].apply, Mix) else None


def _require_parts_kept(parts: Sequence[str], destinations: Sequence[str]) -> None:
    for path in filter(os.path.exists, destinations if len(parts) > 1 else ()):
        if any(os.path.samefile(path, part) for part in parts):
            raise ValueError(f"{path} is one of the source's parts, and the result is one file: expected another name")


def _cast_of_all(rule: Rule) -> np.dtype | None:
    """The type, if the rule is a cast that names no tensors, and nothing more."""
    step = rule.apply
    return step.cast_to if isinstance(step, Relayout) and step == Relayout(cast_to=step.cast_to) else None


def _for_gguf(rule: Rule, path: str, metadata: Metadata) -> Rule:
    if isinstance(rule.apply, Mix):
        return rule._replace(apply=partial(_quantize, mix=rule.apply, model=_model_of(path, metadata)))
    if (dtype := _cast_of_all(rule)) is not None:
        return rule._replace(apply=partial(_cast_matrices, dtype=dtype))
    return rule


def _steps_for_folder(source: Source, rules: Sequence[Rule]) -> tuple[Metadata, list[Rule]]:
    """Rules see the folder's names and shapes, but for a final cast and mix, which go by those in GGUF."""
    model = architectures.read(Path(source.path), source.checkpoints[0])
    vocabulary = tokenizer.read(Path(source.path), source.checkpoints[0].config, model.vocabulary_size)
    metadata = {key: Field.of(value) for key, value in model.metadata.items()} | vocabulary.metadata
    count = len(rules)
    while count and (isinstance(rules[count - 1].apply, Mix) or _cast_of_all(rules[count - 1]) is not None):
        count -= 1

    def translate(checkpoint: Checkpoint) -> None:
        architectures.translate(checkpoint, model)
        checkpoint.notes += vocabulary.notes
        if count == len(rules):
            _narrow_matrices(checkpoint)

    final = [_for_gguf(rule, source.path, metadata) for rule in rules[count:]]
    return metadata, [*rules[:count], Rule("translate", translate), *final]


def _model_of(path: str, metadata: Metadata) -> mixes.Model:
    def text(key: str) -> str:
        return metadata[key].text or "" if key in metadata else ""

    def integer(key: str, default: int) -> int:
        field = metadata.get(key.format(arch=architecture))
        return default if field is None or field.integer is None else field.integer

    if text(Keys.General.TYPE) == "imatrix":
        raise ValueError(f"{path} is an importance matrix, and those are left out: expected a model")
    architecture = text(Keys.General.ARCHITECTURE)
    layers, heads = integer(Keys.LLM.BLOCK_COUNT, -1), integer(Keys.Attention.HEAD_COUNT, 0)
    if layers < 0:
        raise ValueError(
            f"{path} does not give an architecture and its block_count, by which a mix chooses types: expected a "
            "language model, and not an adapter or a projector"
        )
    kv_heads, experts = integer(Keys.Attention.HEAD_COUNT_KV, heads), integer(Keys.LLM.EXPERT_COUNT, 0)
    return mixes.Model(architecture, layers, heads, kv_heads, experts)


def _quantize(checkpoint: Checkpoint, mix: Mix, model: mixes.Model) -> None:
    shapes = {name: info_of(name, entry).shape for name, entry in checkpoint.entries.items()}
    chosen = set(checkpoint.choose(mix.matches) if mix.matches else shapes)
    choices = {name: choice for name, choice in mixes.choose_types(mix.name, model, shapes).items() if name in chosen}
    if not choices:
        raise NothingToChange(f"no matrix of weights can become {mix.name} in {checkpoint.with_examples('')}")
    entries, fallbacks = {}, defaultdict(list)
    for name in sorted(shapes, key=mixes.file_order):
        entry, shape = checkpoint.entries[name], shapes[name]
        # ggml does not tell an outermost dim of 1 from none, and llama-quantize writes none.
        while len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        assert isinstance(entry.tensor, Lazy)
        if not (choice := choices.get(name)):
            checkpoint.reasons[name] = _KEPT_PRECISE if name in chosen else UNMATCHED
            entries[name] = entry if entry.packing else entry._replace(tensor=lazy.reshaped(entry.tensor, shape))
            continue
        if entry.packing:
            raise ValueError(
                f"{label(name)} is {entry.packing.type} already, and a second rounding loses more: expected a 16-bit "
                "file, or --dequantize too"
            )
        if entry.tensor.dtype not in FLOATS:
            raise TypeError(f"{label(name)} is {entry.tensor.dtype}: expected floats to quantise")
        if choice.type in DTYPES:
            values = lazy.converted(entry.tensor, DTYPES[choice.type], label(name))
            entries[name] = entry.holding(lazy.reshaped(values, shape))
        else:
            entries[name] = tensors.quantized_entry(entry, entry.tensor, TensorInfo(name, shape, choice.type))
        if choice.type != choice.wanted:
            fallbacks[choice].append(name)
    checkpoint.entries = entries
    checkpoint.notes += [
        f"Tensors that fell back from {wanted} to {type}: {len(names)}, such as {names[0]!r:.100}, whose rows of "
        f"{shapes[names[0]][-1]} are not a multiple of {mixes.block_values(wanted)}."
        for (wanted, type), names in fallbacks.items()
    ]


def _cast_matrices(checkpoint: Checkpoint, dtype: np.dtype) -> None:
    """llama.cpp computes with norms, biases and the like only in the types that they have."""
    if dtype not in (DTYPES[name] for name in _FLOAT_FILE_TYPES):
        raise TypeError(f"llama.cpp runs no weights of {dtype}: expected float16, bfloat16, float32 or --quantize")
    for name, entry in checkpoint.entries.items():
        tensor = entry.tensor
        if entry.packing or not isinstance(tensor, Lazy) or tensor.dtype not in FLOATS:
            checkpoint.reasons[name] = "not floats"
        elif not mixes.is_quantizable(name, tensor.shape):
            checkpoint.reasons[name] = _KEPT_PRECISE
        elif tensor.dtype == dtype:
            checkpoint.reasons[name] = f"{dtype} already"
        else:
            with naming(name):
                checkpoint.entries[name] = entry.holding(Relayout(cast_to=dtype).of(tensor, "it", label(name)))
    if kept := [name for name, entry in checkpoint.entries.items() if entry.packing]:
        checkpoint.notes.append(
            f"The cast left quantised tensors alone: {len(kept)}, such as {kept[0]!r:.100}. --dequantize takes those."
        )


def _narrow_matrices(checkpoint: Checkpoint) -> None:
    types = {info_of(name, entry).type for name, entry in checkpoint.entries.items() if len(entry.tensor.shape) > 1}
    if types <= {"f32", "f64"}:
        _cast_matrices(checkpoint, DTYPES["f16"])
        checkpoint.notes.append("The weights were rounded to float16. --cast float32 keeps them wide.")


def _require_loadable(infos: Sequence[TensorInfo], source: Checkpoint) -> None:
    for name, shape, _ in infos:
        if len(shape) > MAX_DIMS:
            raise ValueError(f"{label(name)} has {len(shape)} dims: expected at most {MAX_DIMS} in GGUF")
        if name not in source.entries and len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
            raise ValueError(
                f"{label(name)} has too long a name for llama.cpp: expected {_MAX_NAME_BYTES} bytes at most"
            )


def _with_file_type(metadata: Metadata, mix: Mix | None, source: Source, infos: Sequence[TensorInfo]) -> Metadata:
    """The metadata, ending as llama-quantize's does if the tensors' types have changed."""
    before = source.checkpoints[0].entries.items() if source.format == "gguf" else ()
    if mix:
        file_type = LlamaFileType[f"MOSTLY_{mix.name.upper()}"]
    elif (main := _main_type(infos)) in _FLOAT_FILE_TYPES and main != _main_type([info_of(*each) for each in before]):
        file_type = _FLOAT_FILE_TYPES[main]
    else:
        return metadata
    ending = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION, Keys.General.FILE_TYPE: int(file_type)}
    kept = {key: field for key, field in metadata.items() if key not in ending}
    return kept | {key: Field.of(value) for key, value in ending.items()}


def _main_type(infos: Sequence[TensorInfo]) -> str:
    sizes = Counter[str]()
    for name, shape, type in infos:
        sizes[type] += math.prod(shape) * mixes.is_quantizable(name, shape)
    return max(sorted(sizes), key=sizes.__getitem__, default="")


def _contents(metadata: Metadata, infos: Sequence[TensorInfo], result: Checkpoint) -> Contents:
    parts, alignment = [], alignment_of(metadata)
    for info in infos:
        tensor = result.entries[info.name].tensor
        assert isinstance(tensor, Lazy)
        parts += [tensors.checked(tensor, info.name), Constant(np.zeros(-info.nbytes % alignment, np.uint8))]
    return Contents(encode_header(metadata, infos), parts)
