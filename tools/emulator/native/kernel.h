// What translated kernels (C) and the emulator (C++) share.
#pragma once
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

// A device address is DEVICE | allocation << OFFSET_BITS | offset. The host cannot dereference one, and no
// overrun reaches a neighbouring allocation. Allocation 0 is shared memory, in which the block's rank in its
// cluster starts at bit RANK_SHIFT.
#define DEVICE (1ull << 62)
#define OFFSET_BITS 38
#define RANK_SHIFT 24
#define WARP 32  // NVIDIA's, and the narrowest wave
#define WARPGROUP 128
#define MULTIPROCESSORS 4  // so few that persistent blocks take several tiles in small tests

// A thread that is POLLING tries its step again whenever its turn comes.
typedef enum {
  READY, POLLING, AT_SHUFFLE, AT_WARP_BARRIER, AT_MATRIX, AT_WAVE, AT_WAVE_BARRIER, AT_WGMMA, AT_BARRIER, DONE
} State;
typedef enum { MMA_F16, MMA_BF16, MMA_S8, LDMATRIX, LDMATRIX_TRANS } Operation;

typedef struct {
  const u64* sums;  // the numbers of the accumulators' registers
  u64 a, b;         // descriptors
  u32 n;
  int sign;
  u8 is_bf16, a_in_registers, adds, transposes_a, transposes_b, is_e4m3;
} Wgmma;

typedef struct {
  u32 tid[3], ntid[3], ctaid[3], nctaid[3], laneid;
  u32 rank, cluster;    // its block's place in the cluster, and the blocks there
  State state;
  u32 site;             // the number of the statement at which it waits
  const u64* next;      // the step at which it goes on
  u32 mask, offer;      // the lanes that it waits for, and the value that it gives them
  u32 offers[WARP];     // what those lanes gave
  Operation operation;  // the matrix instruction at which it waits
  u32 words[10];        // its operands, and then its results
  const u8* params;     // as `Parameters` lays them out
  u8* frame;            // local memory, and then the registers
  // Groups of wgmma count from 1, and on through a launch's blocks. Bits 32 and up of an accumulator hold the
  // group that makes its value, and travel with it through `mov`. The register after each operand of a wgmma
  // holds the last group that used it.
  u32 issued, committed, completed, has_fenced;
  Wgmma wgmma;
} Thread;

// A step is a handler's address, its statement's number and its operands. A handler returns the next step,
// or null when the thread has to wait.
typedef const u64* (*Handler)(const u64* step, u64* registers, Thread*);

typedef struct {
  const u64* steps;
  const char* name;
  u32 local_bytes, frame_bytes, shared_bytes, max_threads, param_count, param_bytes[64];
  u32 registers;  // of each thread at its start, where launch bounds fix that; else 0
  u32 cluster;    // the blocks that it requires in a cluster; else 0
  u32 wave;       // the lanes of an AMD kernel's wave; 0 for PTX
} Kernel;

#ifdef __cplusplus
extern "C" {
#endif
// `site` is the statement's number in its kernel.
void emulator_read(void* value, u64 address, u32 size, u32 site);
void emulator_write(const void* value, u64 address, u32 size, u32 site);
void* emulator_atomic(u64 address, u32 size, u32 site);
void emulator_copy_async(u32 to, u64 from, u32 size, u32 source_size, u32 site);
void emulator_commit_group(void);
void emulator_wait_group(u32 pending);
void emulator_fault(const char* what);
void emulator_jump_back(u32 site);
extern int emulator_counting, emulator_dependent;

// Those that return an int are polled until it is true.
void emulator_barrier_arrive(u32 number, u32 expected, u32 lanes, int waits);
int emulator_barrier_wait(u32 number);
void emulator_mbarrier_init(u32 address, u32 count);
void emulator_mbarrier_arrive(u32 address, int anywhere, u32 count, u32 bytes);
int emulator_mbarrier_wait(u32 address, u32 parity);
void emulator_cluster_fence(int only_mbarrier_init);
void emulator_cluster_arrive(int relaxed);
int emulator_cluster_wait(void);
void emulator_cluster_access(void* value, u32 address, u32 size, int write);
int emulator_set_registers(u32 count, int more);
void emulator_proxy_fence(void);
void emulator_bulk_copy(u32 to, u64 from, u32 size, u32 mbarrier, int blocks);
void emulator_tensor_copy(u32 to, u64 map, const int* corner, u32 rank, u32 mbarrier, int blocks);
void emulator_prefetch(u64 address, u32 size, u32 alignment);
void emulator_prefetch_map(u64 address);
void emulator_wait_wgmma(Thread* thread, u32 pending);
void emulator_wait_for_grids(void);
void emulator_check_read_only(u64 address);
#ifdef __cplusplus
}
#endif
