// Functions that GLSL lacks, or whose accuracy Vulkan leaves open. glslang drops those that are not called.

// A driver may rearrange any arithmetic that is not `precise`: x / x to 1, or (a - b) * c to a * c - b * c.
float exact_sub(float a, float b) { precise float result = a - b; return result; }
float exact_div(float a, float b) { precise float result = a / b; return result; }

bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
float with_sign(float size, float x) {
  return uintBitsToFloat(floatBitsToUint(size) | floatBitsToUint(x) & 0x80000000u);
}
float power_of_two(int exponent) { return intBitsToFloat(exponent + 127 << 23); }

int truncated_mod(int a, int b) { return a - a / b * b; }
int floor_div(int a, int b) { return a / b - int(truncated_mod(a, b) != 0 && (a ^ b) < 0); }
int floor_mod(int a, int b) { return a - floor_div(a, b) * b; }
float truncated_mod(float a, float b) { return a - trunc(a / b) * b; }

// To the nearest f16, with ties to even. A device's own conversion may truncate.
float round_f16(float x) {
#ifdef CONVERSION_ROUNDS_TO_EVEN
  precise float rounded = float(float16_t(x));
  return rounded;
#else
  int step = clamp((floatBitsToInt(x) >> 23 & 0xff) - 127, -14, 16) - 10;
  precise float rounded = roundEven(x * power_of_two(-step)) * power_of_two(step);
  return abs(rounded) > 65504.0 ? with_sign(uintBitsToFloat(0x7f800000u), x) : rounded;
#endif
}

// A device's own conversion may flush subnormals.
float widen_f16(uint bits) {
  float tiny = with_sign(float(bits & 0x3ffu) * power_of_two(-24), uintBitsToFloat(bits << 16));
  return mix(unpackHalf2x16(bits).x, tiny, (bits & 0x7c00u) == 0u);
}

// Byte i of the result is the one that byte i of `selector` names: 0 to 3 of `first`, and 4 to 7 of `second`.
uint permute(uint first, uint second, uint selector) {
  uvec4 index = uvec4(selector) >> uvec4(0, 8, 16, 24) & 7u;
  uvec4 bytes = mix(uvec4(first), uvec4(second), greaterThan(index, uvec4(3))) >> (index & 3u) * 8u & 0xffu;
  return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

// Vulkan allows exp an error of 3 + 2 |x| ulp, so it gets only what is left after a multiple of ln 2.
float accurate_exp(float x) {
  float bounded = clamp(x, -110.0, 90.0), turns = roundEven(bounded * 1.44269504);
  precise float rest = (bounded - turns * 0.693359375) + turns * 2.12194440e-4;
  int first = int(turns) >> 1;
  precise float result = exp2(rest * 1.44269504) * power_of_two(first) * power_of_two(int(turns) - first);
  return is_nan(x) ? x : result;
}

float accurate_sigmoid(float x) { return exact_div(1.0, 1.0 + accurate_exp(-x)); }

// Vulkan bounds log's error near 1 only absolutely. There, this is the series of 2 atanh(x / (2 + x)).
float accurate_log1p(float x) {
  float z = x / (2.0 + x), s = z * z;
  float near = 2.0 * z * (1.0 + s * (1.0 / 3 + s * (0.2 + s * (1.0 / 7 + s * (1.0 / 9 + s * (1.0 / 11 + s / 13))))));
  return abs(x) < 0.5 ? near : log(1.0 + x);
}

// GLSL's pow is undefined for a base that is not positive, and is coarse for the usual small powers.
float accurate_pow(float x, float y) {
  if (y == 0.0) return 1.0;
  if (y == 2.0) return x * x;
  if (y == 3.0) return x * x * x;
  float size = exp2(y * log2(abs(x)));
  if (!(x < 0.0)) return size;
  return y != trunc(y) ? uintBitsToFloat(0x7fc00000u) : fract(y * 0.5) != 0.0 ? -size : size;
}
