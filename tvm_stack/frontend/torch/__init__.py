"""PyTorch modules and exported programs as tensor models."""
