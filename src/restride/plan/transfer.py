"""What a backend is handed."""

from typing import NamedTuple, cast

from restride.plan.plan import Affine, Plan, make_plan
from restride.plan.storage import Access


class Transfer(NamedTuple):
    """A checked copy between two views with the same extents, each still apart from its storage."""

    source: Access
    destination: Access
    affine: Affine | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole destination."""
        return cast(tuple[int, ...], self.destination.storage.shape)

    def plan(self) -> Plan:
        """Fuse both sides into strides, or raise `NotALayoutError`."""
        return make_plan(*self)
