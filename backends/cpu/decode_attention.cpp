// Attention for one new token in each row. Q is the storage type of q and the result, KEY and VALUE those of the caches.
// A row's keys are cut into splits of a fixed length, which threads take one by one and which are then merged in order.
// So a row's result depends neither on the number of threads nor on the other rows.
#include <stdlib.h>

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
constexpr float LOWEST = -__builtin_inff();

// What a split gives for one head of q: the sum of the values, each weighted by e^(score - peak).
struct Softmax {
  float peak, total;  // the highest score, and the sum of the weights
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

// The scores of four keys for each of HEADS heads.
template <int HEADS> INLINE void score(const float* q, const KEY* const (&keys)[4], int64_t head_dim, float scale, float* scores) {
  Vec sums[HEADS][4] = {};
  for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE {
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
  for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE {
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

// Turns scores into weights, in place.
INLINE Softmax exponentiate(float* scores, int count) {
  for (int i = count; i % LANES; i++) scores[i] = LOWEST;
  Vec peaks = splat(LOWEST), totals = {};
  for (int i = 0; i < count; i += LANES) peaks = larger(load(scores + i, LANES), peaks);
  float peak = LOWEST;
  for (int lane = 0; lane < LANES; lane++) peak = larger(peaks[lane], peak);
  for (int i = 0; i < count; i += LANES) {
    Vec weights = weight_of(load(scores + i, LANES), peak);
    store(scores + i, weights, LANES);
    totals += weights;
  }
  return {peak, sum_lanes(totals)};
}

// Lists the places from `first` to `last` that the mask leaves, and repeats one to fill the last four. They come from
// the four quarters in turn, as the processor fetches four streams faster than one.
INLINE int list_visible(const bool* mask, int64_t first, int64_t last, int64_t* places) {
  int count = 0;
  int64_t quarter = count_of(last - first, 4);
  for (int64_t i = first; i < first + quarter; i++)
    for (int64_t place = i; place < last; place += quarter)
      if (!mask[place]) places[count++] = place;
  for (int i = count; i % 4; i++) places[i] = places[count - 1];
  return count;
}

// One split, for the group of heads that share it. `scratch` has room for the group's scores and its q.
static void attend(const Call& call, int64_t kv_head, int64_t first, int64_t last, float* scratch, Softmax* softmax, float* sums) {
  const int64_t row = kv_head / call.kv_heads, group = call.group, head_dim = call.head_dim;
  const float scale = call.scale;
  int64_t places[SPLIT];
  int count = list_visible(call.mask + row * call.mask_stride, first, last, places);

  float *scores = scratch, *q = scratch + group * SPLIT;
  const Q* stored = call.q + row * call.q_stride + kv_head % call.kv_heads * group * head_dim;
  for_vectors(group * head_dim, [&](int64_t i, int n) ALWAYS_INLINE { store(q + i, load(stored + i, n), n); });

  const KEY* keys = call.key_cache + kv_head * call.capacity * head_dim;
  for (int i = 0; i < count; i += 4) {
    const KEY* four[] = {keys + places[i] * head_dim, keys + places[i + 1] * head_dim, keys + places[i + 2] * head_dim, keys + places[i + 3] * head_dim};
    int64_t head = 0;
    for (; head + 2 <= group; head += 2) score<2>(q + head * head_dim, four, head_dim, scale, scores + head * SPLIT + i);
    if (head < group) score<1>(q + head * head_dim, four, head_dim, scale, scores + head * SPLIT + i);
  }
  for (int64_t head = 0; head < group; head++) softmax[head] = exponentiate(scores + head * SPLIT, count);

  memset(sums, 0, group * head_dim * sizeof(float));
  const VALUE* values = call.value_cache + kv_head * call.capacity * head_dim;
  for (int i = 0; i < count; i += 4) {
    const VALUE* four[] = {values + places[i] * head_dim, values + places[i + 1] * head_dim, values + places[i + 2] * head_dim, values + places[i + 3] * head_dim};
    int64_t head = 0;
    for (; head + 2 <= group; head += 2) gather<2>(scores + head * SPLIT + i, four, head_dim, sums + head * head_dim);
    if (head < group) gather<1>(scores + head * SPLIT + i, four, head_dim, sums + head * head_dim);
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
  // In whole cache lines, which threads then do not share.
  const int64_t sums_size = count_of(group * head_dim, 16) * 16, scratch_size = group * SPLIT + sums_size;
  float* scratch = (float*)aligned_alloc(64, (threads * scratch_size + tasks * sums_size + count_of(tasks * group, 8) * 16) * sizeof(float));
  if (!scratch) return 1;
  float* sums = scratch + threads * scratch_size;
  Softmax* softmax = (Softmax*)(sums + tasks * sums_size);

  int64_t next = 0;
  in_parallel(threads, threads, [&](int64_t, int64_t, int thread) {
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      int64_t kv_head = task / splits, first = start_of(kv_head) + task % splits * SPLIT, last = least(first + SPLIT, position + 1);
      if (first > position) continue;
      if (last > position) append(call, kv_head, position);
      attend(call, kv_head, first, last, scratch + thread * scratch_size, softmax + task * group, sums + task * sums_size);
    }
  });
  in_parallel(all_kv_heads * group, useful_threads(tasks * sums_size, threads), [&](int64_t first, int64_t last, int) {
    for (int64_t head = first; head < last; head++) {
      int64_t task = head / group * splits, used = (position - start_of(head / group)) / SPLIT + 1;
      merge(softmax + task * group + head % group, group, sums + task * sums_size + head % group * head_dim, sums_size, used, head_dim, call.out + head * head_dim);
    }
  });
  free(scratch);
  return 0;
}
