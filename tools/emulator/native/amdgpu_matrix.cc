// AMD's matrix instructions with 16x16 results, D = A @ B + C, done once for a wave.
//
// The layouts are those that AMD's matrix instruction calculator prints with `--detail-instruction`, for
// cdna2 and cdna3, rdna3 and rdna4. In all of them, lane l holds row l % 16 of A, and column l % 16 of the rest.
#include <cstring>

#include "fibers.h"
#include "floats.h"

namespace {
constexpr int kSide = 16;

// `k` places a lane's 16-bit element of A or B, and `row` its register of C or D. `part` is lane / 16.
struct Mfma {
  static constexpr int lanes = 64, elements = 4, sums = 4;
  static int k(int part, int element) { return 4 * part + element; }
  static int row(int part, int sum) { return 4 * part + sum; }
};

struct Wmma11 {
  static constexpr int lanes = 32, elements = 16, sums = 8;
  static int k(int, int element) { return element; }
  static int row(int part, int sum) { return 2 * sum + part; }
};

struct Wmma12 {
  static constexpr int lanes = 32, elements = 8, sums = 8;
  static int k(int part, int element) { return element / 4 * 8 + 4 * part + element % 4; }
  static int row(int part, int sum) { return 8 * part + sum; }
};

void check_wave(u32 lanes, u64 active) {
  if (running.lanes != lanes) throw Fault("a matrix instruction for another size of wave");
  if (active != ~0ull >> (64 - lanes)) throw Fault("a matrix instruction with inactive lanes");
}

// On RDNA 3, a lane's operands `a` and `b` must be those of the lane 16 below it.
void check_twin(u32 thread, int a, int b, int bytes) {
  const Slot *own = slots_of(thread), *twin = slots_of(thread - kSide);
  running.thread = thread;
  if (memcmp(own + a, twin + a, bytes) || memcmp(own + b, twin + b, bytes)) {
    throw Fault("the halves of a wave give WMMA different operands");
  }
}

// The sum is rounded once.
template <typename Layout, bool brain>
void multiply(u32 first, u64 active) {
  check_wave(Layout::lanes, active);
  double a[kSide][kSide], b[kSide][kSide], d[kSide][kSide];
  auto decode = [](u16 bits) { return brain ? bf16(bits) : f16(bits); };
  for (int lane = 0; lane < Layout::lanes; ++lane) {
    const Slot* slots = slots_of(first + lane);
    int part = lane / kSide, own = lane % kSide;
    for (int i = 0; i < Layout::sums; ++i) d[Layout::row(part, i)][own] = slots[3].floats[i];
    if (Layout::elements == kSide && part) {
      check_twin(first + lane, 1, 2, 2 * kSide);
      continue;
    }
    for (int i = 0; i < Layout::elements; ++i) {
      a[own][Layout::k(part, i)] = decode(slots[1].halves[i]);
      b[Layout::k(part, i)][own] = decode(slots[2].halves[i]);
    }
  }
  for (int m = 0; m < kSide; ++m) {
    for (int k = 0; k < kSide; ++k) {
      for (int n = 0; n < kSide; ++n) d[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < Layout::lanes; ++lane) {
    Slot* result = slots_of(first + lane);
    for (int i = 0; i < Layout::sums; ++i) result->floats[i] = d[Layout::row(lane / kSide, i)][lane % kSide];
  }
}

// A lane has `bytes` adjacent values of k, from bytes * part on; on RDNA 3 it has them all. A, B and C are in
// the slots `a`, `b` and `c`. Sums wrap.
template <typename Layout, int bytes, int a, int b, int c>
void multiply_bytes(u32 first, u64 active) {
  check_wave(Layout::lanes, active);
  constexpr int parts = bytes == kSide ? 1 : Layout::lanes / kSide;
  for (int lane = 0; lane < Layout::lanes; ++lane) {
    if (lane >= parts * kSide) check_twin(first + lane, a, b, bytes);
    Slot* own = slots_of(first + lane);
    for (int i = 0; i < Layout::sums; ++i) {
      u32 sum = own[c].words[i];
      for (int part = 0; part < parts; ++part) {
        const u8* row = slots_of(first + part * kSide + Layout::row(lane / kSide, i))[a].bytes;
        const u8* column = slots_of(first + part * kSide + lane % kSide)[b].bytes;
        for (int k = 0; k < bytes; ++k) sum += int8_t(row[k]) * int8_t(column[k]);
      }
      own->words[i] = sum;
    }
  }
}

template <typename Layout, int bytes>
void wmma_bytes(Slot* slots, u32 site) {
  if (!(slots[1].bytes[0] & slots[3].bytes[0] & ~slots[6].bytes[0] & 1)) {
    throw Fault("WMMA on unsigned bytes, or with a clamp, is not emulated");
  }
  wait_for_wave(multiply_bytes<Layout, bytes, 2, 4, 5>, slots, site);
}

void mfma(WaveInstruction instruction, Slot* slots, u32 site) {
  if (slots[4].words[0] || slots[5].words[0] || slots[6].words[0]) {
    throw Fault("MFMA's cbsz, abid and blgp are not emulated");
  }
  wait_for_wave(instruction, slots, site);
}
}  // namespace

#define WMMA(suffix, ...) \
  void amdgcn_wmma_f32_16x16x16_##suffix(Slot* s, u32 site) { wait_for_wave(multiply<__VA_ARGS__>, s, site); }

extern "C" {
void amdgcn_mfma_f32_16x16x16f16(Slot* slots, u32 site) { mfma(multiply<Mfma, false>, slots, site); }
void amdgcn_mfma_f32_16x16x16bf16_1k(Slot* slots, u32 site) { mfma(multiply<Mfma, true>, slots, site); }
void amdgcn_mfma_i32_16x16x16i8(Slot* slots, u32 site) { mfma(multiply_bytes<Mfma, 4, 1, 2, 3>, slots, site); }
void amdgcn_mfma_i32_16x16x32_i8(Slot* slots, u32 site) { mfma(multiply_bytes<Mfma, 8, 1, 2, 3>, slots, site); }
void amdgcn_wmma_i32_16x16x16_iu8_v8i32_v4i32(Slot* slots, u32 site) { wmma_bytes<Wmma11, 16>(slots, site); }
void amdgcn_wmma_i32_16x16x16_iu8_v8i32_v2i32(Slot* slots, u32 site) { wmma_bytes<Wmma12, 8>(slots, site); }
WMMA(f16_v8f32_v16f16, Wmma11, false)
WMMA(bf16_v8f32_v16i16, Wmma11, true)
WMMA(f16_v8f32_v8f16, Wmma12, false)
WMMA(bf16_v8f32_v8i16, Wmma12, true)
}
