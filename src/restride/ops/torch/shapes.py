"""The shape of a view of a tensor whose sizes are torch's symbols."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from restride.layout.standin import Operator, StandIn
from restride.plan import pattern as patterns
from restride.plan.assembly import PLACEMENTS, pad_pairs, place_all, unfolded_shape
from restride.plan.view import View
from restride.runtime.request import Change


class TracedSize(StandIn):
    """A `SymInt` that a change of view can run on, to give its result's shape. Comparisons become graph guards."""

    def __init__(self, size: torch.SymInt) -> None:
        self.size = size

    def compute(self, operation: Operator, left: Any, right: Any) -> Any:
        return _wrap(operation(_unwrap(left), _unwrap(right)))

    def decide(self, comparison: Operator, left: Any, right: Any) -> bool:
        return bool(comparison(_unwrap(left), _unwrap(right)))

    def choose(self, extreme: str, left: Any, right: Any) -> Any:
        # A tracer has imported this already. It is too slow to import with the ops.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        # A plain size is better, where it is certain: torch can prove little about a minimum or a maximum.
        for low, high in ((left, right), (right, left)):
            if statically_known_true(_unwrap(low) <= _unwrap(high)):
                return low if extreme == "min" else high
        return self.compute(torch.sym_min if extreme == "min" else torch.sym_max, left, right)

    def fails_check(self) -> bool:
        # No guard, which `torch.export` would have to prove for all sizes: the op checks its real arguments anyway.
        return bool((self.size.node.hint or 0) < 0)

    def __index__(self) -> int:
        return int(self.size)

    def __repr__(self) -> str:
        return repr(self.size)


def _wrap(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return TracedSize(value) if isinstance(value, torch.SymInt) else value


def _unwrap(value: Any) -> Any:
    return value.size if type(value) is TracedSize else value


def changed_shape(change: Change, arguments: tuple[Any, ...], shape: Sequence[Any]) -> list[Any]:
    try:
        view = change(View.whole(_wrap(tuple(shape))), *_wrap(arguments))
    except (ValueError, IndexError) as error:
        raise type(error)(f"{error} (input has shape {tuple(shape)})") from None
    return list(map(_unwrap, view.shape))


def assembled_shape(placement: str, arguments: tuple[Any, ...], shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """A placement's parts depend on comparisons, such as whether a shift is 0, and its result's shape does not.

    So the placement runs only on the symbols' present values, to raise its errors, and the graph gets no guards.
    """
    unknown: list[torch.SymInt] = []
    examples = _present_values((arguments, tuple(map(tuple, shapes))), unknown)
    if not unknown:
        place_all(PLACEMENTS[placement], *examples)
    return _placed_shape(placement, arguments, shapes)


def _present_values(value: Any, unknown: list[torch.SymInt]) -> Any:
    """Appends to `unknown` the symbols that depend on a tensor's contents."""
    if isinstance(value, tuple):
        return tuple([_present_values(part, unknown) for part in value])
    if not isinstance(value, torch.SymInt):
        return value
    if value.node.hint is None:
        unknown.append(value)
    return value.node.hint


def _placed_shape(placement: str, arguments: tuple[Any, ...], shapes: Sequence[Sequence[Any]]) -> list[Any]:
    shape = list(shapes[0])
    match placement, arguments:
        case "for_each", (inner, inner_arguments):
            return [shape[0], *_placed_shape(inner, inner_arguments, [each[1:] for each in shapes])]
        case "padded", (pad, _):
            return [extent + before + after for extent, (before, after) in zip(shape, pad_pairs(pad, len(shape)))]
        case "unfolded", windows:
            return list(unfolded_shape(shape, *windows))
        case "rolled", _:
            return shape
        case "stacked", (_, text, lengths, repeats):
            change = patterns.repeat if repeats else patterns.rearrange
            return changed_shape(change, (text, lengths), [len(shapes), *shape])
        case "collated", (text, lengths, None):
            items = [
                each if text is None else changed_shape(patterns.rearrange, (text, lengths), each) for each in shapes
            ]
            return [len(shapes), *(functools.reduce(torch.sym_max, extents) for extents in zip(*items))]
        case "collated", (_, _, size):
            return [len(shapes), *size]
    raise NotImplementedError(f"the placement {placement!r} has no rule for its shape")
