"""Finding a device's backend, and what it has prepared for a request."""

import pkgutil
from typing import Any, NamedTuple, cast

from restride import backends
from restride.backends.protocol import Backend
from restride.caches import Cache, cached
from restride.locks import import_late
from restride.plan.nesting import TooManyPartsError
from restride.runtime.request import Request, check


class Prepared(NamedTuple):
    """The result's shape, and what the backend's `launch` takes.

    `for_backend` is None if the copy needs a temporary, or crosses between the host and a device.
    """

    shape: tuple[int, ...]
    for_backend: Any


def backend_kinds() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg]


@cached
def backend_for(device: str) -> Backend:
    return cast(Backend, import_late(f"restride.backends.{device.partition(':')[0]}.launch"))


def _prepare(request: Request) -> Prepared:
    transfer, device = check(request), request.source.device
    if request.destination and request.destination.device != device:
        return Prepared(transfer.shape, None)
    try:
        return Prepared(transfer.shape, backend_for(device).prepare(transfer, device, request.available))
    except TooManyPartsError:
        return Prepared(transfer.shape, None)


# `prepared[request]` raises if the request is refused.
prepared = Cache(_prepare)
