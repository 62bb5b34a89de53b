"""Print what the machine has. It fails without a GPU for CUDA, whose tests would only skip."""

import sys
from importlib.metadata import distributions

import torch

_PACKAGES = ("torch", "triton", "cupy", "jax", "cuda-bindings", "llvmlite", "numpy", "wgpu")

print("Python", sys.version)
print(*sorted({f"{each.name} {each.version}" for each in distributions() if each.name.startswith(_PACKAGES)}), sep="\n")
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU for CUDA")
print(torch.cuda.get_device_properties())
