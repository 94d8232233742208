// Calls one aarch64 kernel under qemu, on memory that it shares with the test process.
// It has no C library, so a kernel that calls libm or soft-float code does not link.
//
// File descriptor 0 brings a request for each call, and 1 takes its status. argv[1] is the
// descriptor of the memory, which holds the packed arguments at its start.
#include <stddef.h>
#include <stdint.h>

enum { READ = 63, WRITE = 64, EXIT = 93, MMAP = 222 };  // Linux's system calls
enum { TASKS = 3 };                                     // a parallel loop's, run last to first

typedef struct {
  void* sync_handle;
  int32_t tasks;
} Team;
typedef int (*Task)(int, Team*, void*);

int __tvm_ffi_kernel(void* self, void* arguments, int32_t count, void* result);
extern void *__TVMBackendParallelLaunch __attribute__((weak)),
    *__TVMBackendAllocWorkspace __attribute__((weak)), *__TVMBackendFreeWorkspace __attribute__((weak));

static long call(long number, long a, long b, long c, long d, long e) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
  register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = 0;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
  return x0;
}

void* memcpy(void* to, const void* from, size_t size) {
  for (size_t i = 0; i < size; i++) ((char*)to)[i] = ((const char*)from)[i];
  return to;
}

void* memset(void* to, int value, size_t size) {
  for (size_t i = 0; i < size; i++) ((char*)to)[i] = value;
  return to;
}

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  for (int i = 0; i < count; i++)
    for (const char* c = parts[i]; c && *c; c++) call(WRITE, 2, (long)c, 1, 0, 0);
}

static int launch(Task task, void* data, int tasks) {
  Team team = {NULL, tasks ? tasks : TASKS};
  int failed = 0;
  for (int i = team.tasks - 1; i >= 0; i--) failed |= task(i, &team, data);
  return failed;
}

static char* unused;  // workspaces follow the arguments, and last until the call ends

static void* allocate(int device, int index, uint64_t size, int code, int bits) {
  char* start = unused;
  unused += (size + 63) / 64 * 64;
  return start;
}

static int release(int device, int index, void* memory) { return 0; }

void serve(char** stack) {
  long file = 0;
  for (char* digit = stack[2]; *digit; digit++) file = 10 * file + *digit - '0';
  // Readable and writable; shared, and at the address that the test's pointers assume.
  char* memory = (char*)call(MMAP, BASE, SIZE, 3, 0x11, file);
  if (&__TVMBackendParallelLaunch) __TVMBackendParallelLaunch = launch;
  if (&__TVMBackendAllocWorkspace) __TVMBackendAllocWorkspace = allocate;
  if (&__TVMBackendFreeWorkspace) __TVMBackendFreeWorkspace = release;
  struct {
    int64_t arguments, bytes;
  } request;
  while (call(READ, 0, (long)&request, sizeof request, 0, 0) == sizeof request) {
    int64_t result[2] = {0, 0};
    unused = memory + request.bytes;
    char failed = __tvm_ffi_kernel(NULL, memory, request.arguments, result) != 0;
    call(WRITE, 1, (long)&failed, 1, 0, 0);
  }
  call(EXIT, 0, 0, 0, 0, 0);
}

__asm__(".global _start\n_start: mov x0, sp\n b serve");
