// AMD's 16x16x16 matrix instructions, D = A @ B + C, done once for a wave.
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

// The sum is rounded once.
template <typename Layout, bool brain>
void multiply(u32 first, u64 active) {
  if (running.lanes != Layout::lanes) throw Fault("a matrix instruction for another size of wave");
  if (active != ~0ull >> (64 - Layout::lanes)) throw Fault("a matrix instruction with inactive lanes");
  double a[kSide][kSide], b[kSide][kSide], d[kSide][kSide];
  auto decode = [](u16 bits) { return brain ? bf16(bits) : f16(bits); };
  for (int lane = 0; lane < Layout::lanes; ++lane) {
    const Slot* slots = slots_of(first + lane);
    int part = lane / kSide, own = lane % kSide;
    for (int i = 0; i < Layout::sums; ++i) d[Layout::row(part, i)][own] = slots[3].floats[i];
    if (Layout::elements == kSide && part) {
      const Slot* twin = slots_of(first + own);
      running.thread = first + lane;
      if (memcmp(slots + 1, twin + 1, 2 * kSide) || memcmp(slots + 2, twin + 2, 2 * kSide)) {
        throw Fault("the halves of a wave give WMMA different operands");
      }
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

template <bool brain>
void mfma(Slot* slots, u32 site) {
  if (slots[4].words[0] || slots[5].words[0] || slots[6].words[0]) {
    throw Fault("MFMA's cbsz, abid and blgp are not emulated");
  }
  wait_for_wave(multiply<Mfma, brain>, slots, site);
}
}  // namespace

#define WMMA(suffix, ...) \
  void amdgcn_wmma_f32_16x16x16_##suffix(Slot* s, u32 site) { wait_for_wave(multiply<__VA_ARGS__>, s, site); }

extern "C" {
void amdgcn_mfma_f32_16x16x16f16(Slot* slots, u32 site) { mfma<false>(slots, site); }
void amdgcn_mfma_f32_16x16x16bf16_1k(Slot* slots, u32 site) { mfma<true>(slots, site); }
WMMA(f16_v8f32_v16f16, Wmma11, false)
WMMA(bf16_v8f32_v16i16, Wmma11, true)
WMMA(f16_v8f32_v8f16, Wmma12, false)
WMMA(bf16_v8f32_v8i16, Wmma12, true)
}
