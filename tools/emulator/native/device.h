// The emulated device, as the stand-ins for NVIDIA's and AMD's libraries see it.
#pragma once
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel.h"

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Settings {
  u32 max_threads = 1024, shared_bytes = 48 << 10;
  bool backwards = false;  // the order in which blocks and threads run
  int capability = 80;
};

struct Launch {
  u32 grid[3], block[3], dynamic_shared_bytes;
  u32 cluster = 0;         // blocks along x, or 0 if the launch does not say
  bool dependent = false;  // it may start before the kernel ahead of it ends
};

// A kernel's arguments as they were at its launch. Each takes 8 bytes, and a larger one starts a new line.
struct Parameters {
  struct alignas(64) Line {
    u8 bytes[64];
  };
  std::vector<Line> lines;

  Parameters(const Kernel& kernel, void** arguments);
};

extern Settings settings;
extern std::string& last_error;
extern std::string& sticky_error;  // a kernel's fault, which spoils the context; empty while it is sound
extern const char* api;  // "cuda" or "hip", with which calls' names start

// memory.cc
u64 allocate(u64 size);
void release(u64 address);
void copy(u64 to, u64 from, u64 size);
void note_host_wait();  // what kernels have written so far is there for any later one

// launch.cc
void launch(const Kernel& kernel, const Launch& shape, const Parameters& parameters);

// Turns a fault into CUDA_ERROR_LAUNCH_FAILED or hipErrorLaunchFailure, whose text is the fault's.
template <typename Work>
int query_status(Work work) {
  try {
    work();
    return 0;
  } catch (const Fault& fault) {
    last_error = fault.what();
    return 719;
  }
}

// For a call that needs the context, and so fails once a kernel has faulted.
template <typename Work>
int status_of(Work work) {
  return query_status([&] {
    if (!sticky_error.empty()) throw Fault(sticky_error);
    work();
  });
}

#define QUERY(...) \
  { return query_status([&] { __VA_ARGS__; }); }
#define DO(...) \
  { return status_of([&] { __VA_ARGS__; }); }
