// wgmma, done at once for a warpgroup. Its reads and its results count as in flight until a wait covers its group.
//
// Warp w has rows 16 * w to 16 * w + 15 of A and of the sums, and its lanes hold them as for mma.
#include <cstring>
#include <deque>
#include <map>

#include "floats.h"
#include "shared.h"

namespace {
constexpr u32 kM = 64, kK = 16, kMostN = 256;

struct Warpgroup {
  u32 agent;
  std::deque<std::pair<u32, Signal>> groups;  // those in flight, by number
};

std::map<u32, Warpgroup> warpgroups;  // by the first thread

float decode(const Wgmma& op, u16 bits) { return op.is_bf16 ? bf16(bits) : f16(bits); }

// An operand of `count` rows or columns, as out[k][row]. The layouts are the PTX ISA's canonical ones, in which
// a core matrix is 8 chunks, and a chunk runs along K unless the operand is transposed.
void load(const Actor& actor, const Wgmma& op, u64 descriptor, bool transposed, u32 count, double (*out)[kMostN]) {
  auto field = [=](int bit) { return u32(descriptor >> bit & 0x3fff) * CHUNK; };
  u32 start = in_block(running.rank, field(0)), leading = field(16), stride = field(32);
  Swizzle swizzle = Swizzle(-(descriptor >> 62) & 3);
  u32 span = span_of(swizzle), across = span / CHUNK;
  if (descriptor & ~0xc0003fff3fff3fff) throw Fault("a matrix descriptor with a base offset or reserved bits");
  if (swizzled(start, swizzle) != start) fail_shared("a swizzle pattern off its boundary in a", "wgmma", start);
  for (u32 block = 0; block < count / 8; ++block) {
    for (u32 half = 0; half < 2; ++half) {
      u32 core = !swizzle     ? block * stride + half * leading
                 : transposed ? block % across * CHUNK + block / across * leading + half * stride
                              : block * stride + half * CHUNK;
      for (u32 i = 0; i < 8; ++i) {
        u16 values[8];
        memcpy(values, read_chunk(actor, swizzled(start + core + i * span, swizzle), "wgmma", swizzle), CHUNK);
        for (u32 j = 0; j < 8; ++j) {
          out[8 * half + (transposed ? i : j)][8 * block + (transposed ? j : i)] = decode(op, values[j]);
        }
      }
    }
  }
}

u32 row_of(u32 thread) { return thread / WARP * 16 + thread % WARP / 4; }

void gather(const Thread* threads, double (*out)[kMostN]) {
  for (u32 i = 0; i < WARPGROUP; ++i) {
    for (u32 j = 0; j < 8; ++j) {
      u16 bits = threads[i].words[j / 2] >> j % 2 * 16;
      out[j / 4 * 8 + i % 4 * 2 + j % 2][row_of(i) + j / 2 % 2 * 8] = decode(threads->wgmma, bits);
    }
  }
}

// One row, which four neighbouring threads hold in their registers 4 * i + `first` and the next. Each sum is
// rounded once.
void multiply_row(u64* const* registers, u32 first, const Thread& thread, const double* a, const double (*b)[kMostN]) {
  const Wgmma& op = thread.wgmma;
  double sums[kMostN];
  auto sum = [&](u32 n) -> u64* { return registers[n / 2 % 4] + op.sums[n / 8 * 4 + first + n % 2]; };
  for (u32 n = 0; n < op.n; ++n) sums[n] = op.adds ? f32(*sum(n)) : 0;
  for (u32 n = 0, count = op.n; n < count; ++n) {
#pragma GCC unroll 16
    for (u32 k = 0; k < kK; ++k) sums[n] += a[k] * b[k][n];
  }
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
  static double a[kK][kMostN], b[kK][kMostN];
  Actor actor = {warpgroup.agent, NO_AGENT, common_clock(first_thread, WARPGROUP)};
  op.a_in_registers ? gather(threads, a) : load(actor, op, op.a, op.transposes_a, kM, a);
  load(actor, op, op.b, op.transposes_b, op.n, b);
  for (u32 i = 0; i < WARPGROUP; i += 4) {
    u64* registers[4];
    for (u32 j = 0; j < 4; ++j) registers[j] = reinterpret_cast<u64*>(threads[i + j].frame + local_bytes);
    for (u32 half = 0; half < 2; ++half) {
      double row[kK];
      for (u32 k = 0; k < kK; ++k) row[k] = op.sign * a[k][row_of(i) + 8 * half];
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
