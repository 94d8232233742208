"""An NVIDIA driver that answers queries and runs nothing. Set it through its globals, or MOCK_ variables."""

from tvm_stack.backends.link import link

SOURCE = """
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
static long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
extern "C" {
int status = setting("MOCK_STATUS", 0), version = setting("MOCK_VERSION", 13020);
int count = setting("MOCK_COUNT", 1), chip = setting("MOCK_CHIP", 80), contexts, retained;
int cuInit(unsigned) { return status; }
int cuDriverGetVersion(int* out) { *out = version; return 0; }
int cuDeviceGetCount(int* out) { *out = count; return 0; }
int cuDeviceGet(int* out, int index) { *out = index; return 0; }
int cuDeviceGetName(char* out, int size, int) { return snprintf(out, size, "NVIDIA Mock 80GB"), 0; }
// Each byte of a device's UUID is its index plus MOCK_FIRST, as if that many were hidden.
int cuDeviceGetUuid(char* out, int index) { return memset(out, index + setting("MOCK_FIRST", 0), 16), 0; }
int cuDeviceGetAttribute(int* out, int id, int) {
  *out = id == 75 ? chip / 10 : id == 76 ? chip % 10 : -1;
  return 0;
}
int cuGetErrorString(int, const char** out) { *out = "driver/library mismatch"; return 0; }
int cuDevicePrimaryCtxRetain(void** out, int) { *out = &contexts, ++retained; return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return --retained, 0; }
int cuCtxPushCurrent_v2(void* context) { contexts += context == &contexts; return 0; }
int cuCtxPopCurrent_v2(void**) { --contexts; return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = setting("MOCK_FREE", 5l << 32), *total = 6ull << 32;
  return !contexts;
}
// TVM's runtime links against these too.
void cuFuncSetAttribute() {} void cuGetErrorName() {} void cuLaunchKernelEx() {}
void cuModuleGetFunction() {} void cuModuleLoadData() {} void cuModuleUnload() {}
void cuTensorMapEncodeTiled() {}
}
"""


def build_driver(folder):
    (folder / "driver.cc").write_text(SOURCE)
    link(str(folder / "libcuda.so.1"), [str(folder / "driver.cc")])
    return folder / "libcuda.so.1"
