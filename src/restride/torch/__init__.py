"""PyTorch's front door: `accelerate`, and what this import registers.

That is the "restride" backend of torch.distributed, and the operators that a saved program needs in order to load.
"""

import restride.ops.torch.calls
import restride.ops.torch.quantization
from restride.torch import distributed_support
from restride.torch.acceleration import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]

if distributed_support.is_supported():
    import restride.torch.distributed  # noqa: F401
else:
    distributed_support.register_refusal()
