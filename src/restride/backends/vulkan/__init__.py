"""Copies on a Vulkan device, through wgpu. Planning and generating WGSL need neither wgpu nor a driver."""
