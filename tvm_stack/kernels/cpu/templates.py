"""The CPU kernels for one profile."""

from tvm import tirx

from tvm_stack.errors import BuildError
from tvm_stack.formats import ArrayType
from tvm_stack.kernels.cpu import attention, experts, layout, matmul, norm, pages
from tvm_stack.kernels.cpu.schedule import Cpu, CpuSchedule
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
from tvm_stack.profiles import CpuProfile, read_schedule


class CpuTemplates:
    quantizes_activations = True
    fuses_head_norms = False

    def __init__(self, profile: CpuProfile) -> None:
        self.cpu = Cpu(profile, read_schedule(profile, CpuSchedule))

    def input_dtype(self, matrix: Matrix) -> str:
        return "float32"

    def matrix_arrays(self, matrix: Matrix) -> list[ArrayType]:
        return [layout.Panels.of(self.cpu, matrix).array]

    def pack(self, matrix: Matrix) -> tirx.PrimFunc:
        return layout.pack(self.cpu, matrix)

    def embed(self, op: Embed) -> tirx.PrimFunc:
        return layout.embed(self.cpu, op)

    def norm(self, op: Norm) -> tirx.PrimFunc:
        return norm.norm(self.cpu, op)

    def quantize(self, op: Quantize) -> tirx.PrimFunc:
        return (norm.quantize if op.parts == 1 else experts.quantize_parts)(self.cpu, op)

    def narrow(self, op: Narrow) -> tirx.PrimFunc:
        raise BuildError(f"The CPU kernels have no {op}. Narrow only to the type that `input_dtype` gives.")

    def linear(self, op: Linear) -> tirx.PrimFunc:
        return matmul.linear(self.cpu, op)

    def top_k(self, op: TopK) -> tirx.PrimFunc:
        return experts.top_k(self.cpu, op)

    def grouped_linear(self, op: GroupedLinear) -> tirx.PrimFunc:
        return experts.grouped_linear(self.cpu, op)

    def write_pages(self, op: Attention) -> tirx.PrimFunc:
        assert not (op.q_norm or op.k_norm), "the CPU keeps head norms as ops of their own"
        return pages.write_pages(self.cpu, op)

    def attention(self, op: Attention) -> tirx.PrimFunc:
        return attention.attention(self.cpu, op)
