// Runs a grid: one cluster at a time, and each of its threads until it has to wait for others.
#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "shared.h"

Settings settings;
// Never destroyed, since TVM frees tensors while the process exits.
std::string &last_error = *new std::string, &sticky_error = *new std::string;
const char* api = "cuda";
void (*wave_instruction)(u32, u64);

namespace {
constexpr u32 kDefaultSharedBytes = 48 << 10;
std::unordered_map<const Kernel*, u32> allowed_dynamic_bytes;  // by cuFuncSetAttribute
u64 launches_to_fault;                                         // 0 for never

u64 volume(const u32* sizes) { return u64(sizes[0]) * sizes[1] * sizes[2]; }
u64 in_order(u64 step, u64 count) { return settings.backwards ? count - 1 - step : step; }

void unflatten(u64 index, const u32* sizes, u32* coordinates) {
  for (int axis = 0; axis < 3; index /= sizes[axis++]) coordinates[axis] = index % sizes[axis];
}

void check_limit(const char* what, u64 value, u64 least, u64 most) {
  if (value >= least && value <= most) return;
  throw Fault("a launch with " + std::to_string(value) + " " + what + ", where the limit is " +
              std::to_string(most));
}

class Block {
 public:
  Block(const Kernel& kernel, const Launch& shape, u32 rank)
      : kernel_(kernel),
        shape_(shape),
        rank_(rank),
        count_(volume(shape.block)),
        width_(kernel.wave ? kernel.wave : WARP),
        all_(~0ull >> (64 - width_)),
        threads_(count_),
        frames_(u64(count_) * kernel.frame_bytes, 0xff) {
    for (int i = 0; i < count_; ++i) {
      Thread& thread = threads_[i];
      unflatten(i, shape.block, thread.tid);
      std::copy_n(shape.block, 3, thread.ntid);
      std::copy_n(shape.grid, 3, thread.nctaid);
      thread.laneid = i % width_;
      thread.rank = rank, thread.cluster = shape.cluster;
      thread.params = running.params;
      thread.frame = &frames_[u64(i) * kernel.frame_bytes];
    }
  }

  void start(u64 index) {
    index_ = index, live_ = count_;
    for (Thread& thread : threads_) {
      unflatten(index, shape_.grid, thread.ctaid);
      thread.next = kernel_.steps;
      thread.state = READY;
      thread.has_fenced = false;
    }
  }

  bool has_exited() const { return !live_; }

  // Until it ends or needs another block. Returns whether anything happened.
  bool run() try {
    if (!live_) return false;
    running.rank = rank_;
    u64 at_first = moves_, before;
    do {
      before = moves_;
      for (int step = 0, warps = (count_ + width_ - 1) / width_; step < warps; ++step) {
        run_warp(in_order(step, warps) * width_);
      }
      if (live_ && at_barrier_ == live_) release_barrier();
    } while (live_ && moves_ != before);
    if (!live_) end_shared();
    return moves_ != at_first;
  } catch (const Fault& fault) {
    std::string thread = std::to_string(running.thread);
    throw Fault(fault.what() + (" (block " + std::to_string(index_) + ", thread " + thread + ")"));
  }

  // What its threads wait for, once none can move. Of neighbours that wait alike, only the first is named.
  std::string obstacles() {
    std::string text, what, last;
    running.rank = rank_;
    for (int i = 0; i < count_; ++i) {
      State state = threads_[i].state;
      if (state == DONE) continue;
      what = state == AT_BARRIER ? "at the block's barrier"
             : state == AT_WGMMA ? "at a wgmma for its warpgroup"
                                 : "for its warp";
      obstacle = &what, advance(i), obstacle = nullptr;
      if (what == last) continue;
      text += "; thread " + std::to_string(i) + " of block " + std::to_string(index_) + " waits " + (last = what);
    }
    return text;
  }

 private:
  // As far as it can go, so that warps are as far out of step as they can be.
  void run_warp(int first) {
    int lanes = std::min(width_, count_ - first);
    do {
      for (int step = 0; step < lanes; ++step) advance(first + in_order(step, lanes));
    } while (kernel_.wave ? release_wave(first, first + lanes) : release_warp(first, first + lanes));
    if (emulator_counting) count_warp();
    if (at_wgmma_[first / WARPGROUP] == WARPGROUP) release_warpgroup(first / WARPGROUP * WARPGROUP);
  }

  void advance(int i) {
    Thread* thread = &threads_[i];
    if (thread->state > POLLING) return;
    running.thread = i, running.frame = u64(thread->frame), running.frame_bytes = kernel_.local_bytes;
    u64* registers = reinterpret_cast<u64*>(thread->frame + kernel_.local_bytes);
    bool was_polling = thread->state == POLLING;
    const u64* step = Handler(*thread->next)(thread->next, registers, thread);
    if (was_polling && !step) return;
    while (step) step = Handler(*step)(step, registers, thread);
    ++moves_;
    at_barrier_ += thread->state == AT_BARRIER;
    at_wgmma_[i / WARPGROUP] += thread->state == AT_WGMMA;
    if (thread->state != DONE) return;
    if (thread->issued > thread->completed) throw Fault("an exit with no wait for a wgmma");
    end_copies(), leave_barriers(), --live_;
  }

  void release_warpgroup(int first) {
    run_wgmma(&threads_[first], first, kernel_.local_bytes);
    for (int i = first; i < first + WARPGROUP; ++i) threads_[i].state = READY;
    at_wgmma_[first / WARPGROUP] = 0;
  }

  // The lanes of a warp that wait at the same statement as thread i, and those that will never come.
  u64 lanes_with(int i, u64* exited) const {
    u64 together = 0;
    for (int lane = 0, j = i / width_ * width_; lane < width_; ++lane, ++j) {
      if (j >= count_ || threads_[j].state == DONE) {
        *exited |= 1ull << lane;
      } else if (threads_[j].site == threads_[i].site) {
        together |= 1ull << lane;
      }
    }
    return together;
  }

  // Lanes at the earliest statement go first. Only a wave's barrier may be reached by some lanes alone.
  bool release_wave(int first, int end) {
    int i = -1;
    for (int j = first; j < end; ++j) {
      bool waits = threads_[j].state == AT_WAVE || threads_[j].state == AT_WAVE_BARRIER;
      if (waits && (i < 0 || threads_[j].site < threads_[i].site)) i = j;
    }
    if (i < 0) return false;
    running.thread = i;
    u64 exited = 0, lanes = lanes_with(i, &exited), absent = all_ & ~(lanes | exited);
    if (threads_[i].state == AT_WAVE_BARRIER) {
      pass_warp_barrier(first / width_, absent);
    } else if (absent) {
      throw Fault("a wave instruction waits for lanes that never come");
    } else {
      wave_instruction(first, lanes);
    }
    for (int j = first; j < end; ++j) {
      if (lanes >> (j - first) & 1) threads_[j].state = READY;
    }
    return true;
  }

  bool release_warp(int first, int end) {
    bool released = false, polling = false;
    int waiting = -1;
    for (int i = first; i < end; ++i) {
      State state = threads_[i].state;
      polling |= state == POLLING;
      if (state <= POLLING || state >= AT_WGMMA) continue;
      waiting = i;
      u64 exited = 0, lanes = lanes_with(i, &exited), mask = threads_[i].mask;
      if (state == AT_MATRIX) {
        if (lanes != ~0u) continue;
        if (emulator_counting) count_warp();
        run_matrix_instruction(&threads_[first], first);
        for (int j = first; j < end; ++j) threads_[j].state = READY;
        return true;
      }
      if (mask && !(mask >> i % WARP & 1)) {
        running.thread = i;
        throw Fault("a warp instruction whose mask leaves out its own lane");
      }
      if (mask & ~(lanes | exited)) continue;
      // A mask of 0 is `activemask`, which takes the lanes that are there.
      if (mask) lanes &= mask;
      // A barrier for only some lanes gets no credit.
      if (state == AT_WARP_BARRIER && (lanes | exited) == ~0u) pass_warp_barrier(i / WARP);
      if (emulator_counting && (lanes | exited) == ~0u) count_warp();
      exchange(i / WARP * WARP, lanes);
      released |= lanes != 0;
    }
    if (waiting < 0 || released || polling) return released;
    running.thread = waiting;
    throw Fault(std::string(threads_[waiting].state == AT_MATRIX ? "an mma or ldmatrix" : "a warp instruction") +
                " waits for lanes that never come");
  }

  void exchange(int first, u32 lanes) {
    u32 offers[WARP];
    for (int lane = 0; lane < WARP; ++lane) {
      offers[lane] = lanes >> lane & 1 ? threads_[first + lane].offer : ~0u;
    }
    for (int lane = 0; lane < WARP; ++lane) {
      if (!(lanes >> lane & 1)) continue;
      std::copy_n(offers, WARP, threads_[first + lane].offers);
      threads_[first + lane].mask = lanes;
      threads_[first + lane].state = READY;
    }
  }

  void release_barrier() {
    u32 statement = 0;  // sites count from 1
    for (int i = 0; i < count_; ++i) {
      if (threads_[i].state != AT_BARRIER) continue;
      if (statement && threads_[i].site != statement) throw Fault("threads wait at different barriers");
      statement = threads_[i].site;
      threads_[i].state = READY;
    }
    pass_barrier();
    at_barrier_ = 0;
  }

  const Kernel& kernel_;
  const Launch shape_;
  const u32 rank_;
  const int count_, width_;
  const u64 all_;  // a warp's lanes
  std::vector<Thread> threads_;
  std::vector<u8> frames_;
  u64 index_ = 0, moves_ = 0;
  int live_ = 0, at_barrier_ = 0, at_wgmma_[MAX_THREADS / WARPGROUP] = {};  // counts of threads
};

void run_cluster(const Kernel& kernel, const Launch& shape, std::vector<Block>& blocks, u64 index) {
  start_order(shape.cluster, volume(shape.block), running.lanes);
  start_shared(shape.cluster, kernel.shared_bytes + shape.dynamic_shared_bytes);
  start_barriers(kernel.registers);
  start_warpgroups();
  if (emulator_counting) count_block();
  for (u32 rank = 0; rank < shape.cluster; ++rank) blocks[rank].start(index * shape.cluster + rank);
  while (!std::all_of(blocks.begin(), blocks.end(), [](const Block& block) { return block.has_exited(); })) {
    bool moved = false;
    for (u32 step = 0; step < shape.cluster; ++step) moved |= blocks[in_order(step, shape.cluster)].run();
    if (moved) continue;
    std::string obstacles;
    for (Block& block : blocks) obstacles += block.obstacles();
    throw Fault("a deadlock:" + obstacles.substr(1));
  }
}

u32 cluster_of(const Kernel& kernel, const Launch& shape) {
  u32 blocks = shape.cluster ? shape.cluster : std::max(kernel.cluster, 1u);
  check_limit("blocks in a cluster", blocks, 1, MAX_CLUSTER);
  if (kernel.cluster && blocks != kernel.cluster) throw Fault("a launch with another cluster than the kernel's");
  if (shape.grid[0] % blocks) throw Fault("a grid that is no multiple of its cluster");
  return blocks;
}
}  // namespace

Parameters::Parameters(const Kernel& kernel, void** arguments) {
  for (u32 i = 0, at = 0; i < kernel.param_count; ++i) {
    u32 size = kernel.param_bytes[i];
    at += -at % (size > 8 ? sizeof(Line) : 8);
    lines.resize((at + size + sizeof(Line) - 1) / sizeof(Line));
    memcpy(reinterpret_cast<u8*>(lines.data()) + at, arguments[i], size);
    at += size;
  }
}

void launch(const Kernel& kernel, const Launch& given, const Parameters& parameters) try {
  Launch shape = given;
  shape.cluster = cluster_of(kernel, given);
  check_limit("threads", volume(shape.block), 1, std::min(kernel.max_threads, settings.max_threads));
  check_limit("threads along z", shape.block[2], 1, kernel.wave ? MAX_THREADS : 64);
  check_limit("blocks along x", shape.grid[0], 1, INT32_MAX);
  check_limit("blocks along y", shape.grid[1], 1, 65535);
  check_limit("blocks along z", shape.grid[2], 1, 65535);
  u64 shared_bytes = u64(kernel.shared_bytes) + shape.dynamic_shared_bytes;
  check_limit("bytes of shared memory", shared_bytes, 0, settings.shared_bytes);
  if (auto allowed = allowed_dynamic_bytes.find(&kernel); allowed != allowed_dynamic_bytes.end()) {
    check_limit("bytes of dynamic shared memory", shape.dynamic_shared_bytes, 0, allowed->second);
  } else if (!kernel.wave) {
    check_limit("bytes of shared memory and no cuFuncSetAttribute", shared_bytes, 0, kDefaultSharedBytes);
  }

  running.lanes = kernel.wave ? kernel.wave : WARP;
  running.params = reinterpret_cast<const u8*>(parameters.lines.data());
  running.params_bytes = parameters.lines.size() * sizeof(Parameters::Line);
  if (emulator_counting) start_counts();
  std::vector<Block> blocks;
  blocks.reserve(shape.cluster);
  for (u32 rank = 0; rank < shape.cluster; ++rank) blocks.emplace_back(kernel, shape, rank);
  try {
    if (launches_to_fault && !--launches_to_fault) throw Fault("a planted fault");
    start_grid(shape.dependent);
    for (u64 step = 0, count = volume(shape.grid) / shape.cluster; step < count; ++step) {
      run_cluster(kernel, shape, blocks, in_order(step, count));
    }
    end_grid();
  } catch (const Fault& fault) {  // unlike a launch that is refused, which leaves the context sound
    sticky_error = kernel.name + std::string(": ") + fault.what();
    throw;
  }
  if (emulator_counting) report_counts(kernel, shape);
} catch (const Fault& fault) {
  throw Fault(kernel.name + std::string(": ") + fault.what());
}

void emulator_fault(const char* what) { throw Fault(what); }

// The kernel that is that many from now faults, whatever it does. 1 is the next to run, and 0 is none.
extern "C" void emulator_plant_fault(u32 launches) { launches_to_fault = launches; }

extern "C" void emulator_configure(u32 max_threads, u32 shared_bytes, int backwards) {
  settings = {max_threads, shared_bytes, backwards != 0, settings.capability};
}

extern "C" int cuFuncSetAttribute(const Kernel* kernel, int attribute, int value) {
  constexpr int kMaxDynamicSharedBytes = 8, kNonPortableClusterSize = 14;
  return status_of([&] {
    if (attribute == kNonPortableClusterSize) return;  // TVM asks for any cluster; large ones stay refused
    if (attribute != kMaxDynamicSharedBytes) {
      throw Fault("function attribute " + std::to_string(attribute) + " is not emulated");
    }
    check_limit("bytes of shared memory", u64(kernel->shared_bytes) + u32(value), 0, settings.shared_bytes);
    allowed_dynamic_bytes[kernel] = value;
  });
}
