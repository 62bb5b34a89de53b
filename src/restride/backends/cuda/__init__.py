"""NVIDIA GPUs: plans become PTX through LLVM, and the driver runs that."""
