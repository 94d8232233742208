// One logical device: its limits, its features, its queue, and whether it is lost.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstring>

#include "loader.h"

namespace vulkan {

constexpr uint32_t kPushBytes = 128;  // all that every device has

// VkPhysicalDeviceCooperativeMatrixFeaturesKHR, which is newer than Debian 12's headers.
struct MatrixFeatures {
  int32_t sType = 1000506000;
  void* pNext = nullptr;
  VkBool32 cooperativeMatrix = 0, cooperativeMatrixRobustBufferAccess = 0;
};
#ifdef VK_KHR_cooperative_matrix
static_assert(sizeof(MatrixFeatures) == sizeof(VkPhysicalDeviceCooperativeMatrixFeaturesKHR));
static_assert(MatrixFeatures{}.sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR);
#endif

struct Features {
  explicit Features(bool matrices) { v13.pNext = matrices ? &matrix : nullptr; }
  Features(const Features&) = delete;

  MatrixFeatures matrix;
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &v13};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &v12};
  VkPhysicalDeviceFeatures2 v10{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &v11};
};

#define VK(device, function, ...) (device).Check(function(__VA_ARGS__), #function)

// Lasts until the process ends. Its fields do not change, so threads share it freely.
class Device {
 public:
  explicit Device(int index) : physical_(PhysicalDevices()[index]) {
    vkGetPhysicalDeviceProperties(physical_, &properties);
    name = "vulkan:" + std::to_string(index) + " (" + properties.deviceName + ")";
    REQUIRE(properties.apiVersion >= VK_API_VERSION_1_3)
        << "The GPU " << name << " lacks Vulkan 1.3: update its driver.";
    v11.pNext = &v13;
    VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v11};
    vkGetPhysicalDeviceProperties2(physical_, &all);
    vkGetPhysicalDeviceMemoryProperties(physical_, &memory);
    family = ComputeFamily();
    Create();
    vkGetDeviceQueue(handle, family, 0, &queue);
    VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushBytes};
    VkPipelineLayoutCreateInfo info{
        VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, nullptr, 0, 0, nullptr, 1, &range};
    VK(*this, vkCreatePipelineLayout, handle, &info, nullptr, &layout);
  }

  void Check(VkResult result, const char* call) {
    if (result >= 0) return;
    if (result == VK_ERROR_DEVICE_LOST) Lose(call, result);
    RequireAlive();
    REQUIRE(false) << "The GPU " << name << " failed in " << call << " (" << Describe(result)
                   << "): close other programs that use it, or update its driver.";
  }

  // Also for any failure that drops queued work, as what follows it would compute on wrong data.
  void Lose(const char* call, VkResult result) {
    const std::string* none = nullptr;
    auto why = result == VK_ERROR_DEVICE_LOST ? "VK_ERROR_DEVICE_LOST" : Describe(result);
    loss_.compare_exchange_strong(none, new std::string(why + " in " + call));
  }

  bool lost() const { return loss_; }

  void RequireAlive() const {
    REQUIRE(!lost()) << "The GPU " << name << " was lost (" << *loss_
                     << "), and what it held is gone: restart this process. If its driver reset it for "
                     << "being busy too long, lower TVMSTACK_VULKAN_SUBMIT_WORK.";
  }

  std::string name;
  VkPhysicalDeviceProperties properties;
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan13Properties v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceMemoryProperties memory;
  bool pins_subgroups, fills_subgroups;
  uint32_t family;
  VkDevice handle;
  VkQueue queue;
  VkPipelineLayout layout;

 private:
  // One without graphics if there is one, as its work does not hold up the display.
  uint32_t ComputeFamily() const {
    uint32_t count;
    vkGetPhysicalDeviceQueueFamilyProperties(physical_, &count, nullptr);
    std::vector<VkQueueFamilyProperties> families(count);
    vkGetPhysicalDeviceQueueFamilyProperties(physical_, &count, families.data());
    for (VkQueueFlags unwanted : {VkQueueFlags{VK_QUEUE_GRAPHICS_BIT}, VkQueueFlags{0}}) {
      for (uint32_t i = 0; i < count; ++i) {
        if ((families[i].queueFlags & (VK_QUEUE_COMPUTE_BIT | unwanted)) == VK_QUEUE_COMPUTE_BIT) return i;
      }
    }
    REQUIRE(false) << "The GPU " << name << " has no compute queue: choose another device.";
    return 0;
  }

  bool HasExtension(const char* wanted) {
    uint32_t count;
    VK(*this, vkEnumerateDeviceExtensionProperties, physical_, nullptr, &count, nullptr);
    std::vector<VkExtensionProperties> all(count);
    VK(*this, vkEnumerateDeviceExtensionProperties, physical_, nullptr, &count, all.data());
    return std::any_of(all.begin(), all.end(), [&](auto& e) { return !strcmp(e.extensionName, wanted); });
  }

  // With those of the features that shaders may use which the device has. Others, such as robust access,
  // would cost time.
  void Create() {
    const char* extension = "VK_KHR_cooperative_matrix";
    bool matrices = HasExtension(extension);
    Features has(matrices), on(matrices);
    vkGetPhysicalDeviceFeatures2(physical_, &has.v10);
    REQUIRE(has.v12.bufferDeviceAddress)
        << "The GPU " << name << " lacks bufferDeviceAddress: update its driver.";
#define ENABLE(feature) on.feature = has.feature
    ENABLE(v10.features.shaderInt16);
    ENABLE(v10.features.shaderInt64);
    ENABLE(v11.storageBuffer16BitAccess);
    ENABLE(v12.bufferDeviceAddress);
    ENABLE(v12.scalarBlockLayout);
    ENABLE(v12.shaderFloat16);
    ENABLE(v12.shaderInt8);
    ENABLE(v12.shaderSubgroupExtendedTypes);
    ENABLE(v12.storageBuffer8BitAccess);
    ENABLE(v12.timelineSemaphore);
    ENABLE(v12.vulkanMemoryModel);
    ENABLE(v12.vulkanMemoryModelDeviceScope);
    ENABLE(v13.computeFullSubgroups);
    ENABLE(v13.maintenance4);
    ENABLE(v13.shaderIntegerDotProduct);
    ENABLE(v13.subgroupSizeControl);
    ENABLE(matrix.cooperativeMatrix);
    pins_subgroups =
        on.v13.subgroupSizeControl && v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    fills_subgroups = on.v13.computeFullSubgroups;

    float priority = 1;
    VkDeviceQueueCreateInfo one{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, family, 1, &priority};
    VkDeviceCreateInfo info{
        VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &on.v10, 0, 1, &one, 0, nullptr, matrices, &extension};
    VK(*this, vkCreateDevice, physical_, &info, nullptr, &handle);
  }

  VkPhysicalDevice physical_;
  std::atomic<const std::string*> loss_ = nullptr;  // its first sign
};

}  // namespace vulkan
