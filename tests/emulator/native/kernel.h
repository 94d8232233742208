// What translated kernels (C) and the emulator (C++) share.
#pragma once
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

// A device address is DEVICE | allocation << OFFSET_BITS | offset. The host cannot dereference one, and no
// overrun reaches a neighbouring allocation. Allocation 0 is the block's shared memory.
#define DEVICE (1ull << 62)
#define OFFSET_BITS 38
#define WARP 32  // NVIDIA's, and the narrowest wave

typedef enum { READY, AT_SHUFFLE, AT_WARP_BARRIER, AT_MATRIX, AT_WAVE, AT_WAVE_BARRIER, AT_BARRIER, DONE } State;
typedef enum { MMA_F16, MMA_BF16, LDMATRIX, LDMATRIX_TRANS } Operation;

typedef struct {
  u32 tid[3], ntid[3], ctaid[3], nctaid[3], laneid;
  State state;
  u32 site;             // the number of the statement at which it waits
  const u64* next;      // the step at which it goes on
  u32 mask, offer;      // the lanes that it waits for, and the value that it gives them
  u32 offers[WARP];     // what those lanes gave
  Operation operation;  // the matrix instruction at which it waits
  u32 words[10];        // its operands, and then its results
  const u8* params;     // 8 bytes for each
  u8* frame;            // local memory, and then the registers
} Thread;

// A step is a handler's address, its statement's number and its operands. A handler returns the next step,
// or null when the thread has to wait.
typedef const u64* (*Handler)(const u64* step, u64* registers, Thread*);

typedef struct {
  const u64* steps;
  const char* name;
  u32 local_bytes, frame_bytes, shared_bytes, max_threads, param_count, param_bytes[64];
  u32 wave;  // the lanes of an AMD kernel's wave; 0 for PTX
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
extern int emulator_counting;
#ifdef __cplusplus
}
#endif
