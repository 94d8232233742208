// Copies between the host and a GPU, through memory that both can reach.
#pragma once
#include "gpu.h"

namespace vulkan {

// One thread uses it at a time. From a copy until `Wait`, its bytes are the device's.
class Staging {
 public:
  Staging(Gpu& gpu, uint64_t size) : gpu_(gpu), span_(gpu.Allocate(Place::kHost, size)) {}
  Staging(const Staging&) = delete;

  // The host writes to such memory out of turn, so its next owner must find no copy pending.
  ~Staging() {
    try {
      Wait();
    } catch (const tvm::ffi::Error&) {  // the next call reports it
    }
    uint64_t address = span_.address();
    span_ = {};
    gpu_.Free(Place::kHost, address);
  }

  char* bytes() const { return span_.mapped(); }

  void Upload(uint64_t address, uint64_t size, bool now) {
    Span host = Prepare(size);
    pending_ = gpu_.Copy(host, gpu_.Tensor(address, size), now);
  }

  void Download(uint64_t address, uint64_t size) {
    Span host = Prepare(size);
    pending_ = gpu_.Copy(gpu_.Tensor(address, size), host, true);
    downloaded_ = std::max(downloaded_, size);
  }

  void Wait() {
    gpu_.device.RequireAlive();
    if (pending_) gpu_.Wait(pending_);
    if (downloaded_) span_.block->Invalidate(span_.offset, downloaded_);
    pending_ = downloaded_ = 0;
  }

 private:
  // Flushed before a download too, or the host's cache might later write old bytes over it.
  Span Prepare(uint64_t size) {
    REQUIRE(size <= span_.size) << "A copy of " << size << " bytes does not fit staging memory of "
                                << span_.size;
    if (size && !downloaded_) span_.block->Flush(span_.offset, size);
    return span_.Part(0, size);
  }

  Gpu& gpu_;
  Span span_;
  uint64_t pending_ = 0, downloaded_ = 0;  // a submission, and bytes
};

// Copies of any size, through a few slots that threads take in turn: one fills while another is sent.
class Transfers {
 public:
  static Transfers& Of(Gpu& gpu) {
    static std::mutex mutex;
    static auto* all = new std::map<Gpu*, Transfers>;
    std::lock_guard lock(mutex);
    return all->try_emplace(&gpu, gpu).first->second;
  }

  explicit Transfers(Gpu& gpu) : gpu_(gpu), slot_bytes_(std::min(kSlotBytes, gpu.largest_buffer())) {}

  void Upload(const char* from, uint64_t to, uint64_t size) {
    InSlots(size, [&](Staging& staging, uint64_t done, uint64_t count) {
      memcpy(staging.bytes(), from + done, count);
      staging.Upload(to + done, count, true);
    });
  }

  void Download(uint64_t from, char* to, uint64_t size) {
    InSlots(size, [&](Staging& staging, uint64_t done, uint64_t count) {
      staging.Download(from + done, count);
      staging.Wait();
      memcpy(to + done, staging.bytes(), count);
    });
  }

 private:
  static constexpr uint64_t kSlots = 4, kSlotBytes = 4 << 20;

  template <typename Step>
  void InSlots(uint64_t size, Step step) {
    for (uint64_t done = 0; done < size; done += slot_bytes_) {
      auto& [mutex, staging] = slots_[turn_++ % kSlots];
      std::lock_guard lock(mutex);
      if (!staging) staging = std::make_unique<Staging>(gpu_, slot_bytes_);
      staging->Wait();
      step(*staging, done, std::min(size - done, slot_bytes_));
    }
  }

  Gpu& gpu_;
  uint64_t slot_bytes_;
  std::pair<std::mutex, std::unique_ptr<Staging>> slots_[kSlots];
  std::atomic<uint64_t> turn_ = 0;
};

}  // namespace vulkan
