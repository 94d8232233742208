// Device memory, and the checks on each access to it.
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "shared.h"

namespace {
struct Allocation {
  u8 *data, *written;  // a flag for each byte
  u64 size;
  u64 changed;  // `host_waits` when a kernel last wrote to it
};

// Slot 0 stands for shared memory. Never destroyed, since TVM frees tensors while the process exits.
auto& allocations = *new std::vector<Allocation>(1);
u64 host_waits = 1;
bool has_waited;  // some thread of the launch, for the grids before it
Signal earlier_grids;

Allocation locate(u64 address, u64 size, const char* verb) {
  u64 slot = slot_of(address), offset = offset_of(address);
  if (slot >= allocations.size() || offset + size > allocations[slot].size) {
    fail("out-of-bounds", verb, address);
  }
  return {allocations[slot].data + offset, allocations[slot].written + offset, size};
}

bool is_local(u64 address, u32 size) {
  return address >= running.frame && address + size <= running.frame + running.frame_bytes;
}

bool is_shared(u64 address) { return address >> 32 == DEVICE >> 32; }

void count(u64 address, u32 size, u32 site, bool write) {
  if (is_shared(address)) return count_shared(site, address, size);
  u64 slot = slot_of(address);
  if (slot < allocations.size()) count_global(address, write, allocations[slot].size);
}

bool has_changed(u64 address) { return allocations[slot_of(address)].changed == host_waits; }

// Until its wait, a dependent launch runs beside any number of the kernels before it.
void check_wait(u64 address, const char* verb) {
  if (!own_clock().covers(order.earlier_grids, 1)) fail("no griddepcontrol.wait before a", verb, address);
}

void note_write(u64 address, const char* verb) {
  if (emulator_dependent) check_wait(address, verb);
  allocations[slot_of(address)].changed = host_waits;
}

u8* locate_written(u64 address, u64 size, const char* verb) {
  Allocation place = locate(address, size, verb);
  if (emulator_dependent && has_changed(address)) check_wait(address, verb);
  if (memchr(place.written, 0, size)) fail("unwritten memory in a", verb, address);
  return place.data;
}
}  // namespace

void fail(const char* what, const char* verb, u64 address) {
  throw Fault(std::string(what) + (slot_of(address) ? " global " : " shared ") + verb + " at offset " +
              std::to_string(offset_of(address)));
}

// Untouched pages cost nothing, so a buffer may be larger than the machine's memory.
u64 allocate(u64 size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* mapping = mmap(nullptr, 2 * size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) throw Fault("out of memory");
  u8* data = static_cast<u8*>(mapping);
  allocations.push_back({data, data + size, size});
  return DEVICE | (allocations.size() - 1) << OFFSET_BITS;
}

void release(u64 address) {
  if (!address) return;
  Allocation& allocation = allocations.at(slot_of(address));
  munmap(allocation.data, 2 * allocation.size + 1);
  allocation = {};
}

void copy(u64 to, u64 from, u64 size) {
  if (!size) return;
  auto side = [size](u64 address) {
    return address & DEVICE ? locate(address, size, "copy") : Allocation{(u8*)address, nullptr, size};
  };
  Allocation target = side(to), source = side(from);
  if (source.written && memchr(source.written, 0, size)) fail("unwritten memory in a", "copy", from);
  memmove(target.data, source.data, size);
  if (target.written) memset(target.written, 1, size);
}

void emulator_read(void* value, u64 address, u32 size, u32 site) {
  if (emulator_counting) count(address, size, site, false);
  if (is_shared(address)) return read_shared(value, own(address, "read"), size);
  if (address & (size - 1)) fail("misaligned", "read", address);
  if (is_local(address, size)) return void(memcpy(value, (void*)address, size));
  memcpy(value, locate_written(address, size, "read"), size);
}

void emulator_write(const void* value, u64 address, u32 size, u32 site) {
  if (emulator_counting) count(address, size, site, true);
  if (is_shared(address)) return write_shared(value, own(address, "write"), size);
  if (address & (size - 1)) fail("misaligned", "write", address);
  if (is_local(address, size)) return void(memcpy((void*)address, value, size));
  Allocation place = locate(address, size, "write");
  note_write(address, "write");
  memcpy(place.data, value, size);
  memset(place.written, 1, size);
}

void* emulator_atomic(u64 address, u32 size, u32 site) {
  if (emulator_counting) count(address, size, site, true);
  if (is_shared(address)) return update_shared(own(address, "atomic"), size);
  if (address & (size - 1)) fail("misaligned", "atomic", address);
  if (emulator_counting) count(address, size, site, false);
  u8* data = locate_written(address, size, "atomic");
  note_write(address, "atomic");
  return data;
}

void emulator_copy_async(u32 to, u64 from, u32 size, u32 source_size, u32 site) {
  if (source_size > size) fail("a source larger than its", "cp.async", from);
  u8 value[16] = {};
  if (source_size) {
    if (emulator_counting) count(from, source_size, site, false);
    if (from & (size - 1)) fail("misaligned", "cp.async", from);
    memcpy(value, locate_written(from, source_size, "cp.async"), source_size);
  }
  if (emulator_counting) count_shared(site, to, size);
  start_copy(value, to, size);
}

const u8* read_global(u64 address, u64 size, const char* verb) {
  const u8* data = locate_written(address, size, verb);
  for (u64 at = 0; emulator_counting && at < size; at += CHUNK) count(address + at, CHUNK, 0, false);
  return data;
}

void emulator_prefetch(u64 address, u32 size, u32 alignment) {
  if ((address | size) % alignment) fail("misaligned", "prefetch", address);
  locate(address, size, "prefetch");
}

int emulator_dependent;

void note_host_wait() { ++host_waits; }

extern "C" void emulator_mark_changed(u64 address) { allocations.at(slot_of(address)).changed = host_waits; }

void start_grid(bool dependent) {
  emulator_dependent = dependent, has_waited = false;
  earlier_grids = {};
}

// Or else the launch could end before the kernels ahead of it, and the next one's wait would not cover those.
void end_grid() {
  if (emulator_dependent && !has_waited) throw Fault("a dependent launch in which no thread waits");
}

void emulator_wait_for_grids() {
  if (!has_waited) {
    Clock clock;
    Clock::raise(clock.seen, order.earlier_grids, 1);
    earlier_grids = {std::make_shared<const Clock>(clock)}, has_waited = true;
  }
  if (!own_clock().covers(order.earlier_grids, 1)) earlier_grids.acquire();
}

// ptxas may move such a load ahead of the wait.
void emulator_check_read_only(u64 address) {
  locate(address, 1, "read");
  if (has_changed(address)) fail("ld.global.nc of what a kernel has written, in a dependent launch's", "read", address);
}
