"""Which lane holds which element, by the layouts of CuTe's mma_traits_sm80.hpp and copy_traits_sm75.hpp."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.emulator.raw import run

MMA = r"""
extern "C" __global__ void kernel(const uint4* as, const uint2* bs, float4* cs) {
  uint4 a = as[threadIdx.x];
  uint2 b = bs[threadIdx.x];
  float4& c = cs[threadIdx.x];
  asm("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
"""
MMA_S8 = r"""
extern "C" __global__ void kernel(const uint4* as, const uint2* bs, int4* cs) {
  uint4 a = as[threadIdx.x];
  uint2 b = bs[threadIdx.x];
  int4& c = cs[threadIdx.x];
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c.x), "+r"(c.y), "+r"(c.z), "+r"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
"""
LDMATRIX = r"""
extern "C" __global__ void kernel(const uint4* rows, uint4* out) {
  __shared__ uint4 tile[32];
  int lane = threadIdx.x;
  tile[lane * 5 % 32] = rows[lane];
  __syncwarp();
  uint4 d = {};
  unsigned row = __cvta_generic_to_shared(&tile[lane * 5 % 32]);
  asm volatile("ldmatrix.sync.aligned.m8n8.FORM.shared.b16 {RESULTS}, [%4];"
      : "+r"(d.x), "+r"(d.y), "+r"(d.z), "+r"(d.w) : "r"(row) : "memory");
  out[lane] = d;
}
"""


def layout(shape, stride):
    """(lane, value) to an index. The modes are flattened, and the first varies fastest."""
    coordinates = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return np.dot(stride, coordinates).reshape(-1, 32).T


def fragments(matrix, indices):
    return np.ascontiguousarray(matrix.ravel(order="F")[indices])


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("bf16", bfloat16)])
def test_mma(kind, dtype):
    random = np.random.default_rng(0).standard_normal
    a, b, c = random((16, 16)).astype(dtype), random((8, 16)).astype(dtype), random((16, 8), np.float32)
    of_a = layout((4, 8, 2, 2, 2), (32, 1, 16, 8, 128))
    of_b = layout((4, 8, 2, 2), (16, 1, 8, 64))
    of_c = layout((4, 8, 2, 2), (32, 1, 16, 8))
    arrays = [fragments(a, of_a).view(np.uint16), fragments(b, of_b).view(np.uint16), fragments(c, of_c)]
    expected = a.astype(np.float64) @ b.astype(np.float64).T + c
    np.testing.assert_allclose(run(MMA.replace("TYPE", kind), arrays), fragments(expected, of_c), rtol=1e-6)


def test_mma_on_signed_bytes():
    """The emulator follows the PTX manual's formulas, and this SM80_16x8x32_S32S8S8S32_TN."""
    random = np.random.default_rng(0).integers
    a, b = random(-128, 128, (16, 32), np.int8), random(-128, 128, (8, 32), np.int8)
    c = random(-(2**30), 2**30, (16, 8), np.int32)
    of_a = layout((4, 8, 4, 2, 2), (64, 1, 16, 8, 256))
    of_b = layout((4, 8, 4, 2), (32, 1, 8, 128))
    of_c = layout((4, 8, 2, 2), (32, 1, 16, 8))
    result = run(MMA_S8, [fragments(a, of_a), fragments(b, of_b), fragments(c, of_c)])
    np.testing.assert_array_equal(result, fragments(np.int32(a) @ b.T + c, of_c))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(count, transposed):
    """CuTe counts bits, and this counts 16-bit elements."""
    if transposed:
        expected = layout((4, 8, 2, count), (16, 1, 8, 64))
    else:
        expected = layout((32, 2, count), (2, 1, 64))
    source = LDMATRIX.replace("FORM", f"x{count}" + ".trans" * transposed)
    source = source.replace("RESULTS", ",".join(f"%{i}" for i in range(count)))
    out = run(source, [np.arange(256, dtype=np.uint16), np.zeros((32, 8), np.uint16)])
    np.testing.assert_array_equal(out[:, : 2 * count], expected)
