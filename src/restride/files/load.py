"""Loading a source into arrays: apply the rules for one rank, match the names and shapes, and only then fill."""

import gc
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import numpy as np

from restride.files import conventions, file_formats, lazy
from restride.files.applying import apply_for_rank, prepare
from restride.files.architecture import Role
from restride.files.arguments import PathLike, paths_of, require_rules
from restride.files.checkpoint import Checkpoint, label, naming
from restride.files.filling import Target, fill, plain_target, target_of
from restride.files.lazy import Lazy
from restride.files.merging import replicated
from restride.files.protocol import Options
from restride.files.steps import Rule
from restride.files.summary import prefixes

Arrays = TypeVar("Arrays", bound=Mapping[str, Any])

_EMBEDDINGS = re.compile(
    r"(^|\.)(embed_tokens|embed_in|word_embeddings|tok_embeddings|embeddings?|wte|shared)\.weight$"
)
# How many names of each kind an error lists.
_LISTED = 10


@overload
def load(
    source: PathLike | Sequence[PathLike], *rules: Rule, into: None = None, rank: int = 0, world_size: int = 1
) -> dict[str, np.ndarray]: ...
@overload
def load(
    source: PathLike | Sequence[PathLike], *rules: Rule, into: Arrays, rank: int = 0, world_size: int = 1
) -> Arrays: ...
def load(
    source: PathLike | Sequence[PathLike],
    *rules: Rule,
    into: Mapping[str, Any] | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> Mapping[str, Any]:
    """The tensors of anything that `convert` reads, after `restride.rules`, as a dict of NumPy arrays.

    Or fill the arrays or tensors in `into`, such as a `state_dict()`, and return it. They may have any strides, dtype
    and device. `rules.shard` takes the share of `rank` among `world_size` ranks.
    """
    require_rules(rules)
    rank, world_size = operator.index(rank), operator.index(world_size)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} is not one of world_size={world_size} ranks: expected 0 <= rank < world_size")
    if into is not None and not isinstance(into, Mapping):
        raise TypeError(f"into is a {type(into).__name__}: expected a dict of arrays, such as model.state_dict()")
    with _without_collecting_garbage():
        results = _results(paths_of(source, "source", rules, "merge"), rules, rank, world_size)
        tensors: dict[str, Any] = {
            prefix + name: entry.tensor
            for prefix, result in results.items()
            for name, entry in conventions.taken_apart(result).items()
        }
        if into is None:
            into = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
            pairs = [(each, Target(into[name], each.shape, each.dtype, name)) for name, each in tensors.items()]
        else:
            pairs = _matched(tensors, into, results)
    fill(pairs)
    for result in results.values():
        if values := result.values:
            result.notes.append(
                f"Values that are not tensors were not loaded: {len(values)}, such as {next(iter(values))!r:.100}."
            )
        for note in result.notes:
            warnings.warn(note, stacklevel=2)
    return into


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """Describing thousands of tensors would start a full collection, which with torch imported takes longer still."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _results(paths: Sequence[str], rules: Sequence[Rule], rank: int, ranks: int) -> dict[str, Checkpoint]:
    """The main variant of each component after the rules, under the prefix of its names."""
    source, main = file_formats.read_ranks(paths, Options()), dict[str, Checkpoint]()
    for prefix, checkpoint in zip(prefixes(source.path, source.checkpoints), source.checkpoints):
        main.setdefault(prefix, checkpoint)
    if rules:
        prepare(rules, list(main.values()))
    return dict(zip(main, apply_for_rank(rules, list(main.values()), rank, ranks)))


def _matched(
    tensors: Mapping[str, Lazy], into: Mapping[str, Any], results: Mapping[str, Checkpoint]
) -> list[tuple[Lazy, Target]]:
    # A state dict may also hold a module's extra state, which is no array.
    names = [name for name, array in into.items() if name in tensors or hasattr(array, "shape")]
    targets = {name: plain_target(into[name]) or target_of(into[name], f"into[{name!r:.200}]") for name in names}
    tied = defaultdict(list)
    for name, target in targets.items():
        tied[target.identity].append(name)
    ready, sources, missing, misshapen = [], {}, list[str](), list[str]()
    for name, *others in tied.values():
        target, own = targets[name], tensors.get(name)
        if own and not others and own.shape == target.shape and own.dtype == target.dtype:
            ready.append((own, target))
            continue
        found = {each: tensors[each] for each in (name, *others) if each in tensors}
        sources[name] = found = found or _tied_by_config(name, target.shape, results.get(""), tensors)
        missing += [f"{each!r:.200}" for each in (name, *others) if not found]
        misshapen += [
            f"{each!r:.200} is {tensor.shape} in the source and {target.shape} in into"
            for each, tensor in found.items()
            if tensor.shape != target.shape
        ]
    unused = [name for name in tensors if name not in targets]
    aliases = _aliases(targets, results) if unused else set()
    extra = [f"{name!r:.200}" for name in unused if name not in aliases]
    problems = {"missing from the source": missing, "missing from into": extra, "of another shape": misshapen}
    if any(problems.values()):
        raise ValueError(_complaint(problems, results))
    return ready + [(_one_of(found, targets[name].dtype), targets[name]) for name, found in sources.items()]


def _tied_by_config(
    name: str, shape: tuple[int, ...], result: Checkpoint | None, tensors: Mapping[str, Lazy]
) -> dict[str, Lazy]:
    """A checkpoint leaves out a tied head, and `to_empty` unties the one in a model."""
    if result is None or not isinstance(name, str):
        return {}
    is_head = name.endswith("lm_head.weight")
    if not is_head or not (result.model.role(name) is Role.TIED or result.config.get("tie_word_embeddings")):
        return {}
    found = {other: each for other, each in tensors.items() if _EMBEDDINGS.search(other) and each.shape == shape}
    return found if len(found) == 1 else {}


def _aliases(wanted: Mapping[str, Target], results: Mapping[str, Checkpoint]) -> set[str]:
    """The names in a state dict that share their storage with a wanted one, as `named_parameters` leaves them out."""
    groups = defaultdict(list)
    for prefix, result in results.items():
        assert result.before is not None
        for name, entry in result.entries.items():
            origins = tuple(id(result.before.entries[origin].tensor) for origin in entry.origins)
            groups[origins].append((prefix + name, entry.origins))
    # The parts of a split tensor have one origin, and are not aliases of each other.
    return {
        name
        for group in groups.values()
        for loaded in [{origins for name, origins in group if name in wanted}]
        for name, origins in group
        if loaded and origins not in loaded
    }


def _complaint(problems: Mapping[str, list[str]], results: Mapping[str, Checkpoint]) -> str:
    listed = (
        f"{len(names)} {kind}: {', '.join([*names[:_LISTED], *['...'] * (len(names) > _LISTED)])}"
        for kind, names in problems.items()
        if names
    )
    is_quantized = any(
        each.quantized or conventions.unpaired(each) or any(entry.packing for entry in each.entries.values())
        for each in results.values()
        if each.holds_weights
    )
    advice = "rules.dequantize, since the source is quantised" if is_quantized else "rules such as rename and drop"
    return f"into does not fit the source. {'. '.join(listed)}. Expected the same names and shapes, or {advice}"


def _one_of(copies: Mapping[str, Lazy], dtype: np.dtype) -> Lazy:
    """What goes into an array that has all these names."""
    converted = {}
    for name, tensor in copies.items():
        with naming(name):
            converted[tensor] = tensor if tensor.dtype == dtype else lazy.converted(tensor, dtype, label(name))
            lazy.require_not_zeroed(tensor, converted[tensor], label(name), is_weight=True)
    complaint = "are tied in into, but differ in the source: expected equal values, or a rules.drop of all but one"
    return replicated(list(converted.values()), f"tensors {list(copies)!r:.300}", complaint)
