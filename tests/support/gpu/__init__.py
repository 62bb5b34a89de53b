"""A GPU on the host: generated kernels under a checking runtime, a mock driver, and arrays that claim to be on it."""
