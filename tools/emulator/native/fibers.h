// An AMD kernel is host code, and each of its threads has a stack of its own on which it can wait.
#pragma once
#include "access.h"

// An intrinsic's operand or result. Slot 0 takes the result, and the operands follow.
union Slot {
  u8 bytes[64];
  u16 halves[32];
  u32 words[16];
  float floats[16];
};

using Entry = void (*)(const u8* params);
using WaveInstruction = decltype(wave_instruction);

// Fills in the kernel's steps, which run `entry`.
void run_on_fibers(Kernel& kernel, Entry entry);

// These are for the running thread.
Thread& this_thread();
void wait_at(State state, u32 site);
void wait_for_wave(WaveInstruction instruction, Slot* slots, u32 site);

// Those with which a thread waits for its wave.
Slot* slots_of(u32 thread);
