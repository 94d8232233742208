// wgmma, done at once for a warpgroup. Its reads and its results count as in flight until a wait covers its group.
//
// Warp w has rows 16 * w to 16 * w + 15 of A and of the sums, and its lanes hold them as for mma.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>

#include "floats.h"
#include "shared.h"

namespace {
constexpr u32 kM = 64, kMostK = 32, kMostN = 256;
constexpr u32 kE4m3SumBits = 13;  // after the leading one

struct Warpgroup {
  u32 agent;
  std::deque<std::pair<u32, Signal>> groups;  // those in flight, by number
};

std::map<u32, Warpgroup> warpgroups;  // by the first thread

u32 chunk_elements(const Wgmma& op) { return op.is_e4m3 ? 16 : 8; }  // K is two chunks

double decode(const Wgmma& op, const void* elements, u32 index) {
  if (op.is_e4m3) return e4m3(static_cast<const u8*>(elements)[index]);
  u16 bits;
  memcpy(&bits, static_cast<const u8*>(elements) + 2 * index, 2);
  return op.is_bf16 ? bf16(bits) : f16(bits);
}

// An operand of `count` rows or columns, as out[k][row]. The layouts are the PTX ISA's canonical ones, in which
// a core matrix is 8 chunks, and a chunk runs along K unless the operand is transposed.
void load(const Actor& actor, const Wgmma& op, u64 descriptor, bool transposed, u32 count, double (*out)[kMostN]) {
  auto field = [=](int bit) { return u32(descriptor >> bit & 0x3fff) * CHUNK; };
  u32 start = in_block(running.rank, field(0)), leading = field(16), stride = field(32);
  Swizzle swizzle = Swizzle(-(descriptor >> 62) & 3);
  u32 span = span_of(swizzle), across = span / CHUNK, size = chunk_elements(op);
  if (descriptor & ~0xc0003fff3fff3fff) throw Fault("a matrix descriptor with a base offset or reserved bits");
  if (swizzled(start, swizzle) != start) fail_shared("a swizzle pattern off its boundary in a", "wgmma", start);
  for (u32 block = 0; block < count / 8; ++block) {
    for (u32 half = 0; half < 2; ++half) {
      u32 core = !swizzle     ? block * stride + half * leading
                 : transposed ? block % across * CHUNK + block / across * leading + half * stride
                              : block * stride + half * CHUNK;
      for (u32 i = 0; i < 8; ++i) {
        const void* chunk = read_chunk(actor, swizzled(start + core + i * span, swizzle), "wgmma", swizzle);
        for (u32 j = 0; j < size; ++j) {
          out[size * half + (transposed ? i : j)][8 * block + (transposed ? j : i)] = decode(op, chunk, j);
        }
      }
    }
  }
}

u32 row_of(u32 thread) { return thread / WARP * 16 + thread % WARP / 4; }

void gather(const Thread* threads, double (*out)[kMostN]) {
  u32 size = chunk_elements(threads->wgmma), each = size / 4;  // in a register
  for (u32 i = 0; i < WARPGROUP; ++i) {
    for (u32 j = 0; j < size; ++j) {
      u32 word = j / each, k = word / 2 * size + i % 4 * each + j % each;
      out[k][row_of(i) + word % 2 * 8] = decode(threads->wgmma, threads[i].words, j);
    }
  }
}

void add_products(double* sums, u32 count, const double* a, const double (*b)[kMostN]) {
  for (u32 n = 0; n < count; ++n) {
#pragma GCC unroll 16
    for (u32 k = 0; k < 16; ++k) sums[n] += a[k] * b[k][n];
  }
}

// The power of two that an operand's exponent field stands for. A zero takes no part in the alignment.
float power_of(float value, float least) { return value ? std::max(f32(to_f32(value) & 0x7f800000), least) : 0; }

// Hopper's short accumulator, as Microsoft's MMA-Sim found it on the chip; the PTX ISA does not specify it. The
// products and the old sum are cut towards zero, 13 bits below the largest exponent, and their sum is cut too.
void add_e4m3_products(double* sums, u32 count, const double* a, const double (*b)[kMostN]) {
  float unit[kMostN], total[kMostN];
  for (u32 n = 0; n < count; ++n) unit[n] = std::max(power_of(sums[n], 0), 0x1p-100f);
  for (u32 k = 0; k < kMostK; ++k) {
    float power = power_of(a[k], 0x1p-6f);
    for (u32 n = 0; n < count; ++n) unit[n] = std::max(unit[n], power * power_of(b[k][n], 0x1p-6f));
  }
  for (u32 n = 0; n < count; ++n) total[n] = std::trunc(float(sums[n]) / (unit[n] /= 1 << kE4m3SumBits));
  for (u32 k = 0; k < kMostK; ++k) {
    for (u32 n = 0; n < count; ++n) total[n] += std::trunc(float(a[k] * b[k][n]) / unit[n]);
  }
  for (u32 n = 0; n < count; ++n) sums[n] = f32(to_f32(total[n] * unit[n]) & ~0u << (23 - kE4m3SumBits));
}

// One row, which four neighbouring threads hold in their registers 4 * i + `first` and the next. Each sum is
// rounded once.
void multiply_row(u64* const* registers, u32 first, const Thread& thread, const double* a, const double (*b)[kMostN]) {
  const Wgmma& op = thread.wgmma;
  double sums[kMostN];
  auto sum = [&](u32 n) -> u64* { return registers[n / 2 % 4] + op.sums[n / 8 * 4 + first + n % 2]; };
  for (u32 n = 0; n < op.n; ++n) sums[n] = op.adds ? f32(*sum(n)) : 0;
  (op.is_e4m3 ? add_e4m3_products : add_products)(sums, op.n, a, b);
  u64 group = thread.committed + 1;
  for (u32 n = 0; n < op.n; ++n) sum(n)[0] = group << 32 | to_f32(sums[n]), sum(n)[1] = group;
}

void check_alike(const Thread& a, const Thread& b) {
  if (a.site != b.site || a.committed != b.committed || a.completed != b.completed) {
    throw Fault("a warpgroup's threads reach different wgmma instructions");
  }
  if (a.wgmma.a != b.wgmma.a || a.wgmma.b != b.wgmma.b || a.wgmma.adds != b.wgmma.adds) {
    throw Fault("a warpgroup's threads give a wgmma different descriptors or scales");
  }
  if (!b.has_fenced) throw Fault("no wgmma.fence before the first wgmma");
}
}  // namespace

void start_warpgroups() { warpgroups.clear(); }

void run_wgmma(Thread* threads, u32 first_thread, u32 local_bytes) {
  for (u32 i = 0; i < WARPGROUP; ++i) running.thread = first_thread + i, check_alike(*threads, threads[i]);
  running.thread = first_thread;
  Warpgroup& warpgroup = warpgroups[thread_agent()];
  if (!warpgroup.agent) warpgroup.agent = new_async_agent("wgmma");

  const Wgmma& op = threads->wgmma;
  static double a[kMostK][kMostN], b[kMostK][kMostN];
  Actor actor = {warpgroup.agent, NO_AGENT, common_clock(first_thread, WARPGROUP)};
  op.a_in_registers ? gather(threads, a) : load(actor, op, op.a, op.transposes_a, kM, a);
  load(actor, op, op.b, op.transposes_b, op.n, b);
  for (u32 i = 0; i < WARPGROUP; i += 4) {
    u64* registers[4];
    for (u32 j = 0; j < 4; ++j) registers[j] = reinterpret_cast<u64*>(threads[i + j].frame + local_bytes);
    for (u32 half = 0; half < 2; ++half) {
      double row[kMostK];
      for (u32 k = 0; k < 2 * chunk_elements(op); ++k) row[k] = op.sign * a[k][row_of(i) + 8 * half];
      multiply_row(registers, 2 * half, *threads, row, b);
    }
  }

  // One thread's wait speaks for the whole warpgroup, as in CUTLASS's pipelines.
  Release release;
  u32 group = threads->committed + 1;
  for (u32 i = 0; i < WARPGROUP; ++i) release.add(first_thread + i), threads[i].issued = group;
  Clock::raise(release.clock.seen, warpgroup.agent, order.now++);
  auto& groups = warpgroup.groups;
  while (!groups.empty() && groups.front().first <= threads->completed) groups.pop_front();
  if (!groups.empty() && groups.back().first == group) groups.pop_back();
  groups.push_back({group, {release.share()}});
}

void emulator_wait_wgmma(Thread* thread, u32 pending) {
  if (thread->completed + pending >= thread->committed) return;
  thread->completed = thread->committed - pending;
  auto& groups = warpgroups[thread_agent(running.thread / WARPGROUP * WARPGROUP)].groups;
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    if (group->first <= thread->completed) return group->second.acquire();
  }
}
