"""Views and storage in, a `Plan` out. Knows neither LLVM nor arrays."""
