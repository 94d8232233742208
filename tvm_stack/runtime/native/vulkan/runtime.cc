// What the library gives to TVM, to runtime/vulkan/driver.py and to runtime/vulkan/queue.py.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

#include "module.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace vulkan {
using tvm::ffi::Function;

uint64_t Address(const DLTensor* tensor) {
  return reinterpret_cast<uint64_t>(tensor->data) + tensor->byte_offset;
}

// Its host address, then its upload, download and wait, which own it together.
tvm::ffi::Array<tvm::ffi::Any> NewStaging(int index, int64_t size) {
  auto staging = std::make_shared<Staging>(Gpu::Get(index), size);
  return {reinterpret_cast<int64_t>(staging->bytes()),
          Function::FromTyped([=](DLTensor* to, int64_t size) { staging->Upload(Address(to), size, false); }),
          Function::FromTyped([=](DLTensor* from, int64_t size) { staging->Download(Address(from), size); }),
          Function::FromTyped([=] { staging->Wait(); })};
}

Function Record(int index, Function work) {
  Gpu& gpu = Gpu::Get(index);
  return Function::FromTyped([&gpu, recording = gpu.Record(work)] { gpu.Replay(*recording); });
}

void Finish(int index) {
  Gpu& gpu = Gpu::Get(index);
  gpu.Finish();
  gpu.cache.Save();
}

}  // namespace vulkan

EXPORT uint32_t tvmstack_vulkan_interface() { return vulkan::kInterface; }

// Not done on loading: TVM takes one runtime for a kind of device, and a process may open several.
EXPORT void tvmstack_vulkan_register() {
  using namespace vulkan;
  tvm::ffi::reflection::GlobalDef()
      .def("device_api.vulkan",
           []() -> void* {
             static tvm::runtime::DeviceAPI* api = new DeviceApi;
             return api;
           })
      .def("ffi.Module.load_from_bytes.vulkan",
           [](tvm::ffi::Bytes bytes) { return tvm::ffi::Module(tvm::ffi::make_object<Module>(bytes)); })
      .def("tvmstack.vulkan.staging", NewStaging)
      .def("tvmstack.vulkan.record", Record)
      .def("tvmstack.vulkan.flush", [](int index) { Gpu::Get(index).Flush(); })
      .def("tvmstack.vulkan.finish", Finish);
}

EXPORT uint64_t tvmstack_vulkan_allocated(int index) {
  auto opened = vulkan::Gpu::Opened();
  return opened.count(index) ? opened[index]->usage.bytes.load() : 0;
}

// Before exit, since a driver that is unloaded while it works may crash.
EXPORT void tvmstack_vulkan_settle() {
  for (auto [index, gpu] : vulkan::Gpu::Opened()) {
    try {
      vulkan::Finish(index);
    } catch (const tvm::ffi::Error&) {  // nobody is left to want the results
    }
  }
}
