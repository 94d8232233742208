"""Vulkan GPUs at run time."""
