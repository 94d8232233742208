// Takes the place of TVM's CUDADeviceAPI::FreeDataSpace. runtime/cuda/free.py holds its machine code, and
// says why. It may refer to nothing outside itself, so it finds CUDA's calls through `self`.

typedef struct {
  int type, index;
} Device;

// As runtime/cuda/free.py lays it out, just before the table of virtual functions.
typedef struct {
  int (*get_device)(int* index);
  int (*set_device)(int index);
  int (*free)(void* data);
  int (*free_host)(void* data);
  void* cpp_header[2];
} Calls;

enum { kPinnedHost = 3 };  // kDLCUDAHost

// A failure is left for the next call that uses the GPU to report.
void free_data(const Calls** self, Device device, void* data) {
  const Calls* cuda = *self - 1;
  int before;
  if (device.type == kPinnedHost) {
    cuda->free_host(data);
  } else if (!cuda->get_device(&before)) {
    if (before != device.index) cuda->set_device(device.index);
    cuda->free(data);
    if (before != device.index) cuda->set_device(before);
  }
}
