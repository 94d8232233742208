// The Vulkan loader, opened at the first use, and the errors of its calls.
#pragma once
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <tvm/ffi/error.h>
#include <vulkan/vulkan_core.h>

#include <string>
#include <vector>

// `runtime/vulkan/driver.py` makes these its DeviceError.
#define REQUIRE(condition) \
  if (condition) {         \
  } else                   \
    TVM_FFI_THROW(DeviceError)

namespace vulkan {

// clang-format off
#define ENTRY_POINTS(X)                                                                                   \
  X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) X(CmdBindPipeline) \
  X(CmdCopyBuffer) X(CmdDispatch) X(CmdPipelineBarrier) X(CmdPushConstants) X(CmdUpdateBuffer)            \
  X(CreateBuffer) X(CreateCommandPool) X(CreateComputePipelines) X(CreateDevice) X(CreateInstance)        \
  X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateSemaphore) X(CreateShaderModule)                 \
  X(DestroyBuffer) X(DestroyCommandPool) X(DestroyPipeline) X(DestroyShaderModule) X(EndCommandBuffer)    \
  X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(FlushMappedMemoryRanges)            \
  X(FreeMemory) X(GetBufferDeviceAddress) X(GetBufferMemoryRequirements) X(GetDeviceQueue)                \
  X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceProperties)       \
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties) X(GetPipelineCacheData)       \
  X(GetSemaphoreCounterValue) X(InvalidateMappedMemoryRanges) X(MapMemory) X(QueueSubmit)                 \
  X(ResetCommandPool) X(WaitSemaphores)
// clang-format on
#define DECLARE(name) inline PFN_vk##name vk##name;
ENTRY_POINTS(DECLARE)

inline std::string Describe(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
      return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
      return "the device is out of memory";
    case VK_ERROR_TOO_MANY_OBJECTS:
      return "too many objects";
    case VK_ERROR_INITIALIZATION_FAILED:
      return "initialization failed";
    default:
      return "VkResult " + std::to_string(result);
  }
}

// In the loader's order, which `runtime/vulkan/probe.py` sees too. Empty without a loader or a driver.
inline const std::vector<VkPhysicalDevice>& PhysicalDevices() {
  static const auto* devices = new auto([]() -> std::vector<VkPhysicalDevice> {
    void* loader = dlopen("libvulkan.so.1", RTLD_NOW);
    if (!loader) return {};
#define LOAD(name) \
  if (!(vk##name = reinterpret_cast<PFN_vk##name>(dlsym(loader, "vk" #name)))) return {};
    ENTRY_POINTS(LOAD)
    VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
    application.apiVersion = VK_API_VERSION_1_3;
    VkInstanceCreateInfo info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application};
    VkInstance instance;
    uint32_t count = 0;
    if (vkCreateInstance(&info, nullptr, &instance) < 0) return {};
    if (vkEnumeratePhysicalDevices(instance, &count, nullptr) < 0) return {};
    std::vector<VkPhysicalDevice> found(count);
    if (vkEnumeratePhysicalDevices(instance, &count, found.data()) < 0) return {};
    found.resize(count);
    return found;
  }());
  return *devices;
}

}  // namespace vulkan
