// Stands in for libcudart, with the signatures of cuda_runtime_api.h.
#include "streams.h"

#define REFUSE(name) \
  int name() { return status_of([] { throw Fault(#name " is not emulated"); }); }

constexpr unsigned kNonBlocking = 1, kDisableTiming = 2;

extern "C" {
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuMemGetInfo_v2(size_t* available, size_t* total);

int cudaMalloc(u64* address, size_t size) DO(*address = allocate_device(size))
int cudaFree(u64 address) DO(release_device(address))
int cudaMallocHost(void** pointer, size_t size) DO(*pointer = allocate_pinned(size))
int cudaHostAlloc(void** pointer, size_t size, unsigned) DO(*pointer = allocate_pinned(size))
int cudaFreeHost(void* pointer) DO(release_pinned(pointer))
int cudaMemcpyAsync(u64 to, u64 from, size_t size, int kind, Stream* stream)
    DO(enqueue_copy(stream, to, from, size, kind))

int cudaStreamCreate(Stream** stream) DO(*stream = create_stream(true))
int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) DO(*stream = create_stream(!(flags & kNonBlocking)))
int cudaStreamDestroy(Stream* stream) DO(destroy_stream(stream))
int cudaStreamSynchronize(Stream* stream) DO(synchronize(stream); note_host_wait())
int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned) DO(wait_event(stream, event))
int cudaDeviceSynchronize() DO(synchronize_device(); note_host_wait())

int cudaEventCreate(Event** event) DO(*event = create_event(true))
int cudaEventCreateWithFlags(Event** event, unsigned flags) DO(*event = create_event(!(flags & kDisableTiming)))
int cudaEventDestroy(Event* event) DO(destroy_event(event))
int cudaEventRecord(Event* event, Stream* stream) DO(record_event(event, stream))
int cudaEventSynchronize(Event* event) DO(synchronize_event(event); note_host_wait())
int cudaEventElapsedTime(float* time, Event* start, Event* end) DO(*time = elapsed_milliseconds(start, end))

int cudaStreamBeginCapture(Stream* stream, int mode) DO(begin_capture(stream, mode))
int cudaStreamEndCapture(Stream* stream, Graph** graph) DO(*graph = nullptr; *graph = end_capture(stream))
int cudaGraphInstantiate(Graph** ready, Graph* graph, unsigned long long) DO(*ready = copy_graph(graph))
int cudaGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) DO(*ready = copy_graph(graph))
int cudaGraphLaunch(Graph* ready, Stream* stream) DO(launch_graph(ready, stream))
int cudaGraphDestroy(Graph* graph) DO(destroy_graph(graph))
int cudaGraphExecDestroy(Graph* ready) DO(refuse_in_capture("cudaGraphExecDestroy"); destroy_graph(ready))

int cudaMemGetInfo(size_t* available, size_t* total) { return cuMemGetInfo_v2(available, total); }
int cudaGetDevice(int* device) { return *device = 0, 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
const char* cudaGetErrorString(int) { return last_error.c_str(); }
const char* cudaGetErrorName(int) { return last_error.c_str(); }

int cudaSetDevice() { return 0; }
int cudaGetLastError() DO()
int cudaPeekAtLastError() DO()
int cudaGraphUpload() DO()

REFUSE(cudaGetDeviceProperties)
REFUSE(cudaMemcpyPeerAsync)
}
