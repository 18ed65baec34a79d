// c = a @ b.T + bias, summed in fp32. X is the storage type of a, b and bias, and OUT that of c.
// Blocks of a and b are widened as they are needed, so no copy of a whole matrix is ever made.
#include <stdlib.h>

#include <type_traits>
#include <utility>

#include "simd.h"

// Element k of row i is at data[i * row + k * column]. One of the two steps is 1.
struct Call {
  const X *a, *b, *bias;
  OUT* c;
  int64_t a_row, a_column, b_row, b_column;  // strides
  int64_t m, n, depth, accumulate, threads;
};

struct Matrix {
  const X* data;
  int64_t row, column;
};

struct Matmul {
  Matrix a, b;
  const X* bias;  // may be null
  OUT* c;         // contiguous
  int64_t m, n, depth, accumulate, threads;
};

// `n` may be anything: there is no access where it is not positive.
INLINE Vec load_up_to(const X* p, int64_t n) { return n >= LANES ? load(p, LANES) : n > 0 ? load(p, n % LANES) : Vec{}; }

INLINE void finish(const Matmul& call, int64_t i, int64_t j, Vec sum, int n) {
  OUT* c = call.c + i * call.n + j;
  if (call.bias) sum += load(call.bias + j, n);
  store(c, call.accumulate ? sum + load(c, n) : sum, n);
}

// The length of equal pieces, in whole tiles, of which none is longer than `most`.
INLINE int64_t piece(int64_t size, int64_t most, int64_t tile) {
  return count_of(count_of(size, count_of(size, most)), tile) * tile;
}

// ---- A few rows of a: each row of b is read once, straight from memory. A row's result does not depend on the others.

constexpr int FEW_ROWS = 64, GROUP = 4, STREAMS = 6, STEP = 2 * LANES, UNIT = 2 * STEP;
// The rows of b are taken in stretches, which stay in the first cache and keep the sums short and so accurate.
constexpr int64_t STRETCH = 1024 / sizeof(X);

// One of the two vectors in the STEP elements at `p`. Those of bf16 are the even and the odd elements, which are the
// quickest to widen. The order does not matter, since a and b are both read so.
template <int HALF> INLINE Vec load_half(const X* p) {
  if constexpr (!std::is_same_v<X, BFloat16>) return load(p + HALF * LANES, LANES);
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The sums leave no register for a mask, or for keeping the pairs until the other half is due.
  static constexpr Bits upper = {0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000, 0xffff0000};
  const auto& pairs = *(const X(*)[STEP])p;
  Vec v;
  if (HALF) asm("vmovdqu %1, %0; vpand %2, %0, %0" : "=x"(v) : "m"(pairs), "m"(upper));
  else asm("vmovdqu %1, %0; vpslld $16, %0, %0" : "=x"(v) : "m"(pairs));
  return v;
#else
  Bits pairs;
  memcpy(&pairs, p, sizeof pairs);
  return (Vec)(HALF ? pairs & 0xffff0000 : pairs << 16);
#endif
}

// The same stretch of STREAMS rows of b. Those lie far apart, and each moves on to the next: the processor then
// fetches all the streams ahead, a third faster than it does neighbouring rows.
struct Stretch {
  const X* b[STREAMS];
  int64_t length;
};

template <int HALF, int ROWS, int COLUMNS>
INLINE void add_products(Vec (&sums)[ROWS][COLUMNS], const Vec* a, const X* const (&b)[COLUMNS], int64_t k) {
  Vec widened[COLUMNS];
#pragma GCC unroll 16
  for (int p = 0; p < ROWS * COLUMNS; p++) {
    // The longer side goes on the outside, so that the shorter stays in registers.
    int row = ROWS >= COLUMNS ? p / COLUMNS : p % ROWS, column = ROWS >= COLUMNS ? p % COLUMNS : p / ROWS;
    if (row == 0) widened[column] = load_half<HALF>(b[column] + k);
    sums[row][column] = add_product(sums[row][column], widened[column], a[HALF * ROWS + row]);
  }
}

// Adds to the `totals` of a group of ROWS rows of a, with COLUMNS streams from `j` on. Memory would idle while the
// `groups` work on one stretch, so each fetches its share of the next.
template <int ROWS, int COLUMNS>
static __attribute__((noinline)) void dot(const Vec* a, const Stretch& s, int j, int group, int groups, Vec (*totals)[STREAMS]) {
  const X* b[COLUMNS];
#pragma GCC unroll 16
  for (int column = 0; column < COLUMNS; column++) b[column] = s.b[j + column];
  Vec sums[ROWS][COLUMNS] = {};
  constexpr int LINE = 64 / sizeof(X), LINES = (UNIT + LINE - 1) / LINE;
  int64_t pace = UNIT / groups, ahead = s.length + s.length * group / groups;
  for (int64_t k = 0; k < s.length; k += UNIT, a += 4 * ROWS, ahead += pace) {
    if (ROWS > 2 || groups > 1) {
#pragma GCC unroll 32
      for (int p = 0; p < COLUMNS * LINES; p++) __builtin_prefetch(b[p / LINES] + ahead + p % LINES * LINE, 0, 2);
    } else {  // one or two rows keep memory busy as it is, and gain only from the next few lines
#pragma GCC unroll 32
      for (int p = 0; p < COLUMNS * LINES; p++) __builtin_prefetch(b[p / LINES] + k + (5 + p % LINES) * LINE, 0, 3);
    }
    add_products<0>(sums, a, b, k);
    add_products<1>(sums, a, b, k);
    add_products<0>(sums, a + 2 * ROWS, b, k + STEP);
    add_products<1>(sums, a + 2 * ROWS, b, k + STEP);
  }
#pragma GCC unroll 16
  for (int p = 0; p < ROWS * COLUMNS; p++) totals[p / COLUMNS][j + p % COLUMNS] += sums[p / COLUMNS][p % COLUMNS];
}

// `a` is the stretch's part of what `widen_rows` has made.
INLINE void dot_all(const Vec* a, const Stretch& s, int rows, Vec (*totals)[STREAMS]) {
  const int groups = count_of(rows, GROUP);
  for (int group = 0; group < groups; group++, a += GROUP * s.length / LANES, totals += GROUP) {
    const int height = least(GROUP, rows - group * GROUP);
    if (height == 1) dot<1, STREAMS>(a, s, 0, group, groups, totals);
    if (height == 2) dot<2, STREAMS>(a, s, 0, group, groups, totals);
    for (int j = 0; height > 2 && j < STREAMS; j += 3) (height == 3 ? dot<3, 3> : dot<4, 3>)(a, s, j, group, groups, totals);
  }
}

// Writes `length` elements of each row, `row` apart, in the order in which `dot_all` reads them.
static void widen_rows(Vec* out, const X* a, int64_t row, int rows, int64_t length) {
  for (int first = 0; first < rows; first += GROUP) {
    const int height = least(GROUP, rows - first);
    for (int64_t k = 0; k < length; k += STEP, out += 2 * height)
      for (int i = 0; i < height; i++) {
        out[i] = load_half<0>(a + (first + i) * row + k);
        out[height + i] = load_half<1>(a + (first + i) * row + k);
      }
  }
}

static int few_rows(const Matmul& call) {
  // What is left of a row after its whole units is copied, and filled up with zeros.
  const int64_t rest = call.depth % UNIT, whole = call.depth - rest, stretch = whole ? piece(whole, STRETCH, UNIT) : 0;
  const int rows = call.m;
  Vec* a = (Vec*)aligned_alloc(64, rows * (whole + UNIT) * sizeof(float));
  if (!a) return 1;
  for (int64_t k = 0; k < whole; k += stretch)
    widen_rows(a + rows * k / LANES, call.a.data + k, call.a.row, rows, least(stretch, whole - k));
  if (rest) {
    X ends[FEW_ROWS][UNIT] = {};
    for (int i = 0; i < rows; i++) memcpy(ends[i], call.a.data + i * call.a.row + whole, rest * sizeof(X));
    widen_rows(a + rows * whole / LANES, ends[0], UNIT, rows, UNIT);
  }
  in_parallel(call.n, useful_threads(call.n * call.depth, call.threads), [&](int64_t first, int64_t last, int) {
    const int64_t apart = count_of(last - first, STREAMS);
    float results[FEW_ROWS][STREAMS][LANES];
    X ends[STREAMS][UNIT] = {};
    for (int64_t j = 0; j < apart; j++) {
      Vec totals[FEW_ROWS][STREAMS];
      for (int i = 0; i < rows; i++)
#pragma GCC unroll 16
        for (int s = 0; s < STREAMS; s++) totals[i][s] = Vec{};
      Stretch part;
      for (int s = 0; s < STREAMS; s++) part.b[s] = call.b.data + least(first + s * apart + j, last - 1) * call.b.row;
      for (int64_t k = 0; k < whole; k += stretch) {
        part.length = least(stretch, whole - k);
        dot_all(a + rows * k / LANES, part, rows, totals);
        for (int s = 0; s < STREAMS; s++) part.b[s] += part.length;
      }
      if (rest) {
        for (int s = 0; s < STREAMS; s++) part.b[s] = (X*)memcpy(ends[s], part.b[s], rest * sizeof(X));
        part.length = UNIT;
        dot_all(a + rows * whole / LANES, part, rows, totals);
      }
      const int lane = j % LANES;
      for (int i = 0; i < rows; i++) {
        const Vec* t = totals[i];
        const Four low = sum_lanes_of_each(t[0], t[1], t[2], t[3]), high = sum_lanes_of_each(t[4], t[5], t[4], t[5]);
#pragma GCC unroll 16
        for (int s = 0; s < STREAMS; s++) results[i][s][lane] = (s < 4 ? low : high)[s % 4];
      }
      if (lane + 1 < LANES && j + 1 < apart) continue;
      for (int s = 0; s < STREAMS; s++) {
        const int64_t column = first + s * apart + j - lane;
        for (int i = 0; i < rows; i++)
          for_vectors(least(lane + 1, last - column), [&](int64_t, int n) ALWAYS_INLINE {
            finish(call, i, column, load(results[i][s], n), n);
          });
      }
    }
  });
  free(a);
  return 0;
}

// ---- Many rows: a thread takes a block of c, and goes through it in tiles whose sums fill the registers.

constexpr int TILE_ROWS = LANES == 4 ? 4 : 3 * LANES / 4, TILE_COLUMNS = 2 * LANES;
// A tile's columns of b stay in the first cache, and a band of a in the second.
constexpr int DEPTH = 256, BAND = 16 * TILE_ROWS, BLOCK_ROWS = 576, BLOCK_COLUMNS = 512;

struct Scratch {
  float a[BAND * DEPTH + LANES], b[BLOCK_COLUMNS * DEPTH], c[BLOCK_ROWS * BLOCK_COLUMNS];
};

template <int FROM, size_t... LANE> INLINE Vec zip(Vec a, Vec b, std::index_sequence<LANE...>) {
  return Vec{(LANE % 2 ? b : a)[FROM + LANE / 2]...};
}

INLINE void transpose(Vec (&v)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Vec zipped[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = zip<0>(v[i], v[i + LANES / 2], std::make_index_sequence<LANES>());
      zipped[2 * i + 1] = zip<LANES / 2>(v[i], v[i + LANES / 2], std::make_index_sequence<LANES>());
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) v[i] = zipped[i];
  }
}

// Widens `rows` rows from `i` on into panels of [DEPTH][WIDE], with zeros past the last row. A panel narrower than
// a vector is written in order, so that each store mends the overshoot of the one before.
template <int WIDE> static void pack(float* panels, Matrix m, int64_t i, int64_t rows, int64_t first, int64_t depth) {
  const X* data = m.data + i * m.row + first * m.column;
  constexpr int STEP = WIDE < LANES ? WIDE : LANES;
  for (int64_t r = 0; r < count_of(rows, WIDE) * WIDE; r += STEP) {
    float* out = panels + r / WIDE * WIDE * DEPTH + r % WIDE;
    if (m.column != 1) {
      for (int64_t k = 0; k < depth; k++) {
        __builtin_prefetch(data + k * m.column + r + 64, 0, 2);
        store(out + k * WIDE, load_up_to(data + k * m.column + r, rows - r), LANES);
      }
      continue;
    }
    for (int64_t k = 0; k < depth; k += LANES) {
      Vec v[LANES] = {};
#pragma GCC unroll 16
      for (int lane = 0; lane < STEP; lane++) {
        if (k % 32 == 0) __builtin_prefetch(data + (r + STEP + lane) * m.row + k, 0, 2);
        if (r + lane < rows) v[lane] = load_up_to(data + (r + lane) * m.row + k, depth - k);
      }
      transpose(v);
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; lane++) store(out + (k + lane) * WIDE, v[lane], LANES);
    }
  }
}

// The rows are spelled out by a pack: with a loop over them, GCC keeps the sums in memory.
template <size_t... R>
static __attribute__((noinline)) void multiply_tile(const float* a, const float* b, Vec* c, int64_t depth, bool is_first, std::index_sequence<R...>) {
  Vec left[] = {(void(R), Vec{})...}, right[] = {(void(R), Vec{})...};
  (__builtin_prefetch(c + 2 * R, 1), ...);
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; k++, a += TILE_ROWS, b += TILE_COLUMNS) {
    Vec b_left = load(b, LANES), b_right = load(b + LANES, LANES);
    ((left[R] = add_product(left[R], splat(a[R]), b_left), right[R] = add_product(right[R], splat(a[R]), b_right)), ...);
  }
  if (!is_first) ((left[R] += c[2 * R], right[R] += c[2 * R + 1]), ...);
  ((c[2 * R] = left[R], c[2 * R + 1] = right[R]), ...);
}

static void multiply_block(const Matmul& call, Scratch& scratch, int64_t i, int64_t rows, int64_t j, int64_t columns) {
  for (int64_t k = 0; k < call.depth; k += DEPTH) {
    int64_t depth = least(DEPTH, call.depth - k);
    Vec* tile = (Vec*)scratch.c;
    pack<TILE_COLUMNS>(scratch.b, call.b, j, columns, k, depth);
    for (int64_t band = 0; band < rows; band += BAND) {
      int64_t height = least(BAND, rows - band);
      pack<TILE_ROWS>(scratch.a, call.a, i + band, height, k, depth);
      for (int64_t column = 0; column < columns; column += TILE_COLUMNS)
        for (int64_t row = 0; row < height; row += TILE_ROWS, tile += 2 * TILE_ROWS) {
          multiply_tile(scratch.a + row * DEPTH, scratch.b + column * DEPTH, tile, depth, k == 0, std::make_index_sequence<TILE_ROWS>());
          if (k + depth < call.depth) continue;
          for (int r = 0; r < least(TILE_ROWS, height - row); r++)
            for_vectors(least(TILE_COLUMNS, columns - column), [&](int64_t offset, int n) ALWAYS_INLINE {
              finish(call, i + band + row + r, j + column + offset, tile[2 * r + offset / LANES], n);
            });
        }
    }
  }
}

static int many_rows(const Matmul& call) {
  int threads = useful_threads(call.m * call.n * call.depth / 16, call.threads), failed = 0;
  int64_t height = piece(call.m, BLOCK_ROWS, TILE_ROWS), down = count_of(call.m, height), widest = BLOCK_COLUMNS;
  while (widest > 64 && down * count_of(call.n, widest) < 4 * (threads - 1)) widest /= 2;
  int64_t width = piece(call.n, widest, TILE_COLUMNS), blocks = down * count_of(call.n, width), next = 0;
  prefer_huge_pages(call.c, call.m * call.n);
  in_parallel(threads, threads, [&](int64_t, int64_t, int) {
    Scratch* scratch = (Scratch*)aligned_alloc(64, count_of(sizeof(Scratch), 64) * 64);
    if (!scratch) return void(__atomic_store_n(&failed, 1, __ATOMIC_RELAXED));
    for (int64_t block; (block = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < blocks;) {
      int64_t i = block % down * height, j = block / down * width;
      multiply_block(call, *scratch, i, least(height, call.m - i), j, least(width, call.n - j));
    }
    free(scratch);
  });
  return failed;
}

// Returns 0, or 1 for lack of memory.
extern "C" int multiply(const Call& c) {
  const Matmul call{{c.a, c.a_row, c.a_column}, {c.b, c.b_row, c.b_column}, c.bias, c.c, c.m, c.n, c.depth, c.accumulate, c.threads};
  return call.m <= FEW_ROWS && call.a.column == 1 && call.b.column == 1 ? few_rows(call) : many_rows(call);
}
