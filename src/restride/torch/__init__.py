"""PyTorch's front door: `accelerate`, and the "restride" backend of torch.distributed, which this import registers."""

import restride.torch.distributed  # noqa: F401
from restride.torch.acceleration import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
