// A stream's work waits until something synchronizes with it, so a missing wait gives a wrong result.
#include "streams.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

using Work = std::function<void()>;
using Clock = std::chrono::steady_clock;

struct Graph {
  std::vector<Work> nodes;
};

struct Stream {
  bool blocking;  // it and the default stream wait for each other
  std::deque<Work> queue;
  u64 started = 0;  // items that have left the queue
  std::unique_ptr<Graph> capture;
  bool invalidated = false;
  int mode = 0;
  std::thread::id capturer;
};

struct Mark {
  Stream* stream;
  u64 position;
  Clock::time_point time;
};

struct Event {
  bool timed;
  std::shared_ptr<Mark> mark;  // its latest recording
};

namespace {
enum { kGlobal, kThreadLocal, kRelaxed };
enum { kToDevice = 1, kToHost = 2, kInferred = 4 };

// In the order of `COUNTERS` in streams.py.
struct {
  u64 launches, graph_launches, uploads, pinned_uploads, upload_bytes, download_bytes, device_bytes;
} counts;

// Never destroyed, since TVM frees tensors while the process exits. Nor is a stream, which marks point to.
auto& mutex = *new std::recursive_mutex;
auto& streams = *new std::vector<Stream*>;
auto& pinned = *new std::map<u64, u64>;  // start, and size
auto& sizes = *new std::map<u64, u64>;   // of device allocations
#define LOCK std::lock_guard<std::recursive_mutex> lock(mutex)

std::string named(const char* call) { return api + std::string(call); }

[[noreturn]] void invalidate(Stream* stream, const std::string& call) {
  stream->invalidated = true;
  throw Fault(call + " is not permitted while a stream is capturing");
}

void run_until(Stream* stream, u64 position) {
  while (stream->started < position) {
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    ++stream->started;
    work();
  }
}

void drain(Stream* stream) { run_until(stream, stream->started + stream->queue.size()); }

void enqueue(Stream* stream, Work work) {
  if (!stream) {
    synchronize(nullptr);
    work();
  } else if (!stream->capture) {
    stream->queue.push_back(std::move(work));
  } else if (stream->invalidated) {
    throw Fault("the capture was invalidated by an earlier error");
  } else {
    stream->capture->nodes.push_back(std::move(work));
  }
}

bool is_pinned(u64 address, u64 size) {
  auto after = pinned.upper_bound(address);
  if (after == pinned.begin() || address >= std::prev(after)->first + std::prev(after)->second) return false;
  if (address + size > std::prev(after)->first + std::prev(after)->second) {
    throw Fault("a copy runs past the end of pinned memory");
  }
  return true;
}
}  // namespace

extern "C" void emulator_stream_counts(u64* out) { memcpy(out, &counts, sizeof counts); }

// What no GPU offers: after a fault, the context works again. The work that was queued is dropped.
extern "C" void emulator_recover() {
  LOCK;
  if (sticky_error.empty()) return;
  sticky_error.clear();
  for (Stream* stream : streams) {
    stream->started += stream->queue.size();
    stream->queue.clear();
    stream->capture.reset();
  }
}

Stream* create_stream(bool blocking) {
  LOCK;
  return streams.emplace_back(new Stream{blocking});
}

void destroy_stream(Stream* stream) {
  LOCK;
  streams.erase(std::remove(streams.begin(), streams.end(), stream), streams.end());
  drain(stream);
}

void enqueue_launch(Stream* stream, const Kernel& kernel, const Launch& shape, void** arguments) {
  LOCK;
  counts.launches += !stream || !stream->capture;
  enqueue(stream, [&kernel, shape, parameters = Parameters(kernel, arguments)] { launch(kernel, shape, parameters); });
}

void enqueue_copy(Stream* stream, u64 to, u64 from, u64 size, int kind) {
  LOCK;
  int direction = (to & DEVICE ? kToDevice : 0) | (from & DEVICE ? kToHost : 0);
  if (size && kind != kInferred && kind != direction) throw Fault("a copy's kind does not match its pointers");
  bool pageable = (!(to & DEVICE) && !is_pinned(to, size)) || (!(from & DEVICE) && !is_pinned(from, size));
  if (direction == kToDevice) {
    ++counts.uploads;
    counts.pinned_uploads += !pageable;
    counts.upload_bytes += size;
  }
  if (direction == kToHost) counts.download_bytes += size;
  if (stream && pageable && stream->capture) throw Fault("capturing a copy of pageable memory is not emulated");
  if (stream && pageable && direction == kToDevice) {  // the driver stages it before it returns
    std::vector<u8> staged((u8*)from, (u8*)from + size);
    return enqueue(stream, [to, staged] { copy(to, u64(staged.data()), staged.size()); });
  }
  enqueue(stream, [=] { copy(to, from, size); });
  if (stream && pageable) drain(stream);
  if (pageable && direction == kToHost) note_host_wait();
}

void synchronize(Stream* stream) {
  LOCK;
  if (stream) return stream->capture ? invalidate(stream, "synchronizing") : drain(stream);
  for (Stream* other : streams) {
    if (other->blocking) other->capture ? invalidate(other, "using the default stream") : drain(other);
  }
}

void synchronize_device() {
  LOCK;
  for (Stream* stream : streams) synchronize(stream);
}

Event* create_event(bool timed) { return new Event{timed}; }
void destroy_event(Event* event) { delete event; }

void record_event(Event* event, Stream* stream) {
  LOCK;
  if (stream && stream->capture) throw Fault("capturing an event is not emulated");
  auto mark = std::make_shared<Mark>(Mark{stream, stream ? stream->started + stream->queue.size() + 1 : 0});
  event->mark = mark;
  enqueue(stream, [mark] { mark->time = Clock::now(); });
}

void synchronize_event(Event* event) {
  LOCK;
  refuse_in_capture(named("EventSynchronize"));
  if (event->mark && event->mark->stream) run_until(event->mark->stream, event->mark->position);
}

void wait_event(Stream* stream, Event* event) {
  LOCK;
  if (stream && stream->capture) invalidate(stream, "waiting for an event from outside the capture");
  enqueue(stream, [mark = event->mark] {
    if (mark && mark->stream) run_until(mark->stream, mark->position);
  });
}

float elapsed_milliseconds(Event* start, Event* end) {
  LOCK;
  for (Event* event : {start, end}) {
    if (!event->timed || !event->mark) throw Fault("an event is not timed, or was never recorded");
    if (event->mark->time == Clock::time_point()) throw Fault("an event has not happened yet");
  }
  return std::chrono::duration<float, std::milli>(end->mark->time - start->mark->time).count();
}

void begin_capture(Stream* stream, int mode) {
  LOCK;
  if (!stream || stream->capture) throw Fault("the default stream, or a capturing one, cannot begin a capture");
  stream->capture = std::make_unique<Graph>();
  stream->invalidated = false;
  stream->mode = mode;
  stream->capturer = std::this_thread::get_id();
}

Graph* end_capture(Stream* stream) {
  LOCK;
  if (!stream || !stream->capture) throw Fault("the stream is not capturing");
  if (stream->mode != kRelaxed && stream->capturer != std::this_thread::get_id()) {
    throw Fault("a capture must end on the thread that began it");
  }
  std::unique_ptr<Graph> graph = std::move(stream->capture);
  if (stream->invalidated) throw Fault("the capture was invalidated by an earlier error");
  return graph.release();
}

Graph* copy_graph(const Graph* graph) { return new Graph(*graph); }
void destroy_graph(Graph* graph) { delete graph; }

void launch_graph(const Graph* graph, Stream* stream) {
  LOCK;
  if (stream && stream->capture) invalidate(stream, named("GraphLaunch"));
  ++counts.graph_launches;
  for (const Work& node : graph->nodes) enqueue(stream, node);
}

// What the header calls a potentially unsafe call.
void refuse_in_capture(const std::string& call) {
  LOCK;
  for (Stream* stream : streams) {
    if (!stream->capture || stream->mode == kRelaxed) continue;
    if (stream->mode == kGlobal || stream->capturer == std::this_thread::get_id()) invalidate(stream, call);
  }
}

u64 allocate_device(u64 size) {
  LOCK;
  refuse_in_capture(named("Malloc"));
  u64 address = allocate(size);
  counts.device_bytes += sizes[address] = size;
  return address;
}

void release_device(u64 address) {
  LOCK;
  refuse_in_capture(named("Free"));
  for (Stream* stream : streams) drain(stream);
  counts.device_bytes -= sizes[address];
  sizes.erase(address);
  release(address);
}

void* allocate_pinned(u64 size) {
  LOCK;
  refuse_in_capture(named("MallocHost"));
  void* pointer;
  if (posix_memalign(&pointer, 256, size)) throw Fault("out of memory");
  pinned[u64(pointer)] = size;
  return memset(pointer, 0xff, size);
}

void release_pinned(void* pointer) {
  LOCK;
  refuse_in_capture(named("FreeHost"));
  for (Stream* stream : streams) drain(stream);
  pinned.erase(u64(pointer));
  free(pointer);
}
