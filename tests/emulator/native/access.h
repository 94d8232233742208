// What the parts that run a kernel share.
#pragma once
#include "device.h"

constexpr u32 MAX_THREADS = 1024;

inline struct Running {
  u32 thread;
  u64 frame, frame_bytes;
  u32 lanes;  // in a warp or a wave
} running;

inline u64 offset_of(u64 address) { return address & ((1ull << OFFSET_BITS) - 1); }
inline u64 slot_of(u64 address) { return (address ^ DEVICE) >> OFFSET_BITS; }

// memory.cc
[[noreturn]] void fail(const char* what, const char* verb, u64 address);

// shared.cc
void start_block(u32 shared_bytes, u32 threads);
void end_thread();
void pass_barrier();
void pass_warp_barrier(int warp, u64 absent_lanes = 0);
void read_shared(void* value, u32 offset, u32 size);
void read_matrix_row(void* row, u32 offset);
void write_shared(const void* value, u32 offset, u32 size);
void* update_shared(u32 offset, u32 size);
void start_copy(const void* value, u32 offset, u32 size);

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
