"""Kernels for NVIDIA Hopper. Some warps of a block only copy tiles, and groups of four multiply them."""
