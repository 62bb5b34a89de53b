"""Reading a pickle as data. Nothing is imported or called: where the pickle asks for a call, the result has a `Call`.

`pickle.Unpickler` is not enough even with its own `find_class`: a few bytes can make it allocate gigabytes, set
attributes of an allowed class, or overflow the C stack by hashing nested tuples.
"""

import pickletools
import warnings
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

# The name in a `Call` that stands for an object outside the pickle, such as a tensor's storage.
PERSISTENT = "persistent_id"
_MAPPINGS = "collections.OrderedDict", "collections.Counter"
_LITERALS = {
    *("NONE", "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


@dataclass(frozen=True, slots=True)
class Name:
    """A class, a function or a constant, such as "torch.float16"."""

    text: str


@dataclass(eq=False, slots=True)
class Call:
    name: str
    arguments: tuple[Any, ...]
    # What the pickle would give to the result's `__setstate__`: usually its attributes.
    state: Any = None


class NotAllowed(ValueError):
    pass


def unpickle(stream: Any, allowed: Container[str], persistent: list[Call] | None = None) -> Any:
    """The next pickle in a binary stream, which may name only what is `allowed`. Sets become lists.

    Its references to objects outside it are also added to `persistent`.
    """
    machine = _Machine(allowed, [] if persistent is None else persistent)
    try:
        # Decoding a damaged string warns of its escapes.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for opcode, argument, _ in pickletools.genops(stream):
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except NotAllowed:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"its pickle is damaged: {error!s:.200}") from None


class _Machine:
    def __init__(self, allowed: Container[str], persistent: list[Call]) -> None:
        self.allowed, self.persistent = allowed, persistent
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _LITERALS:
            stack.append(argument)
            return
        match opcode:
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.outer_stacks.append(stack)
                self.stack = []
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = [stack.pop() for _ in range(0 if opcode == "EMPTY_TUPLE" else int(opcode[-1]))]
                stack.append(tuple(reversed(items)))
            case "TUPLE" | "FROZENSET":
                self._close_mark().append(tuple(stack) if opcode == "TUPLE" else stack)
            case "REDUCE" | "NEWOBJ":
                arguments = stack.pop()
                stack.append(_called(stack.pop(), arguments))
            case "BUILD":
                state = stack.pop()
                # The attributes of a state dict are only the versions of its modules.
                if not isinstance(stack[-1], dict):
                    stack[-1].state = state
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM":
                pair = [stack.pop(), stack.pop()]
                _set_items(stack[-1], pair[::-1])
            case "SETITEMS":
                _set_items(self._close_mark()[-1], stack)
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "APPEND":
                list.append(stack[-2], stack.pop())
            case "APPENDS" | "ADDITEMS":
                list.extend(self._close_mark()[-1], stack)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "BINPERSID":
                stack.append(Call(PERSISTENT, (stack.pop(),)))
                self.persistent.append(stack[-1])
            case "GLOBAL":
                stack.append(self._name(argument.replace(" ", ".", 1)))
            case "STACK_GLOBAL":
                stack.append(self._name(".".join([stack.pop(), stack.pop()][::-1])))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise NotAllowed(f"its pickle has the instruction {opcode}: expected only tensors and plain values")

    def _close_mark(self) -> list[Any]:
        self.stack = self.outer_stacks.pop()
        return self.stack

    def _name(self, text: str) -> Name:
        text = text.replace("__builtin__.", "builtins.", 1)
        if text not in self.allowed and text not in _MAPPINGS:
            raise NotAllowed(
                f"its pickle names {text!r:.200}, which is not allowed, since loading it could run code: expected "
                "only dense tensors and plain values, as in a state_dict()"
            )
        return Name(text)


def _called(function: object, arguments: object) -> object:
    if not isinstance(function, Name) or not isinstance(arguments, tuple):
        raise TypeError("it calls what is not a function")
    if function.text not in _MAPPINGS:
        return Call(function.text, arguments)
    match arguments:
        case ():
            return {}
        case (dict(items),):
            return items
        # Python 2 gave the items as pairs. They are used once, so that a pickle cannot repeat the work.
        case (list(pairs),):
            mapping: dict[Any, Any] = {}
            _set_items(mapping, [each for key, value in pairs for each in (key, value)])
            pairs.clear()
            return mapping
    raise TypeError(f"{function.text} has arguments that are not its items")


def _set_items(mapping: Any, keys_and_values: list[Any]) -> None:
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if isinstance(key, tuple) and (len(key) > 64 or any(isinstance(part, tuple) for part in key)):
            raise TypeError("a key is a long or nested tuple")
        dict.__setitem__(mapping, key, value)
