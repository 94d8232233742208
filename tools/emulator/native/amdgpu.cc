// What translated AMD kernels call: memory accesses, and each `llvm.amdgcn` intrinsic under its own name.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "fibers.h"
#include "floats.h"

namespace {
constexpr u32 kWidestAccess = 16;

// LLVM picks its instructions by the alignment that the IR states, so that is what must hold.
template <typename Access>
void in_pieces(u8* value, u64 address, u32 size, u32 align, bool shared, const char* verb, Access access) {
  if (shared) address = DEVICE | u32(address);  // such pointers have 32 bits
  if (address & (align - 1)) fail("misaligned", verb, address);
  for (u32 done = 0, piece = std::min(align, kWidestAccess); done < size; done += piece) {
    while (piece > size - done) piece /= 2;
    access(value + done, address + done, piece, 0);
  }
}

// Each lane takes operand `operand` of the lane that `source` names.
template <int operand, u32 (*source)(u32 lane, const Slot* slots)>
void permute(u32 first, u64 active) {
  for (u32 lane = 0; lane < running.lanes; ++lane) {
    if (!(active >> lane & 1)) continue;
    running.thread = first + lane;
    Slot* slots = slots_of(first + lane);
    u32 from = source(lane, slots);
    if (!(active >> from & 1)) throw Fault("a read of the inactive lane " + std::to_string(from));
    slots[0].words[0] = slots_of(first + from)[operand].words[0];
  }
}

u32 bpermute_source(u32, const Slot* slots) { return slots[1].words[0] / 4 % running.lanes; }

u32 swizzle_source(u32 lane, const Slot* slots) {
  u32 pattern = slots[2].words[0];
  if (pattern >> 15) throw Fault("only the bit-mask mode of ds_swizzle is emulated");
  return (lane & 32) | (((lane & pattern) | pattern >> 5) ^ pattern >> 10) % 32;
}

// The controls under which every lane has a source, within its row of 16.
u32 dpp_source(u32 lane, const Slot* slots) {
  u32 control = slots[3].words[0], row = lane & ~15u;
  if (slots[4].words[0] != 15 || slots[5].words[0] != 15) throw Fault("DPP's masks are not emulated");
  if (control <= 0xff) return (lane & ~3u) | (control >> lane % 4 * 2 & 3);          // quad_perm
  if (control > 0x120 && control <= 0x12f) return row | (lane - control % 16) % 16;  // row_ror
  if (control == 0x140) return row | (15 - lane % 16);                               // row_mirror
  if (control == 0x141) return (lane & ~7u) | (7 - lane % 8);                        // row_half_mirror
  throw Fault("the DPP control " + std::to_string(control) + " is not emulated");
}

u32 first_lane_source(u32, const Slot*) { return 0; }

u32 dot4(const Slot& a, bool a_signed, const Slot& b, bool b_signed, u32 total, bool clamp) {
  int64_t sum = int32_t(total);
  for (int i = 0; i < 4; ++i) {
    sum += (a_signed ? int8_t(a.bytes[i]) : a.bytes[i]) * (b_signed ? int8_t(b.bytes[i]) : b.bytes[i]);
  }
  return clamp ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum;
}

// The transcendental instructions neither take nor give subnormal numbers.
float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.f, value) : value; }
bool flag(const Slot& slot) { return slot.bytes[0] & 1; }
u64 lanes_below() { return (1ull << this_thread().laneid) - 1; }
}  // namespace

#define INTRINSIC(name) void amdgcn_##name(Slot* s, u32 site)
#define AXIS(letter, axis)                                                \
  INTRINSIC(workitem_id_##letter) { s->words[0] = this_thread().tid[axis]; } \
  INTRINSIC(workgroup_id_##letter) { s->words[0] = this_thread().ctaid[axis]; }

extern "C" {
void amdgpu_load(u8* value, u64 address, u32 size, u32 align, u32 shared) {
  in_pieces(value, address, size, align, shared, "read", emulator_read);
}

void amdgpu_store(u8* value, u64 address, u32 size, u32 align, u32 shared) {
  in_pieces(value, address, size, align, shared, "write", emulator_write);
}

u32 amdgpu_atomic_add(u64 address, u32 value, u32 shared) {
  u32* place = static_cast<u32*>(emulator_atomic(shared ? DEVICE | u32(address) : address, sizeof value, 0));
  return (*place += value) - value;
}

void amdgpu_check_divisor(u32 is_zero) {
  if (is_zero) throw Fault("an integer division by zero");
}

// LLVM calls it where the host has no such instruction, and only newer libgcc has it. The result is the low
// half of a floating-point register.
float __truncsfbf2(float value) {
  u32 bits = to_f32(value);
  return f32(std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

AXIS(x, 0) AXIS(y, 1) AXIS(z, 2)

INTRINSIC(s_barrier) { wait_at(AT_BARRIER, site); }
INTRINSIC(wave_barrier) { wait_at(AT_WAVE_BARRIER, site); }

// Hints to the scheduler.
INTRINSIC(sched_barrier) {}
INTRINSIC(sched_group_barrier) {}
INTRINSIC(s_setprio) {}

// Here every access is over at once. tests/backends/rocm/assembly.py checks the waits.
INTRINSIC(s_waitcnt) {}
INTRINSIC(s_wait_dscnt) {}

INTRINSIC(mbcnt_lo) { s->words[0] = s[2].words[0] + __builtin_popcount(s[1].words[0] & u32(lanes_below())); }
INTRINSIC(mbcnt_hi) { s->words[0] = s[2].words[0] + __builtin_popcount(s[1].words[0] & lanes_below() >> 32); }
INTRINSIC(ds_bpermute) { wait_for_wave(permute<2, bpermute_source>, s, site); }
INTRINSIC(ds_swizzle) { wait_for_wave(permute<1, swizzle_source>, s, site); }
INTRINSIC(update_dpp_i32) { wait_for_wave(permute<2, dpp_source>, s, site); }
INTRINSIC(update_dpp_f32) { amdgcn_update_dpp_i32(s, site); }
INTRINSIC(readfirstlane_i32) { wait_for_wave(permute<1, first_lane_source>, s, site); }

INTRINSIC(exp2_f32) { s->floats[0] = flushed(std::exp2(flushed(s[1].floats[0]))); }
INTRINSIC(rcp_f32) { s->floats[0] = flushed(1 / flushed(s[1].floats[0])); }

INTRINSIC(sdot4) { s->words[0] = dot4(s[1], true, s[2], true, s[3].words[0], flag(s[4])); }
INTRINSIC(sudot4) { s->words[0] = dot4(s[2], flag(s[1]), s[4], flag(s[3]), s[5].words[0], flag(s[6])); }

// Selectors 0 to 3 name the second operand's bytes, and 4 to 7 the first's. 8 to 11 spread the sign of the
// odd bytes, 12 is zero, and the rest are all ones.
INTRINSIC(perm) {
  u64 both = u64(s[1].words[0]) << 32 | s[2].words[0];
  for (int i = 0; i < 4; ++i) {
    u8 selector = s[3].bytes[i];
    if (selector < 8) {
      s->bytes[i] = both >> 8 * selector;
    } else {
      s->bytes[i] = selector < 12 ? -(both >> (16 * (selector - 8) + 15) & 1) : -(selector > 12);
    }
  }
}
}
