"""The shape of a view of a tensor whose sizes are torch's symbols."""

from collections.abc import Sequence
from typing import Any

import torch

from restride.layout.standin import Operator, StandIn
from restride.plan.assembly import Placement, place_all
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


def assembled_shape(placement: Placement, arguments: tuple[Any, ...], shapes: Sequence[Sequence[Any]]) -> list[Any]:
    assemblies = place_all(placement, _wrap(arguments), [_wrap(tuple(shape)) for shape in shapes])
    return list(map(_unwrap, assemblies[0].shape))
