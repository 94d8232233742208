// Helpers of translated kernels.
#include <math.h>
#include <string.h>

#include "floats.h"

typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

#define SITE s[1]

static const u64* suspend(Thread* t, State state, u32 site, const u64* next) {
  t->state = state, t->site = site, t->next = next;
  return 0;
}

static u16 to_f16(double value) {
  if (isnan(value)) return 0x7fff;
  u16 sign = signbit(value) ? 0x8000 : 0;
  value = fabs(value);
  if (value >= 65520) return sign | 0x7c00;
  int exponent = value < 0x1p-14 ? -14 : (int)(to_f64(value) >> 52) - 1023;
  double scale = f64((u64)(exponent + 1023 + 42) << 52);  // its last place is the half's, so the sum rounds
  return sign | (((exponent + 14) << 10) + (u16)to_f64(value + scale));
}

static u16 to_bf16(double value) {
  if (isnan(value)) return 0x7fff;
  float nearest = value;
  u32 bits = to_f32(nearest);
  if (nearest != value) bits = (bits - (fabs(nearest) > fabs(value))) | 1;  // to odd, so as to round once
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static u16 flush_f16(u16 bits) { return bits & 0x7c00 ? bits : bits & 0x8000; }
static u32 flush_f32(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }

// A NaN loses to a number, and -0 is less than +0.
static double minimum(double a, double b) { return a == b ? (signbit(a) ? a : b) : a < b || b != b ? a : b; }
static double maximum(double a, double b) { return a == b ? (signbit(a) ? b : a) : a > b || b != b ? a : b; }

static float fma_down(float a, float b, float c) {
  double product = (double)a * b, sum = product + c, part = sum - product;
  double lost = (product - (sum - part)) + (c - part);  // exactly, by Knuth's two-sum
  if (sum == 0) return -(-product - c);                 // cancellation gives -0
  float nearest = sum;
  return nearest > sum || (nearest == sum && lost < 0) ? nextafterf(nearest, -INFINITY) : nearest;
}

static u64 to_integer(double value, int width, int is_signed, int from_f64) {
  u64 top = 1ull << (width - 1), most = is_signed ? top - 1 : top - 1 + top;
  if (isnan(value)) return from_f64 || width == 64 ? top : 0;
  if (value >= (double)most) return most;
  return !is_signed ? (u64)(value < 0 ? 0 : value) : value < -(double)top ? -top : (u64)(s64)value;
}

static u64 divisor(u64 value) {
  if (!value) emulator_fault("an integer division by zero");
  return value;
}

static double saturate(double value, double low, double high) {
  return isnan(value) ? 0 : value < low ? low : value > high ? high : value;
}

static u32 permute(u32 a, u32 b, u32 selectors) {
  u64 bytes = (u64)b << 32 | a;
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    u32 byte = bytes >> 8 * (selectors & 7) & 255;
    result |= (selectors & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
  }
  return result;
}

static u32 lookup3(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

static u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

// A field ends at the top of its word.
static u64 extract_bits(u64 a, u8 start, u8 length, u32 width, int is_signed) {
  u32 inside = start >= width ? 0 : start + length > width ? width - start : length;
  u64 field = inside ? a >> start & low_bits(inside) : 0;
  u32 top = start + length > width ? width - 1 : start + length - 1;
  return is_signed && length && a >> top & 1 ? field | ~low_bits(inside) : field;
}

static u64 insert_bits(u64 field, u64 b, u8 start, u8 length) {
  return start < 64 ? (b & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : b;
}

static u32 ballot(const Thread* t) {
  u32 votes = 0;
  for (int lane = 0; lane < WARP; ++lane) votes |= (t->offers[lane] & 1) << lane;
  return votes & t->mask;
}

// The modes are up, down, butterfly and index. A lane outside the mask offers all ones, a NaN.
static u32 shuffle(const Thread* t, char mode, int b, u32 c, u64* in_range) {
  int lane = t->laneid, segment = c >> 8 & 31, limit = (lane & segment) | (c & 31 & ~segment);
  b &= 31;
  int from = mode == 'u'   ? lane - b
             : mode == 'd' ? lane + b
             : mode == 'b' ? lane ^ b
                           : (lane & segment) | (b & ~segment);
  *in_range = mode == 'u' ? from >= limit : from <= limit;
  return t->offers[*in_range ? from : lane];
}
