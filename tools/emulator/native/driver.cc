// Stands in for libcuda: the calls that TVM's CUDA runtime and our loader make.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "streams.h"

namespace {
// Makes a host library of a fatbin. Leaves its path in `text` and returns 0, or leaves the reason why not.
using Translator = int (*)(const void* image, char* text, int capacity);
Translator translator;
size_t memory_bytes = 2ull << 30;

// CUlaunchAttribute and CUlaunchConfig.
struct Attribute {
  u32 id;
  alignas(8) u32 values[16];
};

struct Config {
  u32 grid[3], block[3], dynamic_shared_bytes;
  Stream* stream;
  const Attribute* attributes;
  u32 attribute_count;
};

Launch launch_of(const Config& config) {
  constexpr u32 kClusterDimension = 4, kProgrammaticStreamSerialization = 6;
  Launch shape = {{}, {}, config.dynamic_shared_bytes};
  memcpy(shape.grid, config.grid, sizeof shape.grid), memcpy(shape.block, config.block, sizeof shape.block);
  for (u32 i = 0; i < config.attribute_count; ++i) {
    auto& [id, values] = config.attributes[i];
    if (settings.capability < 90) throw Fault("a launch attribute on a GPU older than sm_90");
    if (id == kProgrammaticStreamSerialization) {
      shape.dependent = values[0];
    } else if (id == kClusterDimension && values[0] && values[1] == 1 && values[2] == 1) {
      shape.cluster = values[0];
    } else {
      throw Fault("launch attribute " + std::to_string(id) + " is not emulated with those values");
    }
  }
  return shape;
}
}  // namespace

extern "C" {
void emulator_set_translator(Translator function) { translator = function; }
void emulator_set_card(int chip, size_t bytes) { settings.capability = chip, memory_bytes = bytes; }
void emulator_set_chip(const char* name) { sscanf(name, "sm_%d", &settings.capability); }

int cuModuleLoadData(void** module, const void* image) {
  return status_of([&] {
    refuse_in_capture("cuModuleLoadData");
    char text[4096];
    if (translator(image, text, sizeof text)) throw Fault(text);
    if (!(*module = dlopen(text, RTLD_NOW))) throw Fault(dlerror());
  });
}

int cuModuleGetFunction(void** kernel, void* module, const char* name) {
  return status_of([&] {
    if (!(*kernel = dlsym(module, ("kernel_" + std::string(name)).c_str()))) throw Fault(dlerror());
  });
}

int cuLaunchKernelEx(const Config* config, const Kernel* kernel, void** arguments, void**) {
  return status_of([&] { enqueue_launch(config->stream, *kernel, launch_of(*config), arguments); });
}

int cuGetErrorString(int, const char** text) {
  *text = last_error.c_str();
  return 0;
}
int cuGetErrorName(int status, const char** text) { return cuGetErrorString(status, text); }

// One device, by default sm_80, under a driver new enough for any CUDA 13 compiler.
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return query_status([&] {
    switch (attribute) {
      case 1: *value = settings.max_threads; break;
      case 8: *value = settings.shared_bytes; break;
      case 10: *value = WARP; break;
      case 16: *value = MULTIPROCESSORS; break;
      case 75: *value = settings.capability / 10; break;
      case 76: *value = settings.capability % 10; break;
      default: throw Fault("device attribute " + std::to_string(attribute) + " is not emulated");
    }
  });
}
int cuDriverGetVersion(int* version) { return *version = 13990, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int) { return *device = 0, 0; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "PTX emulator"), 0; }
int cuDeviceGetUuid(char* uuid, int) { return memset(uuid, 0xee, 16), 0; }
int cuMemGetInfo_v2(size_t* available, size_t* total) DO(*available = *total = memory_bytes)

int cuInit() { return 0; }
int cuModuleUnload() DO()
int cuDevicePrimaryCtxRetain() { return 0; }
int cuDevicePrimaryCtxRelease_v2() { return 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }
}
