// The functions that tvm_stack/kernels/gpu calls by name. Those from `tvmstack_pack_f16` on need sm_80.
#define TVMSTACK static __device__ __forceinline__

// Only a launch sets that size. This comment in the PTX tells it to the report of what kernels use.
#define tvmstack_note_dynamic_shared(bytes) asm volatile("// dynamic shared bytes: %0" :: "n"(bytes))

#define tvmstack_schedule_barrier()  // a hint that ptxas does not need

TVMSTACK unsigned tvmstack_shuffle_xor(unsigned value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

TVMSTACK void tvmstack_store_quad(float* target, float4 value) {
  __stwb(reinterpret_cast<float4*>(target), value);
}

// A barrier already orders a block's accesses to global memory, and a release after it covers them all.
TVMSTACK void tvmstack_release_stores() {}
TVMSTACK void tvmstack_acquire_stores() {}

TVMSTACK int tvmstack_count_arrival(int* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(before) : "l"(__cvta_generic_to_global(counter)) : "memory");
  return before;
}

TVMSTACK float tvmstack_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

TVMSTACK long long tvmstack_opaque(long long value) {
  asm volatile("" : "+l"(value));
  return value;
}

TVMSTACK float tvmstack_fused(float first, float second, float addend) { return __fmaf_rn(first, second, addend); }

TVMSTACK unsigned tvmstack_pick_bytes(unsigned source, unsigned selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(source) : "r"(selector));
  return source;
}

// `prmt` takes a nibble for each byte, so the selector's bytes are moved together first.
TVMSTACK unsigned tvmstack_permute(unsigned first, unsigned second, unsigned selector) {
  selector = tvmstack_pick_bytes(selector | selector >> 4, 0x4420);
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
  return first;
}

TVMSTACK int tvmstack_dot4(unsigned first, unsigned second, int total) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(first), "r"(second));
  return total;
}

// An instruction takes one constant, so the compiler would make two of this.
TVMSTACK unsigned tvmstack_mask_and_flip(unsigned source, unsigned mask, unsigned flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(source) : "r"(mask), "r"(flip));  // 0xf0 & 0xcc ^ 0xaa
  return source;
}

TVMSTACK unsigned tvmstack_pack_f16(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Where `which` is a constant, the instruction that takes this pair does the work itself.
TVMSTACK unsigned tvmstack_repeat_half(unsigned pair, int which) {
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(which ? high : low));
  return pair;
}

TVMSTACK unsigned tvmstack_subtract_f16(unsigned pair, unsigned other) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

TVMSTACK unsigned tvmstack_multiply_f16(unsigned pair, unsigned other) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

TVMSTACK unsigned tvmstack_shared(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Only 16-byte copies can pass L1 by. Where `wanted` is false, nothing is read and zeros are written.
#define TVMSTACK_COPY(bytes, cache)                                                                       \
  TVMSTACK void tvmstack_copy_##bytes(void* target, const void* source, bool wanted) {                    \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], " #bytes ", %2;"                           \
                 :: "r"(tvmstack_shared(target)), "l"(__cvta_generic_to_global(source)),                  \
                    "r"(wanted ? bytes : 0) : "memory");                                                  \
  }
TVMSTACK_COPY(4, "ca")
TVMSTACK_COPY(16, "cg")

TVMSTACK void tvmstack_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

#define tvmstack_wait_for_copies(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")

#define TVMSTACK_LOAD(name, modifier)                                                                     \
  TVMSTACK void tvmstack_##name(unsigned* words, const void* row) {                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"           \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                         \
                 : "r"(tvmstack_shared(row)) : "memory");                                                 \
  }
TVMSTACK_LOAD(ldmatrix, "")
TVMSTACK_LOAD(ldmatrix_transposed, ".trans")

#define TVMSTACK_MMA(type)                                                                                \
  TVMSTACK void tvmstack_mma_##type(float* sums, const unsigned* left, const unsigned* right) {           \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                         \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1])); \
  }
TVMSTACK_MMA(f16)
TVMSTACK_MMA(bf16)

TVMSTACK void tvmstack_mma_s8(int* sums, const unsigned* left, const unsigned* right, int start) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
               : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]), "r"(start));
}

