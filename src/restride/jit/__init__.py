"""Writing LLVM IR, compiling it and caching the result. Only `compiler` and `target` load llvmlite."""
