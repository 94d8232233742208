// The shared memory of the running cluster's blocks. An address is a block's rank << RANK_SHIFT | an offset.
#pragma once
#include "order.h"

constexpr u32 CHUNK = 16;  // bytes, and the widest access

// The number of bits in which a swizzle XORs a chunk's place in its row of 128 bytes with the row's number.
enum Swizzle : u8 { NO_SWIZZLE, SWIZZLE_32, SWIZZLE_64, SWIZZLE_128 };
inline u32 span_of(Swizzle swizzle) { return CHUNK << swizzle; }
inline u32 swizzled(u32 address, Swizzle swizzle) { return address ^ (address >> 3 & (span_of(swizzle) - CHUNK)); }

inline u32 rank_of(u32 address) { return address >> RANK_SHIFT; }
inline u32 in_block(u32 rank, u32 address) { return rank << RANK_SHIFT | (address & ((1 << RANK_SHIFT) - 1)); }
[[noreturn]] void fail_shared(const std::string& what, const char* verb, u32 address);

void start_shared(u32 blocks, u32 bytes);
void end_copies();  // of the running thread
void end_shared();  // of the running block

// An instruction of the .shared::cta space may name only its own block's memory.
inline u32 own(u32 address, const char* verb) {
  if (rank_of(address) != running.rank) fail("out-of-bounds", verb, DEVICE | address);
  return address;
}
// The block that owns the address must be there until it has seen this access of the agent's.
void visit(u32 address, u32 agent, const char* verb);

void read_shared(void* value, u32 address, u32 size);
void write_shared(const void* value, u32 address, u32 size);
void* update_shared(u32 address, u32 size);
void start_copy(const void* value, u32 address, u32 size);
void reserve_mbarrier(u32 address);

// These take a whole chunk.
const void* read_chunk(const Actor& actor, u32 address, const char* verb, Swizzle swizzle = NO_SWIZZLE);
void fill_chunk(const Actor& actor, const void* value, u32 address, Swizzle swizzle);
