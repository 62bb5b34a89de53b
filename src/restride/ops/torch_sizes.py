"""The shape of a view of a tensor whose sizes are torch's symbols."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from restride.ops.request import Change
from restride.plan.view import View


def _applying(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _wrap(operation(*map(_unwrap, operands[::-1] if reflected else operands)))

    return method


def _comparing(operation: Callable[..., Any]) -> Callable[..., bool]:
    return lambda left, right: bool(operation(_unwrap(left), _unwrap(right)))


class TracedSize:
    """A `SymInt` that passes for an `int`, so that a change of view is its own shape rule.

    Whatever the change decides from it becomes a guard of the compiled graph. A real subclass of `int` would not do:
    Python reads the value of one, to index a tuple for example, without asking it.
    """

    __class__ = int  # type: ignore[assignment]

    def __init__(self, size: torch.SymInt) -> None:
        self.size = size

    __add__, __radd__ = _applying(operator.add), _applying(operator.add, reflected=True)
    __sub__, __rsub__ = _applying(operator.sub), _applying(operator.sub, reflected=True)
    __mul__, __rmul__ = _applying(operator.mul), _applying(operator.mul, reflected=True)
    __mod__, __rmod__ = _applying(operator.mod), _applying(operator.mod, reflected=True)
    __floordiv__, __rfloordiv__ = _applying(operator.floordiv), _applying(operator.floordiv, reflected=True)
    __neg__, __abs__, __pow__ = _applying(operator.neg), _applying(abs), _applying(operator.pow)
    __lt__, __le__, __eq__ = _comparing(operator.lt), _comparing(operator.le), _comparing(operator.eq)
    __gt__, __ge__, __ne__ = _comparing(operator.gt), _comparing(operator.ge), _comparing(operator.ne)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return int(self.size)

    def __hash__(self) -> int:
        return hash(int(self.size))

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
