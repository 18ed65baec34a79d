// The rotation of one head. The forward rounds its products, as stock does.
#pragma once
#include "simd.h"

template <bool BACKWARD, class Product, class In, class Table, class Out>
INLINE void rotate_head(const In* x, const Table* cos, const Table* sin, Out* y, int64_t half) {
  auto rotate = [=](int64_t i, int n) ALWAYS_INLINE {
    int64_t j = half + i;
    Vec low = load(x + i, n), high = load(x + j, n);
    Vec cos_low = load(cos + i, n), cos_high = load(cos + j, n), sin_low = load(sin + i, n), sin_high = load(sin + j, n);
    if (BACKWARD) {
      store(y + i, low * cos_low + high * sin_high, n);
      store(y + j, high * cos_high - low * sin_low, n);
    } else {
      store(y + i, round_to<Product>(low * cos_low) - round_to<Product>(high * sin_low), n);
      store(y + j, round_to<Product>(high * cos_high) + round_to<Product>(low * sin_high), n);
    }
  };
  if (half < LANES) return rotate(0, half % LANES);
  // The last vector may overlap the one before it, which for heads of 72 is far cheaper than a partial one.
  for (int64_t i = 0; i < half; i += LANES) rotate(i + LANES <= half ? i : half - LANES, LANES);
}
