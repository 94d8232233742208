// What has been read and written since the last barrier.
#pragma once
#include <algorithm>
#include <vector>

#include "block.h"

namespace vulkan {

struct Access {
  Span span;
  bool writes;
};

class Hazards {
 public:
  // Notes one command's accesses. Returns whether a barrier must come before it.
  bool Add(const std::vector<Access>& accesses) {
    bool barrier = unknown_ || seen_.size() > kMostRanges ||
                   std::any_of(accesses.begin(), accesses.end(), [&](auto& a) { return Conflicts(a); });
    if (barrier) seen_.clear();
    unknown_ = false;
    for (auto& [span, writes] : accesses)
      seen_.push_back({span.address(), span.address() + span.size, writes});
    return barrier;
  }

  // Work that was not noted here comes before the next command.
  void Forget() { unknown_ = true; }

 private:
  static constexpr size_t kMostRanges = 512;  // past this, a barrier costs less than the search

  struct Range {
    uint64_t begin, end;
    bool written;
  };

  bool Conflicts(const Access& access) const {
    uint64_t begin = access.span.address(), end = begin + access.span.size;
    return std::any_of(seen_.begin(), seen_.end(), [&](const Range& range) {
      return (range.written || access.writes) && range.begin < end && begin < range.end;
    });
  }

  std::vector<Range> seen_;
  bool unknown_ = true;
};

}  // namespace vulkan
