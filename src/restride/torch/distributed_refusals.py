"""Keeping a rank whose call was refused from pairing its next call with the others' current one, on gloo.

Shared memory compares the ranks' counts of refusals with every call. gloo has no room for a count, so a rank notes each
refusal in the store, and before it next uses gloo it waits until the others have noted the same one.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch._C import _distributed_c10d as c10d

from restride.collectives.errors import CollectiveError, out_of_step
from restride.collectives.host.channel import Channel

_POLL_SECONDS = 0.005


class _Scope(NamedTuple):
    """The ranks that must all have been refused: the whole group for a collective, and two for a message."""

    name: str
    ranks: tuple[int, ...]


class RefusalLog:
    """`labels[rank]` is the number by which error messages name that rank."""

    def __init__(self, store: c10d.Store, channel: Channel, rank: int, labels: list[int]) -> None:
        self._store, self._channel, self._rank, self._labels = store, channel, rank, labels
        self._counts: Counter[_Scope] = Counter()
        # The store's key for the last refusal, until it is known that the other members have it too.
        self._unconfirmed: dict[_Scope, str] = {}
        self._everyone = _Scope("all", tuple(range(len(labels))))
        # Part of a collective's key, so that refusals on either side of an asynchronous call do not pass for the same.
        self.started_on_gloo = 0

    def note_collective(self) -> None:
        self._note(self._everyone, self.started_on_gloo)

    def note_message(self, peers: Iterable[int]) -> None:
        for peer in peers:
            self._note(self._pair_with(peer), 0)

    def confirm_collectives(self, timeout: float) -> None:
        self._confirm(self._everyone, timeout)

    def confirm_messages(self, peers: Iterable[int], timeout: float) -> None:
        for peer in peers if self._unconfirmed else ():
            self._confirm(self._pair_with(peer), timeout)

    def _pair_with(self, peer: int) -> _Scope:
        first, second = sorted((self._rank, peer))
        return _Scope(f"{first}-{second}", (first, second))

    def _note(self, scope: _Scope, position: int) -> None:
        self._counts[scope] += 1
        key = self._unconfirmed[scope] = f"refused/{scope.name}/{position}/{self._counts[scope]}"
        self._store.set(f"{key}/{self._rank}", "1")

    def _confirm(self, scope: _Scope, timeout: float) -> None:
        if (key := self._unconfirmed.get(scope)) is None:
            return
        deadline, missing = time.monotonic() + timeout, list(scope.ranks)
        try:
            while True:
                # In this order, because a rank may leave as soon as it has noted the refusal.
                gone = {self._channel.labels[rank] for rank in self._channel.gone_ranks()}
                missing = [rank for rank in missing if not self._store.check([f"{key}/{rank}"])]
                if not missing:
                    break
                if any(self._labels[rank] in gone for rank in missing) or time.monotonic() > deadline:
                    counts = {self._labels[rank]: int(rank not in missing) for rank in scope.ranks}
                    raise CollectiveError(out_of_step(counts))
                time.sleep(_POLL_SECONDS)
        except BaseException as error:
            self._channel.abandon(error)
            raise
        del self._unconfirmed[scope]
