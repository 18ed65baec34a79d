// X is the logits' storage type. A row stays in the second cache over its passes.
#include "exponential.h"
#include "sums.h"

struct Call {
  const X* logits;
  const int64_t* labels;
  const float* grad_output;  // null in the forward
  void* out;              // the forward's results in fp32, or the gradient in X
  double scale;
  int64_t rows, vocab_size, stride, entropy, threads;
};

constexpr float INFINITE = __builtin_inff(), NEGLIGIBLE = -60;

INLINE Vec load_logits(const X* p, int n) {
  Vec x = load(p, n);
  for (int lane = n; lane < LANES; lane++) x[lane] = -INFINITE;
  return x;
}

INLINE float largest_of(const X* x, int64_t vocab_size) {
  Vec lanes = splat(-INFINITE);
  for_vectors(vocab_size, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec next = load_logits(x + i, n);
    lanes = next > lanes ? next : lanes;
  });
  float largest = lanes[0];
  for (int lane = 1; lane < LANES; lane++) largest = lanes[lane] > largest ? lanes[lane] : largest;
  return largest;
}

static void one_row(const Call call, int64_t row) {
  const X* x = call.logits + row * call.stride;
  int64_t label = call.labels[row], results = 1 + call.entropy;
  float* out = (float*)call.out + row * results;
  X* dx = (X*)call.out + row * call.vocab_size;
  if (label < 0) return void(call.grad_output ? memset(dx, 0, call.vocab_size * sizeof(X)) : memset(out, 0, results * sizeof(float)));

  // z stays finite, so that a forbidden token adds no 0 * inf, and e^z clear of the slow subnormals. A NaN is kept.
  float largest = largest_of(x, call.vocab_size), scale = call.scale;
  auto exponent = [=](int64_t i, int n) ALWAYS_INLINE {
    Vec z = (load_logits(x + i, n) - largest) * scale;
    return z < NEGLIGIBLE ? splat(NEGLIGIBLE) : z;
  };
  auto power = [](Vec z) ALWAYS_INLINE { return z == NEGLIGIBLE ? Vec{} : exp_of_negative(-z, 0); };
  double total = sum_row(call.vocab_size, [=](int64_t i, int n) ALWAYS_INLINE { return power(exponent(i, n)); });
  float mean = !call.entropy ? 0 : sum_row(call.vocab_size, [=](int64_t i, int n) ALWAYS_INLINE {
    Vec z = exponent(i, n);
    return z * power(z);
  }) / total;

  if (!call.grad_output) {
    double picked = label < call.vocab_size ? load(x + label, 1)[0] : __builtin_nan("");
    out[0] = __builtin_log(total) - (picked - largest) * call.scale;
    if (call.entropy) out[1] = __builtin_log(total) - mean;
    return;
  }
  float of_loss = call.grad_output[row * results] * call.scale, inverse = 1 / total;
  float of_entropy = call.entropy ? call.grad_output[row * results + 1] * call.scale : 0;
  auto write = [=](int64_t i, int n, float wanted) ALWAYS_INLINE {
    Vec z = exponent(i, n), probability = power(z) * inverse;
    store(dx + i, of_loss * (probability - wanted) - of_entropy * probability * (z - mean), n);
  };
  for_vectors(call.vocab_size, [=](int64_t i, int n) ALWAYS_INLINE { write(i, n, 0); });
  if (label < call.vocab_size) write(label, 1, 1);
}

extern "C" void cross_entropy(const Call& call) {
  if (call.grad_output) prefer_huge_pages((X*)call.out, call.rows * call.vocab_size);
  // In turns, since the labelled rows usually lie together.
  int threads = useful_threads(call.rows * call.vocab_size, call.threads);
  in_parallel(threads, threads, [&](int64_t, int64_t, int part) {
    for (int64_t row = part; row < call.rows; row += threads) one_row(call, row);
  });
}
