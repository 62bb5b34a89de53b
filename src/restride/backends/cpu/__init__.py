"""The CPU backend. Importing the package is cheap; `launch` loads LLVM."""
