// X, TABLE and OUT are storage types. Products are rounded to PRODUCT, as stock's are.
#include "rotation.h"

// An absent k has no heads. The strides are named for a tensor and an axis.
struct Call {
  const X *q, *k;
  const TABLE *cos, *sin;
  OUT *q_out, *k_out;
  int64_t batches, tokens, half, q_heads, k_heads;
  int64_t cos_batch, cos_token, sin_batch, sin_token;
  int64_t q_batch, q_token, q_head, q_out_batch, q_out_token, q_out_head;
  int64_t k_batch, k_token, k_head, k_out_batch, k_out_token, k_out_head;
  int64_t threads;
};

struct Strides {
  int64_t batch, token, head;
};

struct Operand {
  const X* x;
  OUT* out;
  int64_t heads;
  Strides x_strides, out_strides;
};

template <bool BACKWARD> INLINE void rotate_all(const Call& c) {
  const Operand operands[] = {
      {c.q, c.q_out, c.q_heads, {c.q_batch, c.q_token, c.q_head}, {c.q_out_batch, c.q_out_token, c.q_out_head}},
      {c.k, c.k_out, c.k_heads, {c.k_batch, c.k_token, c.k_head}, {c.k_out_batch, c.k_out_token, c.k_out_head}}};
  int64_t positions = c.batches * c.tokens, heads = c.q_heads + c.k_heads;
  for (Operand operand : operands) prefer_huge_pages(operand.out, positions * operand.heads * c.half * 2);
  in_parallel(positions, useful_threads(positions * heads * c.half * 2, c.threads), [&](int64_t first, int64_t last, int) {
    for (int64_t position = first, half = c.half; position < last; position++) {
      int64_t batch = position / c.tokens, token = position % c.tokens;
      auto start = [=](Strides s) { return batch * s.batch + token * s.token; };
      const TABLE *cos = c.cos + start({c.cos_batch, c.cos_token, 0}), *sin = c.sin + start({c.sin_batch, c.sin_token, 0});
      for (Operand operand : operands) {
        const X* x = operand.x + start(operand.x_strides);
        OUT* out = operand.out + start(operand.out_strides);
        for (int64_t head = 0; head < operand.heads; head++)
          rotate_head<BACKWARD, PRODUCT>(x + head * operand.x_strides.head, cos, sin, out + head * operand.out_strides.head, half);
      }
    }
  });
}

extern "C" void forward(const Call& call) { rotate_all<false>(call); }
extern "C" void backward(const Call& call) { rotate_all<true>(call); }
