"""The GPU kernels for one profile."""

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.formats import ArrayType, array_types
from tvm_stack.kernels.gpu import attention, experts, matmul, norm, pages
from tvm_stack.kernels.gpu.hopper import packed
from tvm_stack.kernels.gpu.matrix import embed
from tvm_stack.kernels.gpu.schedule import Gpu, GpuSchedule
from tvm_stack.kernels.ops import (
    Attention,
    Embed,
    GroupedLinear,
    Linear,
    Matrix,
    Narrow,
    Norm,
    Quantize,
    TopK,
)
from tvm_stack.profiles import GpuProfile, read_schedule


class GpuTemplates:
    fuses_head_norms = True

    def __init__(self, profile: GpuProfile, static_bytes: int | None = None) -> None:
        """`static_bytes` limits the shared memory that a kernel may declare, where the platform does."""
        static_bytes = min(static_bytes or profile.shared_memory_bytes, profile.shared_memory_bytes)
        self.gpu = Gpu(profile, read_schedule(profile, GpuSchedule), static_bytes)
        self.quantizes_activations = profile.int8_dot

    def input_dtype(self, matrix: Matrix) -> str:
        return matmul.input_dtype(self.gpu, matrix)

    def matrix_arrays(self, matrix: Matrix) -> list[ArrayType]:
        if matmul.is_packed(self.gpu, matrix):
            return [packed.Layout(matrix).array]
        return array_types((matrix.rows, matrix.columns), matrix.format)

    def pack(self, matrix: Matrix) -> tirx.PrimFunc | None:
        return packed.pack(self.gpu, matrix) if matmul.is_packed(self.gpu, matrix) else None

    def embed(self, op: Embed) -> tirx.PrimFunc:
        return embed(self.gpu, op, matmul.reader(self.gpu, op.matrix))

    def norm(self, op: Norm) -> tirx.PrimFunc:
        if op.quantize and not self.quantizes_activations:
            raise _float_activations_only(op)
        return norm.norm(self.gpu, op)

    def quantize(self, op: Quantize) -> tirx.PrimFunc:
        if not self.quantizes_activations:
            raise _float_activations_only(op)
        return norm.quantize(self.gpu, op)

    def narrow(self, op: Narrow) -> tirx.PrimFunc:
        return norm.narrow(self.gpu, op)

    def linear(self, op: Linear) -> tirx.PrimFunc:
        if op.quantized_input and not self.quantizes_activations:
            raise _float_activations_only(op)
        return matmul.linear(self.gpu, op)

    def top_k(self, op: TopK) -> tirx.PrimFunc:
        return experts.top_k(self.gpu, op)

    def grouped_linear(self, op: GroupedLinear) -> tirx.PrimFunc:
        if op.linear.quantized_input and not self.quantizes_activations:
            raise _float_activations_only(op)
        return experts.grouped_linear(self.gpu, op)

    def write_pages(self, op: Attention) -> tirx.PrimFunc:
        return pages.write_pages(self.gpu, op)

    def attention(self, op: Attention) -> tirx.PrimFunc:
        return attention.attention(self.gpu, op)


def _float_activations_only(op: Norm | Quantize | Linear | GroupedLinear) -> BuildError:
    return BuildError(
        f"{op} uses quantized activations, and this profile's kernels take floats. "
        "Quantize them only for templates whose `quantizes_activations` is true."
    )
