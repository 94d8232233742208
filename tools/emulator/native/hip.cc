// Stands in for libamdhip64: two devices of one chip, each with its own modules, memory and streams.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "fibers.h"
#include "streams.h"

namespace {
constexpr int kDevices = 2, kDeviceToDevice = 3;
constexpr unsigned kNonBlocking = 1, kDisableTiming = 2;

// Checks a code object, and with a kernel's name makes a host library of that kernel. Leaves the library's
// path in `text` and returns 0, or leaves the reason why not.
using Translator = int (*)(const void* image, const char* kernel, char* text, int capacity);
Translator translator;

struct Module {
  const void* image;
  int device;
};

struct Function : Kernel {
  int device;
};

// As amdgpu.py writes it.
struct Description {
  u32 wave, shared_bytes, max_threads, param_count, param_bytes[64];
};

// The fields of hipDeviceProp_tR0600, by their offsets.
enum { kTotalMemory = 288, kShared = 296, kWarp = 308, kThreads = 320, kProcessors = 388, kChip = 1160 };
constexpr size_t kPropertyBytes = 1472;
constexpr size_t kMemoryBytes = 2ull << 30;

thread_local int current_device;
char chip[32];
auto& mutex = *new std::mutex;
auto& owners = *new std::map<u64, int>;  // the device of each allocation and stream

void own(u64 handle) {
  std::lock_guard lock(mutex);
  owners[handle] = current_device;
}

// Peer access is never enabled.
void check_owner(u64 handle, int device, const char* what) {
  std::lock_guard lock(mutex);
  auto found = owners.find(handle & DEVICE ? handle - offset_of(handle) : handle);
  if (found != owners.end() && found->second != device) throw Fault(what + std::string(" of another device"));
}

void check_device(int device) {
  if (device < 0 || device >= kDevices) throw Fault("invalid device ordinal");
}

std::string translate(const void* image, const char* kernel) {
  char text[4096];
  if (translator(image, kernel, text, sizeof text)) throw Fault(text);
  return text;
}

Function* load_function(const Module& module, const char* name) {
  void* library = dlopen(translate(module.image, name).c_str(), RTLD_NOW);
  if (!library) throw Fault(dlerror());
  auto& given = *static_cast<const Description*>(dlsym(library, "emulated_description"));
  auto* function = new Function{};
  function->name = strdup(name), function->device = module.device;
  function->wave = given.wave, function->max_threads = given.max_threads;
  function->shared_bytes = given.shared_bytes, function->param_count = given.param_count;
  std::copy_n(given.param_bytes, given.param_count, function->param_bytes);
  run_on_fibers(*function, Entry(dlsym(library, "emulated_entry")));
  return function;
}

void launch_function(const Function& function, const Launch& shape, Stream* stream, void** arguments) {
  if (function.device != current_device) throw Fault("a kernel of another device");
  if (u64(shape.grid[0]) * shape.block[0] > UINT32_MAX) throw Fault("more than 2^32 threads along x");
  check_owner(u64(stream), current_device, "a stream");
  for (u32 i = 0; i < function.param_count; ++i) {
    u64 value = function.param_bytes[i] == 8 ? *static_cast<u64*>(arguments[i]) : 0;
    if (value & DEVICE) check_owner(value, current_device, "memory");
  }
  enqueue_launch(stream, function, shape, arguments);
}

void describe(char* properties) {
  bool cdna = chip[3] == '9';
  memset(properties, 0, kPropertyBytes);
  strcpy(properties, "AMDGPU emulator");
  sprintf(properties + kChip, "%s%s", chip, cdna ? ":sramecc+:xnack-" : "");
  *(size_t*)(properties + kTotalMemory) = kMemoryBytes;
  *(size_t*)(properties + kShared) = settings.shared_bytes;
  *(int*)(properties + kWarp) = cdna ? 64 : 32;
  *(int*)(properties + kThreads) = settings.max_threads;
  *(int*)(properties + kProcessors) = MULTIPROCESSORS;
}
}  // namespace

extern "C" {
void emulator_set_hip_translator(Translator function) { translator = function, api = "hip"; }
void emulator_set_chip(const char* name) { snprintf(chip, sizeof chip, "%s", name); }

const char* hipGetErrorString(int) { return last_error.c_str(); }
int hipGetLastError() DO()
int hipRuntimeGetVersion(int* version) { return *version = 60400000, 0; }
int hipGetDeviceCount(int* count) { return *count = kDevices, 0; }
int hipGetDevice(int* device) { return *device = current_device, 0; }
int hipSetDevice(int device) QUERY(check_device(device); current_device = device)
int hipGetDevicePropertiesR0600(char* properties, int device) QUERY(check_device(device); describe(properties))
int hipDeviceGetPCIBusId(char* text, int size, int device)
    QUERY(check_device(device); snprintf(text, size, "eeee:%02x:00.0", device))
int hipMemGetInfo(size_t* available, size_t* total) DO(*available = *total = kMemoryBytes)

int hipMalloc(u64* address, size_t size) DO(own(*address = allocate_device(size)))
int hipFree(u64 address) DO(release_device(address))
int hipHostMalloc(void** pointer, size_t size, unsigned) DO(*pointer = allocate_pinned(size))
int hipHostFree(void* pointer) DO(release_pinned(pointer))
int hipMemcpyAsync(u64 to, u64 from, size_t size, int kind, Stream* stream)
    DO(for (u64 side : {to, from}) if (side & DEVICE) check_owner(side, current_device, "memory");
       enqueue_copy(stream, to, from, size, kind))
int hipMemcpyPeerAsync(u64 to, int to_device, u64 from, int from_device, size_t size, Stream* stream)
    DO(check_owner(to, to_device, "memory"); check_owner(from, from_device, "memory");
       enqueue_copy(stream, to, from, size, kDeviceToDevice))

int hipStreamCreateWithFlags(Stream** stream, unsigned flags)
    DO(own(u64(*stream = create_stream(!(flags & kNonBlocking)))))
int hipStreamDestroy(Stream* stream) DO(destroy_stream(stream))
int hipStreamSynchronize(Stream* stream) DO(synchronize(stream))
int hipStreamWaitEvent(Stream* stream, Event* event, unsigned) DO(wait_event(stream, event))

int hipEventCreateWithFlags(Event** event, unsigned flags) DO(*event = create_event(!(flags & kDisableTiming)))
int hipEventDestroy(Event* event) DO(destroy_event(event))
int hipEventRecord(Event* event, Stream* stream) DO(record_event(event, stream))
int hipEventSynchronize(Event* event) DO(synchronize_event(event))
int hipEventElapsedTime(float* time, Event* start, Event* end) DO(*time = elapsed_milliseconds(start, end))

int hipStreamBeginCapture(Stream* stream, int mode) DO(begin_capture(stream, mode))
int hipStreamEndCapture(Stream* stream, Graph** graph) DO(*graph = nullptr; *graph = end_capture(stream))
int hipGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) DO(*ready = copy_graph(graph))
int hipGraphUpload(Graph*, Stream*) DO()
int hipGraphLaunch(Graph* ready, Stream* stream) DO(launch_graph(ready, stream))
int hipGraphDestroy(Graph* graph) DO(destroy_graph(graph))
int hipGraphExecDestroy(Graph* ready) DO(refuse_in_capture("hipGraphExecDestroy"); destroy_graph(ready))

int hipModuleLoadData(Module** module, const void* image)
    DO(refuse_in_capture("hipModuleLoadData"); translate(image, nullptr); *module = new Module{image, current_device})
int hipModuleUnload(Module* module) DO(delete module)
int hipModuleGetFunction(Function** function, Module* module, const char* name)
    DO(*function = load_function(*module, name))
int hipModuleLaunchKernel(Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 x, u32 y, u32 z,
                          u32 shared_bytes, Stream* stream, void** arguments, void**)
    DO(launch_function(*function, {{grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes}, stream, arguments))
}
