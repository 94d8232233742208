"""PyTorch modules and exported programs as tensor models."""

from tvm_stack.frontend.torch import layers, movement, pointwise, reductions  # noqa: F401  (converters)
