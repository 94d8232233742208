// The part of HIP that the runtime calls, so that it builds with no HIP headers. Handles are `void*`, and
// enumerations `int`. tests/backends/rocm/headers.py compares these declarations with AMD's.
#pragma once
#include <cstddef>
#include <string>

#define TVMSTACK_HIP_FUNCTIONS(X)                                                                    \
  X(hipGetErrorString, const char*(int status))                                                      \
  X(hipGetLastError, int())                                                                          \
  X(hipRuntimeGetVersion, int(int* version))                                                         \
  X(hipGetDeviceCount, int(int* count))                                                              \
  X(hipGetDevicePropertiesR0600, int(void* properties, int device))                                  \
  X(hipGetDevice, int(int* device))                                                                  \
  X(hipSetDevice, int(int device))                                                                   \
  X(hipMemGetInfo, int(size_t* available, size_t* total))                                            \
  X(hipMalloc, int(void** data, size_t size))                                                        \
  X(hipFree, int(void* data))                                                                        \
  X(hipHostMalloc, int(void** data, size_t size, unsigned flags))                                    \
  X(hipHostFree, int(void* data))                                                                    \
  X(hipMemcpyAsync, int(void* to, const void* from, size_t size, int kind, void* stream))            \
  X(hipMemcpyPeerAsync,                                                                              \
    int(void* to, int to_device, const void* from, int from_device, size_t size, void* stream))      \
  X(hipStreamCreateWithFlags, int(void** stream, unsigned flags))                                    \
  X(hipStreamDestroy, int(void* stream))                                                             \
  X(hipStreamSynchronize, int(void* stream))                                                         \
  X(hipStreamWaitEvent, int(void* stream, void* event, unsigned flags))                              \
  X(hipEventCreateWithFlags, int(void** event, unsigned flags))                                      \
  X(hipEventRecord, int(void* event, void* stream))                                                  \
  X(hipEventDestroy, int(void* event))                                                               \
  X(hipModuleLoadData, int(void** module, const void* image))                                        \
  X(hipModuleUnload, int(void* module))                                                              \
  X(hipModuleGetFunction, int(void** function, void* module, const char* name))                      \
  X(hipModuleLaunchKernel,                                                                           \
    int(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,         \
        unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,   \
        void** extra))

// Our name, its value, and HIP's name.
#define TVMSTACK_HIP_CONSTANTS(X)                \
  X(kDeinitialized, 4, hipErrorDeinitialized)    \
  X(kHostToHost, 0, hipMemcpyHostToHost)         \
  X(kHostToDevice, 1, hipMemcpyHostToDevice)     \
  X(kDeviceToHost, 2, hipMemcpyDeviceToHost)     \
  X(kDeviceToDevice, 3, hipMemcpyDeviceToDevice) \
  X(kPortable, 1, hipHostMallocPortable)         \
  X(kNonBlocking, 1, hipStreamNonBlocking)       \
  X(kNoTiming, 2, hipEventDisableTiming)

namespace tvmstack::hip {

#define TVMSTACK_DEFINE(name, value, theirs) constexpr int name = value;
TVMSTACK_HIP_CONSTANTS(TVMSTACK_DEFINE)
#undef TVMSTACK_DEFINE

// hipDeviceProp_tR0600, which ROCm 6 froze.
struct Properties {
  char name[256];
  char skipped0[32];
  size_t totalGlobalMem, sharedMemPerBlock;
  int regsPerBlock, warpSize;
  size_t memPitch;
  int maxThreadsPerBlock;
  char skipped1[64];
  int multiProcessorCount;
  char skipped2[768];
  char gcnArchName[256];
  char skipped3[56];
};

template <typename Signature>
using Pointer = Signature*;

struct Functions {
#define TVMSTACK_DECLARE(name, ...) Pointer<__VA_ARGS__> name;
  TVMSTACK_HIP_FUNCTIONS(TVMSTACK_DECLARE)
#undef TVMSTACK_DECLARE
};

// Throws unless `tvmstack_rocm_open` has succeeded.
const Functions& functions();

// Such as "hipMalloc failed (out of memory)". It clears the error, or a later call would be blamed for it.
std::string describe(const char* call, int status);
void check(const char* call, int status);
// For destructors, which cannot throw.
void warn(const char* call, int status);

}  // namespace tvmstack::hip

#define HIP_CALL(name, ...) ::tvmstack::hip::check(#name, ::tvmstack::hip::functions().name(__VA_ARGS__))
#define HIP_RELEASE(name, ...) ::tvmstack::hip::warn(#name, ::tvmstack::hip::functions().name(__VA_ARGS__))
