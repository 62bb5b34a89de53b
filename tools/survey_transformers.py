"""Writes src/restride/files/architectures.json, which tells `convert` what transformers' loader makes of each tensor.

    pip install diffusers
    python tools/survey_transformers.py             # every model type, in about ten minutes
    python tools/survey_transformers.py llama t5    # only these

It builds every model class on the meta device, with the default config and with each switch of that config turned.
`restride/files/architecture.py` explains the fields. Run `make test-models` afterwards.
"""

import ast
import collections
import copy
import functools
import importlib
import inspect
import itertools
import json
import multiprocessing
import pkgutil
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import diffusers
import torch
import transformers
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, core_model_loading, initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations import finegrained_fp8
from transformers.models.auto import modeling_auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from restride.files.architecture import TABLE, Role, pattern_of

QWEN4_INDEXER = {f"indexer_{key}": 1 for key in ("n_heads", "kv_heads", "budget", "compress_ratio")} | {
    "indexer_head_dim": 256
}
RESNET = {"model_type": "resnet", "out_features": ["stage4"]}
# Settings that add or remove modules and are not booleans. Each is tried with each of these values.
SETTINGS = {
    "q_lora_rank": [None, 64],
    "num_experts": [0, 4],
    "num_local_experts": [0, 4],
    "n_shared_experts": [1],
    "num_shared_experts": [1],
    "shared_intermediate_size": [64],
    "first_k_dense_replace": [0, 1],
    "mlp_only_layers": [[0]],
    "word_embed_proj_dim": [64],
}
# Settings that some default configs leave empty, and without which a module cannot be built.
BLANKS = {
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "top_k_experts": 2,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
    "head_dim": 64,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "prediction_length": 8,
    "context_length": 8,
    "vocabulary_map": {},
}
# Arguments for the configs whose defaults build no model, or need timm.
ARGUMENTS = {
    **{kind: {"backbone_config": RESNET} for kind in ("detr", "conditional_detr", "dab-detr", "table-transformer")},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "qwen4_exp": {"text_config": QWEN4_INDEXER},
    "qwen4_exp_text": QWEN4_INDEXER,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}
# From the most restricted to the least. A tensor that has several roles, in several classes, gets the first.
PRECEDENCE = [
    Role.CONVERTED,
    Role.OTHER,
    Role.USED_DIRECTLY,
    Role.TIED,
    Role.HEAD,
    Role.SUBCLASS,
    Role.EXPERT,
    Role.STACK,
    Role.LINEAR,
]


@functools.cache
def model_classes():
    """The classes of each model type."""
    found = collections.defaultdict(list)
    for package in pkgutil.iter_modules(transformers.models.__path__):
        folder = Path(transformers.models.__path__[0], package.name)
        for path in sorted(folder.glob("modeling_*.py")) if package.name != "auto" else ():
            with suppress(ImportError):
                module = importlib.import_module(f"transformers.models.{package.name}.{path.stem}")
                for name in getattr(module, "__all__", ()):
                    cls = getattr(module, name, None)
                    is_model = (
                        inspect.isclass(cls) and issubclass(cls, PreTrainedModel) and "pretrained" not in name.lower()
                    )
                    if is_model and cls.config_class and cls.config_class.model_type:
                        found[cls.config_class.model_type].append(cls)
    # Some model types are only a config, and borrow another's classes.
    mappings = [names for key, names in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", key)]
    borrowed = [(kind, name) for names in mappings for kind, name in names.items() if kind not in found]
    for kind, name in borrowed:
        cls = getattr(transformers, name, None) if isinstance(name, str) else None
        if inspect.isclass(cls) and issubclass(cls, PreTrainedModel):
            found[kind].append(cls)
    return found


def all_configs(config):
    yield config
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), PreTrainedConfig):
            yield from all_configs(inner)


def with_blanks_filled(config):
    config = copy.deepcopy(config)
    for level in all_configs(config):
        for key, value in BLANKS.items():
            if vars(level).get(key, value) is None:
                setattr(level, key, value)
    return config


def build(cls, config):
    for attempt in (copy.deepcopy, with_blanks_filled):
        with suppress(Exception), torch.device("meta"), initialization.no_init_weights():
            return cls._from_config(attempt(config), dtype=torch.bfloat16)
    return None


def variants(config):
    """The config with one setting changed, for each setting that a module's constructor reads."""
    for number, level in enumerate(all_configs(config)):
        words = constructor_words(type(level).__module__.rpartition(".")[0])
        for key, value in vars(level).items():
            values = [not value] if isinstance(value, bool) else SETTINGS.get(key, [])
            for other in values if key in words and "bias" not in key else ():
                if other != value:
                    changed = copy.deepcopy(config)
                    with suppress(Exception):
                        setattr(list(all_configs(changed))[number], key, other)
                        yield changed


@functools.cache
def syntax_trees(package):
    folder = Path(importlib.import_module(package).__path__[0])
    return [ast.parse(path.read_text()) for path in folder.glob("modeling_*.py")]


def functions_in(package):
    return [node for tree in syntax_trees(package) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


@functools.cache
def constructor_words(package):
    """The attributes and strings in the conditions of constructors."""
    nodes = [node for function in functions_in(package) if function.name == "__init__" for node in ast.walk(function)]
    return set(re.findall(r"\w+", " ".join(ast.unparse(node) for node in nodes if isinstance(node, ast.stmt))))


@functools.cache
def used_directly(package):
    """The (class, attribute) of each layer whose weight is read other than by calling it. Quantised, that gives codes.

    The class is None where the code reaches the layer through another object.
    """
    found = set()
    classes = [node for tree in syntax_trees(package) for node in tree.body if isinstance(node, ast.ClassDef)]
    for cls in classes:
        for function in (node for node in cls.body if isinstance(node, ast.FunctionDef)):
            if re.search(r"init|resize|tie|embeddings|weight_norm", function.name):
                continue
            text = ast.unparse(function)
            harmless = "device|shape|size" + "|dtype" * ("_is_quantized" in text)
            for owner, name in re.findall(rf"(\w+|\])\.(\w+)\.weight\b(?!\.(?:{harmless})\b)", text):
                found.add((cls.name if owner == "self" else None, name))
    return found


def is_used_directly(model, name):
    parent, _, leaf = name.rpartition(".")
    cls = type(model.get_submodule(parent))
    if not cls.__module__.startswith("transformers.models."):
        # torch's MultiheadAttention reads the weight of its `out_proj`.
        return isinstance(model.get_submodule(parent), nn.MultiheadAttention)
    found = used_directly(cls.__module__.rpartition(".")[0])
    return (None, leaf) in found or any((base.__name__, leaf) in found for base in cls.__mro__)


class Survey:
    """What the classes of one model type have shown so far."""

    def __init__(self, classes):
        self.bases = list(dict.fromkeys(cls.base_model_prefix for cls in classes if cls.base_model_prefix))
        self.roles, self.modules = {}, collections.defaultdict(set)
        self.heads, self.stacks, self.towers, self.mounts = set(), {}, set(), collections.defaultdict(set)
        self.float32, self.float32_in_float16, self.seen = set(), set(), set()
        self.dropped, self.failures, self.ties = set(), set(), False

    def add(self, model, is_default):
        state = model.state_dict(keep_vars=True)
        # One layer stands for all that have its names.
        examples = {pattern_of(name): name for name in reversed(state)}
        tied = set(itertools.chain(*getattr(model, "all_tied_weights_keys", {}).items()))
        kinds = {(pattern_of(name), type(module)) for name, module in model.named_modules()}
        if (signature := frozenset([type(model), *examples, *tied, *kinds])) in self.seen:
            return
        self.seen.add(signature)
        self.base = model.base_model_prefix
        self.ties |= is_default and bool(getattr(model.config, "tie_word_embeddings", False))
        self.model, self.state = model, state
        self.transforms = get_model_conversion_mapping(model)
        roles = self.module_roles(tied)
        for name in examples.values():
            self.add_tensor(name, roles)
        for name, role in roles.items():
            is_optional = "#" not in name or role in (Role.HEAD, Role.TIED) or self.module_key(name)[0] != "."
            if is_optional and name in self.linear_patterns:
                self.heads.add(self.module_key(name))
        self.add_parts()
        if is_default:
            self.add_failures()

    def stored_key(self, name):
        first, _, rest = pattern_of(name).partition(".")
        return rest if first in self.bases and rest else pattern_of(name)

    def module_key(self, name):
        """A leading dot stands for the base model, whose own class has no prefix."""
        has_head = hasattr(self.model, self.base) if self.base else False
        inside = name.startswith(f"{self.base}.") or not has_head
        return "." * inside + pattern_of(name).removeprefix(f"{self.base}." if has_head else "")

    def module_roles(self, tied):
        model, found, self.linear_patterns = self.model, collections.defaultdict(set), set()
        kept = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
        uses = collections.Counter(id(tensor) for tensor in self.state.values())
        output = None
        with suppress(Exception):
            output = model.get_output_embeddings()
        for name, module in model.named_modules(remove_duplicate=False):
            if not isinstance(module, nn.Linear):
                # In a Sequential, an activation has the same pattern as the layers around it.
                if getattr(getattr(module, "weight", None), "ndim", 0) != 2:
                    continue
                role = Role.OTHER
            elif module is output:
                role = Role.HEAD
            elif f"{name}.weight" in tied or uses[id(module.weight)] > 1:
                role = Role.TIED
            elif is_kept(f"{name}.weight", kept) or f"{name}.weight" not in self.state or is_used_directly(model, name):
                role = Role.USED_DIRECTLY
            elif type(module) is nn.Linear:
                role = Role.LINEAR
            else:
                role = Role.SUBCLASS if is_plain_product(module) else Role.USED_DIRECTLY
            found[pattern_of(name)].add(role)
            if isinstance(module, nn.Linear):
                self.linear_patterns.add(pattern_of(name))
        return {pattern: min(roles, key=PRECEDENCE.index) for pattern, roles in found.items()}

    def loaded_as(self, stored):
        """The parameter that a stored name goes to, and the converter that it passes through."""
        renamings = [each for each in self.transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in self.transforms if isinstance(each, WeightConverter)]
        name, source = rename_source_key(stored, renamings, converters, self.base, self.state)
        if name not in self.state and stored.removesuffix("_scale") in self.state and name[:-6] not in self.state:
            return stored, None
        return name, next((each for each in converters if source in each.source_patterns), None)

    def spellings(self, name):
        """The names under which a parameter is stored: by this release, by the original authors, and as it is."""
        names = [name]
        for conversions in (None, get_model_conversion_mapping(self.model, add_legacy=False)):
            self.model._weight_conversions = conversions
            tensor = self.state[name][:1] if ".experts." in name and self.state[name].ndim == 3 else self.state[name]
            # A converter with several targets needs all of them.
            parent = name.rsplit(".", 2)[0]
            siblings = {other: each for other, each in self.state.items() if other.rsplit(".", 2)[0] == parent}
            for state in ({name: tensor}, siblings):
                with suppress(Exception):
                    names += core_model_loading.revert_weight_conversion(self.model, state)
                    break
        return list({pattern_of(stored): stored for stored in reversed(names)}.values())

    def add_tensor(self, name, roles):
        tensor, model = self.state[name], self.model
        always = tensor.dtype == torch.float32 or is_kept(name, model._keep_in_fp32_modules_strict)
        is_float32 = tensor.is_floating_point() and (always or is_kept(name, model._keep_in_fp32_modules))
        is_stack = tensor.ndim == 3 and "experts" in name and not name.endswith("bias")
        is_matrix = tensor.ndim == 2 and name.endswith(".weight")
        if not (is_float32 or is_stack or is_matrix or (self.transforms and name.endswith(".weight"))):
            return
        module, experts = name.rpartition(".")[0], []
        for stored in self.spellings(name) if self.transforms else [name]:
            target, converter = self.loaded_as(stored)
            is_converted = converter is not None and stored.endswith(".weight")
            if pattern_of(target) != pattern_of(name) and not is_converted:
                continue
            if is_float32:
                (self.float32 if always else self.float32_in_float16).add(self.stored_key(stored))
            if is_converted:
                operations = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
                is_merge = operations in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
                role = Role.EXPERT if is_merge and module.endswith(".experts") else Role.CONVERTED
                experts = [source.split(".")[-2] for source in converter.source_patterns] if role is Role.EXPERT else []
                if all(source.endswith(".weight") for source in converter._original_source_patterns):
                    self.dropped.add(self.stored_key(stored))
            elif is_stack:
                role = Role.STACK
            elif is_matrix:
                role = roles.get(pattern_of(module), Role.OTHER)
                # The scales must follow the weight, and its layer must keep its number.
                follows = self.loaded_as(f"{stored}_scale")[0] == f"{target}_scale"
                if role is not Role.OTHER and not (follows and numbers_in(stored) == numbers_in(target)):
                    role = Role.USED_DIRECTLY
            else:
                continue
            key = self.stored_key(stored)
            self.roles[key] = min(role, self.roles.get(key, role), key=PRECEDENCE.index)
            if pattern_of(module) in self.linear_patterns or is_stack:
                self.modules[key].add(self.module_key(module))
            if experts and all(self.loaded_as(f"{module}.0.{part}.weight")[0] == name for part in experts):
                self.stacks[self.stored_key(name)] = experts

    def add_parts(self):
        """Where the language model lies in a model that also sees or hears, and which parts lie beside it."""
        model, text = self.model, getattr(self.model.config, "text_config", None)
        inner = [
            name
            for name, module in model.named_modules()
            if name and isinstance(module, PreTrainedModel) and module.config is text
        ]
        if not inner or not model.can_generate():
            return
        decoder = inner[-1] if inner[-1].startswith(inner[0]) else inner[0]
        for name in self.linear_patterns:
            if not name.startswith(f"{inner[0]}.") and "#" in name:
                parts = name.split(".")
                depth = next(at for at, part in enumerate(parts) if part != [*inner[0].split("."), ""][at])
                self.towers.add(self.module_key(".".join(parts[: depth + 1])))
        with suppress(StopIteration):
            example = next(name for name in self.state if name.startswith(f"{decoder}.layers."))
            for stored in self.spellings(example):
                if ".layers." in f".{stored}" and self.loaded_as(stored)[0] == example:
                    prefix = self.stored_key(stored).partition("layers.")[0]
                    self.mounts[prefix].add(self.module_key(decoder))

    def add_failures(self):
        """Runs the steps of loading that depend only on the model. The second changes it, so it comes last."""
        quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config(dequantize=True))
        try:
            quantizer.update_weight_conversions(self.transforms, self.model)
        except ValueError:
            self.failures.add("conversions")
        stacks = {name: tensor.shape for name, tensor in self.state.items() if re.search(r"\.experts\.\w+$", name)}
        try:
            if stacks:
                # Each replacement wraps the class's methods once more, until Python's stack overflows.
                with mock.patch.object(finegrained_fp8, "FP8Experts", type("Fresh", (finegrained_fp8.FP8Experts,), {})):
                    finegrained_fp8.replace_with_fp8_linear(self.model, [], transformers.FineGrainedFP8Config())
                assert all(self.model.get_parameter(name).shape == shape for name, shape in stacks.items())
        except Exception:
            self.failures.add("float8_experts")

    def record(self):
        tensors = collections.defaultdict(dict)
        for key, role in sorted(self.roles.items()):
            modules = sorted(self.modules[key])
            is_usual = modules == (["." + key.rpartition(".")[0]] if role is not Role.OTHER else [])
            tensors[role.name.lower()][key.removesuffix(".weight") if role is not Role.STACK else key] = (
                None if is_usual else modules
            )
        fields = {
            "bases": self.bases,
            "ties": self.ties,
            "failures": sorted(self.failures),
            "needs_packing": sorted(self.dropped),
            **{role: list(names) for role, names in tensors.items()},
            "modules": {key: value for names in tensors.values() for key, value in names.items() if value is not None},
            "heads": sorted(self.heads),
            "stacks": self.stacks,
            "towers": sorted(self.towers),
            "text_model": {prefix: sorted(modules) for prefix, modules in sorted(self.mounts.items())},
            "float32": sorted(self.float32),
            "float32_in_float16": sorted(self.float32_in_float16 - self.float32),
        }
        return {key: value for key, value in fields.items() if value}


def numbers_in(name):
    return [part for part in name.split(".") if part.isdigit()]


def is_kept(name, patterns):
    return bool(patterns) and bool(core_model_loading.build_glob_alternation(list(patterns))[0].search(name))


def is_plain_product(module):
    """Whether a subclass of Linear computes what Linear does. compressed-tensors replaces its `forward` by that."""
    with suppress(Exception), torch.no_grad():
        layer, input = copy.copy(module), torch.arange(6.0).view(2, 3) - 2
        layer._parameters = {"weight": torch.arange(12.0).view(4, 3) / 7, "bias": torch.ones(4)}
        return torch.allclose(layer.forward(input), nn.functional.linear(input, layer.weight, layer.bias))
    return False


def survey(model_type):
    """An empty record means that no class could be built."""
    # A class with a head shows the base model's prefix, and has the most modules.
    classes = sorted(model_classes()[model_type], key=lambda cls: (not cls.can_generate(), "For" not in cls.__name__))
    found = Survey(classes)
    for cls in classes:
        try:
            config_class = cls.config_class if cls.config_class.model_type == model_type else AutoConfig.for_model
            arguments = [] if config_class is cls.config_class else [model_type]
            config = config_class(*arguments, **copy.deepcopy(ARGUMENTS.get(model_type, {})))
        except Exception:  # It has parts of the user's choice, or needs a library that is not installed.
            continue
        is_first = not found.seen
        if (model := build(cls, config)) is not None:
            found.add(model, is_default=True)
            for changed in variants(config) if is_first else ():
                if (model := build(cls, changed)) is not None:
                    found.add(model, is_default=False)
    if not found.seen:
        return {}
    record, config = found.record(), found.model.config
    inner = {key: getattr(config, key, None) for key, cls in config.sub_configs.items() if cls is AutoConfig}
    parts = {key: each.model_type for key, each in inner.items() if each is not None}
    return record | ({"parts": parts} if parts and not found.towers else {})


def without_timm(from_config):
    """timm needs torchvision. Its towers stay precise as a whole, so any module with a layer can stand for one."""

    def stand_in(config, **options):
        is_timm = modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type) == "TimmWrapperModel"
        return nn.Sequential(nn.Linear(1, 1)) if is_timm else from_config(config, **options)

    return stand_in


def diffusers_records():
    classes = {name: getattr(diffusers.models, name) for name in diffusers.models.__all__}
    kept = {name: getattr(cls, "_keep_in_fp32_modules", None) for name, cls in classes.items()}
    return {f"diffusers:{name}": {"float32": sorted(parts)} for name, parts in kept.items() if parts}


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.AutoModel.from_config = without_timm(transformers.AutoModel.from_config)
    table = json.loads(TABLE.read_text())
    table |= diffusers_records()
    kinds = [kind for kind in model_classes() if not wanted or kind in wanted]
    try:
        with multiprocessing.get_context("fork").Pool() as pool:
            for kind, record in zip(kinds, pool.imap(survey, kinds)):
                table[kind] = record
                print(kind, "" if record else "cannot be built", flush=True)
    finally:
        write(table)


def write(table):
    """One line for each model type, so that a change shows in a diff."""
    lines = [f"{json.dumps(key)}:{json.dumps(table[key], separators=(',', ':'))}" for key in sorted(table)]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
