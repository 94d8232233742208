// The commands of one submission, and all that must outlive them.
#pragma once
#include <memory>
#include <unordered_set>

#include "device.h"

namespace vulkan {

// For a call whose failure drops queued work.
#define VITAL(device, function, ...)                           \
  if (VkResult result = function(__VA_ARGS__); result < 0) {   \
    (device).Lose(#function, result), (device).RequireAlive(); \
  }

// It has its own pool, so that any thread may fill or destroy it.
class Batch {
 public:
  explicit Batch(Device& device) : device_(device) {
    VkCommandPoolCreateInfo pool{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr, 0, device.family};
    VK(device, vkCreateCommandPool, device.handle, &pool, nullptr, &pool_);
    VkCommandBufferAllocateInfo one{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_,
                                    VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    VkResult result = vkAllocateCommandBuffers(device.handle, &one, &commands);
    if (result < 0) vkDestroyCommandPool(device.handle, pool_, nullptr);
    device.Check(result, "vkAllocateCommandBuffers");
  }
  Batch(const Batch&) = delete;
  ~Batch() { vkDestroyCommandPool(device_.handle, pool_, nullptr); }

  // A reusable one may be submitted again while it still runs, since steps overlap.
  void Begin(bool reusable) {
    VK(device_, vkResetCommandPool, device_.handle, pool_, 0);
    VkCommandBufferBeginInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    info.flags =
        reusable ? VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT : VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
    VK(device_, vkBeginCommandBuffer, commands, &info);
    work = 0, count = 0;
  }

  void End(){VITAL(device_, vkEndCommandBuffer, commands)}

  VkCommandBuffer commands;
  double work = 0;                                 // estimated operations
  int count = 0;                                   // dispatches and copies
  std::unordered_set<std::shared_ptr<void>> held;  // blocks and pipelines

 private:
  Device& device_;
  VkCommandPool pool_;
};

}  // namespace vulkan
