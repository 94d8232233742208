// Suballocation, as a device may allow only 4,096 allocations. The caller holds the GPU's lock.
#pragma once
#include <map>
#include <set>

#include "block.h"

namespace vulkan {

class Heap {
 public:
  Heap(Device& device, Usage& usage, Place place, uint64_t block_size)
      : device_(device), usage_(usage), place_(place), block_size_(block_size) {}

  // Kernels index with 32-bit integers. `runtime/vulkan/probe.py` works out the same.
  uint64_t largest() const {
    uint64_t most =
        std::min({device_.v11.maxMemoryAllocationSize, device_.v13.maxBufferSize, uint64_t{1} << 31});
    return most / kAlignment * kAlignment;
  }

  // From the smallest gap that it fits, or else from a new block.
  Span Allocate(uint64_t size) {
    REQUIRE(size <= largest()) << "A buffer of " << size << " bytes is needed, and the largest on the GPU "
                               << device_.name << " is " << largest()
                               << " (the least of maxMemoryAllocationSize, "
                               << "maxBufferSize and 2 GiB): shorten the context, or quantize further.";
    uint64_t taken = Aligned(std::max<uint64_t>(size, 1));
    auto fit = by_size_.lower_bound({taken, 0});
    Span gap = fit == by_size_.end() ? NewBlock(taken) : Take(gaps_.find(fit->second));
    if (gap.size > taken) Put(gap.Part(taken, gap.size - taken));
    return used_[gap.address()] = gap.Part(0, size);
  }

  // It may be used again at once, as work runs in order. Returns whether its block is now empty; that
  // goes back to the driver when no work holds it.
  bool Free(uint64_t address) {
    Span gap = used_.at(address);
    used_.erase(address);
    gap.size = Aligned(std::max<uint64_t>(gap.size, 1));
    auto next = gaps_.find(address + gap.size);
    if (next != gaps_.end() && next->second.block == gap.block) gap.size += Take(next).size;
    auto last = gaps_.lower_bound(address);
    if (last != gaps_.begin() && (--last)->second.block == gap.block &&
        last->first + last->second.size == address) {
      uint64_t size = Take(last).size;
      gap.offset -= size, gap.size += size;
    }
    if (gap.size == gap.block->size) return true;
    Put(gap);
    return false;
  }

  // From there to the end of its allocation, which must be at least `size` bytes on.
  Span From(uint64_t address, uint64_t size = 0) const {
    auto found = used_.upper_bound(address);
    bool inside = found != used_.begin() && (--found, address + size <= found->first + found->second.size);
    REQUIRE(inside) << "The " << size << " bytes at address " << address << " are in no tensor on the GPU "
                    << device_.name << ": put every argument on that device.";
    uint64_t start = address - found->first;
    return found->second.Part(start, found->second.size - start);
  }

 private:
  // What is over an eighth of a block gets its own, so little is wasted at their ends, until half of the
  // device's allocations are spent.
  Span NewBlock(uint64_t size) {
    uint64_t most = device_.properties.limits.maxMemoryAllocationCount;
    REQUIRE(usage_.blocks < most) << "The GPU " << device_.name << " allows " << most << " allocations "
                                  << "(maxMemoryAllocationCount), and all are in use: load a smaller model.";
    uint64_t roomy = usage_.blocks >= most / 2 ? 16 * block_size_
                     : size > block_size_ / 8  ? size
                                               : block_size_;
    roomy = std::clamp(roomy, size, largest());
    auto block = Block::Make(device_, usage_, place_, roomy);
    if (!block && roomy > size) block = Block::Make(device_, usage_, place_, size);
    REQUIRE(block) << "The GPU " << device_.name << " is out of memory: " << size
                   << " more bytes are needed, "
                   << "with " << usage_.bytes << " in use here. Close other programs that use it, or shorten "
                   << "the context.";
    return {block, 0, block->size};
  }

  void Put(const Span& gap) {
    gaps_[gap.address()] = gap;
    by_size_.insert({gap.size, gap.address()});
  }

  Span Take(std::map<uint64_t, Span>::iterator at) {
    Span gap = at->second;
    by_size_.erase({gap.size, at->first});
    gaps_.erase(at);
    return gap;
  }

  Device& device_;
  Usage& usage_;
  Place place_;
  uint64_t block_size_;
  std::map<uint64_t, Span> used_, gaps_;             // by address
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // the gaps' sizes and addresses
};

}  // namespace vulkan
