// The functions that tvm_stack/kernels/gpu/hopper calls by name. They need sm_90a. `wgmma.py` adds the products.
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };

#define TVMSTACK_PLAIN(name, text) TVMSTACK void tvmstack_##name() { asm volatile(text ::: "memory"); }
TVMSTACK_PLAIN(start_next_launch, "griddepcontrol.launch_dependents;")
TVMSTACK_PLAIN(wait_for_last_launch, "griddepcontrol.wait;")
TVMSTACK_PLAIN(publish_barriers, "fence.mbarrier_init.release.cluster;")
TVMSTACK_PLAIN(fence_proxies, "fence.proxy.async.shared::cta;")
TVMSTACK_PLAIN(cluster_barrier, "barrier.cluster.arrive; barrier.cluster.wait;")
TVMSTACK_PLAIN(start_products, "wgmma.fence.sync.aligned;")
TVMSTACK_PLAIN(commit_products, "wgmma.commit_group.sync.aligned;")

#define TVMSTACK_COUNTED(text, count) asm volatile(text " %0;" :: "n"(count) : "memory")
#define tvmstack_wait_for_products(pending) TVMSTACK_COUNTED("wgmma.wait_group.sync.aligned", pending)
#define tvmstack_give_registers(kept) TVMSTACK_COUNTED("setmaxnreg.dec.sync.aligned.u32", kept)
#define tvmstack_take_registers(total) TVMSTACK_COUNTED("setmaxnreg.inc.sync.aligned.u32", total)

// The backend reads this, and bounds the kernel's registers so that a multiprocessor holds that many blocks.
#define tvmstack_note_resident_blocks(count)

// Within 2 units in the last place, and with no branch, so that an epilogue's divisions overlap.
TVMSTACK float tvmstack_divide(float dividend, float divisor) {
  asm volatile("div.full.f32 %0, %0, %1;" : "+f"(dividend) : "f"(divisor));
  return dividend;
}

// Rounds to nearest, with the first in the lowest byte. What is beyond 448 becomes that, and NaN stays NaN.
TVMSTACK unsigned tvmstack_pack_e4m3(float first, float second, float third, float fourth) {
  unsigned short low, high;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(second), "f"(first));
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(fourth), "f"(third));
  return low | unsigned(high) << 16;
}

// The compiler may not move a use of the register across this point.
TVMSTACK void tvmstack_pin(float* value) { asm volatile("" : "+f"(*value) :: "memory"); }
TVMSTACK void tvmstack_pin(unsigned* value) { asm volatile("" : "+r"(*value) :: "memory"); }

TVMSTACK void tvmstack_subgroup_barrier() { __syncwarp(); }

TVMSTACK void tvmstack_named_barrier(int name, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(name), "r"(threads) : "memory");
}

TVMSTACK void tvmstack_named_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(name), "r"(threads) : "memory");
}

TVMSTACK unsigned tvmstack_shuffle(unsigned value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }

// Every lane has this value already. The shuffle tells the compiler so, and it then uses uniform registers.
TVMSTACK int tvmstack_uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }

TVMSTACK int tvmstack_multiprocessors() {
  int count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

TVMSTACK void tvmstack_prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(line)));
}

TVMSTACK void tvmstack_prefetch_bytes(const void* first, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(__cvta_generic_to_global(first)), "r"(bytes));
}

TVMSTACK void tvmstack_prefetch_map(unsigned long long map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(map));
}

// The address of the same place in the shared memory of another block of the cluster.
TVMSTACK unsigned tvmstack_in_block(const void* place, int block) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(tvmstack_shared(place)), "r"(block));
  return address;
}

TVMSTACK void tvmstack_load_from_block(float* quad, const void* place, int block) {
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad[0]), "=f"(quad[1]), "=f"(quad[2]), "=f"(quad[3])
               : "r"(tvmstack_in_block(place, block)) : "memory");
}

TVMSTACK void tvmstack_init_barrier(void* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(tvmstack_shared(barrier)), "r"(arrivals) : "memory");
}

TVMSTACK void tvmstack_arrive(void* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(tvmstack_shared(barrier)) : "memory");
}

TVMSTACK void tvmstack_arrive_expecting(void* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(tvmstack_shared(barrier)), "r"(bytes) : "memory");
}

TVMSTACK void tvmstack_wait_for_phase(void* barrier, int parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
               :: "r"(tvmstack_shared(barrier)), "r"(parity) : "memory");
}

// What is read `once` leaves L2 first. The two policies are those that `createpolicy` gives for whole accesses.
TVMSTACK void tvmstack_copy_bytes(void* target, const void* source, int bytes, void* barrier, bool once) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :: "r"(tvmstack_shared(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes),
                  "r"(tvmstack_shared(barrier)), "l"(once ? 0x12F0000000000000ull : 0x1000000000000000ull) : "memory");
}

TVMSTACK void tvmstack_copy_box(void* target, unsigned long long map, int column, int row, void* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(tvmstack_shared(target)), "l"(map), "r"(column), "r"(row), "r"(tvmstack_shared(barrier)) : "memory");
}

// Rows of 128 bytes under the 128-byte swizzle, in groups of 8 that lie 1,024 bytes apart. `panel` is the
// distance in bytes to the next 64 columns, which only a transposed operand crosses.
TVMSTACK unsigned long long tvmstack_descriptor(const void* stage, unsigned offset, unsigned panel) {
  unsigned low = (tvmstack_shared(stage) >> 4 & 0x3fff) + (offset >> 4 | panel >> 4 << 16);
  return low | 64ull << 32 | 1ull << 62;
}
