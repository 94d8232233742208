// Each access is checked against the history of its bytes.
#include "shared.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace {
constexpr u32 kMostShared = 256 << 10;

struct Access {
  u32 time;
  u16 agent, bytes;  // a bit for each byte of the chunk
};
using History = std::vector<Access>;

struct Chunk {
  u8 data[CHUNK];
  u16 written, in_flight, mbarriers;  // a bit for each byte; in flight is under a cp.async
  Swizzle swizzle;                    // of the tensor copy that wrote it
  History writes, reads, atomics;     // the last write of each byte, and the others since
};

struct Memory {
  std::vector<Chunk> chunks;
  std::map<u32, u32> visits;  // the latest time of each agent that the block has to wait for
  bool exited;
} memories[MAX_CLUSTER];

struct Copy {
  u32 address, size, group;
};

struct Copies {
  std::vector<Copy> in_flight;
  u32 committed;
};

std::vector<Copies> copies;  // by thread
u32 block_count, block_bytes;

// The bytes of one access.
struct Place {
  Chunk& chunk;
  u32 address;
  u16 bytes;
  const char* verb;

  u8* data() const { return chunk.data + address % CHUNK; }
  bool written() const { return (chunk.written & bytes) == bytes; }
  [[noreturn]] void fail(const std::string& what) const { fail_shared(what, verb, address); }
};

Place place_of(u32 address, u32 size, const char* verb) {
  Chunk& chunk = memories[rank_of(address)].chunks[in_block(0, address) / CHUNK];
  return {chunk, address, u16(((1 << size) - 1) << address % CHUNK), verb};
}

inline Place locate(u32 address, u32 size, const char* verb) {
  if (address & (size - 1)) fail_shared("misaligned", verb, address);
  if (rank_of(address) >= block_count || in_block(0, address) + size > block_bytes) {
    fail_shared("out-of-bounds", verb, address);
  }
  Place place = place_of(address, size, verb);
  if (place.chunk.in_flight & place.bytes) place.fail("a copy in flight under a");
  if (place.chunk.mbarriers & place.bytes) place.fail("an mbarrier under a");
  return place;
}

Actor running_thread() { return {thread_agent(), thread_agent(), own_clock()}; }

// Only barriers order accesses: the lanes of a warp do not move in lockstep.
bool ordered(Access earlier, const Actor& actor) {
  return earlier.agent == actor.thread || actor.clock.covers(earlier.agent, earlier.time);
}

[[noreturn]] void fail_race(const Place& place, u32 agent) {
  if (!is_async(agent)) place.fail("race in a");
  place.fail(std::string("race with a ") + order.async[agent - order.earlier_grids - 1] + " in a");
}

inline void check_order(const History& history, const Place& place, const Actor& actor) {
  for (Access earlier : history) {
    if (earlier.bytes & place.bytes && !ordered(earlier, actor)) fail_race(place, earlier.agent);
  }
}

// The async proxy is ordered after an ordinary access only through a fence, which any thread on the way may make.
void check_proxy(const History& history, const char* kind, const Place& place, const Actor& actor) {
  for (Access access : history) {
    if (is_async(access.agent) || Clock::reaches(actor.clock.fenced, access.agent, access.time)) continue;
    if (access.agent == actor.thread && order.threads[actor.thread].fenced_at >= access.time) continue;
    place.fail(std::string("no fence.proxy.async between a ") + kind + " and a");
  }
}

void check_proxy(const Place& place, const Actor& actor) {
  check_proxy(place.chunk.writes, "store", place, actor), check_proxy(place.chunk.atomics, "store", place, actor);
}

// Records an access that does not race with others of its kind. Before the history grows, it loses the
// accesses that nothing can race with unless it races with this one too.
inline void join(History& history, const Place& place, const Actor& actor) {
  if (history.size() == history.capacity()) {
    auto needless = [&](Access earlier) {
      if (earlier.time < order.settled && !is_async(earlier.agent)) return true;
      return !(earlier.bytes & ~place.bytes) && ordered(earlier, actor);
    };
    history.erase(std::remove_if(history.begin(), history.end(), needless), history.end());
    history.reserve(2 * history.size() + 2);
  }
  history.push_back({order.now, u16(actor.agent), place.bytes});
}

void check_write(const Place& place, const Actor& actor) {
  check_order(place.chunk.writes, place, actor);
  check_order(place.chunk.reads, place, actor);
  check_order(place.chunk.atomics, place, actor);
}

inline void forget(History& history, u16 bytes) {
  auto kept = history.begin();
  for (Access access : history) {
    if (access.bytes &= ~bytes) *kept++ = access;
  }
  history.erase(kept, history.end());
}

void mark_written(const Place& place, u32 agent, Swizzle swizzle = NO_SWIZZLE) {
  Chunk& chunk = place.chunk;
  forget(chunk.writes, place.bytes), forget(chunk.reads, place.bytes), forget(chunk.atomics, place.bytes);
  chunk.writes.push_back({order.now, u16(agent), place.bytes});
  chunk.written |= place.bytes, chunk.in_flight &= ~place.bytes, chunk.swizzle = swizzle;
}

inline const u8* read_as(const Actor& actor, const Place& place) {
  check_order(place.chunk.writes, place, actor);
  check_order(place.chunk.atomics, place, actor);
  if (!place.written()) place.fail("unwritten memory in a");
  join(place.chunk.reads, place, actor);
  return place.data();
}
}  // namespace

void fail_shared(const std::string& what, const char* verb, u32 address) {
  if (rank_of(address) >= block_count || block_count == 1) fail(what.c_str(), verb, DEVICE | address);
  throw Fault(what + " shared " + verb + " at offset " + std::to_string(in_block(0, address)) + " of rank " +
              std::to_string(rank_of(address)));
}

void read_shared(void* value, u32 address, u32 size) {
  memcpy(value, read_as(running_thread(), locate(address, size, "read")), size);
}

void write_shared(const void* value, u32 address, u32 size) {
  Place place = locate(address, size, "write");
  // Storing what is there already changes nothing in any order, unless something else is changing it.
  if (place.written() && place.chunk.atomics.empty() && !memcmp(place.data(), value, size)) {
    if (!is_async(place.chunk.writes[0].agent)) return;
  }
  check_write(place, running_thread());
  memcpy(place.data(), value, size);
  mark_written(place, thread_agent());
}

void* update_shared(u32 address, u32 size) {
  Place place = locate(address, size, "atomic");
  check_order(place.chunk.writes, place, running_thread());
  check_order(place.chunk.reads, place, running_thread());
  if (!place.written()) place.fail("unwritten memory in a");
  join(place.chunk.atomics, place, running_thread());
  return place.data();
}

const void* read_chunk(const Actor& actor, u32 address, const char* verb, Swizzle swizzle) {
  Place place = locate(own(address, verb), CHUNK, verb);
  const u8* data = read_as(actor, place);
  if (!is_async(actor.agent)) return data;
  check_proxy(place, actor);
  if (place.chunk.swizzle && place.chunk.swizzle != swizzle) place.fail("another swizzle than the tensor copy's in a");
  return data;
}

void fill_chunk(const Actor& actor, const void* value, u32 address, Swizzle swizzle) {
  Place place = locate(address, CHUNK, "bulk copy");
  check_write(place, actor);
  check_proxy(place, actor), check_proxy(place.chunk.reads, "load", place, actor);
  memcpy(place.data(), value, CHUNK);
  mark_written(place, actor.agent, swizzle);
}

void reserve_mbarrier(u32 address) {
  Place place = locate(own(address, "mbarrier.init"), 8, "mbarrier.init");
  check_write(place, running_thread());
  place.chunk.mbarriers |= place.bytes;
}

void start_copy(const void* value, u32 address, u32 size) {
  Place place = locate(own(address, "cp.async"), size, "cp.async");
  check_write(place, running_thread());
  memcpy(place.data(), value, size);
  place.chunk.in_flight |= place.bytes;
  Copies& mine = copies[thread_agent()];
  mine.in_flight.push_back({address, size, mine.committed});
}

void emulator_commit_group() { ++copies[thread_agent()].committed; }

// A copy counts as a write that its thread makes here.
void emulator_wait_group(u32 pending) {
  Copies& mine = copies[thread_agent()];
  auto copy = mine.in_flight.begin();
  for (; copy != mine.in_flight.end() && copy->group + pending < mine.committed; ++copy) {
    mark_written(place_of(copy->address, copy->size, "cp.async"), thread_agent());
  }
  mine.in_flight.erase(mine.in_flight.begin(), copy);
}

void end_copies() {
  auto& left = copies[thread_agent()].in_flight;
  if (!left.empty()) fail_shared("an exit with no wait for a", "cp.async", left[0].address);
}

void visit(u32 address, u32 agent, const char* verb) {
  if (rank_of(address) >= block_count) fail_shared("out-of-bounds", verb, address);
  if (rank_of(address) == running.rank && !is_async(agent)) return;
  Memory& memory = memories[rank_of(address)];
  if (memory.exited) fail_shared("a block has exited before a", verb, address);
  memory.visits[agent] = order.now;
}

void end_shared() {
  Memory& memory = memories[running.rank];
  memory.exited = true;
  const Member* first = &order.threads[thread_agent(0)];
  for (std::pair<u32, u32> visit : memory.visits) {
    auto has_seen = [=](const Member& member) { return member.clock->covers(visit.first, visit.second); };
    if (std::any_of(first, first + order.block_threads, has_seen)) continue;
    throw Fault(is_async(visit.first) ? "an exit with no wait for a bulk copy"
                                      : "a block exits while another may still touch its shared memory");
  }
}

void start_shared(u32 blocks, u32 bytes) {
  if (bytes > kMostShared) throw Fault("more shared memory than the emulator has");
  block_count = blocks, block_bytes = bytes;
  u32 count = (bytes + CHUNK - 1) / CHUNK;
  for (Memory* memory = memories; memory < memories + blocks; ++memory) {
    if (memory->chunks.size() < count) memory->chunks.resize(count);
    for (Chunk* chunk = memory->chunks.data(); chunk < memory->chunks.data() + count; ++chunk) {
      chunk->written = chunk->in_flight = chunk->mbarriers = 0;
      chunk->writes.clear(), chunk->reads.clear(), chunk->atomics.clear();
    }
    memory->visits.clear(), memory->exited = false;
  }
  if (copies.size() < order.threads.size()) copies.resize(order.threads.size());
  for (u32 i = 0; i < order.threads.size(); ++i) copies[i].in_flight.clear(), copies[i].committed = 0;
}
