"""The GPU's kernel for each op."""

from tvm import tirx

from tvm_stack import ops
from tvm_stack.artifact.profiles import GpuProfile, read_schedule
from tvm_stack.formats import ArrayType, array_types
from tvm_stack.kernels.gpu import (
    attention,
    batch_matmul,
    dense_attention,
    experts,
    images,
    matmul,
    norm,
    pages,
    recurrent,
)
from tvm_stack.kernels.gpu.hopper import packed
from tvm_stack.kernels.gpu.matrix import embed
from tvm_stack.kernels.gpu.schedule import Gpu, GpuSchedule
from tvm_stack.kernels.templates import Table, Templates

KERNELS: Table = {
    ops.Embed: lambda gpu, op: embed(gpu, op, matmul.reader(gpu, op.matrix)),
    ops.Norm: norm.norm,
    ops.Quantize: norm.quantize,
    ops.Narrow: norm.narrow,
    ops.Linear: matmul.linear,
    ops.TopK: experts.top_k,
    ops.GroupedLinear: experts.grouped_linear,
    ops.WritePages: pages.write_pages,
    ops.Attention: attention.attention,
    ops.CausalConv: recurrent.causal_conv,
    ops.DeltaRule: recurrent.scan,
    ops.SelectiveScan: recurrent.scan,
    ops.DenseAttention: dense_attention.dense_attention,
    ops.BatchMatmul: batch_matmul.batch_matmul,
    ops.Patches: images.patches,
    ops.GroupedConv: images.grouped_conv,
}


class GpuTemplates(Templates):
    table = KERNELS
    device: Gpu
    fuses_head_norms = True

    def __init__(self, profile: GpuProfile, static_bytes: int | None = None) -> None:
        """`static_bytes` limits the shared memory that a kernel may declare, where the platform does."""
        static_bytes = min(static_bytes or profile.shared_memory_bytes, profile.shared_memory_bytes)
        self.device = Gpu(profile, read_schedule(profile, GpuSchedule), static_bytes)
        self.quantizes_activations = profile.int8_dot

    @property
    def gpu(self) -> Gpu:
        return self.device

    def input_dtype(self, matrix: ops.Matrix) -> str:
        return matmul.input_dtype(self.gpu, matrix)

    def rounds_to(self, matrix: ops.Matrix) -> str:
        return matmul.rounds_to(self.gpu, matrix)

    def attention_dtype(self, op: ops.DenseAttention) -> str:
        return dense_attention.operand_dtype(self.gpu, op)

    def matrix_arrays(self, matrix: ops.Matrix) -> list[ArrayType]:
        if matmul.is_packed(self.gpu, matrix):
            return [packed.Layout(matrix).array]
        return array_types((matrix.rows, matrix.columns), matrix.format)

    def pack(self, matrix: ops.Matrix) -> tirx.PrimFunc | None:
        return packed.pack(self.gpu, matrix) if matmul.is_packed(self.gpu, matrix) else None
