"""The one error of the collectives, and the wording that the CPU and the GPU share."""

from collections.abc import Mapping, Sequence


class CollectiveError(RuntimeError):
    """A collective could not finish, because of what another rank did or did not do. The group is now closed."""

    __module__ = "restride"


def name_ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)


def lateness(ranks: Sequence[int], timeout: float) -> str:
    return f"{name_ranks(ranks)} did not arrive within the timeout of {timeout:g} s"


def out_of_step(refusals: Mapping[int, int]) -> str:
    """The message for ranks that have had different numbers of calls refused, given each rank's number."""
    ahead = sorted(rank for rank, count in refusals.items() if count > min(refusals.values()))
    return f"the ranks are out of step: a call that failed on {name_ranks(ahead)} was not refused on the others"


def disagreement(calls: Mapping[int, object]) -> str:
    """The message for ranks that made different calls, given each rank's call."""
    makers: dict[object, list[int]] = {}
    for rank, call in sorted(calls.items()):
        makers.setdefault(call, []).append(rank)
    accounts = (f"{name_ranks(ranks)} called {call}" for call, ranks in makers.items())
    return f"the ranks disagree: {', but '.join(accounts)}"
