"""A GEMM that feeds tensor cores through two stages of cp.async, and faults planted in it."""

import numpy as np
import pytest

from tests.emulator.raw import run

# out (16, 16) = a (16, 64) @ b (16, 64).T, with 8 columns for each of two warps.
GEMM = r"""
#define WAIT(n) asm volatile("cp.async.wait_group " #n ";")
extern "C" __global__ void kernel(const short* a, const short* b, float* out) {
  __shared__ __align__(16) short tiles[2][32][24];
  int i = threadIdx.x, lane = i % 32, warp = i / 32, row = i / 2;
  auto at = [&](int k, int r, int c) { return (unsigned)__cvta_generic_to_shared(&tiles[k % 2][r][c]); };
  auto fill = [&](int k) {
    const short* from = (row < 16 ? a : b) + row % 16 * 64 + k * 16 + i % 2 * 8;
    unsigned to = at(k, row, i % 2 * 8);
    if (k < 4) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(to), "l"(from));
    asm volatile("cp.async.commit_group;");
  };
  float d[4] = {};
  unsigned x[4], y[2];
  fill(0);
  for (int k = 0; k < 4; ++k) {
    fill(k + 1);
    WAIT(1); __syncthreads();
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(at(k, lane % 16, lane / 16 * 8)));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
        : "=r"(y[0]), "=r"(y[1]) : "r"(at(k, 16 + warp * 8 + lane % 8, lane / 8 * 8)));
    if (true) asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
    __syncthreads(); // before the refill
  }
  for (int j = 0; j < 4; ++j) out[(lane / 4 + j / 2 * 8) * 16 + warp * 8 + lane % 4 * 2 + j % 2] = d[j];
}
"""
A, B = np.random.default_rng(0).standard_normal((2, 16, 64)).astype(np.float16)
ARRAYS = [A, B, np.zeros((16, 16), np.float32)]
IN_FLIGHT = "a copy in flight under a shared"
FAULTS = {
    "no wait": ("WAIT(1);", "", f"{IN_FLIGHT} read"),
    "a wait for too few groups": ("WAIT(1)", "WAIT(2)", f"{IN_FLIGHT} read"),
    "no commit": ("cp.async.commit_group;", "", f"{IN_FLIGHT} read"),
    "a wait with no barrier": ("WAIT(1); __syncthreads();", "WAIT(1);", "race in a shared read"),
    "a wait after the barrier": (
        "WAIT(1); __syncthreads();",
        "__syncthreads(); WAIT(1);",
        "race in a shared",
    ),
    "a refill with no barrier": ("__syncthreads(); //", "//", "race in a shared cp.async"),
    "a store under a copy": ("fill(0);", "fill(0); tiles[0][row][i % 2 * 8] = 1;", f"{IN_FLIGHT} write"),
    "two copies to one place": ("fill(0);", "fill(0); fill(2);", f"{IN_FLIGHT} cp.async"),
    "an exit with a copy in flight": ("  for (int j", "fill(0); for (int j", "an exit with no wait"),
    "misaligned ldmatrix": ("lane / 16 * 8", "lane / 16 * 4", "misaligned shared read"),
    "misaligned destination": ("row, i % 2 * 8)", "row, i % 2 * 12)", "misaligned shared cp.async"),
    "misaligned source": ("16 + i % 2 * 8", "16 + i % 2 * 4", "misaligned global cp.async"),
    "a source out of bounds": ("row % 16 * 64", "row * 64", "out-of-bounds global cp.async"),
    "divergent mma": ("if (true)", "if (lane != 7)", "an mma or ldmatrix waits for lanes that never come"),
}


def test_the_pipeline_multiplies():
    expected = A.astype(np.float64) @ B.astype(np.float64).T
    np.testing.assert_allclose(run(GEMM, ARRAYS, 64), expected, atol=1e-5)


@pytest.mark.parametrize("size", [4, 8, 16])
def test_a_copy_fills_with_zeros_and_reads_no_more_than_its_source_size(size):
    source = r"""
    extern "C" __global__ void kernel(const char* x, char* out) {
      __shared__ __align__(16) char tile[17][SIZE];
      int i = threadIdx.x;
      unsigned to = __cvta_generic_to_shared(tile[i]);
      asm volatile("cp.async.ca.shared.global [%0], [%1], SIZE, %2; cp.async.wait_all;"
          :: "r"(to), "l"(i ? x : nullptr), "r"(i) : "memory");
      for (int j = 0; j < SIZE; ++j) out[i * SIZE + j] = tile[i][j];
    }""".replace("SIZE", str(size))
    x = np.arange(1, size, dtype=np.int8)
    out = run(source, [x, np.ones((size, size), np.int8)], size)
    np.testing.assert_array_equal(out, np.tril(np.tile(np.arange(1, size + 1), (size, 1)), -1))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    right, wrong, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        run(GEMM.replace(right, wrong), ARRAYS, 64)
