// What threads poll: mbarriers, named barriers, the cluster's barrier and the pool of registers.
#include <map>

#include "shared.h"

namespace {
constexpr u32 kMostCount = (1 << 20) - 1, kNamedBarriers = 16;

struct Mbarrier {
  u32 agent, expected, pending;
  int bytes;      // expected and not yet copied; below 0 while copies are ahead of their expect_tx
  u32 phase;      // the number of those that are complete
  u32 starts[2];  // the times at which this phase and the one before it began
  Release release;
  Signal signal;  // of the last complete phase

  // Whether the running thread is ordered after the start of this phase, or of the one before it.
  bool start_is_seen(u32 phases_back) const { return own_clock().covers(agent, starts[phases_back]); }

  void start_phase() {
    pending = expected, starts[1] = starts[0], starts[0] = order.now++;
    Clock::raise(release.clock.seen, agent, starts[0]);
    signal = {release.share()};
  }

  void update(u32 address, u32 arrivals, int more_bytes) {
    if (arrivals > pending) fail_shared("more arrivals than expected in a", "mbarrier", address);
    pending -= arrivals, bytes += more_bytes;
    if (u32(abs(bytes)) > kMostCount) fail_shared("too many bytes in a", "mbarrier", address);
    if (!pending && !bytes) ++phase, start_phase();
  }
};

struct NamedBarrier {
  u32 expected, arrived;
  std::vector<u32> threads;
  Release release;
};

struct Waiter {
  u32 cluster_arrivals, cluster_waits;
  u32 registers;   // 0 until its first setmaxnreg
  u16 arrived_at;  // a bit for each named barrier that has not completed since
};

struct ClusterBarrier {
  u32 live, pending, phase;
  Release release;
  Signal signal;
} cluster;

std::map<u32, Mbarrier> mbarriers;  // by address
std::map<u32, NamedBarrier> named;  // by rank and number
std::vector<Waiter> waiters;        // by thread
std::map<u32, Clock> initialized;   // by thread: its mbarrier.init
std::map<u32, Release> fenced;      // by thread: what a relaxed arrival releases
u32 first_registers, spare_registers[MAX_CLUSTER];

template <typename Describe>
int blocked(Describe describe) {
  if (obstacle) *obstacle = describe();
  return false;
}

Mbarrier& mbarrier_at(u32 address) {
  auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fail_shared("no mbarrier.init before the use of a", "mbarrier", address);
  return found->second;
}

// An arrival that is not ordered after the start of its phase might have counted for the phase before.
Mbarrier& current_phase(u32 address) {
  Mbarrier& barrier = mbarrier_at(address);
  if (barrier.start_is_seen(0)) return barrier;
  fail_shared(barrier.phase ? "an arrival that races with the previous phase of a" : "race with the init of a",
              "mbarrier", address);
}

void leave_cluster_barrier() {
  if (--cluster.pending) return;
  ++cluster.phase, cluster.pending = cluster.live;
  cluster.signal = {cluster.release.share()};
}
}  // namespace

void start_barriers(u32 registers) {
  mbarriers.clear(), named.clear(), initialized.clear(), fenced.clear();
  waiters.assign(order.threads.size(), {});
  cluster = {u32(waiters.size()), u32(waiters.size())};
  first_registers = registers;
  std::fill_n(spare_registers, MAX_CLUSTER, 0);
}

void leave_barriers() {
  if (--cluster.live && waiters[thread_agent()].cluster_arrivals == cluster.phase) leave_cluster_barrier();
}

void emulator_mbarrier_init(u32 address, u32 count) {
  reserve_mbarrier(address);
  if (!count || count > kMostCount) fail_shared("a count out of range in a", "mbarrier.init", address);
  Mbarrier& barrier = mbarriers[address] = {new_async_agent("bulk copy"), count};
  barrier.start_phase();
  barrier.signal.acquire();
  initialized[thread_agent()].join(*barrier.signal.clock);
}

void emulator_mbarrier_arrive(u32 address, int anywhere, u32 count, u32 bytes) {
  visit(anywhere ? address : own(address, "mbarrier"), thread_agent(), "mbarrier");
  Mbarrier& barrier = current_phase(address);
  if (count) barrier.release.add(running.thread);
  barrier.update(address, count, std::min(bytes, 2 * kMostCount + 1));
}

u32 copy_agent(u32 address) {
  u32 agent = mbarrier_at(address).agent;
  visit(address, agent, "bulk copy");
  return agent;
}

void complete_copy(u32 address, u32 bytes) {
  Mbarrier& barrier = current_phase(address);
  barrier.release.add(running.thread);
  barrier.update(address, 0, -bytes);
}

// A parity names a phase only for a thread that knows the phase before it to be complete.
int emulator_mbarrier_wait(u32 address, u32 parity) {
  Mbarrier& barrier = mbarrier_at(own(address, "mbarrier"));
  if (parity > 1) fail_shared("a parity that is not 0 or 1 for a", "mbarrier", address);
  if (barrier.phase % 2 == parity) {
    return blocked([&] {
      return "for phase " + std::to_string(barrier.phase) + " of the mbarrier at offset " +
             std::to_string(in_block(0, address)) + ", which lacks " + std::to_string(barrier.pending) +
             " arrivals and " + std::to_string(barrier.bytes) + " bytes";
    });
  }
  if (!barrier.start_is_seen(barrier.phase > 0)) {
    fail_shared(barrier.phase > 1 ? "a wait that may see an earlier phase of a" : "race with the init of a",
                "mbarrier", address);
  }
  barrier.signal.acquire();
  return true;
}

// A warp counts as 32 threads, even if some have exited.
void emulator_barrier_arrive(u32 number, u32 expected, u32 lanes, int waits) {
  if (number >= kNamedBarriers || !expected || expected % WARP) throw Fault("a bad number or count for a barrier");
  NamedBarrier& barrier = named[running.rank * kNamedBarriers + number];
  if (barrier.arrived && barrier.expected != expected) throw Fault("threads give a barrier different counts");
  u16& arrived_at = waiters[thread_agent()].arrived_at;
  if (arrived_at >> number & 1) throw Fault("a thread arrives twice at barrier " + std::to_string(number));
  arrived_at |= 1 << number;
  barrier.expected = expected;
  barrier.arrived += running.thread % WARP == u32(__builtin_ctz(lanes)) ? WARP + 1 - __builtin_popcount(lanes) : 1;
  barrier.release.add(running.thread);
  barrier.threads.push_back(2 * thread_agent() + waits);
  if (barrier.arrived < expected) return;
  SharedClock clock = barrier.release.share();
  for (u32 entry : barrier.threads) {
    waiters[entry / 2].arrived_at &= ~(1 << number);
    if (entry % 2) order.threads[entry / 2].clock = clock;
  }
  barrier = {};
}

int emulator_barrier_wait(u32 number) {
  return !(waiters[thread_agent()].arrived_at >> number & 1) || blocked([&] {
    const NamedBarrier& barrier = named[running.rank * kNamedBarriers + number];
    return "at barrier " + std::to_string(number) + ", which has " + std::to_string(barrier.arrived) + " of its " +
           std::to_string(barrier.expected) + " threads";
  });
}

void emulator_cluster_fence(int only_mbarrier_init) {
  if (!only_mbarrier_init) return fenced[thread_agent()].add(running.thread);
  auto found = initialized.find(thread_agent());
  if (found != initialized.end()) fenced[thread_agent()].clock.join(found->second);
}

void emulator_cluster_arrive(int relaxed) {
  Waiter& waiter = waiters[thread_agent()];
  if (waiter.cluster_arrivals++ != waiter.cluster_waits) throw Fault("a thread arrives twice at the cluster's barrier");
  if (!relaxed) {
    cluster.release.add(running.thread);
  } else if (auto found = fenced.find(thread_agent()); found != fenced.end()) {
    cluster.release.clock.join(found->second.clock);
  }
  leave_cluster_barrier();
}

int emulator_cluster_wait() {
  Waiter& waiter = waiters[thread_agent()];
  if (waiter.cluster_waits == cluster.phase) {
    return blocked([] { return "at the cluster's barrier for " + std::to_string(cluster.pending) + " threads"; });
  }
  ++waiter.cluster_waits;
  cluster.signal.acquire();
  return true;
}

void emulator_cluster_access(void* value, u32 address, u32 size, int write) {
  const char* verb = write ? "write" : "read";
  if (rank_of(address) != running.rank && !waiters[thread_agent()].cluster_waits) {
    fail_shared("a block may not have started before a", verb, address);
  }
  visit(address, thread_agent(), verb);
  write ? write_shared(value, address, size) : read_shared(value, address, size);
}

// A block's pool has only what its own threads have given back.
int emulator_set_registers(u32 count, int more) {
  if (count < 24 || count > 256 || count % 8) throw Fault("a bad count for setmaxnreg");
  if (!first_registers) throw Fault("setmaxnreg in a kernel with no launch bounds");
  u32 &registers = waiters[thread_agent()].registers, &spare = spare_registers[running.rank];
  if (!registers) registers = first_registers;
  if (more ? count < registers : count > registers) {
    throw Fault("setmaxnreg goes the wrong way, from " + std::to_string(registers) + " registers");
  }
  if (count > registers + spare) {
    return blocked([&] {
      return "in setmaxnreg to go from " + std::to_string(registers) + " registers to " + std::to_string(count);
    });
  }
  spare += registers - count, registers = count;
  return true;
}
