// A register holds raw bits: f32() decodes them, and to_f32() encodes, to the nearest even.
#pragma once
#include "kernel.h"

#ifdef __cplusplus
inline float f32(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 to_f32(float value) { return __builtin_bit_cast(u32, value); }
#else
#define BITS(To, From, v) (((union { From from; To to; }){.from = (v)}).to)
#define f32(v) BITS(float, u32, v)
#define f64(v) BITS(double, u64, v)
#define to_f32(v) BITS(u32, float, v)
#define to_f64(v) BITS(u64, double, v)
#endif
#define bf16(v) f32((u32)(v) << 16)

static inline float e4m3(u8 bits) {
  u32 size = bits & 0x7f;
  float value = size == 0x7f ? f32(0x7fc00000) : size < 8 ? size * 0x1p-9f : f32((size << 20) + (120 << 23));
  return bits & 0x80 ? -value : value;
}

// As with .satfinite.
static inline u8 to_e4m3(float value) {
  if (value != value) return 0x7f;
  u32 bits = to_f32(value) & 0x7fffffff, sign = to_f32(value) >> 24 & 0x80;
  if (f32(bits) >= 448) return sign | 0x7e;
  if (f32(bits) < 0x1p-6f) return sign | (u32)__builtin_rintf(f32(bits) * 0x1p9f);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1) - (120 << 23)) >> 20;
}

static inline float f16(u16 bits) {
  u32 sign = (u32)(bits & 0x8000) << 16, rest = (u32)(bits & 0x7fff) << 13;
  if (!(bits & 0x7c00)) return f32(sign | to_f32((bits & 0x3ff) * 0x1p-24f));
  return f32(sign | ((bits & 0x7c00) == 0x7c00 ? 0x7f800000 | rest : rest + (112 << 23)));
}
