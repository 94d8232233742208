"""What named barriers, mbarriers and a cluster's barrier order, and what they leave unordered."""

import numpy as np
import pytest

from tests.emulator import raw
from tests.emulator.hopper_kernels import planted, run

# Warp 0 hands three values to warp 1, through one place. Warp 2 takes no part.
NAMED = r"""
extern "C" __global__ void kernel(int* out) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int k = 0; k < 3; ++k) {
    if (warp == 0) {
      pool[lane].x = 100 * k + lane;
      ASM("bar.arrive 1, 64");
      ASM("bar.sync 2, 64");
    } else if (warp == 1) {
      ASM("bar.sync 1, 64");
      out[32 * k + lane] = pool[31 - lane].x;
      ASM("bar.arrive 2, 64");
    }
  }
}
"""
# One thread copies three rows in turn, and two warps read each.
RING = r"""
extern "C" __global__ void kernel(const int* x, int* out) {
  int i = threadIdx.x;
  u32 full = at(256), empty = at(264);
  if (i == 64) init(full, 1), init(empty, 2);
  __syncthreads();
  for (int k = 0; k < 3; ++k) {
    if (i == 64) {
      wait(empty, (k + 1) % 2);
      ASM("fence.proxy.async.shared::cta");
      ASM("mbarrier.expect_tx.shared::cta.b64 [%0], 256", "r"(full));
      copy(at(0), x + 64 * k, 256, full);
      ASM("mbarrier.arrive.shared::cta.b64 _, [%0]", "r"(full));
    } else {
      wait(full, k % 2);
      out[64 * k + i] = ((int*)pool)[63 - i];
      __syncwarp();
      if (i % 32 == 0) arrive(empty);
    }
  }
}
"""
# Thread 0 runs first, and so thread 32 finds the copy made and the second phase complete, by luck alone.
LUCK = r"""
extern "C" __global__ void kernel(const int* x, int* out) {
  if (threadIdx.x == 0) init(at(16), 1);
  __syncthreads();
  for (int k = 0; k < 2 && threadIdx.x == 0; ++k) {
    expect(at(16), 16), copy(at(0), x, 16, at(16)), wait(at(16), k);
  }
  if (threadIdx.x == 32) { WAIT; *out = pool[0].x; }
}
"""
# Each block reads the next one's memory.
CLUSTER = r"""
extern "C" __global__ void kernel(uint4* out) {
  u32 blocks, multiprocessors;
  asm("mov.u32 %0, %%cluster_nctarank; mov.u32 %1, %%nsmid;" : "=r"(blocks), "=r"(multiprocessors));
  pool[threadIdx.x] = {blockIdx.x, rank(), threadIdx.x, multiprocessors};
  CLUSTER_SYNC; // before
  uint4 v;
  asm volatile("ld.shared::cluster.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "r"(in_block(at(16 * threadIdx.x), (rank() + 1) % blocks)) : "memory");
  out[blockIdx.x * 32 + threadIdx.x] = v;
  CLUSTER_SYNC; // after
}
"""
ROWS = np.arange(192, dtype=np.int32).reshape(3, 64)


def named(source=NAMED):
    return run(source, [np.zeros((3, 32), np.int32)], 96)


def ring(source=RING):
    return run(source, [ROWS, np.zeros_like(ROWS)], 65)


def cluster(source=CLUSTER, size=2, blocks=8):
    return run(source, [np.zeros((blocks, 32, 4), np.uint32)], 32, blocks, cluster=size)


def test_named_barriers_order_those_that_take_part():
    np.testing.assert_array_equal(named(), 100 * np.arange(3)[:, None] + np.arange(32)[::-1])


def test_mbarriers_order_bulk_copies_and_their_readers():
    np.testing.assert_array_equal(ring(), ROWS[:, ::-1])


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_the_blocks_of_a_cluster_read_each_other(size):
    expected = [
        [[block // size * size + (block + 1) % size, (block + 1) % size, lane, 4] for lane in range(32)]
        for block in range(8)
    ]
    np.testing.assert_array_equal(cluster(size=size), expected)


@pytest.mark.parametrize(
    ("wait", "message"),
    [
        ("", "race with a bulk copy in a shared read"),
        ("wait(at(16), 1)", "a wait that may see an earlier phase"),
    ],
)
def test_a_lucky_order_is_no_wait(wait, message):
    with pytest.raises(RuntimeError, match=message):
        run(LUCK.replace("WAIT", wait), [ROWS, np.zeros(1, np.int32)], 64)


def test_a_bad_cluster_is_refused():
    for size, blocks, message in ((16, 16, "16 blocks in a cluster"), (4, 6, "no multiple of its cluster")):
        with pytest.raises(RuntimeError, match=message):
            cluster(size=size, blocks=blocks)
    with pytest.raises(RuntimeError, match="older than sm_90"):
        raw.run('extern "C" __global__ void kernel(int*) {}', [ROWS], 32, 2, cluster=2)


KERNELS = {named: NAMED, ring: RING, cluster: CLUSTER}
FAULTS = {
    "an arrival for a wait": (named, "bar.sync 1", "bar.arrive 1", "race in a shared read"),
    "no way back": (named, 'ASM("bar.sync 2, 64");', "", "arrives twice at barrier 1"),
    "a count too large": (named, "1, 64", "1, 96", "deadlock.*at barrier 1, which has 64 of its 96 threads"),
    "unequal counts": (named, "sync 1, 64", "sync 1, 96", "different counts"),
    "an old phase": (ring, "full, k % 2", "full, 0", "races with the previous phase"),
    "one lane speaks for its warp": (ring, "__syncwarp();", "", "race in a shared bulk copy"),
    "a refill with no proxy fence": (
        ring,
        'ASM("fence.proxy.async.shared::cta");',
        "",
        "no fence.proxy.async between a load and a shared bulk copy",
    ),
    "no barrier after the init": (ring, "__syncthreads();", "", "no mbarrier.init before"),
    "an exit under a copy": (ring, "} else {", "} else if (k < 2) {", "an exit with no wait for a bulk copy"),
    "a copy of an odd size": (ring, "256, full", "248, full", "no multiple of 16"),
    "a copy out of bounds": (ring, "64 * k, 256", "68 * k, 256", "out-of-bounds global bulk copy"),
    "no barrier before": (cluster, "CLUSTER_SYNC; // before", "", "a block may not have started"),
    "no barrier after": (cluster, "CLUSTER_SYNC; // after", "", "a block has exited before a shared read"),
    "a relaxed barrier after": (
        cluster,
        "CLUSTER_SYNC; // after",
        'ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait");',
        "a block exits while another may still touch",
    ),
    "a relaxed barrier before": (
        cluster,
        "CLUSTER_SYNC; // before",
        'ASM("barrier.cluster.arrive.relaxed; barrier.cluster.wait");',
        "race in a shared read at .* of rank",
    ),
    "a block's load for a cluster's": (
        cluster,
        "ld.shared::cluster",
        "ld.shared",
        "out-of-bounds shared read",
    ),
    "a rank out of range": (cluster, " % blocks", "", "a rank outside the cluster"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_reported(fault):
    launch, *change, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        launch(planted(KERNELS[launch], *change))
