"""Rearranging the arrays in .npy and .safetensors files, in a bounded working set."""
