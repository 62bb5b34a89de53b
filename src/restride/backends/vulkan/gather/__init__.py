"""Copies through an index, by shaders that share their loads, stores and casts with the others."""

from restride.backends.vulkan.gather.launch import run, walks

__all__ = ["run", "walks"]
