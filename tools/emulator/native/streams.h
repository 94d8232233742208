// Streams, events and graphs, as the stand-ins for NVIDIA's and AMD's libraries see them.
#pragma once
#include "device.h"

struct Stream;  // null is the default stream
struct Event;
struct Graph;

// These throw a Fault. Work on the default stream is done at once, and all other work as late as CUDA allows.
Stream* create_stream(bool blocking);
void destroy_stream(Stream* stream);
void enqueue_launch(Stream* stream, const Kernel& kernel, const Launch& shape, void** arguments);
void enqueue_copy(Stream* stream, u64 to, u64 from, u64 size, int kind);
void synchronize(Stream* stream);
void synchronize_device();

Event* create_event(bool timed);
void destroy_event(Event* event);
void record_event(Event* event, Stream* stream);
void synchronize_event(Event* event);
void wait_event(Stream* stream, Event* event);
float elapsed_milliseconds(Event* start, Event* end);

void begin_capture(Stream* stream, int mode);
Graph* end_capture(Stream* stream);
Graph* copy_graph(const Graph* graph);
void destroy_graph(Graph* graph);
void launch_graph(const Graph* graph, Stream* stream);
void refuse_in_capture(const std::string& call);

u64 allocate_device(u64 size);
void release_device(u64 address);
void* allocate_pinned(u64 size);
void release_pinned(void* pointer);
