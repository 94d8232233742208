// The block's shared memory: which accesses are ordered, and which bytes asynchronous copies are filling.
#include <algorithm>
#include <cstring>
#include <vector>

#include "access.h"

namespace {
constexpr u32 kMostShared = 256 << 10, kSeveral = 0xfff;
enum Content : u8 { UNWRITTEN, WRITTEN, IN_FLIGHT };

// Who last touched a byte, and between which barriers.
struct Access {
  u64 thread : 12, warp : 12, warp_epoch : 20, epoch : 20;
};

struct Copy {
  u32 offset, size, group;
};

struct Copies {
  std::vector<Copy> in_flight;
  u32 committed;
};

u8 data[kMostShared], content[kMostShared];
Access last_write[kMostShared], last_read[kMostShared], last_atomic[kMostShared];
Copies copies[MAX_THREADS];
u32 block_bytes, epoch, warp_epochs[MAX_THREADS / WARP];
bool has_atomics;

// The lanes that have missed a barrier of their wave since the last one that all of them reached.
struct Absence {
  u64 lanes;
  u32 since;  // a warp epoch
} absences[MAX_THREADS / WARP];

Access now(u32 thread) {
  u32 warp = running.thread / running.lanes;
  return {thread, warp, warp_epochs[warp], epoch};
}

// Only barriers order accesses: the lanes of a warp do not move in lockstep.
bool unordered(Access earlier, Access later) {
  if (earlier.epoch != later.epoch || earlier.thread == later.thread) return false;
  if (earlier.warp != later.warp || earlier.warp_epoch == later.warp_epoch) return true;
  const Absence& absence = absences[later.warp];
  auto absent = [&](u32 thread) { return thread != kSeveral && absence.lanes >> thread % running.lanes & 1; };
  return absence.lanes && earlier.warp_epoch >= absence.since && (absent(earlier.thread) || absent(later.thread));
}

bool same(Access a, Access b) { return !memcmp(&a, &b, sizeof a); }

// How many of the bytes need judging: mostly they all have one history, and the first stands for them.
u32 distinct(const Access* history, u32 size) {
  return memcmp(history, history + 1, (size - 1) * sizeof(Access)) ? size : 1;
}

void check_order(const Access* history, u32 offset, u32 size, Access access, const char* verb) {
  for (u32 i = offset, end = offset + distinct(history + offset, size); i < end; ++i) {
    if (i > offset && same(history[i], history[i - 1])) continue;
    if (unordered(history[i], access)) fail("race in a", verb, DEVICE | offset);
  }
}

// Records an access that does not race with others of its kind.
void join(Access* history, u32 offset, u32 size, Access access) {
  Access before = {}, after = access;
  u32 count = distinct(history + offset, size);
  for (u32 i = offset; i < offset + count; ++i) {
    if (i == offset || !same(history[i], before)) {
      before = history[i], after = access;
      if (unordered(before, access)) {
        after.thread = kSeveral;
        if (before.warp != access.warp) after.warp = kSeveral;
      }
    }
    history[i] = after;
  }
  std::fill_n(history + offset + count, size - count, after);
}

// Returns whether every byte is written.
bool check_place(u32 offset, u32 size, const char* verb) {
  if (offset & (size - 1)) fail("misaligned", verb, DEVICE | offset);
  if (u64(offset) + size > block_bytes) fail("out-of-bounds", verb, DEVICE | offset);
  u8 any = 0, all = WRITTEN;
  u32 count = memcmp(content + offset, content + offset + 1, size - 1) ? size : 1;
  for (u32 i = offset; i < offset + count; ++i) any |= content[i], all &= content[i];
  if (any & IN_FLIGHT) fail("a copy in flight under a", verb, DEVICE | offset);
  return all;
}

void check_write(u32 offset, u32 size, const char* verb) {
  Access access = now(running.thread);
  check_order(last_write, offset, size, access, verb);
  check_order(last_read, offset, size, access, verb);
  if (has_atomics) check_order(last_atomic, offset, size, access, verb);
}

void mark_written(u32 offset, u32 size) {
  std::fill_n(last_write + offset, size, now(running.thread));
  memset(content + offset, WRITTEN, size);
}

void read_as(u32 thread, void* value, u32 offset, u32 size) {
  bool written = check_place(offset, size, "read");
  Access access = now(thread);
  check_order(last_write, offset, size, access, "read");
  if (has_atomics) check_order(last_atomic, offset, size, access, "read");
  if (!written) fail("unwritten memory in a", "read", DEVICE | offset);
  join(last_read, offset, size, access);
  memcpy(value, data + offset, size);
}
}  // namespace

void read_shared(void* value, u32 offset, u32 size) { read_as(running.thread, value, offset, size); }

// The row goes to other lanes than the one that named it, so the reader is none of the block's threads.
void read_matrix_row(void* row, u32 offset) { read_as(MAX_THREADS + running.thread / running.lanes, row, offset, 16); }

void write_shared(const void* value, u32 offset, u32 size) {
  // Storing what is there already changes nothing in any order.
  if (check_place(offset, size, "write") && !has_atomics && !memcmp(data + offset, value, size)) return;
  check_write(offset, size, "write");
  memcpy(data + offset, value, size);
  mark_written(offset, size);
}

void* update_shared(u32 offset, u32 size) {
  bool written = check_place(offset, size, "atomic");
  Access access = now(running.thread);
  check_order(last_write, offset, size, access, "atomic");
  check_order(last_read, offset, size, access, "atomic");
  if (!written) fail("unwritten memory in a", "atomic", DEVICE | offset);
  join(last_atomic, offset, size, access);
  has_atomics = true;
  return data + offset;
}

void start_copy(const void* value, u32 offset, u32 size) {
  check_place(offset, size, "cp.async");
  check_write(offset, size, "cp.async");
  memcpy(data + offset, value, size);
  memset(content + offset, IN_FLIGHT, size);
  Copies& own = copies[running.thread];
  own.in_flight.push_back({offset, size, own.committed});
}

void emulator_commit_group() { ++copies[running.thread].committed; }

// A copy counts as a write that its thread makes here.
void emulator_wait_group(u32 pending) {
  Copies& own = copies[running.thread];
  auto copy = own.in_flight.begin();
  for (; copy != own.in_flight.end() && copy->group + pending < own.committed; ++copy) {
    mark_written(copy->offset, copy->size);
  }
  own.in_flight.erase(own.in_flight.begin(), copy);
}

void end_thread() {
  auto& left = copies[running.thread].in_flight;
  if (!left.empty()) fail("an exit with no wait for a", "cp.async", DEVICE | left[0].offset);
}

void start_block(u32 shared_bytes, u32 threads) {
  if (shared_bytes > kMostShared) throw Fault("more shared memory than the emulator has");
  block_bytes = shared_bytes;
  has_atomics = false;
  memset(content, UNWRITTEN, shared_bytes);
  for (u32 i = 0; i < threads; ++i) copies[i].in_flight.clear(), copies[i].committed = 0;
  pass_barrier();
}

void pass_barrier() {
  memset(warp_epochs, 0, sizeof warp_epochs);
  memset(absences, 0, sizeof absences);
  if (++epoch < 1 << 20) return;
  for (Access* history : {last_write, last_read, last_atomic}) std::fill_n(history, kMostShared, Access{});
  epoch = 1;
}

void pass_warp_barrier(int warp, u64 absent_lanes) {
  ++warp_epochs[warp];
  absences[warp].lanes |= absent_lanes;
  if (!absent_lanes) absences[warp] = {0, warp_epochs[warp]};
}
