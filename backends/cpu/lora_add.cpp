// An adapter's term for a few rows, added to its base layer's result. X, ADAPTER and BASE are storage types, and the
// matmuls round as they would in MATMUL. The adapter is read where it lies.
#include <stdlib.h>

#include "simd.h"

constexpr int64_t PIECE = 256;  // columns that are summed apart, which keeps the error of a long sum small

// The products of a vector with four rows of a weight, of which the last is repeated if there are only `count`.
template <class T> INLINE Four products(const T* vector, const ADAPTER* weight, int64_t width, int64_t count) {
  Four total = {};
  for (int64_t start = 0; start < width; start += PIECE) {
    Vec sums[4] = {};
    for_vectors(least(PIECE, width - start), [&](int64_t i, int n) ALWAYS_INLINE {
      Vec v = load(vector + start + i, n);
      if constexpr (!__is_same(T, MATMUL)) v = round_to<MATMUL>(v);
#pragma GCC unroll 4
      for (int j = 0; j < 4; j++) {
        Vec w = load(weight + least(j, count - 1) * width + start + i, n);
        sums[j] = add_product(sums[j], v, __is_same(ADAPTER, MATMUL) ? w : round_to<MATMUL>(w));
      }
    });
    total += sum_lanes_of_each(sums[0], sums[1], sums[2], sums[3]);
  }
  return total;
}

// Those with `count` rows, of at most LANES.
template <class T> INLINE Vec each_product(const T* vector, const ADAPTER* weight, int64_t width, int count) {
  Four fours[LANES / 4] = {};
  for (int j = 0; j < count; j += 4) fours[j / 4] = products(vector, weight + j * width, width, count - j);
  Vec all;
  memcpy(&all, fours, sizeof all);
  return all;
}

struct Add {
  const X* x;
  const BASE* base;
  const ADAPTER* a;
  const ADAPTER* b;
  BASE* out;
  double scale;
  int64_t rows, width, rank, size, threads;
};

extern "C" int add(const Add& call) {
  MATMUL* low = (MATMUL*)malloc(call.rows * call.rank * sizeof(MATMUL));
  if (!low) return 1;
  int threads = useful_threads(call.rows * call.rank * (call.width + call.size) / LANES, call.threads);
  in_parallel(count_of(call.rank, LANES) * call.rows, threads, [&](int64_t first, int64_t last, int) {
    for (int64_t item = first; item < last; item++) {
      int64_t row = item % call.rows, i = item / call.rows * LANES, n = least(LANES, call.rank - i);
      store(low + row * call.rank + i, each_product(call.x + row * call.width, call.a + i * call.width, call.width, n), n);
    }
  });
  in_parallel(count_of(call.size, LANES), threads, [&](int64_t first, int64_t last, int) {
    for (int64_t i = first * LANES; i < last * LANES; i += LANES)
      for (int64_t row = 0, n = least(LANES, call.size - i); row < call.rows; row++) {
        Vec update = round_to<MATMUL>(each_product(low + row * call.rank, call.b + i * call.rank, call.rank, n));
        Vec scaled = round_to<MATMUL>(update * float(call.scale));
        store(call.out + row * call.size + i, load(call.base + row * call.size + i, n) + scaled, n);
      }
  });
  free(low);
  return 0;
}
