"""From an ExecuTorch program to a kernel library for its data-movement operators."""
