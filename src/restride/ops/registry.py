"""The operations with one input. An `Operation` gets gradients, `torch.compile`, `compile` and the native path."""

from collections.abc import Callable, Hashable
from typing import Any

from restride.ops.arguments import integers
from restride.plan import changes
from restride.plan.view import View
from restride.runtime.request import Change

# A custom op of torch cannot take a function, so it takes a change's name. Exported programs store these names.
CHANGES: dict[str, Change] = {}


class Operation:
    """A change of view, and a reader from `arguments.py` for each argument: `Operation(View.permute, dims=integers)`.

    The keywords are the arguments' public names, for error messages.
    """

    def __init__(self, change: Change, /, **readers: Callable[[Any, str], Hashable]) -> None:
        self.change, self._readers = change, tuple(readers.items())
        CHANGES[change.__name__] = change

    def read(self, arguments: tuple[Any, ...]) -> tuple[Hashable, ...]:
        return tuple([reader(given, name) for (name, reader), given in zip(self._readers, arguments)])

    def __call__(self, view: View, *arguments: Any) -> View:
        """The change, on arguments as the user gave them.

        The readers are thus traced into the recipe, and a call that the builtin accepts does not run them.
        """
        return self.change(view, *self.read(arguments))


# The change of view that stands for `copyto` in a traced graph.
BROADCAST = Operation(changes.broadcast_to, shape=integers)
