"""What transformers' loader makes of each stored tensor, for each `model_type`.

`tools/survey_transformers.py` writes these facts to architectures.json, so that converting needs neither torch nor
transformers. A name there has # for each number, and lacks the base model's prefix. The fields of a record:

    bases               the prefixes under which a class with a head holds the base model, such as "model" or "bert"
    linear, head, ...   the tensors of each `Role`, without ".weight"
    modules             a tensor's modules, where the loader renames it. A leading dot stands for the base model
    heads               linear modules that a checkpoint may lack: tied ones, and those of the classes for other tasks
    stacks              for stacked experts, the names of one expert's matrices, if the loader reads that form too
    text_model          in a model that also sees or hears, the language model's stored prefixes and its modules
    towers              the modules beside that language model
    parts               without towers, the type of each part that a config may choose, such as a backbone, as surveyed
    float32             tensors that the loader keeps in float32. Those of float32_in_float16 only in a float16 model
    ties                whether the head is tied to the embeddings by default
    needs_packing       tensors that the loader drops from a compressed-tensors int8 or MXFP4 checkpoint unless packed
    failures            "conversions" if nothing quantised loads, "float8_experts" if a GPU's experts do not fit

An empty record is a model type that could not be surveyed. A record called "diffusers:CLASS" has only `float32`, with
parts of names.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("architectures.json")
# Model types that join two others. Each part's config and tensors go under these names.
_WRAPPERS = dict.fromkeys(
    ("encoder-decoder", "speech-encoder-decoder", "vision-encoder-decoder"), ("encoder", "decoder")
)
# The biases that choose experts differ by less than bfloat16 can tell. Every loader keeps them in float32.
_ROUTER_BIAS = re.compile(r"(correction_bias|expert_bias)$")


class Role(Enum):
    """What a stored matrix is to the loader. Each value completes the sentence "it is ..."."""

    LINEAR = "the weight of an nn.Linear"
    SUBCLASS = "the weight of a subclass of nn.Linear"
    HEAD = "the weight of the output layer"
    EXPERT = "one expert's weight, which the loader stacks with the others"
    STACK = "a stack of experts"
    TIED = "tied to another weight"
    USED_DIRECTLY = "a weight that the model reads directly, or keeps in float32"
    CONVERTED = "split, joined or permuted while it is loaded"
    OTHER = "not the weight of an nn.Linear"


class _Submodel(NamedTuple):
    """A model inside another: the prefix of its stored names, and its modules in the notation of the table."""

    prefix: str
    modules: list[str]
    model: "Architecture"


def pattern_of(name: str) -> str:
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "#", name)


def with_numbers(pattern: str, name: str) -> str:
    """Fill the first of a pattern's # with the numbers in `name`."""
    numbers = (part for part in name.split(".") if part.isdecimal())
    return ".".join(next(numbers, part) if part == "#" else part for part in pattern.split("."))


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    return dict(json.loads(TABLE.read_bytes()))


class Architecture:
    """The facts for one config.json."""

    is_known: bool

    def __init__(self, config: Mapping[str, Any], is_part: bool = False) -> None:
        given = config.get("model_type")
        self.type = given if isinstance(given, str) else ""
        # Without a config that names a model, no loader will read the result and only its user's own code will.
        self.has_loader = bool(self.type or config.get("architectures"))
        self._record = record = _table().get(self.type, {}) if self.type and self.type not in _WRAPPERS else {}
        self._roles = {
            key if role is Role.STACK else f"{key}.weight": role
            for role in Role
            for key in record.get(role.name.lower(), ())
        }
        self._bases: list[str] = record.get("bases", [])
        self._parts = [] if is_part else list(self._parts_in(config))
        is_part_tied = any(part.model._is_tied for part in self._parts) and "tie_word_embeddings" not in config
        self._is_tied: bool = bool(config.get("tie_word_embeddings", record.get("ties"))) or is_part_tied
        diffusers_record = _table().get(f"diffusers:{config['_class_name']}", {}) if "_class_name" in config else {}
        self._float32_parts = set(diffusers_record.get("float32", ()))
        self.is_known = bool(record) or (self.type in _WRAPPERS and all(part.model.is_known for part in self._parts))
        parts = [(config.get(key), kind) for key, kind in record.get("parts", {}).items()]
        has_other_parts = any(isinstance(part, dict) and part.get("model_type", kind) != kind for part, kind in parts)
        self.is_unsurveyed = has_other_parts or (not self.is_known and bool(self.type) and self.type in _table())
        records = [record, *(part.model._record for part in self._parts)]
        self.failures = {failure for each in records for failure in each.get("failures", ())}
        self.types = {self.type, *(part.model.type for part in self._parts)}

    def _parts_in(self, config: Mapping[str, Any]) -> Iterator[_Submodel]:
        def inner(key: str) -> Architecture:
            return Architecture(config[key] if isinstance(config.get(key), dict) else {}, is_part=True)

        for key in _WRAPPERS.get(self.type, ()):
            model = inner(key)
            yield _Submodel(f"{key}.", [key, *(f"{key}.{base}" for base in model._bases[:1])], model)
        # The config chooses the language model, so it may not be the one that was surveyed.
        for prefix, modules in sorted(self._record.get("text_model", {}).items(), reverse=True):
            yield _Submodel(prefix, modules, inner("text_config"))

    def key(self, name: str) -> str:
        """A stored name as the table has it."""
        first, _, rest = pattern_of(name).partition(".")
        key = rest if rest and first in self._bases else pattern_of(name)
        # A few authors store a layer's weight under the layer's own name.
        return f"{key}.weight" if f"{key}.weight" in self._roles else key

    def _owners(self, name: str) -> Iterator[tuple["Architecture", str, _Submodel | None]]:
        """This model and then the part that holds the tensor, each with the tensor's name in its record."""
        key = self.key(name)
        yield self, key, None
        for part in [part for part in self._parts if key.startswith(part.prefix)][:1]:
            yield part.model, part.model.key(key.removeprefix(part.prefix)), part

    def role(self, name: str) -> Role | None:
        """None for a name that the survey did not meet."""
        for model, key, _ in self._owners(name):
            if role := model._roles.get(key):
                return Role.TIED if role is Role.HEAD and model._is_tied else role
        return None

    def expert_parts(self, stack: str) -> list[str]:
        """The names of one expert's matrices, in the order of their rows in the stack."""
        found = (model._record.get("stacks", {}).get(key) for model, key, _ in self._owners(stack))
        return next(filter(None, found), [])

    def keeps_float32(self, name: str, dtype: str) -> bool:
        """Whether the loader keeps a tensor in float32 in a model of this narrower type."""
        fields = ["float32", *["float32_in_float16"] * (dtype != "bfloat16")]
        listed = (key in model._record.get(field, ()) for model, key, _ in self._owners(name) for field in fields)
        return bool(_ROUTER_BIAS.search(name)) or any(listed) or not self._float32_parts.isdisjoint(name.split("."))

    def needs_packing(self, name: str) -> bool:
        return any(key in model._record.get("needs_packing", ()) for model, key, _ in self._owners(name))

    def _modules_of(self, key: str) -> list[str]:
        listed = key if self._roles.get(key) is Role.STACK else key.removesuffix(".weight")
        return list(self._record.get("modules", {}).get(listed, [f".{key.rpartition('.')[0]}"]))

    def module_names(self, name: str) -> list[str]:
        """The names of a tensor's module in the classes that load it, which may add the base model's prefix or not."""
        owners = list(self._owners(name))
        model, key, part = next(((model, key, part) for model, key, part in owners if key in model._roles), owners[-1])
        return [with_numbers(each, name) for each in self._expanded(model._modules_of(key), part)]

    def _expanded(self, modules: list[str], part: _Submodel | None = None) -> list[str]:
        if part is not None:
            inside = [outer + module for module in modules if module[0] == "." for outer in part.modules]
            modules = inside + [f"{part.modules[0]}.{module}" for module in modules if module[0] != "."]
        prefixes = ["", *(f"{base}." for base in self._bases[:1])]
        return [prefix + module.lstrip(".") for module in modules for prefix in prefixes[: 1 + (module[0] == ".")]]

    @property
    def heads(self) -> list[str]:
        parts = self._parts if self.type in _WRAPPERS else []
        inner = [name for part in parts for name in self._expanded(part.model._record.get("heads", []), part)]
        return self._expanded(self._record.get("heads", [])) + inner

    @functools.cached_property
    def towers(self) -> list[str]:
        return self._expanded(self._record.get("towers", []))

    def is_in_a_tower(self, name: str) -> bool:
        """Beside a language model, every name that is not known to lie elsewhere counts."""
        if not self.towers:
            return False
        if self.key(name) not in self._roles:
            # Where the language model has no prefix of its own, only its record can claim a name.
            return not any(part and (part.prefix or key in model._roles) for model, key, part in self._owners(name))
        prefixes = tuple(f"{tower}." for tower in self.towers)
        return any(f"{module}.".startswith(prefixes) for module in self.module_names(name))
