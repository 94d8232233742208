"""The kernels of `dense_ops`, for the profile that a family of templates serves."""

from typing import Protocol

from tvm import tirx

from tvm_stack.kernels.cpu import batch_matmul, dense_attention, images
from tvm_stack.kernels.cpu.schedule import Cpu
from tvm_stack.kernels.cpu.templates import CpuTemplates
from tvm_stack.kernels.dense_ops import BatchMatmul, DenseAttention, GroupedConv, Patches
from tvm_stack.kernels.gpu import batch_matmul as gpu_batch_matmul
from tvm_stack.kernels.gpu import dense_attention as gpu_dense_attention
from tvm_stack.kernels.gpu import images as gpu_images
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.kernels.gpu.templates import GpuTemplates
from tvm_stack.kernels.templates import Templates


class DenseTemplates(Protocol):
    """Scheduled kernels. `dense_ops` gives each one's parameters."""

    def dense_attention(self, op: DenseAttention) -> tirx.PrimFunc: ...

    def batch_matmul(self, op: BatchMatmul) -> tirx.PrimFunc: ...

    def patches(self, op: Patches) -> tirx.PrimFunc: ...

    def grouped_conv(self, op: GroupedConv) -> tirx.PrimFunc: ...


def dense_templates(templates: Templates) -> DenseTemplates:
    if isinstance(templates, CpuTemplates):
        return _CpuTemplates(templates.cpu)
    assert isinstance(templates, GpuTemplates)
    return _GpuTemplates(templates.gpu)


class _CpuTemplates:
    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu

    def dense_attention(self, op: DenseAttention) -> tirx.PrimFunc:
        return dense_attention.dense_attention(self.cpu, op)

    def batch_matmul(self, op: BatchMatmul) -> tirx.PrimFunc:
        return batch_matmul.batch_matmul(self.cpu, op)

    def patches(self, op: Patches) -> tirx.PrimFunc:
        return images.patches(self.cpu, op)

    def grouped_conv(self, op: GroupedConv) -> tirx.PrimFunc:
        return images.grouped_conv(self.cpu, op)


class _GpuTemplates:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def dense_attention(self, op: DenseAttention) -> tirx.PrimFunc:
        return gpu_dense_attention.dense_attention(self.gpu, op)

    def batch_matmul(self, op: BatchMatmul) -> tirx.PrimFunc:
        return gpu_batch_matmul.batch_matmul(self.gpu, op)

    def patches(self, op: Patches) -> tirx.PrimFunc:
        return gpu_images.patches(self.gpu, op)

    def grouped_conv(self, op: GroupedConv) -> tirx.PrimFunc:
        return gpu_images.grouped_conv(self.gpu, op)
