"""The one error of the collectives."""

from collections.abc import Sequence


class CollectiveError(RuntimeError):
    """A collective could not finish, because of what another rank did or did not do. The group is now closed."""

    __module__ = "restride"


def name_ranks(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks)
