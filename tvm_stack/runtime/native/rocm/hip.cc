// Opening libamdhip64, and reporting its errors.
#include "hip.h"

#include <dlfcn.h>
#include <tvm/ffi/error.h>

#include <atomic>
#include <cstdio>

namespace tvmstack::hip {
namespace {
std::atomic<const Functions*> opened;
}

const Functions& functions() {
  const Functions* found = opened.load(std::memory_order_acquire);
  if (!found) TVM_FFI_THROW(RuntimeError) << "HIP is not open: call tvm_stack.runtime.rocm.driver.load_runtime first";
  return *found;
}

std::string describe(const char* call, int status) {
  const char* reason = functions().hipGetErrorString(status);
  std::string text = call + std::string(" failed (") + (reason ? reason : std::to_string(status)) + ")";
  functions().hipGetLastError();
  return text;
}

void check(const char* call, int status) {
  if (status) TVM_FFI_THROW(RuntimeError) << describe(call, status);
}

void warn(const char* call, int status) {
  static std::atomic<int> said;  // after a fault, each of a model's tensors fails to be freed in the same way
  if (!status || status == kDeinitialized) return;
  std::string text = describe(call, status);
  if (said.exchange(status) != status) fprintf(stderr, "tvmstack: %s\n", text.c_str());
}

// Takes the file that runtime/rocm/api.py found, so that both sides use one HIP. Returns null, or the error.
extern "C" __attribute__((visibility("default"))) const char* tvmstack_rocm_open(const char* file) {
  void* library = dlopen(file, RTLD_NOW);
  if (!library) return dlerror();
  Functions found;
#define TVMSTACK_FIND(name, ...) \
  if (!(found.name = reinterpret_cast<decltype(found.name)>(dlsym(library, #name)))) return "it has no " #name;
  TVMSTACK_HIP_FUNCTIONS(TVMSTACK_FIND)
  opened.store(new Functions(found), std::memory_order_release);
  return nullptr;
}
}  // namespace tvmstack::hip
