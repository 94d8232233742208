"""Compiling single kernels for a shipped ROCm profile."""

import functools

from tvm_stack.artifact.profiles import resolve_target
from tvm_stack.backends.rocm.backend import RocmBackend
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix
from tvm_stack.ops.formula import Formula, apply, silu

PROFILES = {profile.chip: profile for profile in resolve_target("rocm")}


@functools.cache
def backend(chip):
    return RocmBackend(PROFILES[chip])


def gated_linear(chip, quant):
    """Qwen3-8B's gate and up projections, which take more registers than its other matrices."""
    templates, matrix = backend(chip).templates, Matrix(24576, 4096, FORMATS[quant], paired=True)
    dtype = templates.input_dtype(matrix)
    return Linear(
        matrix,
        activation=apply("multiply", silu(Formula("input", value=0)), Formula("input", value=1)),
        quantized_input=templates.quantizes_activations and matrix.format.quantized,
        x_dtype=dtype,
        out_dtype=dtype,
    )
