// The gated delta rule for a few new tokens. Q, A, A_LOG, DT_BIAS and STATES are storage types. A thread takes a head
// through all its tokens, so that the state comes from memory once.
#include "simd.h"

constexpr int WIDEST = 256;  // head

template <class T> INLINE float scalar(const T* p) { return load(p, 1)[0]; }

INLINE float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

INLINE void normalize(const Q* x, int64_t width, float eps, float scale, float* out) {
  Vec squares = {};
  for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE { squares = add_product(squares, load(x + i, n), load(x + i, n)); });
  float inverse = 1 / __builtin_sqrtf(sum_lanes(squares) + eps);
  for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE { store(out + i, load(x + i, n) * inverse * scale, n); });
}

struct Forward {
  const Q* q;
  const Q* k;
  const Q* v;
  const A* a;
  const A* b;
  const A_LOG* a_log;
  const DT_BIAS* dt_bias;
  STATES* states;
  const int64_t* last;
  Q* out;
  double scale, eps;
  int64_t rows, tokens, slots, heads, heads_per_key, key_dim, value_dim, q_stride, k_stride, v_stride, threads;
};

// `token` counts through all rows. `after` may be `before`.
static void advance(const Forward& call, int64_t token, int64_t head, const STATES* before, STATES* after) {
  const int64_t key_dim = call.key_dim, value_dim = call.value_dim, gate = token * call.heads + head;
  float q[WIDEST], k[WIDEST];
  normalize(call.q + token * call.q_stride + head / call.heads_per_key * key_dim, key_dim, call.eps, call.scale, q);
  normalize(call.k + token * call.k_stride + head / call.heads_per_key * key_dim, key_dim, call.eps, 1, k);
  float step = softplus(scalar(call.a + gate) + scalar(call.dt_bias + head));
  const Vec decay = splat(__builtin_expf(-__builtin_expf(scalar(call.a_log + head)) * step));
  const Vec strength = round_to<A>(splat(1 / (1 + __builtin_expf(-scalar(call.b + gate)))));

  Vec recalled[WIDEST / LANES] = {}, update[WIDEST / LANES], out[WIDEST / LANES] = {};
  for (int64_t i = 0; i < key_dim; i++) {
    const Vec key = splat(k[i]);
    for_vectors(value_dim, [&](uint64_t j, int n) ALWAYS_INLINE {
      recalled[j / LANES] = add_product(recalled[j / LANES], load(before + i * value_dim + j, n), key);
    });
  }
  const Q* v = call.v + token * call.v_stride + head * value_dim;
  for_vectors(value_dim, [&](uint64_t j, int n) ALWAYS_INLINE { update[j / LANES] = (load(v + j, n) - recalled[j / LANES] * decay) * strength; });
  for (int64_t i = 0; i < key_dim; i++) {
    const Vec key = splat(k[i]), query = splat(q[i]);
    for_vectors(value_dim, [&](uint64_t j, int n) ALWAYS_INLINE {
      Vec state = add_product(load(before + i * value_dim + j, n) * decay, key, update[j / LANES]);
      out[j / LANES] = add_product(out[j / LANES], state, query);
      store(after + i * value_dim + j, state, n);
    });
  }
  for_vectors(value_dim, [&](uint64_t j, int n) ALWAYS_INLINE { store(call.out + gate * value_dim + j, out[j / LANES], n); });
}

extern "C" int forward(const Forward& call) {
  for (int64_t row = 0; call.last && row < call.rows; row++)
    if (call.last[row] < 0 || call.last[row] >= call.slots) return 2;
  const int64_t head_size = call.key_dim * call.value_dim, slot_size = call.heads * head_size;
  int threads = useful_threads(call.rows * call.tokens * slot_size, call.threads);
  in_parallel(call.rows * call.heads, threads, [&](int64_t first, int64_t last, int) {
    for (int64_t item = first; item < last; item++) {
      int64_t row = item / call.heads, head = item % call.heads, slot = call.last ? call.last[row] : 0;
      STATES* slots = call.states + row * call.slots * slot_size + head * head_size;
      for (int64_t token = 0; token < call.tokens; slot = token++)
        advance(call, row * call.tokens + token, head, slots + slot * slot_size, slots + token * slot_size);
    }
  });
  return 0;
}
