// Which accesses happen before which, in the running cluster, by vector clocks.
//
// An agent is what makes accesses: a thread, a warp (in ldmatrix), an mbarrier (in the bulk copies that it tracks)
// or a warpgroup (in wgmma). The last two are of the async proxy.
#pragma once
#include <memory>
#include <vector>

#include "access.h"

struct Clock {
  std::vector<u32> seen;    // for each agent, the time up to which its accesses happen before
  std::vector<u32> fenced;  // the same, with a fence.proxy.async on the way

  static bool reaches(const std::vector<u32>& times, u32 agent, u32 time) {
    return agent < times.size() && times[agent] >= time;
  }
  static void raise(std::vector<u32>& times, u32 agent, u32 time);
  bool covers(u32 agent, u32 time) const { return reaches(seen, agent, time); }
  void join(const Clock& other);
};

// A clock never changes once it is shared, so threads that know the same need it computed only once.
using SharedClock = std::shared_ptr<const Clock>;

// What threads leave at a barrier.
struct Release {
  Clock clock;
  SharedClock last_joined;

  void add(u32 thread);
  SharedClock share() const { return std::make_shared<const Clock>(clock); }
};

// What threads take from a barrier.
struct Signal {
  SharedClock clock, before, after;  // the last two are of the latest thread to take it

  void acquire();
};

struct Member {
  SharedClock clock;
  u32 fenced_at;  // the time of its latest proxy fence
};

constexpr u32 NO_AGENT = ~0u;

inline struct Order {
  u32 now;
  u32 settled;                      // all threads have seen each other's accesses before this time
  u32 block_threads, block_warps;
  u32 earlier_grids;                // the agent that griddepcontrol.wait sees, after the threads and the warps
  std::vector<Member> threads;      // by agent
  std::vector<const char*> async;   // what each further agent does, for messages
} order;

inline u32 thread_agent(u32 thread = running.thread) { return running.rank * order.block_threads + thread; }
inline u32 warp_agent() {
  return order.threads.size() + running.rank * order.block_warps + running.thread / running.lanes;
}
inline bool is_async(u32 agent) { return agent > order.earlier_grids; }
inline const Clock& own_clock() { return *order.threads[thread_agent()].clock; }

// Who makes an access, and what is ordered before it.
struct Actor {
  u32 agent;
  u32 thread;  // whose program order holds, or NO_AGENT if several threads make the access together
  const Clock& clock;
};

void start_order(u32 blocks, u32 threads, u32 lanes);
u32 new_async_agent(const char* what);
// What all of these threads of the running block have seen. It lasts until the next call.
const Clock& common_clock(u32 first_thread, u32 count);
void pass_barrier();
void pass_warp_barrier(int warp, u64 absent_lanes = 0);
