// Attention for one new token in each row. Q is the storage type of q and the result, KEY and VALUE those of the caches.
// A row's keys are cut into splits of a fixed length, which threads take one by one and which are then merged in order.
// So a row's result depends neither on the number of threads nor on the other rows.
// With ROUND, the weights are rounded to Q as SDPA rounds them. A training forward has that same error, so it cancels
// between a sampler and its trainer. It depends on the peak that the scores are taken from, so all scores come first.
#include <stdlib.h>

#include <initializer_list>
#include <type_traits>

#include "exponential.h"

struct Call {
  const Q* q;
  const KEY* k;
  const VALUE* v;
  KEY* key_cache;
  VALUE* value_cache;
  const bool* mask;  // true where a key is hidden
  const int64_t *starts, *position;
  Q* out;
  double scale;
  int64_t rows, kv_heads, group, capacity, head_dim, q_stride, k_stride, v_stride, mask_stride, threads;
};

constexpr int SPLIT = 256;
constexpr int BLOCK = 512;  // SDPA takes the highest score so far after each block of so many keys
constexpr float LOWEST = -__builtin_inff();

// What a split gives for one head of q: the sum of the values, each weighted by e^(score - peak).
struct Softmax {
  float peak, total;  // the highest score to the end of its block, and the sum of the weights
};

template <class T> INLINE T larger(T a, T b) { return a > b ? a : b; }

template <class T> INLINE Vec load_as_q(const T* p, int n) {
  return std::is_same_v<T, Q> ? load(p, n) : round_to<Q>(load(p, n));
}

// e^(score - peak). A NaN stays one.
INLINE Vec weight_of(Vec score, float peak) {
  Vec below = peak - score;
  return below > 87 ? Vec{} : exp_of_negative(below, 0);
}

// The same, good to 1e-4, by the cubic of Malossi et al. (2015) with which SDPA makes 16-bit weights on x86. Exact
// weights would round the other way so often that most of what ROUND gains would be lost.
INLINE Vec rough_weight_of(Vec score, float peak) {
  typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
  Vec below = peak - score, power = (below < 87 ? below : Vec{}) * -1.44269504f;
  Vec part = power - __builtin_convertvector(__builtin_convertvector(power, Ints), Vec);
  part = part < 0 ? part + 1 : part;
  // A float's bits are its logarithm to base 2, but for this much.
  Vec excess = splat(-0.07920424f);
  for (float term : {-0.22433837f, 0.3035426f, 1.0703435e-4f}) excess = multiply_add(excess, part, splat(term));
  Vec weight = (Vec) __builtin_convertvector(multiply_add(power - excess, splat(0x1p23f), splat(127 * 0x1p23f)), Ints);
  return below < 87 ? weight : below >= 87 ? Vec{} : below;
}

// As `for_vectors`, with less of the time spent on the loop itself.
template <class Body> INLINE void for_vectors_unrolled(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + 2 * LANES <= width; i += 2 * LANES) body(i, LANES), body(i + LANES, LANES);
  for_vectors(width - i, [&](int64_t rest, int n) ALWAYS_INLINE { body(i + rest, n); });
}

// The scores of four keys for each of HEADS heads.
template <int HEADS> INLINE void score(const float* q, const KEY* const (&keys)[4], int64_t head_dim, float scale, float* scores) {
  Vec sums[HEADS][4] = {};
  for_vectors_unrolled(head_dim, [&](int64_t i, int n) ALWAYS_INLINE {
#pragma GCC unroll 4
    for (int key = 0; key < 4; key++) {
      Vec k = load_as_q(keys[key] + i, n);
#pragma GCC unroll 4
      for (int head = 0; head < HEADS; head++) sums[head][key] = add_product(sums[head][key], k, load(q + head * head_dim + i, n));
    }
  });
#pragma GCC unroll 4
  for (int head = 0; head < HEADS; head++) {
    Four four = sum_lanes_of_each(sums[head][0], sums[head][1], sums[head][2], sums[head][3]) * scale;
    memcpy(scores + head * SPLIT, &four, sizeof four);
  }
}

// Adds four weighted values to the sum of each of HEADS heads.
template <int HEADS> INLINE void gather(const float* weights, const VALUE* const (&values)[4], int64_t head_dim, float* sums) {
  Vec weight[HEADS][4];
#pragma GCC unroll 16
  for (int i = 0; i < 4 * HEADS; i++) weight[i / 4][i % 4] = splat(weights[i / 4 * SPLIT + i % 4]);
  for_vectors_unrolled(head_dim, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec sum[HEADS];
#pragma GCC unroll 4
    for (int head = 0; head < HEADS; head++) sum[head] = load(sums + head * head_dim + i, n);
#pragma GCC unroll 4
    for (int key = 0; key < 4; key++) {
      Vec v = load_as_q(values[key] + i, n);
#pragma GCC unroll 4
      for (int head = 0; head < HEADS; head++) sum[head] = add_product(sum[head], v, weight[head][key]);
    }
#pragma GCC unroll 4
    for (int head = 0; head < HEADS; head++) store(sums + head * head_dim + i, sum[head], n);
  });
}

// It also fills the last vector.
INLINE float highest_of(float* scores, int count) {
  for (int i = count; i % LANES; i++) scores[i] = LOWEST;
  Vec peaks = splat(LOWEST);
  for (int i = 0; i < count; i += LANES) peaks = larger(load(scores + i, LANES), peaks);
  float peak = LOWEST;
  for (int lane = 0; lane < LANES; lane++) peak = larger(peaks[lane], peak);
  return peak;
}

// Turns scores into weights, and returns their sum before any rounding.
INLINE float exponentiate(const float* scores, int count, float peak, float* weights) {
  Vec totals = {};
  for (int i = 0; i < count; i += LANES) {
    Vec weight = ROUGH ? rough_weight_of(load(scores + i, LANES), peak) : weight_of(load(scores + i, LANES), peak);
    store(weights + i, ROUND ? round_to<Q>(weight) : weight, LANES);
    totals += weight;
  }
  return sum_lanes(totals);
}

// The keys of a split that the mask leaves, counted from the split's first.
struct Visible {
  int64_t first, count;
  uint8_t offsets[SPLIT];
};

// One is repeated to fill the last four. They come from the four quarters in turn, as the processor fetches four streams
// faster than one.
INLINE void list_visible(const bool* mask, int64_t first, int64_t last, Visible& visible) {
  int count = 0, size = last - first, quarter = count_of(size, 4);
  for (int i = 0; i < quarter; i++)
#pragma GCC unroll 4
    for (int part = 0; part < 4; part++)
      if (int offset = i + part * quarter; offset < size && !mask[first + offset]) visible.offsets[count++] = offset;
  for (int i = count; i % 4; i++) visible.offsets[i] = visible.offsets[count - 1];
  visible.first = first, visible.count = count;
}

// The scores of one split, and the highest, for each of the group of heads that share it. `q` has room for the group's.
static void score_split(const Call& call, int64_t kv_head, const Visible& visible, float* q, float* scores, float* highest) {
  const int64_t row = kv_head / call.kv_heads, group = call.group, head_dim = call.head_dim, count = visible.count;
  const uint8_t* places = visible.offsets;
  const float scale = call.scale;
  const Q* stored = call.q + row * call.q_stride + kv_head % call.kv_heads * group * head_dim;
  for_vectors(group * head_dim, [&](int64_t i, int n) ALWAYS_INLINE { store(q + i, load(stored + i, n), n); });

  const KEY* keys = call.key_cache + (kv_head * call.capacity + visible.first) * head_dim;
  for (int i = 0; i < count; i += 4) {
    const KEY* four[] = {keys + places[i] * head_dim, keys + places[i + 1] * head_dim, keys + places[i + 2] * head_dim, keys + places[i + 3] * head_dim};
    int64_t head = 0;
    for (; head + 2 <= group; head += 2) score<2>(q + head * head_dim, four, head_dim, scale, scores + head * SPLIT + i);
    if (head < group) score<1>(q + head * head_dim, four, head_dim, scale, scores + head * SPLIT + i);
  }
  for (int64_t head = 0; head < group; head++) highest[head] = highest_of(scores + head * SPLIT, count);
}

// The weighted sums of one split's values, for each of the group of heads.
static void gather_split(const Call& call, int64_t kv_head, const Visible& visible, const float* weights, float* sums) {
  const int64_t group = call.group, head_dim = call.head_dim, count = visible.count;
  const uint8_t* places = visible.offsets;
  memset(sums, 0, group * head_dim * sizeof(float));
  const VALUE* values = call.value_cache + (kv_head * call.capacity + visible.first) * head_dim;
  for (int i = 0; i < count; i += 4) {
    const VALUE* four[] = {values + places[i] * head_dim, values + places[i + 1] * head_dim, values + places[i + 2] * head_dim, values + places[i + 3] * head_dim};
    int64_t head = 0;
    for (; head + 2 <= group; head += 2) gather<2>(weights + head * SPLIT + i, four, head_dim, sums + head * head_dim);
    if (head < group) gather<1>(weights + head * SPLIT + i, four, head_dim, sums + head * head_dim);
  }
}

// The result for one head, from that of each split. As in SDPA, it is zero if no key is visible.
static void merge(const Softmax* softmax, int64_t softmax_stride, float* sums, int64_t sums_stride, int64_t splits, int64_t head_dim, Q* out) {
  float peak = LOWEST, total = 0;
  for (int64_t split = 0; split < splits; split++) peak = larger(softmax[split * softmax_stride].peak, peak);
  for (int64_t split = 0; split < splits; split++) {
    Softmax part = softmax[split * softmax_stride];
    Vec weight = part.total == 0 ? Vec{} : weight_of(splat(part.peak), peak);
    total += weight[0] * part.total;
    for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE {
      store(sums + i, multiply_add(weight, load(sums + split * sums_stride + i, n), split ? load(sums + i, n) : Vec{}), n);
    });
  }
  for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE { store(out + i, load(sums + i, n) / (total == 0 ? 1 : total), n); });
}

INLINE void append(const Call& call, int64_t kv_head, int64_t position) {
  int64_t row = kv_head / call.kv_heads, from = kv_head % call.kv_heads * call.head_dim;
  int64_t to = (kv_head * call.capacity + position) * call.head_dim;
  memcpy(call.key_cache + to, call.k + row * call.k_stride + from, call.head_dim * sizeof(KEY));
  memcpy(call.value_cache + to, call.v + row * call.v_stride + from, call.head_dim * sizeof(VALUE));
}

// Returns 0, or 1 for lack of memory, or 2 if the position is outside the cache.
extern "C" int forward(const Call& call) {
  const int64_t position = *call.position, group = call.group, head_dim = call.head_dim, all_kv_heads = call.rows * call.kv_heads;
  if (position < 0 || position >= call.capacity) return 2;
  // A start only saves work. Without a sound one, the mask decides.
  auto start_of = [&](int64_t kv_head) {
    int64_t start = call.starts[kv_head / call.kv_heads];
    return 0 <= start && start <= position ? start : 0;
  };

  const int64_t splits = position / SPLIT + 1, tasks = all_kv_heads * splits;
  const int threads = useful_threads(all_kv_heads * group * (position + 1) * head_dim, call.threads);
  // Room for a group's q, scores, weights or sums. It is in whole cache lines, which threads then do not share.
  const int64_t room = count_of(group * larger<int64_t>(SPLIT, head_dim), 16) * 16;
  const int64_t floats = (threads + tasks) * room + count_of(3 * tasks * group, 16) * 16;
  float* scratch = (float*)aligned_alloc(64, floats * sizeof(float) + count_of(tasks * sizeof(Visible), 64) * 64);
  if (!scratch) return 1;
  float* results = scratch + threads * room;  // of each task: its scores, and then its sums
  float* highest = results + tasks * room;
  Softmax* softmax = (Softmax*)(highest + tasks * group);
  Visible* visible = (Visible*)(scratch + floats);

  auto for_each_split = [&](auto body) {
    int64_t next = 0;
    in_parallel(threads, threads, [&](int64_t, int64_t, int thread) {
      for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;)
        if (task % splits >= start_of(task / splits) / SPLIT) body(task, task / splits, task % splits, scratch + thread * room);
    });
  };
  for_each_split([&](int64_t task, int64_t kv_head, int64_t split, float* q) {
    int64_t first = larger(split * SPLIT, start_of(kv_head)), last = least((split + 1) * SPLIT, position + 1);
    if (last > position) append(call, kv_head, position);
    list_visible(call.mask + kv_head / call.kv_heads * call.mask_stride, first, last, visible[task]);
    score_split(call, kv_head, visible[task], q, results + task * room, highest + task * group);
  });
  for (int64_t kv_head = 0; kv_head < all_kv_heads; kv_head++)  // each becomes the highest so far
    for (int64_t i = (kv_head * splits + start_of(kv_head) / SPLIT + 1) * group; i < (kv_head + 1) * splits * group; i++)
      highest[i] = larger(highest[i], highest[i - group]);
  for_each_split([&](int64_t task, int64_t kv_head, int64_t split, float* weights) {
    int64_t last_of_block = kv_head * splits + least(count_of(split + 1, BLOCK / SPLIT) * (BLOCK / SPLIT), splits) - 1;
    for (int64_t head = 0; head < group; head++) {
      float peak = highest[last_of_block * group + head];
      softmax[task * group + head] = {peak, exponentiate(results + task * room + head * SPLIT, visible[task].count, peak, weights + head * SPLIT)};
    }
    gather_split(call, kv_head, visible[task], weights, results + task * room);
  });
  in_parallel(all_kv_heads * group, useful_threads(tasks * group * head_dim, threads), [&](int64_t first, int64_t last, int) {
    for (int64_t head = first; head < last; head++) {
      int64_t task = head / group * splits + start_of(head / group) / SPLIT;
      merge(softmax + task * group + head % group, group, results + task * room + head % group * head_dim, room, splits - task % splits, head_dim, call.out + head * head_dim);
    }
  });
  free(scratch);
  return 0;
}
