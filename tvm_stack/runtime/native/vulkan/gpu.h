// One GPU as its threads share it. Work runs in the order given, and no thread waits for results
// while it holds the lock.
#pragma once
#include <map>
#include <mutex>

#include "heap.h"
#include "stream.h"

namespace vulkan {

class Gpu {
 public:
  // Made at its first use and never closed, since tensors may outlive any destructor.
  static Gpu& Get(int index) {
    int count = PhysicalDevices().size();
    REQUIRE(0 <= index && index < count)
        << "There is no GPU vulkan:" << index << ", as Vulkan sees " << count << ": choose another device.";
    std::lock_guard lock(All().mutex);
    auto& gpus = All().gpus;
    if (!gpus.count(index)) gpus.emplace(index, new Gpu(index));
    return *gpus[index];
  }

  static std::map<int, Gpu*> Opened() {
    std::lock_guard lock(All().mutex);
    return All().gpus;
  }

  uint64_t largest_buffer() const { return tensors_.largest(); }

  Span Allocate(Place place, uint64_t size) {
    auto lock = Enter();
    RequireNoRecording("allocate");
    return heap(place).Allocate(size);
  }

  // Destructors call this, so a failure is left for the next call to report.
  void Free(Place place, uint64_t address) noexcept {
    try {
      std::unique_lock lock(mutex_);
      bool emptied = heap(place).Free(address);
      lock.unlock();
      if (emptied) Finish();  // so that the memory is back with the driver on return
    } catch (const tvm::ffi::Error&) {
    }
  }

  // The launch's accesses are filled from `buffers`: addresses, and whether they are written.
  void Dispatch(Launch& launch, const std::vector<std::pair<uint64_t, bool>>& buffers) {
    auto lock = Enter();
    for (auto [address, writes] : buffers) launch.accesses.push_back({tensors_.From(address), writes});
    (recording_.gpu == this ? *recording_.encoder : static_cast<Encoder&>(stream_)).Dispatch(launch);
  }

  Span Tensor(uint64_t address, uint64_t size) {
    auto lock = Enter();
    return tensors_.From(address, size).Part(0, size);
  }

  // Returns the submission to wait for. With `now`, that is submitted.
  uint64_t Copy(const Span& from, const Span& to, bool now) {
    auto lock = Enter();
    RequireNoRecording("copy");
    stream_.Copy(from, to);
    if (now) stream_.Flush();
    return stream_.last();
  }

  // The launches that this thread makes in `work`, which do not run.
  template <typename Work>
  std::shared_ptr<Recording> Record(Work work) {
    RequireNoRecording("record");
    auto recording = std::make_shared<Recording>(device, spill_);
    struct Restore {
      Capture outer = recording_;
      ~Restore() { recording_ = outer; }
    } restore;
    recording_ = {this, recording.get()};
    work();
    recording->Flush();
    return recording;
  }

  void Replay(const Recording& recording) {
    auto lock = Enter();
    RequireNoRecording("replay");
    stream_.Replay(recording);
  }

  uint64_t Flush() {
    auto lock = Enter();
    stream_.Flush();
    return stream_.last();
  }

  void Wait(uint64_t serial) {
    auto lock = Enter();
    stream_.FlushThrough(serial);
    lock.unlock();
    stream_.Wait(serial);
    lock.lock();
    stream_.Retire();
  }

  void Finish() { Wait(Flush()); }

  Device device;
  Usage usage;
  PipelineCache cache{device};

 private:
  struct Registry {
    std::mutex mutex;
    std::map<int, Gpu*> gpus;
  };
  struct Capture {
    Gpu* gpu;
    Encoder* encoder;
  };

  explicit Gpu(int index) : device(index) {}

  static Registry& All() {
    static auto* registry = new Registry;
    return *registry;
  }

  std::unique_lock<std::mutex> Enter() {
    std::unique_lock lock(mutex_);
    device.RequireAlive();
    return lock;
  }

  void RequireNoRecording(const char* action) const {
    REQUIRE(recording_.gpu != this) << "A recorded step tried to " << action
                                    << ", and may only launch kernels.";
  }

  Heap& heap(Place place) { return place == Place::kDevice ? tensors_ : staging_; }

  static inline thread_local Capture recording_{};
  std::mutex mutex_;
  Heap tensors_{device, usage, Place::kDevice, 64 << 20}, staging_{device, usage, Place::kHost, 4 << 20};
  Span spill_ = tensors_.Allocate(64 * kMostArgumentBytes);  // it also keeps the first block for reuse
  Stream stream_{device, spill_};
};

}  // namespace vulkan
