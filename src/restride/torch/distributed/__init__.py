"""The "restride" backend of torch.distributed. Only this module may be imported with a torch that is too old for it."""

from typing import NoReturn

import torch
import torch.distributed as dist

NAME = "restride"
DEVICES = (torch.device("cpu"), torch.device("cuda"))


def is_supported() -> bool:
    # Nightly builds have versions such as 2.13.0.dev20260301.
    return dist.is_available() and torch.__version__ >= "2.13.0.dev0"


def register_refusal() -> None:
    """Register a backend that raises the reason why it is missing. torch would only call the name unknown."""
    if dist.is_available():
        dist.Backend.register_backend(NAME, _refuse, devices=[device.type for device in DEVICES])


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        f'the "{NAME}" backend of torch.distributed needs torch 2.13 or later, but this is {torch.__version__}: '
        'upgrade torch, or use the "gloo" backend or restride.Group'
    )
