// X and WEIGHT are the inputs' storage types, and OUT is the wider of the two.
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

INLINE float inverse_rms(const X* x, int64_t width, float eps) {
  float squares = sum_row(width, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec v = load(x + i, n);
    return v * v;
  });
  return 1 / __builtin_sqrtf(squares / width + eps);
}

struct Forward {
  const X* x;
  const WEIGHT* weight;
  OUT* y;
  double eps;
  int64_t rows, width, x_step, threads;
};

extern "C" void forward(const Forward& call) {
  prefer_huge_pages(call.y, call.rows * call.width);
  in_parallel(call.rows, useful_threads(call.rows * call.width, call.threads), [&](int64_t first, int64_t last, int) {
    const WEIGHT* weight = call.weight;
    int64_t width = call.width;
    // Summing only reads and scaling only writes. Fetching ahead while scaling keeps memory busy both ways.
    int64_t rows_ahead = 2 + 2048 / (width * sizeof(X));
    // Each scale is started a row early, so that narrow rows do not wait for its square root.
    float next_scale = first < last ? inverse_rms(call.x + first * call.x_step, width, call.eps) : 0;
    for (int64_t row = first; row < last; row++) {
      const X* x = call.x + row * call.x_step;
      OUT* y = call.y + row * width;
      float scale = next_scale;
      if (row + 1 < last) next_scale = inverse_rms(x + call.x_step, width, call.eps);
      const X* later = x + rows_ahead * call.x_step;
      for_vectors(width, [=](int64_t i, int n) ALWAYS_INLINE {
        __builtin_prefetch(later + i, 0, 2);
        store(y + i, round_to<X>(load(x + i, n) * scale) * load(weight + i, n), n);
      });
    }
  });
}

// A thread sums the weight's gradient in fp32 over this many rows, and those sums in double.
constexpr int ROWS_PER_SUM = 32;

struct Backward {
  const OUT* dy;
  const X* x;
  const WEIGHT* weight;
  X* dx;
  WEIGHT* dweight;  // null if it is not needed
  double eps;
  int64_t rows, width, dy_step, x_step, threads;
};

// Returns 0, or 1 for lack of memory.
extern "C" int backward(const Backward& call) {
  const WEIGHT* weight = call.weight;
  WEIGHT* dweight = call.dweight;
  int64_t width = call.width;
  prefer_huge_pages(call.dx, call.rows * width);
  int threads = useful_threads(call.rows * width, call.threads);
  double* scratch = dweight ? (double*)calloc(2 * width * threads, sizeof(double)) : nullptr;
  if (dweight && !scratch) return 1;
  in_parallel(call.rows, threads, [=](int64_t first, int64_t last, int part) {
    double* total = dweight ? scratch + 2 * width * part : nullptr;
    float* recent = dweight ? (float*)(total + width) : nullptr;
    for (int64_t row = first; row < last; row++) {
      const X* x = call.x + row * call.x_step;
      const OUT* dy = call.dy + row * call.dy_step;
      X* dx = call.dx + row * width;
      float scale = inverse_rms(x, width, call.eps);
      float along_x = sum_row(width, [=](int64_t i, int n) ALWAYS_INLINE {
        return load(dy + i, n) * load(weight + i, n) * (load(x + i, n) * scale);
      }) / width;
      for_vectors(width, [=](int64_t i, int n) ALWAYS_INLINE {
        Vec unit = load(x + i, n) * scale, upstream = load(dy + i, n);
        store(dx + i, (upstream * load(weight + i, n) - unit * along_x) * scale, n);
        if (recent) store(recent + i, load(recent + i, n) + upstream * unit, n);
      });
      if (recent && ((row + 1) % ROWS_PER_SUM == 0 || row + 1 == last)) {
#pragma omp simd
        for (int64_t i = 0; i < width; i++) total[i] += recent[i], recent[i] = 0;
      }
    }
  });
  if (!dweight) return 0;
  for (int part = 1; part < threads; part++) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) scratch[i] += scratch[2 * width * part + i];
  }
  float* sums = (float*)(scratch + width);
#pragma omp simd
  for (int64_t i = 0; i < width; i++) sums[i] = scratch[i];
  for_vectors(width, [=](int64_t i, int n) ALWAYS_INLINE { store(dweight + i, load(sums + i, n), n); });
  free(scratch);
  return 0;
}
