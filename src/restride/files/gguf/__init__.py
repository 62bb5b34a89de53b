"""GGUF, the format of llama.cpp. All but `mixes.py` needs the `gguf` package, and is imported when a file is met."""
