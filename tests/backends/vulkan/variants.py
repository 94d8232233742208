"""A schedule's variants, behind the interface of the conformance tests' targets.

Lavapipe's matrices are 8 x 8 x 8, and it needs no barriers. So `AsPtx` compiles the same kernels for the
emulator, which has the matrices and subgroups of NVIDIA and AMD, and checks every access for races.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from msgspec.structs import replace

from tests.backends.cuda import harness
from tests.backends.vulkan import building
from tests.conformance import on_cuda, on_vulkan, targets
from tests.conformance.specs import make_kernel
from tvm_stack.autotune.schedule_records import Record, schedule_variants
from tvm_stack.backends.cuda import backend as cuda
from tvm_stack.compiler.functions import signature
from tvm_stack.kernels.builder import Array
from tvm_stack.kernels.gpu import attention, intrinsics, matmul
from tvm_stack.kernels.gpu.block import GpuBuilder
from tvm_stack.kernels.gpu.templates import GpuTemplates

# A matrix is a lane's fragment for `mma.sync`, and its type tells its use.
_FRAGMENTS = {
    intrinsics.LEFT_MATRIX: (4, "uint32"),
    intrinsics.RIGHT_MATRIX: (4, "int32"),
    intrinsics.SUMS_MATRIX: (8, "float32"),
}
_MATRICES = """
#define tvmstack_subgroup_barrier __syncwarp
#define LANE (threadIdx.x % 32)
#define EACH_CELL _Pragma("unroll") for (int i = 0; i < 8; ++i)
#define CELL ((float*)first)[(LANE / 4 + i / 2 % 2 * 8) * stride + LANE % 4 * 2 + i / 4 * 8 + i % 2]
#define CHUNK(row, chunk) (unsigned*)(first + (row) * stride) + (chunk) * 4
TVMSTACK void tvmstack_matrix_zero(float* m) { EACH_CELL m[i] = 0; }
TVMSTACK void tvmstack_matrix_scale(float* m, float* factors) { EACH_CELL m[i] *= factors[i]; }
TVMSTACK void tvmstack_matrix_store(float* m, void* first, int stride) { EACH_CELL CELL = m[i]; }
TVMSTACK void tvmstack_matrix_load(float* m, void* first, int stride, int) { EACH_CELL m[i] = CELL; }
template <class T> TVMSTACK void tvmstack_matrix_load(unsigned* m, T* first, int stride, int) {
  tvmstack_ldmatrix(m, CHUNK(LANE % 16, LANE / 16));
}
template <class T> TVMSTACK void tvmstack_matrix_load(int* m, T* first, int stride, int by_column) {
  if (by_column) tvmstack_ldmatrix((unsigned*)m, CHUNK(LANE / 16 * 8 + LANE % 8, LANE / 8 % 2));
  else tvmstack_ldmatrix_transposed((unsigned*)m, CHUNK(LANE % 16, LANE / 16));
}
TVMSTACK void tvmstack_matrix_multiply(float* m, unsigned* left, int* right) {
  tvmstack_mma_f16(m, left, (unsigned*)right);
  tvmstack_mma_f16(m + 4, left, (unsigned*)right + 2);
}
"""


class _Fragments(Array):
    def _indices(self, index):
        return [*super()._indices(index), self._builder.index(0)]


def _alloc(b, name, shape, dtype="float32", scope=""):
    if scope not in _FRAGMENTS:
        return super(GpuBuilder, b).alloc(name, shape, dtype, scope)
    size, dtype = _FRAGMENTS[scope]
    return _Fragments(b, b.alloc(name, (*shape, size), dtype).buffer)


@functools.cache
def templates(profile, variant, most_bytes=2**16):
    """They take large tiles, split keys and fold launches, for inputs that are quick to emulate."""
    found = GpuTemplates(profile)
    record = schedule_variants(Path(profile.schedule), found.schedule)[variant] if variant else Record()
    eager = Record({"gemm": {"busy_blocks": 1}, "split": {"least_bytes": 1}, "fold": {"attention_tokens": 8}})
    schedule = eager.applied(record.applied(found.schedule))
    room = min(max(schedule.shared_bytes, profile.shared_memory_bytes), most_bytes)
    return GpuTemplates(replace(profile, shared_memory_bytes=room)).with_schedule(schedule)


@dataclass(frozen=True)
class _Variant(targets.Gpu):
    variant: str = ""

    @property
    def name(self):
        return "-".join(filter(None, [type(self).__name__, self.profile, self.variant]))

    @property
    def templates(self):
        return templates(building.profile(self.profile), self.variant)

    @property
    def quantizes_activations(self):
        return self.templates.quantizes_activations

    def call(self, *arguments, **given):
        with mock.patch.object(targets, "site", self):
            return super().call(*arguments, **given)

    def params(self, profile, template, spec):
        return _built(self, template, spec)[0]

    def run(self, profile, template, spec, arguments, twice):
        return self.machine.run(self.device, _built(self, template, spec)[1], arguments, twice)

    def keep(self, rows, first_row=0):
        return self.machine.keep(self.device, rows, first_row)

    def input_dtype(self, matrix):
        return self.templates.input_dtype(matrix)

    def rounds_attention(self, op):
        return attention.attender(self.templates.gpu, op, lone=False).rounds

    def gemv_tokens(self, op):
        return matmul.gemv_tokens(self.templates.gpu, op)

    def packs(self, matrix):
        return False


@functools.cache
def _built(target, template, spec):
    return target.build(template, spec)


class Lavapipe(_Variant):
    machine = on_vulkan

    @property
    def device(self):
        return building.profile(self.profile)

    def build(self, template, spec):
        function = make_kernel(self.templates, template, spec)
        return signature(function), on_vulkan.build(building.backend(self.device), function)


class AsPtx(_Variant):
    machine, device = on_cuda, harness.PTX_ONLY

    @property
    def templates(self):
        """CUDA's arrays take at most 48 KiB, so a roomier variant's tiles are half as deep here."""
        return templates(building.profile(self.profile), self.variant, 48 * 1024)

    def build(self, template, spec):
        header = cuda._INTRINSICS.read_text() + _MATRICES
        with (
            mock.patch.object(GpuBuilder, "alloc", _alloc),
            mock.patch.object(cuda, "_INTRINSICS", SimpleNamespace(read_text=lambda: header)),
        ):
            function = make_kernel(self.templates, template, spec)
            return signature(function), on_cuda.build(harness.ptx_backend(), function)
