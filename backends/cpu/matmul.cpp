// c = a @ b.T + bias, summed in fp32. X is the storage type of a, b and bias, and OUT that of c.
// Blocks of a and b are widened as they are needed, so no copy of a whole matrix is ever made.
#include <stdlib.h>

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

// ---- A few rows of a: each row of b is read once, straight from memory.

constexpr int FEW_ROWS = sizeof(X) == 4 ? 16 : 8, STREAMS = 6;
// In fp32 the rows of b are taken in stretches, which stay in the first cache and keep the sums short and so accurate.
constexpr int64_t STRETCH = sizeof(X) == 4 ? 512 : INT64_MAX;

// The same stretch of a's rows and of STREAMS rows of b. Those lie far apart, and each moves on to the next: the
// processor then fetches all the streams ahead, a third faster than it does neighbouring rows.
struct Stretch {
  const float* a;
  const X* b[STREAMS];
  int64_t a_row, length;
};

// Adds to the `totals` of ROWS rows of a, from `i` on, with COLUMNS streams, from `j` on.
template <int ROWS, int COLUMNS> INLINE void dot(const Stretch& s, int i, int j, int turn, Vec (*totals)[STREAMS]) {
  const float* a = s.a + i * s.a_row;
  const X *next = s.b[2 * turn % STREAMS] + s.length, *other = s.b[(2 * turn + 1) % STREAMS] + s.length;
  Vec sums[ROWS][COLUMNS] = {};
  for_vectors(s.length, [&](int64_t k, int n) ALWAYS_INLINE {
    // Several calls share a stretch, and memory would idle meanwhile. Each fetches what follows in two streams.
    if (COLUMNS < STREAMS) __builtin_prefetch(next + k, 0, 2), __builtin_prefetch(other + k, 0, 2);
#pragma GCC unroll 16
    for (int p = 0; p < ROWS * COLUMNS; p++) {
      // The longer side goes on the outside, so that the shorter stays in registers.
      int row = ROWS > COLUMNS ? p / COLUMNS : p % ROWS, column = ROWS > COLUMNS ? p % COLUMNS : p / ROWS;
      sums[row][column] = add_product(sums[row][column], load(s.b[j + column] + k, n), load(a + row * s.a_row + k, n));
    }
  });
#pragma GCC unroll 16
  for (int p = 0; p < ROWS * COLUMNS; p++) totals[i + p / COLUMNS][j + p % COLUMNS] += sums[p / COLUMNS][p % COLUMNS];
}

INLINE void dot_all(const Stretch& stretch, int rows, Vec (*totals)[STREAMS]) {
  int i = 0, turn = 0;
  for (; i + 3 <= rows; i += 4)
    for (int j = 0; j < STREAMS; j += 3, turn++)
      i + 4 <= rows ? dot<4, 3>(stretch, i, j, turn, totals) : dot<3, 3>(stretch, i, j, turn, totals);
  if (rows - i == 2) dot<2, STREAMS>(stretch, i, 0, turn, totals);
  if (rows - i == 1) dot<1, STREAMS>(stretch, i, 0, turn, totals);
}

static int few_rows(const Matmul& call) {
  const int64_t a_row = (count_of(call.depth, 16) | 1) * 16;  // an odd number of cache lines, so that rows share no set
  float* a = (float*)aligned_alloc(64, call.m * a_row * sizeof(float));
  if (!a) return 1;
  for (int64_t i = 0; i < call.m; i++)
    for_vectors(call.depth, [&](int64_t k, int n) ALWAYS_INLINE {
      store(a + i * a_row + k, load(call.a.data + i * call.a.row + k, n), n);
    });
  int64_t apart = count_of(call.n, STREAMS);
  in_parallel(apart, useful_threads(call.n * call.depth, call.threads), [&](int64_t first, int64_t last, int) {
    for (int64_t j = first; j < last; j++) {
      Vec totals[FEW_ROWS][STREAMS];
      memset(totals, 0, call.m * sizeof totals[0]);
      for (int64_t k = 0; k < call.depth; k += STRETCH) {
        Stretch stretch{a + k, {}, a_row, least(STRETCH, call.depth - k)};
        for (int s = 0; s < STREAMS; s++) stretch.b[s] = call.b.data + least(j + s * apart, call.n - 1) * call.b.row + k;
        dot_all(stretch, call.m, totals);
      }
      for (int64_t i = 0; i < call.m; i++)
        for (int s = 0; s < STREAMS && j + s * apart < call.n; s++) finish(call, i, j + s * apart, Vec{sum_lanes(totals[i][s])}, 1);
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

// The length of equal pieces, in whole tiles, of which none is longer than `most`.
INLINE int64_t piece(int64_t size, int64_t most, int64_t tile) {
  return count_of(count_of(size, count_of(size, most)), tile) * tile;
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
