"""A .npy file as a source and as a destination."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from restride.files import npy
from restride.files.applying import apply_rules
from restride.files.atomic import replacing
from restride.files.checkpoint import Checkpoint, Entry
from restride.files.framing import require_named_for
from restride.files.lazy import Lazy
from restride.files.protocol import Options, Plan, Source
from restride.files.steps import Relayout, Rule
from restride.files.writer import Contents


def read(path: str, options: Options) -> Source:
    with open(path, "rb") as file:
        entries = {Path(path).stem: Entry(npy.read(file), "", {})}
    return Source(path, "npy", [Checkpoint(path, entries, {}, {"": {}}, holds_weights=False)])


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    if source.checkpoints[0].holds_weights:
        raise ValueError(f"{destinations[0]} is named for another format: a checkpoint does not become a .npy file")
    require_named_for(".npy", source.path, destinations)
    for rule in rules if source.format == "npy" else ():
        if not isinstance(rule.apply, Relayout) or rule.apply.matches:
            option = "--match" if isinstance(rule.apply, Relayout) else rule.name
            raise ValueError(
                f"{option} is for the tensors of a checkpoint, and {source.path} is a .npy file of one array"
            )
    results, files = apply_rules(rules, source.checkpoints, len(destinations)), {}
    for path, (result,) in zip(destinations, results):
        if len(result.entries) != 1:
            raise ValueError(f"{path} can hold one array, and the result has {len(result.entries)}")
        ((array, *_),) = result.entries.values()
        assert isinstance(array, Lazy)
        files[path] = npy.contents(array)

    @contextmanager
    def staged() -> Iterator[dict[Path, Contents]]:
        with ExitStack() as stack:
            yield {stack.enter_context(replacing(path)): contents for path, contents in files.items()}

    return Plan(results, sum(len(each.header) + each.data_bytes for each in files.values()), staged)
