// Sums along a row, and down the columns, whose error does not grow with their length.
#pragma once
#include <stdlib.h>

#include "simd.h"

// Sums term(offset, lanes) along a row. Short runs keep the rounding error from growing with the width.
template <class Term> INLINE float sum_row(int64_t width, Term term) {
  constexpr int RUN = 8 * LANES;
  double total = 0;
  int64_t i = 0;
  while (i + RUN <= width) {
    Vec sum = {};
    for (int runs = 0; runs < 16 && i + RUN <= width; runs++, i += RUN) {
      auto pair = [&](int j) ALWAYS_INLINE { return term(i + j * LANES, LANES) + term(i + (j + 1) * LANES, LANES); };
      sum += (pair(0) + pair(2)) + (pair(4) + pair(6));
    }
    total += sum_lanes(sum);
  }
  if (i == width) return total;
  Vec rest = {};
  for_vectors(width - i, [&](int64_t j, int n) ALWAYS_INLINE { rest += term(i + j, n); });
  return total + sum_lanes(rest);
}

// The gradients of weights. Each thread adds to a row of fp32, which every so often is carried into doubles.
class ColumnSums {
  int64_t width, parts;
  double* memory;

 public:
  ColumnSums(int64_t width, int parts)
      : width(width), parts(parts), memory((double*)calloc(2 * width * parts + 1, sizeof(double))) {}
  ~ColumnSums() { free(memory); }
  bool has_memory() const { return memory; }
  float* recent(int part) const { return (float*)(memory + (2 * part + 1) * width); }

  void carry(int part) const {
    double* total = memory + 2 * part * width;
    float* row = recent(part);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) total[i] += row[i], row[i] = 0;
  }

  template <class T> void store_to(T* out) const {
    for (int part = 0; part < parts; part++) carry(part);
    float* row = recent(0);
    for (int64_t i = 0; i < width; i++) {
      for (int part = 1; part < parts; part++) memory[i] += memory[2 * part * width + i];
      row[i] = memory[i];
    }
    for_vectors(width, [=](int64_t i, int n) ALWAYS_INLINE { store(out + i, load(row + i, n), n); });
  }
};
