"""Every cache in memory is made here, so that each is bounded and safe beside threads and `fork`.

`functools.lru_cache` is not: on free-threaded Python a hit takes a lock, which a forked child may inherit held. A hit
in a dict takes none, and writing takes one that `fork` waits for.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar, cast

from restride.locks import locked

Function = TypeVar("Function", bound=Callable[..., Any])
Made = TypeVar("Made")

# Entries in a cache. Each takes a few kilobytes at most, and a fraction of a millisecond to make again.
BOUND = 1024


class Cache(dict[Any, Any]):
    """`cache[key]` calls `make(key)` if it has to. Generated code looks things up the same way."""

    def __init__(self, make: Callable[[Any], Any], bound: int = BOUND) -> None:
        self._make, self._bound = make, bound

    def __missing__(self, key: Hashable) -> Any:
        return self.store(key, self._make(key), replace=False)

    @locked
    def store(self, key: Hashable, value: Any, replace: bool = True) -> Any:
        """Set an entry, and drop the oldest if that makes too many. Gives the value that the key then has."""
        if key not in self and len(self) >= self._bound:
            del self[next(iter(self))]
        if replace or key not in self:
            self[key] = value
        return self.get(key, value)


class OnDemand(Mapping[str, Made]):
    """From each key of `names` to `make(names[key])`, which is called at the first look-up: it may import a lot."""

    def __init__(self, names: Mapping[str, str], make: Callable[[str], Made]) -> None:
        self.names, self._made = names, Cache(make)

    def __getitem__(self, key: str) -> Made:
        return cast(Made, self._made[self.names[key]])

    def __contains__(self, key: object) -> bool:
        return key in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def cached(function: Function) -> Function:
    """Remember a function's results. Threads that race may each call it, but all get one result."""
    cache = Cache(lambda key: function(*key[0], **dict(key[1:])))

    @functools.wraps(function)
    def lookup(*arguments: Hashable, **keywords: Hashable) -> Any:
        return cache[(arguments, *keywords.items()) if keywords else (arguments,)]

    lookup.cache = cache  # type: ignore[attr-defined]
    return cast(Function, lookup)
