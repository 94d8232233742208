// int64 as two words, the low one in x. kernels/gpu/longs.py calls these.

uvec2 long_from_words(uint low, uint high) { return uvec2(low, high); }
uvec2 long_from_int(int x) { return uvec2(x, x >> 31); }
int long_low(uvec2 a) { return int(a.x); }
bool long_is_negative(uvec2 a) { return int(a.y) < 0; }
int long_saturated(uvec2 a) { return a == long_from_int(int(a.x)) ? int(a.x) : int(a.y) >> 31 ^ 0x7fffffff; }

uvec2 long_add(uvec2 a, uvec2 b) { return uvec2(a.x + b.x, a.y + b.y + uint(a.x + b.x < a.x)); }
uvec2 long_subtract(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
uvec2 long_negated_if(bool negate, uvec2 a) { return negate ? long_subtract(uvec2(0u), a) : a; }
uvec2 long_size(uvec2 a) { return long_negated_if(long_is_negative(a), a); }
uvec2 long_multiply(uvec2 a, uvec2 b) {
  uint high, low;
  umulExtended(a.x, b.x, high, low);
  return uvec2(low, high + a.x * b.y + a.y * b.x);
}

int long_compare(uvec2 a, uvec2 b) {
  return a.y != b.y ? (int(a.y) < int(b.y) ? -1 : 1) : int(a.x > b.x) - int(a.x < b.x);
}
uvec2 long_max(uvec2 a, uvec2 b) { return long_compare(a, b) > 0 ? a : b; }
uvec2 long_min(uvec2 a, uvec2 b) { return long_compare(a, b) < 0 ? a : b; }

// Two shifts the other way, since one of 32 is undefined.
uvec2 long_shift_left(uvec2 a, uvec2 by) {
  uint n = by.x & 31u;
  return (by.x & 32u) != 0u ? uvec2(0u, a.x << n) : uvec2(a.x << n, a.y << n | a.x >> 1 >> 31u - n);
}
uvec2 long_shift_right(uvec2 a, uvec2 by) {
  uint n = by.x & 31u;
  int high = int(a.y) >> n;
  return (by.x & 32u) != 0u ? long_from_int(high) : uvec2(a.x >> n | a.y << 1 << 31u - n, high);
}

// The quotient in xy, rounded toward zero, and the remainder in zw. Both are zero for a divisor of zero.
uvec4 long_divide(uvec2 a, uvec2 b) {
  if (b == uvec2(0u)) return uvec4(0u);
  uvec2 quotient = long_size(a), divisor = long_size(b), rest = uvec2(0u);
  if ((quotient.y | divisor.y) == 0u) {
    rest.x = quotient.x % divisor.x;
    quotient.x /= divisor.x;
  } else {
    for (int i = 0; i < 64; ++i) {
      rest = uvec2(rest.x << 1 | quotient.y >> 31, rest.y << 1 | rest.x >> 31);
      bool fits = rest.y != divisor.y ? rest.y > divisor.y : rest.x >= divisor.x;
      quotient = uvec2(quotient.x << 1 | uint(fits), quotient.y << 1 | quotient.x >> 31);
      if (fits) rest = long_subtract(rest, divisor);
    }
  }
  return uvec4(long_negated_if(long_is_negative(a ^ b), quotient), long_negated_if(long_is_negative(a), rest));
}
uvec4 long_floor_divide(uvec2 a, uvec2 b) {
  uvec4 both = long_divide(a, b);
  if (both.zw == uvec2(0u) || !long_is_negative(a ^ b)) return both;
  return uvec4(long_subtract(both.xy, uvec2(1u, 0u)), long_add(both.zw, b));
}
uvec2 long_div(uvec2 a, uvec2 b) { return long_divide(a, b).xy; }
uvec2 long_mod(uvec2 a, uvec2 b) { return long_divide(a, b).zw; }
uvec2 long_floor_div(uvec2 a, uvec2 b) { return long_floor_divide(a, b).xy; }
uvec2 long_floor_mod(uvec2 a, uvec2 b) { return long_floor_divide(a, b).zw; }

uvec2 long_from_float(float x) {
  precise float size = trunc(abs(x)), high = floor(size * power_of_two(-32));
  precise float low = size - high * power_of_two(32);
  return long_negated_if(x < 0.0, uvec2(low, high));
}
// Rounded once: the bits that are shifted out leave a mark in the last that stays.
float long_to_float(uvec2 a) {
  uvec2 size = long_size(a);
  int extra = findMSB(size.y) + 1;
  uint top = size.x;
  if (extra > 0) top = size.y << 32 - extra | size.x >> 1 >> extra - 1 | uint(size.x << 32 - extra != 0u);
  float result = float(top) * power_of_two(extra);
  return long_is_negative(a) ? -result : result;
}
