// X, WEIGHT and TABLE are the inputs' storage types. NORMED is that of the norm's result, and OUT the rotation's.
// ZERO_CENTRED scales by 1 + weight, and only the first 2 * half elements of a head may then turn.
#include "rotation.h"
#include "sums.h"

// The forward writes q_out and k_out. The backward reads their gradients, and writes the other three.
struct Call {
  const X *q, *k;
  const WEIGHT *q_weight, *k_weight;
  const TABLE *cos, *sin;
  OUT *q_out, *k_out;
  const OUT *grad_q_out, *grad_k_out;
  X *grad_q, *grad_k;
  WEIGHT* grad_weights;  // q's and then k's, or null if they are not needed
  double eps;
  int64_t tokens, table_rows, width, half, q_heads, k_heads, q_stride, k_stride, q_head_stride, k_head_stride, threads;
};

// The same, for loops over q and k.
struct Pairs : Call {
  const X* x[2] = {q, k};
  const WEIGHT* weight[2] = {q_weight, k_weight};
  OUT* out[2] = {q_out, k_out};
  const OUT* grad_out[2] = {grad_q_out, grad_k_out};
  X* grad_x[2] = {grad_q, grad_k};
  int64_t heads[2] = {q_heads, k_heads}, stride[2] = {q_stride, k_stride}, head_stride[2] = {q_head_stride, k_head_stride};
};

constexpr int WIDEST = 2048, HEADS_AT_ONCE = 8;

INLINE Vec scale_of(const WEIGHT* weight, int n) { return ZERO_CENTRED ? 1 + load(weight, n) : load(weight, n); }

template <class In, class Out> INLINE void copy_unturned(const Pairs& call, const In* x, Out* y) {
  int64_t first = 2 * call.half;
  if (ZERO_CENTRED) for_vectors(call.width - first, [=](int64_t i, int n) ALWAYS_INLINE { store(y + first + i, load(x + first + i, n), n); });
}

// Calls body(which, x, offset in a contiguous tensor, scale) for each head of a token. The scales of several heads
// are worked out together, so that none waits for its square root.
template <class Body> INLINE void for_heads(const Pairs& call, int64_t token, Body body) {
  int64_t width = call.width;
  for (int which = 0; which < 2; which++) {
    for (int64_t first = 0, heads = call.heads[which]; first < heads; first += HEADS_AT_ONCE) {
      int64_t head_stride = call.head_stride[which];
      const X* x = call.x[which] + token * call.stride[which] + first * head_stride;
      int count = heads - first < HEADS_AT_ONCE ? heads - first : HEADS_AT_ONCE;
      float scales[HEADS_AT_ONCE];
      for (int head = 0; head < count; head++) {
        float squares = sum_row(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec v = load(x + head * head_stride + i, n);
          return v * v;
        });
        scales[head] = 1 / __builtin_sqrtf(squares / width + float(call.eps));
      }
      for (int head = 0; head < count; head++) body(which, x + head * head_stride, (token * heads + first + head) * width, scales[head]);
    }
  }
}

INLINE int threads_for(const Pairs& call) {
  return useful_threads(call.tokens * (call.heads[0] + call.heads[1]) * call.width, call.threads);
}

extern "C" void forward(const Call& arguments) {
  const Pairs shared{arguments};
  int64_t width = shared.width;
  for (int which = 0; which < 2; which++) prefer_huge_pages(shared.out[which], shared.tokens * shared.heads[which] * width);
  in_parallel(shared.tokens, threads_for(shared), [&](int64_t first, int64_t last, int) {
    const Pairs call = shared;  // which no store can alias, so that it stays in registers
    for (int64_t token = first; token < last; token++) {
      int64_t table = token % call.table_rows * 2 * call.half;
      for_heads(call, token, [&](int which, const X* x, int64_t offset, float scale) ALWAYS_INLINE {
        float normed[WIDEST];
        for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec unit = load(x + i, n) * scale;
          store(normed + i, round_to<NORMED>((ZERO_CENTRED ? unit : round_to<X>(unit)) * scale_of(call.weight[which] + i, n)), n);
        });
        rotate_head<false, OUT>(normed, call.cos + table, call.sin + table, call.out[which] + offset, call.half);
        copy_unturned(call, normed, call.out[which] + offset);
      });
    }
  });
}

// Returns 0, or 1 for lack of memory.
extern "C" int backward(const Call& arguments) {
  const Pairs shared{arguments};
  int64_t width = shared.width;
  for (int which = 0; which < 2; which++) prefer_huge_pages(shared.grad_x[which], shared.tokens * shared.heads[which] * width);
  ColumnSums sums(2 * width, threads_for(shared));
  if (!sums.has_memory()) return 1;
  in_parallel(shared.tokens, threads_for(shared), [&](int64_t first, int64_t last, int part) {
    const Pairs call = shared;
    for (int64_t token = first; token < last; token++) {
      int64_t table = token % call.table_rows * 2 * call.half;
      for_heads(call, token, [&](int which, const X* x, int64_t offset, float scale) ALWAYS_INLINE {
        float grad_normed[WIDEST], *grad_weight = sums.recent(part) + which * width;
        rotate_head<true, float>(call.grad_out[which] + offset, call.cos + table, call.sin + table, grad_normed, call.half);
        copy_unturned(call, call.grad_out[which] + offset, grad_normed);
        float along_x = sum_row(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec product = load(grad_normed + i, n) * (load(x + i, n) * scale);
          store(grad_weight + i, load(grad_weight + i, n) + product, n);
          return product * scale_of(call.weight[which] + i, n);
        }) / width;
        for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE {
          Vec scaled = load(grad_normed + i, n) * scale_of(call.weight[which] + i, n);
          store(call.grad_x[which] + offset + i, (scaled - load(x + i, n) * scale * along_x) * scale, n);
        });
      });
      sums.carry(part);
    }
  });
  if (shared.grad_weights) sums.store_to(shared.grad_weights);
  return 0;
}
