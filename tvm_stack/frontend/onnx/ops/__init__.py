"""The converters, one file for each family of ops. Importing a file registers its converters."""

from tvm_stack.frontend.onnx.ops import (  # noqa: F401
    attention,
    control,
    elementwise,
    fused_attention,
    images,
    indexing,
    linear,
    norms,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    signals,
    stock,
)
