// TVM's view of the devices. A tensor's `data` is its device address, so there are no descriptor sets.
#pragma once
#include <tvm/runtime/device_api.h>

#include "staging.h"

namespace vulkan {

inline thread_local int current_device = 0;  // TVM's host code sets it before it launches

class DeviceApi final : public tvm::runtime::DeviceAPI {
 public:
  void SetDevice(DLDevice device) final { current_device = device.device_id; }

  void GetAttr(DLDevice device, tvm::runtime::DeviceAttrKind kind, tvm::ffi::Any* value) final {
    using namespace tvm::runtime;
    if (kind == kExist) {
      *value = int{static_cast<size_t>(device.device_id) < PhysicalDevices().size()};
      return;
    }
    auto& opened = Gpu::Get(device.device_id).device;
    auto& limits = opened.properties.limits;
    if (kind == kDeviceName) *value = std::string(opened.properties.deviceName);
    if (kind == kWarpSize) *value = opened.v11.subgroupSize;
    if (kind == kMaxThreadsPerBlock) *value = limits.maxComputeWorkGroupInvocations;
    if (kind == kMaxSharedMemoryPerBlock) *value = limits.maxComputeSharedMemorySize;
  }

  void* AllocDataSpace(DLDevice device, size_t size, size_t, DLDataType) final {
    return reinterpret_cast<void*>(Gpu::Get(device.device_id).Allocate(Place::kDevice, size).address());
  }

  void FreeDataSpace(DLDevice device, void* data) final {
    Gpu::Get(device.device_id).Free(Place::kDevice, reinterpret_cast<uint64_t>(data));
  }

  void StreamSync(DLDevice device, TVMStreamHandle) final { Gpu::Get(device.device_id).Finish(); }

  bool SupportsDevicePointerArithmeticsOnHost() final { return true; }

 protected:
  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                      DLDevice from_device, DLDevice to_device, DLDataType, TVMStreamHandle) final {
    uint64_t source = reinterpret_cast<uint64_t>(from) + from_offset;
    uint64_t target = reinterpret_cast<uint64_t>(to) + to_offset;
    auto transfers = [](DLDevice device) -> auto& { return Transfers::Of(Gpu::Get(device.device_id)); };
    if (from_device.device_type == kDLCPU) {
      return transfers(to_device).Upload(reinterpret_cast<char*>(source), target, size);
    }
    if (to_device.device_type == kDLCPU) {
      return transfers(from_device).Download(source, reinterpret_cast<char*>(target), size);
    }
    REQUIRE(from_device.device_type == to_device.device_type && from_device.device_id == to_device.device_id)
        << "A tensor cannot be copied between two GPUs: copy it to the host first.";
    if (source == target) return;
    REQUIRE(source + size <= target || target + size <= source)
        << "A tensor cannot be copied onto one that it overlaps: copy it elsewhere first.";
    Gpu& gpu = Gpu::Get(to_device.device_id);
    gpu.Copy(gpu.Tensor(source, size), gpu.Tensor(target, size), false);
  }
};

}  // namespace vulkan
