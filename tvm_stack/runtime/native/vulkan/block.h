// One allocation of the driver's, with one buffer over all of it.
#pragma once
#include <memory>

#include "device.h"

namespace vulkan {

// Of every span. No device's nonCoherentAtomSize is larger, so flushing one never touches its neighbour.
constexpr uint64_t kAlignment = 256;

constexpr uint64_t Aligned(uint64_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

// What the blocks of one device take together.
struct Usage {
  std::atomic<uint64_t> blocks = 0, bytes = 0;
};

enum class Place { kDevice, kHost };

class Block {
 public:
  // Null if the memory is not to be had.
  static std::shared_ptr<Block> Make(Device& device, Usage& usage, Place place, uint64_t size) {
    std::shared_ptr<Block> block(new Block(device, usage, size));
    return block->Allocate(place) ? block : nullptr;
  }

  ~Block() {
    vkDestroyBuffer(device_.handle, buffer, nullptr);
    vkFreeMemory(device_.handle, memory_, nullptr);
    usage_.blocks -= 1;
    usage_.bytes -= size;
  }

  // After the host writes, and before it reads.
  void Flush(uint64_t offset, uint64_t count) { Synchronize(vkFlushMappedMemoryRanges, offset, count); }
  void Invalidate(uint64_t offset, uint64_t count) {
    Synchronize(vkInvalidateMappedMemoryRanges, offset, count);
  }

  const uint64_t size;
  VkBuffer buffer = VK_NULL_HANDLE;
  uint64_t address = 0;
  char* mapped = nullptr;  // on the host only

 private:
  Block(Device& device, Usage& usage, uint64_t size) : size(size), device_(device), usage_(usage) {
    usage_.blocks += 1;
    usage_.bytes += size;
  }

  bool Allocate(Place place) {
    VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, size,
                            VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    VkBuffer made;
    VkResult result = vkCreateBuffer(device_.handle, &info, nullptr, &made);
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) return false;
    device_.Check(result, "vkCreateBuffer");
    buffer = made;

    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device_.handle, buffer, &needs);
    uint32_t type = Type(place, needs.memoryTypeBits);
    coherent_ = device_.memory.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkMemoryAllocateFlagsInfo flags{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                    VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo request{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type};
    VkDeviceMemory memory;
    result = vkAllocateMemory(device_.handle, &request, nullptr, &memory);
    if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY) return false;
    device_.Check(result, "vkAllocateMemory");
    memory_ = memory;

    VK(device_, vkBindBufferMemory, device_.handle, buffer, memory_, 0);
    VkBufferDeviceAddressInfo of{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, buffer};
    address = vkGetBufferDeviceAddress(device_.handle, &of);
    if (place == Place::kHost) {
      VK(device_, vkMapMemory, device_.handle, memory_, 0, VK_WHOLE_SIZE, 0,
         reinterpret_cast<void**>(&mapped));
    }
    return true;
  }

  // The first of the best: drivers list the plainer and faster types first.
  uint32_t Type(Place place, uint32_t allowed) const {
    constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                    kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
                                    kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
                                    kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint64_t best = 0;
    uint32_t chosen = 0;
    for (uint32_t i = 0; i < device_.memory.memoryTypeCount; ++i) {
      auto [flags, heap] = device_.memory.memoryTypes[i];
      if (!(allowed >> i & 1) || flags & ~(kLocal | kVisible | kCached | kCoherent)) continue;
      uint64_t score = 0;
      if (place == Place::kDevice && flags & kLocal) score = device_.memory.memoryHeaps[heap].size;
      // The host reads uncached memory tens of times more slowly.
      if (place == Place::kHost && flags & kVisible) {
        score = 1 + 4 * !!(flags & kCached) + 2 * !(flags & kLocal) + !!(flags & kCoherent);
      }
      if (score > best) best = score, chosen = i;
    }
    REQUIRE(best) << "The GPU " << device_.name << " has no memory type for buffers: update its driver.";
    return chosen;
  }

  void Synchronize(PFN_vkFlushMappedMemoryRanges call, uint64_t offset, uint64_t count) {
    if (coherent_) return;
    VkMappedMemoryRange range{VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, nullptr, memory_, offset,
                              Aligned(count)};
    device_.Check(call(device_.handle, 1, &range), "synchronizing mapped memory");
  }

  Device& device_;
  Usage& usage_;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  bool coherent_ = true;
};

// Bytes of a block, which it keeps alive.
struct Span {
  std::shared_ptr<Block> block;
  uint64_t offset = 0, size = 0;

  uint64_t address() const { return block->address + offset; }
  char* mapped() const { return block->mapped + offset; }
  Span Part(uint64_t start, uint64_t count) const { return {block, offset + start, count}; }
};

}  // namespace vulkan
