// mma and ldmatrix, done once for a warp. Lane 4 * group + pair holds, of each 8x8 matrix of 16-bit
// elements, columns 2 * pair and 2 * pair + 1 of row `group`.
#include <cstring>

#include "floats.h"
#include "shared.h"

namespace {
// A lane's words are a0-a3, b0-b1 and c0-c3, and d0-d3 afterwards. The sum is rounded once.
template <typename Decode>
void multiply(Thread* lanes, Decode decode) {
  double a[16][16], b[16][8], d[16][8];
  for (int lane = 0; lane < WARP; ++lane) {
    const u32* words = lanes[lane].words;
    for (int half = 0, group = lane / 4; half < 2; ++half) {
      int column = lane % 4 * 2 + half, shift = 16 * half;
      for (int i = 0; i < 4; ++i) a[group + i % 2 * 8][column + i / 2 * 8] = decode(words[i] >> shift);
      for (int i = 0; i < 2; ++i) b[column + 8 * i][group] = decode(words[4 + i] >> shift);
      for (int i = 0; i < 2; ++i) d[group + 8 * i][column] = f32(words[6 + 2 * i + half]);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) d[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane].words[i] = to_f32(d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
  }
}

// m16n8k32 on signed bytes, by the PTX manual's formulas for the elements a0-a15, b0-b7 and c0-c3. Sums wrap.
void multiply_bytes(Thread* lanes) {
  int8_t a[16][32], b[32][8];
  for (int lane = 0; lane < WARP; ++lane) {
    const u32* words = lanes[lane].words;
    for (int i = 0, group = lane >> 2, first = lane % 4 * 4; i < 16; ++i) {
      bool top = i < 4 || (8 <= i && i < 12);
      a[top ? group : group + 8][first + (i & 3) + (i < 8 ? 0 : 16)] = words[i / 4] >> i % 4 * 8;
      if (i < 8) b[first + (i & 3) + (i < 4 ? 0 : 16)][group] = words[4 + i / 4] >> i % 4 * 8;
    }
  }
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0; i < 4; ++i) {
      u32 sum = lanes[lane].words[6 + i];
      for (int k = 0; k < 32; ++k) sum += a[(lane >> 2) + (i < 2 ? 0 : 8)][k] * b[k][lane % 4 * 2 + (i & 1)];
      lanes[lane].words[i] = sum;
    }
  }
}

// Lane 8 * i + row gives, in its first word, the address of that row of matrix i. The row goes to other
// lanes, so the reader is the warp.
void load(Thread* lanes, u32 first_thread, int count, bool transposed) {
  u16 rows[WARP][8];
  running.thread = first_thread;
  Actor warp = {warp_agent(), NO_AGENT, common_clock(first_thread, WARP)};
  for (int lane = 0; lane < 8 * count; ++lane) {
    running.thread = first_thread + lane;
    memcpy(rows[lane], read_chunk(warp, lanes[lane].words[0], "read"), CHUNK);
    if (emulator_counting) count_shared(lanes->site, lanes[lane].words[0], 16);
  }
  if (emulator_counting) count_warp();
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0, group = lane / 4, column = lane % 4 * 2; i < count; ++i) {
      auto at = [&](int j) -> u32 { return transposed ? rows[8 * i + j][group] : rows[8 * i + group][j]; };
      lanes[lane].words[i] = at(column) | at(column + 1) << 16;
    }
  }
}
}  // namespace

void run_matrix_instruction(Thread* lanes, u32 first_thread) {
  switch (lanes->operation) {
    case MMA_F16: return multiply(lanes, [](u16 bits) { return f16(bits); });
    case MMA_BF16: return multiply(lanes, [](u16 bits) { return bf16(bits); });
    case MMA_S8: return multiply_bytes(lanes);
    default: return load(lanes, first_thread, lanes->words[1], lanes->operation == LDMATRIX_TRANS);
  }
}
