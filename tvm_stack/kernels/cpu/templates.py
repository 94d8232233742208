"""The CPU's kernel for each op."""

from tvm import tirx

from tvm_stack import ops
from tvm_stack.artifact.profiles import CpuProfile, read_schedule
from tvm_stack.formats import ArrayType
from tvm_stack.kernels.cpu import (
    amx,
    attention,
    batch_matmul,
    dense_attention,
    experts,
    images,
    integer_attention,
    layout,
    matmul,
    norm,
    pages,
    recurrent,
    widened,
    winograd,
)
from tvm_stack.kernels.cpu.schedule import Cpu, CpuSchedule
from tvm_stack.kernels.templates import Table, Templates


def _linear(cpu: Cpu, op: ops.Linear) -> tirx.PrimFunc:
    return next((each.linear for each in (amx, widened) if each.takes(cpu, op)), matmul.linear)(cpu, op)


def _dense_attention(cpu: Cpu, op: ops.DenseAttention) -> tirx.PrimFunc:
    return (integer_attention if op.operand_dtype == "int16" else dense_attention).dense_attention(cpu, op)


KERNELS: Table = {
    ops.Embed: layout.embed,
    ops.Norm: norm.norm,
    ops.Quantize: lambda cpu, op: (norm.quantize if op.parts == 1 else experts.quantize_parts)(cpu, op),
    ops.Linear: _linear,
    ops.TopK: experts.top_k,
    ops.GroupedLinear: experts.grouped_linear,
    ops.WritePages: pages.write_pages,
    ops.Attention: attention.attention,
    ops.CausalConv: recurrent.causal_conv,
    ops.DeltaRule: recurrent.scan,
    ops.SelectiveScan: recurrent.scan,
    ops.DenseAttention: _dense_attention,
    ops.BatchMatmul: batch_matmul.batch_matmul,
    ops.Patches: images.patches,
    ops.GroupedConv: images.grouped_conv,
    ops.Winograd: winograd.winograd,
}


class CpuTemplates(Templates):
    table = KERNELS
    device: Cpu
    quantizes_activations = True
    fuses_head_norms = False

    def __init__(self, profile: CpuProfile) -> None:
        self.device = Cpu(profile, read_schedule(profile, CpuSchedule))

    @property
    def cpu(self) -> Cpu:
        return self.device

    def input_dtype(self, matrix: ops.Matrix) -> str:
        return "float32"

    def attention_dtype(self, op: ops.DenseAttention) -> str:
        return "int16" if integer_attention.takes(self.cpu, op) else "float32"

    def matrix_arrays(self, matrix: ops.Matrix) -> list[ArrayType]:
        if isinstance(matrix, ops.Filters):
            return [winograd.filter_panels(self.cpu, matrix).array]
        return [layout.Panels.of(self.cpu, matrix).array]

    def pack(self, matrix: ops.Matrix) -> tirx.PrimFunc:
        if isinstance(matrix, ops.Filters):
            return winograd.pack_filters(self.cpu, matrix)
        return layout.pack(self.cpu, matrix)
