// Gives the scales and codes of Rounding.h, on sm_89 and later.

INLINE float chooseScale(float largest) {
  const float power =
      __uint_as_float((__float_as_uint(largest) + 0x1FFFFF) & 0x7F800000);
  return fabsf(largest) < infinity() ? fmaxf(power * 0x1p-8f, 0x1p-60f)
                                     : __uint_as_float(0x7FC00000);
}

INLINE u32 encodePair(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
      : "=h"(pair)
      : "f"(high), "f"(low));
  return pair;
}
