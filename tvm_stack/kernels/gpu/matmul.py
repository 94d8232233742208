"""A linear layer is several kernels, each for a range of token counts. The host chooses at each call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.kernels.gpu import integer_gemm, tensor_gemm
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.gemm import gemm
from tvm_stack.kernels.gpu.gemv import gemv
from tvm_stack.kernels.gpu.layer import Layer
from tvm_stack.kernels.gpu.schedule import Gpu, power_above
from tvm_stack.kernels.ops import Linear, Matrix


@dataclass(frozen=True)
class _Kernel:
    first: int  # the fewest tokens that it takes
    launch: Callable[[GpuBuilder, Layer], None]
    order: object  # equal for kernels that sum in the same order


def input_dtype(gpu: Gpu, matrix: Matrix) -> str:
    if gpu.profile.int8_dot and matrix.format.quantized:
        return "float32"  # which Quantize reads
    if gpu.profile.matrix_unit == "cooperative":
        return "float32" if matrix.format.name in ("bf16", "f32") else "float16"
    if not tensor_gemm.tilings(gpu, matrix):
        return "float32"
    return "bfloat16" if matrix.format.name == "bf16" else "float16"


def gemv_tokens(gpu: Gpu, op: Linear) -> int:
    """The most that a GEMV takes. Integer weights come so fast that a matrix unit pays sooner."""
    most, tensor = gpu.schedule.gemv.max_tokens, gpu.schedule.tensor
    if op.x_dtype == "float32" or not tensor:
        return most
    return min(most, tensor.integer_gemv_tokens if op.matrix.format.quantized else tensor.gemv_tokens)


def linear(gpu: Gpu, op: Linear) -> tirx.PrimFunc:
    if op.x_dtype not in ("float32", wanted := input_dtype(gpu, op.matrix)):
        raise BuildError(f"{op} has {op.x_dtype} activations, and {gpu.profile.name} takes {wanted} for it.")
    b = GpuBuilder(gpu)
    layer, kernels = Layer(b, op), _kernels(gpu, op)
    alike = len(kernels) - 1
    while alike and kernels[alike - 1].order == kernels[-1].order:
        alike -= 1
    least = tirx.Select(layer.deterministic, b.index(kernels[alike].first), b.index(1))
    tokens = b.let(tirx.max(layer.tokens, least), "tokens")
    for kernel, after in zip(kernels, [*kernels[1:], None], strict=True):
        with b.when(tirx.all(tokens >= kernel.first, *([tokens < after.first] if after else []))):
            kernel.launch(b, layer)
    return b.finish()


def _kernels(gpu: Gpu, op: Linear) -> list[_Kernel]:
    most = gemv_tokens(gpu, op)
    kernels = [_Kernel(1, partial(gemv, tokens=1), "one token")]
    if most > 1:
        tokens = min(gpu.schedule.gemv.tokens, power_above(most))
        kernels.append(_Kernel(2, partial(gemv, tokens=tokens), "few tokens"))
    if op.x_dtype == "float32" or not gpu.has_matrix_unit or not gpu.schedule.tensor:
        return [*kernels, _Kernel(most + 1, integer_gemm.gemm if op.quantized_input else gemm, "portable")]
    for index, tiling in enumerate(tensor_gemm.tilings(gpu, op.matrix)):
        first = most + 1
        if index:  # a larger tile waits until it is half full and makes enough blocks
            token_blocks = ceil_div(gpu.schedule.tensor.busy_blocks, ceil_div(op.matrix.rows, tiling.rows))
            first = max(tiling.tokens // 2, tiling.tokens * (token_blocks - 1), kernels[-1].first) + 1
        if not index or first <= gpu.profile.max_step_tokens:
            kernels.append(_Kernel(first, partial(tensor_gemm.gemm, tiling=tiling), tiling.slices))
    return kernels
