// Sums are unsigned, so that they wrap. Words are signed, as in the reference.
#include "simd.h"

INLINE uint64_t product(int32_t a, int32_t b) { return int64_t(a) * b; }

// Adds the dot products of `size` bytes with the two rows of the key.
INLINE void add_dots(uint64_t* sums, const char* bytes, int64_t size, const int32_t* key, int64_t key_stride) {
  int64_t i = 0;
#if defined(__AVX2__)
  // The multiplication takes every other word. Compilers do not find it, and widen the words first.
  typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));
  auto products = [](Pairs a, Pairs b) ALWAYS_INLINE {
    asm("vpmuldq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  };
  Pairs totals[2] = {};
  for (; 4 * (i + LANES) <= size; i += LANES) {
    Pairs words, keys;
    __builtin_prefetch(bytes + 4 * i + 2048);
    memcpy(&words, bytes + 4 * i, sizeof words);
#pragma GCC unroll 2
    for (int row = 0; row < 2; row++) {
      memcpy(&keys, key + row * key_stride + i, sizeof keys);
      totals[row] += products(words, keys) + products(words >> 32, keys >> 32);
    }
  }
  for (int lane = 0; lane < LANES / 2; lane++) sums[0] += totals[0][lane], sums[1] += totals[1][lane];
#endif
  uint64_t first = 0, second = 0;
  int64_t whole = size / 4;
#pragma omp simd reduction(+ : first, second)
  for (int64_t j = i; j < whole; j++) {
    typedef int32_t Unaligned __attribute__((aligned(1), may_alias));
    int32_t word = ((const Unaligned*)bytes)[j];
    first += product(word, key[j]), second += product(word, key[key_stride + j]);
  }
  if (size % 4) {
    int32_t word = 0;
    memcpy(&word, bytes + 4 * whole, size % 4);
    first += product(word, key[whole]), second += product(word, key[key_stride + whole]);
  }
  sums[0] += first, sums[1] += second;
}

struct Forward {
  const int64_t* spans;
  const int32_t *inner, *outer;
  uint64_t* out;
  int64_t count, pieces, block, piece, threads;
};

extern "C" void forward(const Forward& call) {
  const int64_t *addresses = call.spans, *sizes = addresses + call.count, *earlier = sizes + call.count;
  int64_t bytes = 0;
  for (int64_t span = 0; span < call.count; span++) bytes += sizes[span];
  in_parallel(call.pieces, useful_threads(bytes / 4, call.threads), [&](int64_t first, int64_t last, int) {
    for (int64_t piece = first, span = 0; piece < last; piece++) {
      while (span + 1 < call.count && earlier[span + 1] <= piece) span++;
      int64_t start = (piece - earlier[span]) * call.piece, end = least(start + call.piece, sizes[span]);
      uint64_t total[2] = {};
      for (; start < end; start += call.block) {
        uint64_t sums[2] = {};
        add_dots(sums, (const char*)addresses[span] + start, least(call.block, end - start), call.inner, call.block / 4);
        add_dots(total, (const char*)sums, sizeof sums, call.outer + start / call.block * 8, 4);
      }
      for (int row = 0; row < 2; row++) __atomic_fetch_add(call.out + 2 * span + row, total[row], __ATOMIC_RELAXED);
    }
  });
}
