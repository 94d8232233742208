// AMX's instructions, as Intel's manual defines them. What would fault on a processor aborts.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
  if (!(condition)) abort()

int64_t amx_refused, amx_products;  // for the tests

static _Thread_local struct {
  int rows, bytes;
  int8_t data[16][64];
} tiles[8];

int64_t defined_amx_refusal(void) { return amx_refused; }

int defined_amx_release(void) {
  memset(tiles, 0, sizeof tiles);
  return 0;
}

int defined_amx_configure(const uint8_t* config) {
  REQUIRE(!amx_refused && config[0] == 1);
  for (int i = 1; i < 64; i++) REQUIRE(!config[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
  defined_amx_release();
  for (int i = 0; i < 8; i++) {
    tiles[i].rows = config[48 + i];
    tiles[i].bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    REQUIRE(tiles[i].rows <= 16 && tiles[i].bytes <= 64);
  }
  return 0;
}

int defined_amx_zero(int64_t tile) {
  REQUIRE(tiles[tile].rows);
  memset(tiles[tile].data, 0, sizeof tiles[tile].data);
  return 0;
}

int defined_amx_load(int64_t tile, const char* from, int64_t stride) {
  defined_amx_zero(tile);
  for (int r = 0; r < tiles[tile].rows; r++) memcpy(tiles[tile].data[r], from + r * stride, tiles[tile].bytes);
  return 0;
}

int defined_amx_store(int64_t tile, char* to, int64_t stride) {
  REQUIRE(tiles[tile].rows);
  for (int r = 0; r < tiles[tile].rows; r++) memcpy(to + r * stride, tiles[tile].data[r], tiles[tile].bytes);
  return 0;
}

int defined_amx_dot(int64_t c, int64_t a, int64_t b) {
  REQUIRE(c != a && c != b && a != b && tiles[c].rows && tiles[c].rows == tiles[a].rows);
  REQUIRE(tiles[a].bytes == 4 * tiles[b].rows && tiles[c].bytes == tiles[b].bytes);
  for (int m = 0; m < tiles[c].rows; m++)
    for (int n = 0; n < tiles[c].bytes; n += 4) {
      int32_t sum;
      memcpy(&sum, &tiles[c].data[m][n], 4);
      for (int k = 0; k < tiles[a].bytes; k++) sum += tiles[a].data[m][k] * tiles[b].data[k / 4][n + k % 4];
      memcpy(&tiles[c].data[m][n], &sum, 4);
    }
  __atomic_add_fetch(&amx_products, 1, __ATOMIC_RELAXED);
  return 0;
}
