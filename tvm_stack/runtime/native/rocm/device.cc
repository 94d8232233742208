// TVM's device API on HIP: memory, copies and streams. It keeps no state, so any thread may call it.
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>

#include <cstring>

#include "hip.h"

namespace tvmstack::hip {
namespace {
using namespace tvm::runtime;
using tvm::Device;
namespace ffi = tvm::ffi;

constexpr size_t kAlignment = 256;  // of all that HIP allocates

template <size_t N>
ffi::String text(const char (&field)[N]) {
  return ffi::String(field, strnlen(field, N));
}

class HipDevice final : public DeviceAPI {
 public:
  void SetDevice(Device device) final { HIP_CALL(hipSetDevice, device.device_id); }

  // What it leaves unset, TVM reports as unknown.
  void GetAttr(Device device, DeviceAttrKind kind, ffi::Any* value) final {
    if (kind == kExist) {
      int count = 0;
      if (functions().hipGetDeviceCount(&count)) count = 0, functions().hipGetLastError();
      *value = int(device.device_id >= 0 && device.device_id < count);
    } else if (kind == kApiVersion) {
      int version;
      HIP_CALL(hipRuntimeGetVersion, &version);
      *value = version / 10000000 * 100 + version / 100000 % 100;  // 603 for 6.3
    } else if (kind == kAvailableGlobalMemory) {
      size_t available, total;
      SetDevice(device);
      HIP_CALL(hipMemGetInfo, &available, &total);
      *value = int64_t(available);
    } else {
      GetProperty(device, kind, value);
    }
  }

  void* AllocDataSpace(Device device, size_t size, size_t alignment, DLDataType) final {
    if (alignment > kAlignment) {
      TVM_FFI_THROW(ValueError) << "HIP aligns memory to " << kAlignment << " bytes, and not to " << alignment;
    }
    void* data = nullptr;
    if (device.device_type == kDLROCMHost) {
      HIP_CALL(hipHostMalloc, &data, size, kPortable);
      return data;
    }
    SetDevice(device);
    if (int status = functions().hipMalloc(&data, size)) {
      TVM_FFI_THROW(RuntimeError) << describe("hipMalloc", status) << " for " << size
                                  << " bytes on rocm:" << device.device_id;
    }
    return data;
  }

  // HIP finds the device from the address, and waits for its work.
  void FreeDataSpace(Device device, void* data) final {
    if (device.device_type == kDLROCMHost) return HIP_RELEASE(hipHostFree, data);
    HIP_RELEASE(hipFree, data);
  }

  TVMStreamHandle CreateStream(Device device) final {
    void* stream;
    SetDevice(device);
    HIP_CALL(hipStreamCreateWithFlags, &stream, kNonBlocking);
    return stream;
  }

  void FreeStream(Device, TVMStreamHandle stream) final { HIP_RELEASE(hipStreamDestroy, stream); }

  void StreamSync(Device device, TVMStreamHandle stream) final {
    SetDevice(device);
    HIP_CALL(hipStreamSynchronize, stream);
  }

  void SyncStreamFromTo(Device device, TVMStreamHandle source, TVMStreamHandle target) final {
    struct Event {
      void* handle = nullptr;
      ~Event() {
        if (handle) HIP_RELEASE(hipEventDestroy, handle);
      }
    } event;
    SetDevice(device);
    HIP_CALL(hipEventCreateWithFlags, &event.handle, kNoTiming);
    HIP_CALL(hipEventRecord, event.handle, source);
    HIP_CALL(hipStreamWaitEvent, target, event.handle, 0);
  }

  bool SupportsDevicePointerArithmeticsOnHost() final { return true; }

 protected:
  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                      Device source, Device target, DLDataType, TVMStreamHandle stream) final {
    if (!size) return;
    from = static_cast<const char*>(from) + from_offset;
    to = static_cast<char*>(to) + to_offset;
    bool from_device = OnDevice(source), to_device = OnDevice(target);
    if (from_device || to_device) SetDevice(from_device ? source : target);
    if (from_device && to_device && source.device_id != target.device_id) {
      HIP_CALL(hipMemcpyPeerAsync, to, target.device_id, from, source.device_id, size, stream);
      HIP_CALL(hipStreamSynchronize, stream);  // the other device's streams would not wait for it
      return;
    }
    int kind = from_device ? (to_device ? kDeviceToDevice : kDeviceToHost)
                           : (to_device ? kHostToDevice : kHostToHost);
    HIP_CALL(hipMemcpyAsync, to, from, size, kind, stream);
    // Ordinary host memory may be reused as soon as this returns.
    if (source.device_type == kDLCPU || target.device_type == kDLCPU) HIP_CALL(hipStreamSynchronize, stream);
  }

 private:
  static bool OnDevice(Device device) {
    if (device.device_type == kDLCPU || device.device_type == kDLROCMHost) return false;
    if (device.device_type == kDLROCM) return true;
    TVM_FFI_THROW(ValueError) << "HIP cannot copy to or from " << device << ": copy through the CPU";
    return false;
  }

  static void GetProperty(Device device, DeviceAttrKind kind, ffi::Any* value) {
    Properties properties{};
    HIP_CALL(hipGetDevicePropertiesR0600, &properties, device.device_id);
    switch (kind) {
      case kDeviceName: *value = text(properties.name); break;
      case kGcnArch: *value = text(properties.gcnArchName); break;
      case kWarpSize: *value = properties.warpSize; break;
      case kMaxThreadsPerBlock: *value = properties.maxThreadsPerBlock; break;
      case kMaxRegistersPerBlock: *value = properties.regsPerBlock; break;
      case kMultiProcessorCount: *value = properties.multiProcessorCount; break;
      case kMaxSharedMemoryPerBlock: *value = int64_t(properties.sharedMemPerBlock); break;
      case kTotalGlobalMemory: *value = int64_t(properties.totalGlobalMem); break;
      default: break;
    }
  }
};

void* device_api() {
  static DeviceAPI* api = new HipDevice;  // never destroyed, since TVM frees tensors while the process exits
  return api;
}
}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("device_api.rocm", device_api).def("device_api.rocm_host", device_api);
}
}  // namespace tvmstack::hip
