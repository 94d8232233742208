// What the parts that run a kernel share.
#pragma once
#include "device.h"

constexpr u32 MAX_THREADS = 1024, MAX_CLUSTER = 8;

inline struct Running {
  u32 thread;
  u64 frame, frame_bytes;
  u32 lanes;  // in a warp or a wave
  u32 rank;   // of the block, in its cluster
  const u8* params;
  u64 params_bytes;
} running;

inline u64 offset_of(u64 address) { return address & ((1ull << OFFSET_BITS) - 1); }
inline u64 slot_of(u64 address) { return (address ^ DEVICE) >> OFFSET_BITS; }

// memory.cc
[[noreturn]] void fail(const char* what, const char* verb, u64 address);
const u8* read_global(u64 address, u64 size, const char* verb);
void start_grid(bool dependent);
void end_grid();

// barriers.cc
void start_barriers(u32 registers);
void leave_barriers();
u32 copy_agent(u32 mbarrier);
void complete_copy(u32 mbarrier, u32 bytes);
inline std::string* obstacle;  // if set, a poll that fails says here what it waits for

// wgmma.cc
void start_warpgroups();
void run_wgmma(Thread* threads, u32 first_thread, u32 local_bytes);

// matrix.cc
void run_matrix_instruction(Thread* lanes, u32 first_thread);

// launch.cc. What a whole wave does once it is AT_WAVE; each thread of an AMD kernel names it before it waits.
extern void (*wave_instruction)(u32 first_thread, u64 active_lanes);

// counters.cc, to be called only while emulator_counting is set
void start_counts();
void count_block();
void count_global(u64 address, bool write, u64 allocation_size);
void count_shared(u32 site, u32 offset, u32 size);
void count_warp();  // when the running warp's lanes are together
void report_counts(const Kernel& kernel, const Launch& shape);
