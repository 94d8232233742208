// Counts each launch's global sectors and shared-memory wavefronts, when asked to.
#include <algorithm>
#include <map>
#include <sstream>
#include <unordered_map>
#include <vector>

#include "access.h"

namespace {
constexpr u32 kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

// A shared access, or with size 0 a jump backwards.
struct Event {
  u32 site, offset, size;
};

struct Traffic {
  u64 size, by_blocks[2], distinct[2];  // bytes; read, then written
};

std::vector<Event> traces[WARP];  // of the running warp's lanes, since they were last together
std::unordered_map<u64, u64> last_block[2];  // to touch each sector, counted from 1
std::map<u64, Traffic> traffic;              // by allocation
u64 block, wavefronts, conflicts;
std::ostringstream report;

// One phase takes as many wavefronts as its busiest bank has distinct words.
void count_phase(std::vector<u32>& words) {
  if (words.empty()) return;
  std::sort(words.begin(), words.end());
  words.erase(std::unique(words.begin(), words.end()), words.end());
  u32 loads[kBanks] = {}, most = 0;
  for (u32 word : words) most = std::max(most, ++loads[word % kBanks]);
  wavefronts += most;
  conflicts += most - 1;
  words.clear();
}
}  // namespace

void count_global(u64 address, bool write, u64 allocation_size) {
  u64& last = last_block[write][address / kSectorBytes];
  if (last == block) return;
  Traffic& counts = traffic[address - offset_of(address)];
  counts.size = allocation_size;
  counts.by_blocks[write] += kSectorBytes;
  if (!last) counts.distinct[write] += kSectorBytes;
  last = block;
}

void count_shared(u32 site, u32 offset, u32 size) {
  traces[running.thread % WARP].push_back({site, offset, size});
}

void emulator_jump_back(u32 site) { count_shared(site, 0, 0); }

// Replays the lanes as a warp. Those at the earliest statement go first, so that lanes which skipped an access
// wait for the others at the end of the branch or of the loop's body.
void count_warp() {
  size_t next[WARP] = {};
  std::vector<u32> words;
  while (true) {
    Event first = {~0u};
    for (int lane = 0; lane < WARP; ++lane) {
      if (next[lane] < traces[lane].size() && traces[lane][next[lane]].site < first.site) {
        first = traces[lane][next[lane]];
      }
    }
    if (first.site == ~0u) break;
    u32 lanes_per_phase = kBanks * kBankBytes / std::max(first.size, kBankBytes);
    for (int lane = 0; lane < WARP; ++lane) {
      if (next[lane] < traces[lane].size() && traces[lane][next[lane]].site == first.site) {
        Event event = traces[lane][next[lane]++];
        for (u32 i = 0; i < event.size; i += kBankBytes) words.push_back((event.offset + i) / kBankBytes);
      }
      if ((lane + 1) % lanes_per_phase == 0) count_phase(words);
    }
  }
  for (auto& trace : traces) trace.clear();
}

void count_block() { ++block; }

void start_counts() {
  for (auto& trace : traces) trace.clear();
  for (auto& sectors : last_block) sectors.clear();
  traffic.clear();
  block = wavefronts = conflicts = 0;
}

// One line for each launch, as counters.py reads it.
void report_counts(const Kernel& kernel, const Launch& shape) {
  report << kernel.name;
  for (u32 size : shape.grid) report << ' ' << size;
  for (u32 size : shape.block) report << ' ' << size;
  report << ' ' << wavefronts << ' ' << conflicts;
  for (auto& [address, counts] : traffic) {
    report << ';' << address << ' ' << counts.size;
    for (u64 bytes : counts.by_blocks) report << ' ' << bytes;
    for (u64 bytes : counts.distinct) report << ' ' << bytes;
  }
  report << '\n';
}

extern "C" {
int emulator_counting;

void emulator_start_counting() {
  report.str("");
  emulator_counting = true;
}

const char* emulator_stop_counting() {
  static std::string text;
  emulator_counting = false;
  return (text = report.str()).c_str();
}
}
