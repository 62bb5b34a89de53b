"""Checking the arguments that `convert` and `load` share."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set

from restride.files.steps import Rule

PathLike = str | os.PathLike[str]


def require_rules(rules: Sequence[object]) -> None:
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"{rule!r:.100} is not a rule: expected each as an argument, such as rules.cast('float16')")


def paths_of(given: object, role: str, rules: Sequence[Rule], rule_for_lists: str) -> list[str]:
    """A path, or a list with one for each rank, which the rule of that name needs."""
    # A dict or a set has no order of ranks.
    if isinstance(given, str | bytes | os.PathLike | Mapping | Set) or not isinstance(given, Iterable):
        path = _path(given)
        if any(rule.name == rule_for_lists for rule in rules):
            raise ValueError(f"{rule_for_lists} has only the {role} {path}: expected a list, with one for each rank")
        return [path]
    if not (paths := list(map(_path, given))):
        raise ValueError(f"the list of {role}s is empty: expected one for each rank")
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ValueError(f"{', '.join(paths)} has one path twice: expected one for each rank")
    return paths


def _path(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{given!r:.100} is a {type(given).__name__}: expected a path, or a list of paths")
    return os.fsdecode(given)
