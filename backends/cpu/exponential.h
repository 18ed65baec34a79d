#pragma once
#include "simd.h"

// e^-x + plus, for x within [-89, 87], as 2^k * e^r with |r| <= ln(2) / 2. It overflows a little early, below -88.4.
INLINE Vec exp_of_negative(Vec x, float plus) {
  constexpr float SHIFT = 0x1.8p23f + 127;  // adding it leaves k, biased as an exponent, in the low bits
  Vec shifted = multiply_add(x, splat(-1.44269504f), splat(SHIFT)), k = shifted - SHIFT;
  Vec s = multiply_add(k, splat(0.693147181f), x), s2 = s * s;  // s = -r
  // A minimax fit of e^-s, good to 4e-9, in pairs of terms that do not wait for each other.
  Vec middle = multiply_add(s, splat(-0.166665206f), splat(0.499999934f));
  Vec high = multiply_add(s2, splat(0.00138145984f), multiply_add(s, splat(-0.0083687169f), splat(0.0416683881f)));
  Vec series = multiply_add(multiply_add(high, s2, middle), s2, 1 - s);
  return multiply_add(series, (Vec)((Bits)shifted << 23), splat(plus));
}

// A NaN may be lost here: the callers multiply by the gate again.
INLINE Vec clamp(Vec x, float low, float high) {
#if defined(__AVX__)
  asm("vmaxps %1, %0, %0" : "+v"(x) : "vm"(splat(low)));
  asm("vminps %1, %0, %0" : "+v"(x) : "vm"(splat(high)));
  return x;
#else
  x = x > low ? x : splat(low);
  return x < high ? x : splat(high);
#endif
}

INLINE Vec inverse_sigmoid(Vec x) { return exp_of_negative(clamp(x, -89, 87), 1); }
