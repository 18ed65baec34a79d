// X, WEIGHT and TABLE are the inputs' storage types. NORMED is the wider of the first two, and OUT the widest.
#include "rotation.h"
#include "sums.h"

// Of each pair, the first is q's and the second k's. The forward has no `dy` and no `dweights`.
struct Call {
  const OUT* dy[2];
  const X* x[2];
  const WEIGHT* weight[2];
  const TABLE *cos, *sin;
  void* result[2];
  WEIGHT* dweights;  // null if they are not needed
  double eps;
  int64_t tokens, table_rows, half, heads[2], step[2], threads;
};

constexpr int WIDEST = 2048, HEADS_AT_ONCE = 8;

// Calls body(which, x, offset in a contiguous tensor, scale) for each head of a token. The scales of several heads
// are worked out together, so that none waits for its square root.
template <class Body> INLINE void for_heads(const Call& call, int64_t token, Body body) {
  int64_t width = 2 * call.half;
  for (int which = 0; which < 2; which++) {
    for (int64_t first = 0, heads = call.heads[which]; first < heads; first += HEADS_AT_ONCE) {
      const X* x = call.x[which] + token * call.step[which] + first * width;
      int count = heads - first < HEADS_AT_ONCE ? heads - first : HEADS_AT_ONCE;
      float scales[HEADS_AT_ONCE];
      for (int head = 0; head < count; head++) {
        float squares = sum_row(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec v = load(x + head * width + i, n);
          return v * v;
        });
        scales[head] = 1 / __builtin_sqrtf(squares / width + float(call.eps));
      }
      for (int head = 0; head < count; head++) body(which, x + head * width, (token * heads + first + head) * width, scales[head]);
    }
  }
}

INLINE int threads_for(const Call& call) {
  return useful_threads(call.tokens * (call.heads[0] + call.heads[1]) * 2 * call.half, call.threads);
}

extern "C" void forward(const Call& shared) {
  int64_t width = 2 * shared.half;
  for (int which = 0; which < 2; which++) prefer_huge_pages((OUT*)shared.result[which], shared.tokens * shared.heads[which] * width);
  in_parallel(shared.tokens, threads_for(shared), [&](int64_t first, int64_t last, int) {
    const Call call = shared;  // which no store can alias, so that it stays in registers
    for (int64_t token = first; token < last; token++) {
      int64_t table = token % call.table_rows * width;
      for_heads(call, token, [&](int which, const X* x, int64_t offset, float scale) ALWAYS_INLINE {
        float normed[WIDEST];
        for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE {
          store(normed + i, round_to<NORMED>(round_to<X>(load(x + i, n) * scale) * load(call.weight[which] + i, n)), n);
        });
        rotate_head<false, OUT>(normed, call.cos + table, call.sin + table, (OUT*)call.result[which] + offset, call.half);
      });
    }
  });
}

// Returns 0, or 1 for lack of memory.
extern "C" int backward(const Call& shared) {
  int64_t width = 2 * shared.half;
  for (int which = 0; which < 2; which++) prefer_huge_pages((X*)shared.result[which], shared.tokens * shared.heads[which] * width);
  ColumnSums sums(2 * width, threads_for(shared));
  if (!sums.has_memory()) return 1;
  in_parallel(shared.tokens, threads_for(shared), [&](int64_t first, int64_t last, int part) {
    const Call call = shared;
    for (int64_t token = first; token < last; token++) {
      int64_t table = token % call.table_rows * width;
      for_heads(call, token, [&](int which, const X* x, int64_t offset, float scale) ALWAYS_INLINE {
        float dnormed[WIDEST], *dweight = sums.recent(part) + which * width;
        rotate_head<true, float>(call.dy[which] + offset, call.cos + table, call.sin + table, dnormed, call.half);
        float along_x = sum_row(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec product = load(dnormed + i, n) * (load(x + i, n) * scale);
          store(dweight + i, load(dweight + i, n) + product, n);
          return product * load(call.weight[which] + i, n);
        }) / width;
        for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec scaled = load(dnormed + i, n) * load(call.weight[which] + i, n);
          store((X*)call.result[which] + offset + i, (scaled - load(x + i, n) * scale * along_x) * scale, n);
        });
      });
      sums.carry(part);
    }
  });
  if (shared.dweights) sums.store_to(shared.dweights);
  return 0;
}
