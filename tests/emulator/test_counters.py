"""The counters, on kernels whose traffic and bank conflicts can be worked out by hand."""

import numpy as np
import pytest

from tests.emulator import raw
from tests.emulator.process import emulate
from tests.emulator.test_pipeline import ARRAYS, GEMM
from tools.emulator import counters
from tools.emulator.counters import Traffic

# Filling the tile takes 32 wavefronts. The compiler cannot merge, hoist or drop the accesses.
SHARED = r"""
#define ACCESS(text, word) asm volatile("{.reg .b32 a,b,c,d;" text ";}" :: "r"(base + 4 * (word)), "l"(x))
#define LD4(word) ACCESS("ld.shared.b32 a,[%0]", word)
#define LD8(word) ACCESS("ld.shared.v2.b32 {a,b},[%0]", word)
#define LD16(word) ACCESS("ld.shared.v4.b32 {a,b,c,d},[%0]", word)
#define MATRICES(word) ACCESS("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {a,b},[%0]", word)
#define COPY(word) ACCESS("cp.async.cg.shared.global [%0],[%1],16; cp.async.wait_all", word)
#define LOOP _Pragma("unroll 1") for (int k = 0; k < x[0]; ++k)
extern "C" __global__ void kernel(const int* x) {
  __shared__ __align__(16) volatile int tile[1024];
  unsigned i = threadIdx.x, base = __cvta_generic_to_shared((void*)tile);
  for (int k = 0; k < 32; ++k) tile[32 * k + i] = k;
  __syncthreads();
  BODY;
}
"""
PATTERNS = {  # wavefronts, and how many of them are conflicts
    "LD4(i)": (1, 0),
    "LD4(5)": (1, 0),
    "LD4(2 * i)": (2, 1),
    "LD4(32 * i)": (32, 31),
    "LD4(33 * i)": (1, 0),
    "LD8(2 * i)": (2, 0),
    "LD8(4 * i)": (4, 2),
    "LD16(4 * i)": (4, 0),
    "LD16(32 * i)": (32, 28),
    "MATRICES(4 * i)": (2, 0),
    "MATRICES(32 * i)": (16, 14),
    "COPY(4 * i)": (4, 0),
    "COPY(8 * i)": (8, 4),
    "if (i < 3) LD4(32 * i)": (3, 2),
    "LOOP if (i % 4 == k) LD4(32 * (i % 4) + i / 4)": (4, 0),  # one bank, but in different iterations
    "LOOP if (i % 4 >= k) LD4(32 * k + i / 4)": (4, 0),
    "LOOP if (i / 2 == k) LD4(32 * i)": (8, 4),
}
SUM = """
extern "C" __global__ void kernel(const float* x, float* out) {
  int i = threadIdx.x;
  out[blockIdx.x * 32 + i] = x[i] + x[31 - i];
}
"""


def count(source, arrays, *shape):
    fatbin = raw.fatbin_of(source)
    (launch,) = emulate(raw.PROFILE, counters.count, raw.launch, fatbin, "kernel", arrays, *shape)
    return launch


@pytest.mark.parametrize("pattern", PATTERNS)
def test_wavefronts_and_conflicts(pattern):
    launch = count(SHARED.replace("BODY", pattern), [np.full(4, 4, np.int32)])
    assert (launch.wavefronts - 32, launch.bank_conflicts) == PATTERNS[pattern]


def test_tiles_without_their_padding_conflict():
    # Two warps, four steps: 4 phases of cp.async and 6 of ldmatrix. Rows 48 bytes apart suit only ldmatrix.
    padded = count(GEMM, ARRAYS, 64)
    assert (padded.wavefronts, padded.bank_conflicts) == (8 * (2 * 4 + 6), 8 * 4)
    packed = count(GEMM.replace("[32][24]", "[32][16]"), ARRAYS, 64)
    assert (packed.wavefronts, packed.bank_conflicts) == (8 * (4 + 2 * 6), 8 * 6)
    assert packed.traffic == Traffic(4096, 1024, 4096, 1024)


@pytest.mark.parametrize(("index", "sectors"), [("31 - i", 4), ("i + 1", 5), ("8 * i", 32)])
def test_a_sector_counts_once_for_each_block(index, sectors):
    arrays = [np.ones(256, np.float32), np.zeros(96, np.float32)]
    launch = count(SUM.replace("31 - i", index), arrays, 32, 3)
    assert (launch.kernel, launch.grid, launch.block) == ("kernel", (3, 1, 1), (32, 1, 1))
    x, out = launch.allocations
    assert (x.size, out.size) == (1024, 384)
    assert launch.traffic_at(x.address + 1023) == Traffic(read=3 * 32 * sectors, distinct_read=32 * sectors)
    assert out.traffic == Traffic(written=384, distinct_written=384)
