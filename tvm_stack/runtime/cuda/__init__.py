"""NVIDIA GPUs at run time."""
