// The device's queue. Submissions are numbered from 1, and a timeline semaphore counts those done.
#pragma once
#include <deque>

#include "encoder.h"

namespace vulkan {

// The caller holds the GPU's lock, except in `Wait`.
class Stream final : public Encoder {
 public:
  Stream(Device& device, Span spill) : Encoder(device, spill) {
    VkSemaphoreTypeCreateInfo type{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                   VK_SEMAPHORE_TYPE_TIMELINE};
    VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
    VK(device, vkCreateSemaphore, device.handle, &info, nullptr, &timeline_);
  }

  // The submission that has, or will have, the last command.
  uint64_t last() const { return submitted_ + bool(open_); }

  void FlushThrough(uint64_t serial) {
    if (serial > submitted_) Flush();
  }

  // It must have been submitted.
  void Wait(uint64_t serial) {
    VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline_, &serial};
    VkResult result;
    do {  // in rounds, as another thread may be the one that learns of a loss
      device_.RequireAlive();
      result = vkWaitSemaphores(device_.handle, &info, 250'000'000);
    } while (result == VK_TIMEOUT);
    device_.Check(result, "vkWaitSemaphores");
  }

  // Lets go of what finished work held.
  void Retire() {
    uint64_t done;
    VK(device_, vkGetSemaphoreCounterValue, device_.handle, timeline_, &done);
    // A driver may show a loss only by signalling every value.
    if (done > submitted_) device_.Check(VK_ERROR_DEVICE_LOST, "vkGetSemaphoreCounterValue");
    for (; !running_.empty() && running_.front().serial <= done; running_.pop_front()) {
      auto& first = running_.front();
      if (first.replayed) continue;
      first.batch->held.clear();
      idle_.push_back(std::move(first.batch));
    }
  }

  void Replay(const Recording& recording) {
    Flush();
    hazards_.Forget();
    for (auto& batch : recording.batches) Submit(batch, true);
  }

 private:
  static constexpr size_t kMostRunning = 256;

  struct Running {
    uint64_t serial;
    std::shared_ptr<Batch> batch;
    bool replayed;
  };

  std::shared_ptr<Batch> Begin() final {
    if (idle_.empty()) idle_.push_back(std::make_shared<Batch>(device_));
    auto batch = std::move(idle_.back());
    idle_.pop_back();
    batch->Begin(false);
    return batch;
  }

  void Take(std::shared_ptr<Batch> batch) final { Submit(std::move(batch), false); }

  void Submit(std::shared_ptr<Batch> batch, bool replayed) {
    uint64_t serial = submitted_ + 1;
    running_.push_back({serial, batch, replayed});
    VkTimelineSemaphoreSubmitInfo value{
        VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, 0, nullptr, 1, &serial};
    VkSubmitInfo info{
        VK_STRUCTURE_TYPE_SUBMIT_INFO, &value, 0, nullptr, nullptr, 1, &batch->commands, 1, &timeline_};
    VITAL(device_, vkQueueSubmit, device_.queue, 1, &info, VK_NULL_HANDLE)
    submitted_ = serial;
    if (running_.size() > kMostRunning) Wait(running_.front().serial);
    Retire();
  }

  VkSemaphore timeline_;
  uint64_t submitted_ = 0;
  std::deque<Running> running_;
  std::vector<std::shared_ptr<Batch>> idle_;
};

}  // namespace vulkan
