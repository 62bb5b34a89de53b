"""`accelerate`, for unchanged PyTorch code, and `collate_fn`, for a DataLoader.

Importing this also registers the "restride" backend of torch.distributed, and the operators that a saved program needs
in order to load.
"""

import restride.ops.torch.calls
import restride.ops.torch.ggml
import restride.ops.torch.quantization
from restride.torch import distributed
from restride.torch.acceleration import Acceleration, accelerate
from restride.torch.collation import collate_fn

__all__ = ["Acceleration", "accelerate", "collate_fn"]

if distributed.is_supported():
    import restride.torch.distributed.process_group  # noqa: F401
else:
    distributed.register_refusal()
