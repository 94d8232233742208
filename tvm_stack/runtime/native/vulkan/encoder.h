// Turns launches and copies into batches of bounded work, with barriers between those that conflict.
#pragma once
#include <array>
#include <cstdlib>

#include "batch.h"
#include "hazards.h"
#include "pipeline.h"

namespace vulkan {

constexpr uint32_t kHeaderBytes = 16;  // of the push constants: the first block's x, y and z
constexpr uint32_t kMostArgumentBytes = 1024;

struct Launch {
  std::shared_ptr<Pipeline> pipeline;
  std::array<uint32_t, 3> grid{1, 1, 1};
  double block_work;  // estimated operations
  std::vector<Access> accesses;
  char arguments[kMostArgumentBytes];
  uint32_t size = 0;  // of the arguments
};

// Operations in one submission. Drivers reset a GPU after about 2 s, and a slow one of each kind does
// this many in well under that.
inline double SubmitWork(const Device& device) {
  const char* text = getenv("TVMSTACK_VULKAN_SUBMIT_WORK");
  if (!text || !*text)
    return device.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 5e10 : 5e9;
  char* end;
  double work = strtod(text, &end);
  REQUIRE(!*end && work >= 1) << "TVMSTACK_VULKAN_SUBMIT_WORK is \"" << text
                              << "\", and must be a number of operations, such as 1000000000.";
  return work;
}

class Encoder {
 public:
  // `spill` is device memory for arguments that are too many to push.
  Encoder(Device& device, Span spill) : device_(device), spill_(spill), most_work_(SubmitWork(device)) {}
  virtual ~Encoder() = default;

  // A grid that is too large for the device, or for one submission, runs in parts.
  void Dispatch(Launch& launch) {
    auto& grid = launch.grid;
    if (!grid[0] || !grid[1] || !grid[2]) return;
    struct {
      uint32_t first[kHeaderBytes / 4];
      char arguments[kPushBytes - kHeaderBytes];
    } push{};
    if (launch.size <= sizeof push.arguments) {
      memcpy(push.arguments, launch.arguments, launch.size);
    } else {
      uint64_t address = Spill(launch);
      memcpy(push.arguments, &address, sizeof address);
    }

    uint32_t step[3], *at = push.first;
    double blocks = most_work_ / launch.block_work;
    for (int axis = 0; axis < 3; ++axis) {
      uint32_t most = std::min(grid[axis], device_.properties.limits.maxComputeWorkGroupCount[axis]);
      step[axis] = std::clamp<double>(blocks, 1, most);
      blocks /= step[axis];
    }
    bool ordered = false;  // the parts need no barriers between them
    for (at[2] = 0; at[2] < grid[2]; at[2] += step[2]) {
      for (at[1] = 0; at[1] < grid[1]; at[1] += step[1]) {
        for (at[0] = 0; at[0] < grid[0]; at[0] += step[0]) {
          auto part = [&](int axis) { return std::min(step[axis], grid[axis] - at[axis]); };
          Batch& batch = Room(launch.block_work * part(0) * part(1) * part(2), launch.accesses);
          if (!std::exchange(ordered, true)) Order(batch, launch.accesses);
          batch.held.insert(launch.pipeline);
          vkCmdBindPipeline(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, launch.pipeline->handle);
          vkCmdPushConstants(batch.commands, device_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof push,
                             &push);
          vkCmdDispatch(batch.commands, part(0), part(1), part(2));
        }
      }
    }
  }

  // The spans are of one size, and do not overlap.
  void Copy(const Span& from, const Span& to) {
    if (!from.size) return;
    std::vector<Access> accesses{{from, false}, {to, true}};
    Batch& batch = Room(from.size, accesses);
    Order(batch, accesses);
    VkBufferCopy region{from.offset, to.offset, from.size};
    vkCmdCopyBuffer(batch.commands, from.block->buffer, to.block->buffer, 1, &region);
    if (to.block->mapped) {
      Barrier(batch, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_ACCESS_TRANSFER_WRITE_BIT, VK_PIPELINE_STAGE_HOST_BIT,
              VK_ACCESS_HOST_READ_BIT);
    }
  }

  // Hands on the open batch, if there is one.
  void Flush() {
    if (!open_) return;
    auto batch = std::move(open_);
    batch->End();
    Take(std::move(batch));
  }

 protected:
  virtual std::shared_ptr<Batch> Begin() = 0;
  virtual void Take(std::shared_ptr<Batch> batch) = 0;

  Device& device_;
  Hazards hazards_;  // a barrier covers earlier submissions too, so these carry over
  std::shared_ptr<Batch> open_;

 private:
  static constexpr int kMostCommands = 256;  // so the GPU starts while the host records the rest

  Batch& Room(double work, const std::vector<Access>& accesses) {
    if (open_ && (open_->work + work > most_work_ || open_->count >= kMostCommands)) Flush();
    if (!open_) open_ = Begin();
    open_->work += work, open_->count += 1;
    for (auto& access : accesses) open_->held.insert(access.span.block);
    return *open_;
  }

  void Order(Batch& batch, const std::vector<Access>& accesses) {
    constexpr VkFlags kStages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    constexpr VkFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    constexpr VkFlags kReads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;
    if (hazards_.Add(accesses)) Barrier(batch, kStages, kWrites, kStages, kReads | kWrites);
  }

  static void Barrier(Batch& batch, VkFlags after, VkFlags written, VkFlags before, VkFlags accessed) {
    VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, written, accessed};
    vkCmdPipelineBarrier(batch.commands, after, before, 0, 1, &barrier, 0, nullptr, 0, nullptr);
  }

  // The command buffer carries the bytes, so a replay writes them again and the place can be shared.
  uint64_t Spill(Launch& launch) {
    Span place = spill_.Part(spilled_++ * kMostArgumentBytes % spill_.size, launch.size);
    std::vector<Access> accesses{{place, true}};
    Batch& batch = Room(0, accesses);
    Order(batch, accesses);
    vkCmdUpdateBuffer(batch.commands, place.block->buffer, place.offset, place.size, launch.arguments);
    launch.accesses.push_back({place, false});
    return place.address();
  }

  Span spill_;
  uint64_t spilled_ = 0;
  double most_work_;
};

// Batches kept for replay.
class Recording final : public Encoder {
 public:
  using Encoder::Encoder;
  std::vector<std::shared_ptr<Batch>> batches;

 private:
  std::shared_ptr<Batch> Begin() final {
    auto batch = std::make_shared<Batch>(device_);
    batch->Begin(true);
    return batch;
  }
  void Take(std::shared_ptr<Batch> batch) final { batches.push_back(std::move(batch)); }
};

}  // namespace vulkan
