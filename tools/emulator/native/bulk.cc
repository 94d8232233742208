// Tensor maps and bulk copies. A copy is made at once, and is ordered before only what waits for its mbarrier.
#include <algorithm>
#include <cstring>

#include "shared.h"

namespace {
constexpr u32 kMostRank = 5, kMagic = 0x70616d74;

// What this driver keeps in a CUtensorMap's 128 bytes. Dimension 0 is the innermost.
struct TensorMap {
  u32 magic;
  u8 rank, element_bytes;
  Swizzle swizzle;
  u64 address, sizes[kMostRank], strides[kMostRank];  // strides in bytes
  u32 box[kMostRank];
};
static_assert(sizeof(TensorMap) <= 128);

void require(bool holds, const char* what) {
  if (!holds) throw Fault(std::string("cuTensorMapEncodeTiled: ") + what);
}

// `blocks` has a bit for each rank that a multicast goes to, and is -1 for a plain copy.
void deliver(const u8* data, u32 size, u32 to, u32 mbarrier, int blocks, Swizzle swizzle) {
  if (rank_of(to) != rank_of(mbarrier)) fail_shared("an mbarrier of another block for a", "bulk copy", to);
  if (!blocks) throw Fault("a multicast to no block");
  for (u32 rank = 0; rank < 1 << (32 - RANK_SHIFT); ++rank) {
    if (blocks < 0 ? rank != rank_of(to) : rank >= 16 || !(blocks >> rank & 1)) continue;
    Actor actor = {copy_agent(in_block(rank, mbarrier)), thread_agent(), own_clock()};
    for (u32 at = 0; at < size; at += CHUNK) {
      fill_chunk(actor, data + at, swizzled(in_block(rank, to) + at, swizzle), swizzle);
    }
    complete_copy(in_block(rank, mbarrier), size);
  }
}

// Only a grid constant is taken for one.
const TensorMap& map_at(u64 address) {
  if (address < u64(running.params) || address + 128 > u64(running.params) + running.params_bytes || address % 64 ||
      reinterpret_cast<const TensorMap*>(address)->magic != kMagic) {
    throw Fault("an address that is not of a tensor map among the kernel's parameters");
  }
  return *reinterpret_cast<const TensorMap*>(address);
}
}  // namespace

// The constraints are those of cuda.h.
extern "C" int cuTensorMapEncodeTiled(void* out, u32 type, u32 rank, u64 address, const u64* sizes, const u64* strides,
                                      const u32* box, const u32* steps, u32 interleave, u32 swizzle, u32 promotion,
                                      u32 fill) {
  constexpr u8 kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  return status_of([&] {
    require(settings.capability >= 90, "the GPU is older than sm_90");
    require(u64(out) % 64 == 0, "the map is not aligned to 64 bytes");
    require(type < sizeof kElementBytes, "that element type is not emulated");
    require(rank >= 1 && rank <= kMostRank, "the rank is not from 1 to 5");
    require(address & DEVICE && address % 16 == 0, "the tensor is not on the device, aligned to 16 bytes");
    require(!interleave && !fill && swizzle <= SWIZZLE_128, "that interleave, fill or swizzle is not emulated");
    require(promotion <= 3, "an unknown L2 promotion");
    TensorMap map = {kMagic, u8(rank), kElementBytes[type], Swizzle(swizzle), address};
    for (u32 i = 0; i < rank; ++i) {
      map.sizes[i] = sizes[i], map.box[i] = box[i], map.strides[i] = i ? strides[i - 1] : map.element_bytes;
      require(sizes[i] >= 1 && sizes[i] <= 1ull << 32, "a size is not from 1 to 2^32");
      require(!i || map.strides[i] % 16 == 0, "a stride is not a multiple of 16");
      require(map.strides[i] < 1ull << 40, "a stride is not below 2^40");
      require(box[i] >= 1 && box[i] <= 256, "a side of the box is not from 1 to 256");
      require(steps[i] == 1, "element strides other than 1 are not emulated");
    }
    u32 row_bytes = box[0] * map.element_bytes;
    require(row_bytes % 16 == 0, "a row of the box is not a multiple of 16 bytes");
    require(!swizzle || row_bytes <= span_of(map.swizzle), "a row of the box is wider than the swizzle");
    require(!swizzle || row_bytes == span_of(map.swizzle), "a row narrower than the swizzle is not emulated");
    memcpy(memset(out, 0, 128), &map, sizeof map);
  });
}

void emulator_bulk_copy(u32 to, u64 from, u32 size, u32 mbarrier, int blocks) {
  if (from % CHUNK) fail("misaligned", "bulk copy", from);
  if (size % CHUNK) fail("a size that is no multiple of 16 in a", "bulk copy", from);
  deliver(read_global(from, size, "bulk copy"), size, to, mbarrier, blocks, NO_SWIZZLE);
}

// The box is laid out densely and then swizzled. What lies outside the tensor is zero, and counts as copied.
void emulator_tensor_copy(u32 to, u64 map_address, const int* corner, u32 rank, u32 mbarrier, int blocks) {
  const TensorMap& map = map_at(map_address);
  if (rank != map.rank) throw Fault("a tensor copy of another rank than its map's");
  if (to % 128) fail_shared("misaligned", "bulk copy", to);
  if (int64_t(corner[0]) * map.element_bytes % 16) throw Fault("a box whose rows are not aligned to 16 bytes");
  u64 rows = 1, row_bytes = map.box[0] * map.element_bytes;
  for (u32 i = 1; i < rank; ++i) rows *= map.box[i];
  if (rows * row_bytes > settings.shared_bytes) fail_shared("out-of-bounds", "bulk copy", to);
  std::vector<u8> data(rows * row_bytes);
  int64_t first = std::max(corner[0], 0), end = std::min<int64_t>(int64_t(corner[0]) + map.box[0], map.sizes[0]);
  for (u64 row = 0; row < rows && first < end; ++row) {
    u64 from = map.address + first * map.element_bytes, size = (end - first) * map.element_bytes;
    bool inside = true;
    for (u64 i = 1, rest = row; i < rank; rest /= map.box[i++]) {
      u64 index = corner[i] + rest % map.box[i];
      inside &= index < map.sizes[i];
      from += index * map.strides[i];
    }
    u8* place = &data[row * row_bytes + (first - corner[0]) * map.element_bytes];
    if (inside) memcpy(place, read_global(from, size, "bulk copy"), size);
  }
  deliver(data.data(), data.size(), to, mbarrier, blocks, map.swizzle);
}

void emulator_prefetch_map(u64 address) { map_at(address); }
