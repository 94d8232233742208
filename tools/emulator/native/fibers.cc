#include "fibers.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace {
constexpr u64 kStackBytes = 4 << 20, kGuardBytes = 64 << 10;

// Switching contexts takes a system call, so that only makes a fiber. `_longjmp` switches to it afterwards.
struct Fiber {
  jmp_buf start, resume;
  u8* stack;
  Slot* slots;
} fibers[MAX_THREADS];

jmp_buf scheduler;
Thread* current;
Entry current_entry;
std::string fault;  // on its way from a fiber to the scheduler

void fiber_main() {
  if (_setjmp(fibers[running.thread].start)) {
    try {
      current_entry(current->params);
    } catch (const Fault& caught) {
      fault = caught.what();
    }
    current->state = DONE;
  }
  _longjmp(scheduler, 1);
}

void create(Fiber& fiber) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE)) throw Fault("out of memory");
  madvise(stack, kStackBytes, MADV_NOHUGEPAGE);
  fiber.stack = static_cast<u8*>(stack);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes - running.thread % 64 * 576;  // so that stacks share no cache set
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

const u64* enter(jmp_buf place, Thread* thread) {
  current = thread;
  running.frame = u64(fibers[running.thread].stack), running.frame_bytes = kStackBytes;
  if (!_setjmp(scheduler)) _longjmp(place, 1);
  if (fault.empty()) return nullptr;
  Fault caught(fault);
  fault.clear();
  throw caught;
}

const u64* start(const u64* step, u64*, Thread* thread) {
  Fiber& fiber = fibers[running.thread];
  if (!fiber.stack) create(fiber);
  current_entry = Entry(step[1]);
  return enter(fiber.start, thread);
}

const u64* resume(const u64*, u64*, Thread* thread) { return enter(fibers[running.thread].resume, thread); }
const u64 kResume[] = {u64(resume)};
}  // namespace

void run_on_fibers(Kernel& kernel, Entry entry) { kernel.steps = new u64[2]{u64(start), u64(entry)}; }

Thread& this_thread() { return *current; }

void wait_at(State state, u32 site) {
  current->state = state, current->site = site, current->next = kResume;
  if (!_setjmp(fibers[running.thread].resume)) _longjmp(scheduler, 1);
}

void wait_for_wave(WaveInstruction instruction, Slot* slots, u32 site) {
  wave_instruction = instruction;
  fibers[running.thread].slots = slots;
  wait_at(AT_WAVE, site);
}

Slot* slots_of(u32 thread) { return fibers[thread].slots; }
