"""Collectives between the processes of one machine, over shared memory."""

from restride.collectives.errors import CollectiveError
from restride.collectives.group import Group

__all__ = ["CollectiveError", "Group"]
