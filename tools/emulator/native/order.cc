#include "order.h"

#include <algorithm>

namespace {
void join_times(std::vector<u32>& times, const std::vector<u32>& other) {
  if (times.size() < other.size()) times.resize(other.size());
  for (size_t i = 0, size = other.size(); i < size; ++i) times[i] = std::max(times[i], other[i]);
}

void meet_times(std::vector<u32>& times, const std::vector<u32>& other) {
  times.resize(std::min(times.size(), other.size()));
  for (size_t i = 0, size = times.size(); i < size; ++i) times[i] = std::min(times[i], other[i]);
}

// Gives each of the running block's threads that `takes_part` all that the others have seen.
template <typename Predicate>
void meet_at_barrier(u32 first, u32 end, Predicate takes_part) {
  Release release;
  for (u32 i = first; i < end; ++i) {
    if (takes_part(i)) release.add(i);
  }
  SharedClock clock = std::make_shared<const Clock>(std::move(release.clock));
  for (u32 i = first; i < end; ++i) {
    if (takes_part(i)) order.threads[thread_agent(i)].clock = clock;
  }
}
}  // namespace

void Clock::raise(std::vector<u32>& times, u32 agent, u32 time) {
  if (times.size() <= agent) times.resize(std::max(agent, order.earlier_grids) + 1);
  times[agent] = std::max(times[agent], time);
}

void Clock::join(const Clock& other) { join_times(seen, other.seen), join_times(fenced, other.fenced); }

// The thread has taken part in each ldmatrix of its warp so far, so it vouches for those too.
void Release::add(u32 thread) {
  u32 agent = thread_agent(thread);
  const Member& member = order.threads[agent];
  if (member.clock != last_joined) clock.join(*(last_joined = member.clock));
  Clock::raise(clock.seen, agent, order.now);
  clock.seen[order.threads.size() + running.rank * order.block_warps + thread / running.lanes] = order.now++;
  if (member.fenced_at) Clock::raise(clock.fenced, agent, member.fenced_at);
}

void Signal::acquire() {
  SharedClock& own = order.threads[thread_agent()].clock;
  if (!clock || own == after) return;
  if (own != before) {
    Clock both = *own;
    both.join(*clock);
    before = own, after = std::make_shared<const Clock>(std::move(both));
  }
  own = after;
}

void start_order(u32 blocks, u32 threads, u32 lanes) {
  order.now = order.settled = 1;
  order.block_threads = threads, order.block_warps = (threads + lanes - 1) / lanes;
  order.earlier_grids = blocks * (threads + order.block_warps);
  order.threads.assign(blocks * threads, {std::make_shared<const Clock>(), 0});
  order.async.clear();
}

u32 new_async_agent(const char* what) {
  order.async.push_back(what);
  return order.earlier_grids + order.async.size();
}

const Clock& common_clock(u32 first_thread, u32 count) {
  static Clock common;
  const Member* members = &order.threads[thread_agent(first_thread)];
  const Clock* result = members->clock.get();
  for (u32 i = 1; i < count; ++i) {
    if (members[i].clock == members[i - 1].clock) continue;
    if (result != &common) result = &(common = *result);
    meet_times(common.seen, members[i].clock->seen), meet_times(common.fenced, members[i].clock->fenced);
  }
  return *result;
}

void pass_barrier() {
  meet_at_barrier(0, order.block_threads, [](u32) { return true; });
  if (order.threads.size() == order.block_threads) order.settled = order.now;
}

void pass_warp_barrier(int warp, u64 absent_lanes) {
  u32 first = warp * running.lanes, end = std::min(first + running.lanes, order.block_threads);
  meet_at_barrier(first, end, [=](u32 thread) { return !(absent_lanes >> (thread - first) & 1); });
}

void emulator_proxy_fence() {
  static SharedClock before, after;  // of the latest thread to come here
  Member& member = order.threads[thread_agent()];
  member.fenced_at = order.now++;
  if (member.clock != before && member.clock != after) {
    before = member.clock, after = std::make_shared<const Clock>(Clock{before->seen, before->seen});
  }
  member.clock = after;
}
