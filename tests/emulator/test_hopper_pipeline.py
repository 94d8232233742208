"""A warp-specialized GEMM in a cluster, fed by tensor copies through two stages, and faults planted in it."""

import numpy as np
import pytest

from tests.emulator import raw
from tests.emulator.hopper_kernels import planted, run, wgmma

# out (256, 16) = a (256, 320) @ b (16, 320).T. Each of two blocks has a producer and two warpgroups of 64
# rows, and copies half of b's tile to both.
GEMM = (
    wgmma(16)
    + r"""
inline u32 tile(int k) { return at(k % 2 * 18432); }
inline u32 full(int k) { return at(36864 + k % 2 * 8); }
inline u32 empty(int k) { return full(k) + 16; }
inline u64 descriptor(u32 address) { return (address & 0x3ffff) >> 4 | 64ull << 32 | 1ull << 62; }
inline void release(int k) { if (threadIdx.x % 128 < 2) arrive(in_block(empty(k), threadIdx.x % 2)); }
inline bool elected() {
  u32 is;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(is));
  return is;
}
extern "C" __global__ void __launch_bounds__(384) kernel(MAP a, MAP b, float* out) {
  int i = threadIdx.x % 128, group = threadIdx.x / 128;
  if (threadIdx.x == 0) for (int k = 0; k < 2; ++k) init(full(k), 1), init(empty(k), 4);
  ASM("fence.mbarrier_init.release.cluster");
  ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait");
  if (group == 2) {
    ASM("setmaxnreg.dec.sync.aligned.u32 40");
    if (i < 32 && elected()) {
      for (int k = 0; k < 5; ++k) {
        wait(empty(k), (k / 2 + 1) % 2); // refill
        expect(full(k), 18432);
        ASM("cp.async.bulk.tensor.2d" COPY " [%0], [%1, {%2, %3}], [%4]",
            "r"(tile(k)), "l"(&a), "r"(64 * k), "r"(128 * rank()), "r"(full(k)));
        ASM("cp.async.bulk.tensor.2d" COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5",
            "r"(tile(k) + 16384 + 1024 * rank()), "l"(&b), "r"(64 * k), "r"(8 * rank()),
            "r"(full(k)), "h"((short)3));
      }
      wait(empty(3), 1), wait(empty(4), 0);
    }
  } else {
    ASM("setmaxnreg.inc.sync.aligned.u32 232");
    float d[8];
#pragma unroll 1
    for (int k = 0; k < 5; ++k) {
      wait(full(k), k / 2 % 2);
      ASM("wgmma.fence.sync.aligned");
      for (int j = 0; j < 4; ++j) {
        multiply(d, descriptor(tile(k) + 8192 * group + 32 * j), descriptor(tile(k) + 16384 + 32 * j), k + j);
      }
      ASM("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1");
      if (k) release(k - 1);
    }
    ASM("wgmma.wait_group.sync.aligned 0"); pin(d);
    release(4);
    int row = 128 * rank() + 64 * group + i / 32 * 16 + i % 32 / 4;
    for (int j = 0; j < 8; ++j) out[(row + j / 2 % 2 * 8) * 16 + j / 4 * 8 + i % 4 * 2 + j % 2] = d[j];
  }
}
"""
)
A, B = np.split(np.random.default_rng(0).standard_normal((272, 320)).astype(np.float16), [256])
FAULTS = {
    "no wait for the copy": (
        "wait(full(k), k / 2 % 2);",
        "",
        "(bulk copy|unwritten memory) in a shared wgmma",
    ),
    "no wait for the product": ('ASM("wgmma.wait_group.sync.aligned 0");', "", "a read of an accumulator"),
    "a stage released too early": (
        "if (k) release(k - 1)",
        "if (k < 4) release(k)",
        "race with a wgmma in a shared bulk",
    ),
    "no wait for a free stage": ("wait(empty(k), (k / 2 + 1) % 2);", "", "more arrivals than expected"),
    "a stage free in one block": (
        "in_block(empty(k), threadIdx.x % 2)",
        "empty(k)",
        "race with a (wgmma|bulk copy) in a shared bulk copy",
    ),
    "too few arrivals expected": ("empty(k), 4", "empty(k), 2", "race"),
    "a consumer's phase never flips": ("k / 2 % 2", "0", "race with a|deadlock"),
    "a consumer's phase is wrong": (
        "k / 2 % 2",
        "(k / 2 + 1) % 2",
        "race with a bulk copy in a shared wgmma",
    ),
    "a producer's phase is wrong": (
        "(k / 2 + 1) % 2",
        "k / 2 % 2",
        "deadlock: thread 0 of block 0 waits for phase 0 of the mbarrier at offset 36864, which lacks 1",
    ),
    "too many bytes expected": ("(k), 18432", "(k), 18448", "deadlock.*lacks 0 arrivals and 16 bytes"),
    "too few bytes expected": ("(k), 18432", "(k), 16384", "races with the previous phase"),
    "a wrong swizzle": ("1ull << 62", "2ull << 62", "another swizzle than the tensor copy's"),
    "a base offset": ("64ull << 32", "64ull << 32 | 1ull << 49", "a base offset"),
    "no fence for the init": ('ASM("fence.mbarrier_init.release.cluster");', "", "race with the init"),
    "a block's barrier for the cluster's": (
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait",
        "bar.sync 0",
        "no mbarrier.init before",
    ),
    "an early exit": ("wait(empty(3), 1), wait(empty(4), 0);", "", "block exits while|block has exited"),
    "a tile over the mbarriers": ("at(36864 +", "at(36848 +", "an mbarrier under a shared bulk copy"),
    "a store before a copy": (
        "// refill",
        "\n pool[0].x = k;",
        "no fence.proxy.async between a store and a shared bulk",
    ),
    "too many registers": ("u32 232", "u32 240", "deadlock.*setmaxnreg to go from 168 registers to 240"),
}


def multiply(source):
    arrays = [raw.TensorMap(A, (128, 64)), raw.TensorMap(B, (8, 64)), np.zeros((256, 16), np.float32)]
    return run(source, arrays, 384, 2, 232448, cluster=2)


def test_the_pipeline_multiplies():
    np.testing.assert_allclose(multiply(GEMM), A.astype(np.float64) @ B.astype(np.float64).T, atol=2e-5)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    *change, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        multiply(planted(GEMM, *change))
