// A delta net's convolution for a few new tokens. X, WEIGHT and STATES are storage types. A lane holds a channel.
#include "exponential.h"

constexpr int WIDEST = 8;  // window

template <class T> INLINE Vec load_apart(const T* p, int64_t stride, int n) {
  T dense[LANES] = {};
  for (int i = 0; i < n; i++) dense[i] = p[i * stride];
  return load(dense, LANES);
}

template <class T> INLINE void store_apart(T* p, int64_t stride, Vec v, int n) {
  T dense[LANES];
  store(dense, v, LANES);
  for (int i = 0; i < n; i++) p[i * stride] = dense[i];
}

struct Forward {
  const X* x;
  const WEIGHT* weight;
  STATES* states;
  const int64_t* last;
  X* out;
  int64_t rows, tokens, slots, channels, window, channel_stride, tap_stride, threads;
};

static void convolve(const Forward& call, int64_t row, int64_t channel) {
  const int64_t window = call.window, slot_size = call.channels * window;
  const int n = least(LANES, call.channels - channel);
  STATES* slots = call.states + row * call.slots * slot_size + channel * call.channel_stride;
  const STATES* start = slots + (call.last ? call.last[row] : 0) * slot_size;
  Vec inputs[WIDEST + 1], weights[WIDEST];
  for (int j = 0; j < window; j++) {
    inputs[j] = load_apart(start + j * call.tap_stride, call.channel_stride, n);
    weights[j] = load_apart(call.weight + channel * window + j, window, n);
  }
  for (int64_t token = 0; token < call.tokens; token++) {
    int64_t at = (row * call.tokens + token) * call.channels + channel;
    inputs[window] = load(call.x + at, n);
    Vec sum = {};
    for (int j = 0; j < window; j++) {
      inputs[j] = inputs[j + 1];
      sum = add_product(sum, inputs[j], weights[j]);
      store_apart(slots + token * slot_size + j * call.tap_stride, call.channel_stride, inputs[j], n);
    }
    sum = round_to<WEIGHT>(sum);
    store(call.out + at, round_to<WEIGHT>(sum / inverse_sigmoid(sum)), n);
  }
}

extern "C" int forward(const Forward& call) {
  for (int64_t row = 0; call.last && row < call.rows; row++)
    if (call.last[row] < 0 || call.last[row] >= call.slots) return 2;
  int64_t vectors = count_of(call.channels, LANES);
  int threads = useful_threads(call.rows * call.tokens * call.channels * call.window, call.threads);
  in_parallel(call.rows * vectors, threads, [&](int64_t first, int64_t last, int) {
    for (int64_t item = first; item < last; item++) convolve(call, item / vectors, item % vectors * LANES);
  });
  return 0;
}
