// Attention for the new tokens of each row. Q is the storage type of q and the result, KEY and VALUE those of the caches.
// A row's keys are cut into splits of a fixed length, which threads take one by one and which are then merged in order.
// So a row's result depends neither on the number of threads nor on the other rows.
// A row's keys may begin with a prefix that a group of rows shares. One task takes a split of it for the whole group.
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
  const KEY* prefix_keys;  // null if there are no prefixes, like the next four
  const VALUE* prefix_values;
  const bool* prefix_mask;
  const int64_t *prefix_lengths, *group_bounds;
  Q* out;
  double scale;
  int64_t rows, tokens, kv_heads, heads_per_key, capacity, head_dim, groups, longest;
  int64_t q_stride, k_stride, v_stride;  // from a token to the next
  int64_t mask_stride, prefix_mask_stride, position_stride, threads;
};

constexpr int SPLIT = 256;
constexpr int BLOCK = 512;  // SDPA takes the highest score so far after each block of so many keys
constexpr int TILE = 32;  // so many queries stay in the first-level cache while a split's keys pass by
constexpr float LOWEST = -__builtin_inff();

// What a split gives for one query: the sum of the values, each weighted by e^(score - peak).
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

// The scores of four keys for each of HEADS heads, whose scores lie `room` apart.
template <int HEADS> INLINE void score(const float* q, const KEY* const (&keys)[4], int64_t head_dim, float scale, float* scores, int64_t room) {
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
    memcpy(scores + head * room, &four, sizeof four);
  }
}

// Adds four weighted values to the sum of each of HEADS heads.
template <int HEADS> INLINE void gather(const float* weights, const VALUE* const (&values)[4], int64_t head_dim, float* sums, int64_t room) {
  Vec weight[HEADS][4];
#pragma GCC unroll 16
  for (int i = 0; i < 4 * HEADS; i++) weight[i / 4][i % 4] = splat(weights[i / 4 * SPLIT + i % 4]);
  for_vectors_unrolled(head_dim, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec sum[HEADS];
#pragma GCC unroll 4
    for (int head = 0; head < HEADS; head++) sum[head] = load(sums + head * room + i, n);
#pragma GCC unroll 4
    for (int key = 0; key < 4; key++) {
      Vec v = load_as_q(values[key] + i, n);
#pragma GCC unroll 4
      for (int head = 0; head < HEADS; head++) sum[head] = add_product(sum[head], v, weight[head][key]);
    }
#pragma GCC unroll 4
    for (int head = 0; head < HEADS; head++) store(sums + head * room + i, sum[head], n);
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

// One split of one head's keys, for the rows that share them: a single row, or for a prefix its group.
struct Task {
  bool is_prefix;
  int64_t owner, kv_head;  // the owner is the row or the group
  int64_t first_row, rows, first_key, end_key;
  int64_t slot, last_slot_of_block;  // a row has a slot for the results of each of its splits, in their order
  int64_t count;
  uint8_t* offsets;  // of the `count` keys to read, from the first
};

// What the tasks give, by head of the keys, slot, row and query. So the queries of a task lie side by side.
struct Results {
  int64_t slots, per_slot, room;
  float* numbers;  // `room` for each query: its scores, and later its sums
  float* highest;
  Softmax* softmax;

  int64_t index(int64_t kv_head, int64_t slot, int64_t query) const { return (kv_head * slots + slot) * per_slot + query; }
};

INLINE int64_t position_of(const Call& call, int64_t row) { return call.position[row * call.position_stride]; }
INLINE int64_t queries_per_row(const Call& call) { return call.tokens * call.heads_per_key; }

// A head of the keys counts its queries by row, token and head of q.
INLINE int64_t offset_of_query(const Call& call, int64_t kv_head, int64_t query, int64_t token_stride) {
  return query / call.heads_per_key * token_stride + (kv_head * call.heads_per_key + query % call.heads_per_key) * call.head_dim;
}

INLINE int64_t offset_of_keys(const Call& call, const Task& task) {
  return ((task.owner * call.kv_heads + task.kv_head) * (task.is_prefix ? call.longest : call.capacity) + task.first_key) * call.head_dim;
}

INLINE const bool* mask_of(const Call& call, const Task& task, int64_t row) {
  return task.first_key + (task.is_prefix ? call.prefix_mask + row * call.prefix_mask_stride : call.mask + row * call.mask_stride);
}

static bool lengths_are_sound(const Call& call) {
  for (int64_t row = 0; row < call.rows; row++)
    if (position_of(call, row) < 0 || position_of(call, row) > call.capacity - call.tokens) return false;
  if (!call.prefix_keys) return true;
  const int64_t *bounds = call.group_bounds, *lengths = call.prefix_lengths;
  for (int64_t group = 0; group < call.groups; group++)
    if (bounds[group] > bounds[group + 1] || lengths[group] < 0 || lengths[group] > call.longest) return false;
  return bounds[0] == 0 && bounds[call.groups] == call.rows;
}

// Splits and blocks are counted from the start of the prefix, as they are in a forward over the whole row. So one split
// may have keys of both kinds. It then makes two tasks, and the row's own splits each take the next slot.
template <class Visit> INLINE void list_tasks(const Call& call, Visit visit) {
  for (int64_t group = 0; group < (call.prefix_keys ? call.groups : 1); group++) {
    const int64_t length = call.prefix_keys ? call.prefix_lengths[group] : 0, shift = length % SPLIT != 0;
    const int64_t first_row = call.prefix_keys ? call.group_bounds[group] : 0, end_row = call.prefix_keys ? call.group_bounds[group + 1] : call.rows;
    auto cut = [&](bool is_prefix, int64_t owner, int64_t row, int64_t rows, int64_t first, int64_t end) {
      const int64_t before = is_prefix ? 0 : length;
      for (int64_t kv_head = 0; kv_head < call.kv_heads; kv_head++)
        for (int64_t split = (before + first) / SPLIT; split * SPLIT < before + end; split++) {
          int64_t end_of_block = count_of((split + 1) * SPLIT, BLOCK) * BLOCK;
          visit(Task{is_prefix, owner, kv_head, row, rows, larger(split * SPLIT - before, first), least((split + 1) * SPLIT - before, end),
                     split + (is_prefix ? 0 : shift), end_of_block / SPLIT - 1 + (end_of_block > length ? shift : 0)});
        }
    };
    if (first_row < end_row) cut(true, group, first_row, end_row - first_row, 0, length);
    for (int64_t row = first_row; row < end_row; row++) {
      // A start only saves work. Without a sound one, the mask decides.
      int64_t start = call.starts[row], position = position_of(call, row);
      cut(false, row, row, 1, 0 <= start && start <= position ? start : 0, position + call.tokens);
    }
  }
}

// Writes the new tokens that fall in a row's split.
static void append(const Call& call, const Task& task) {
  const int64_t position = position_of(call, task.owner), head_dim = call.head_dim;
  for (int64_t key = larger(position, task.first_key); key < task.end_key; key++) {
    int64_t token = task.owner * call.tokens + key - position, to = offset_of_keys(call, task) + (key - task.first_key) * head_dim;
    memcpy(call.key_cache + to, call.k + token * call.k_stride + task.kv_head * head_dim, head_dim * sizeof(KEY));
    memcpy(call.value_cache + to, call.v + token * call.v_stride + task.kv_head * head_dim, head_dim * sizeof(VALUE));
  }
}

// Those that a row's mask leaves, or all of a prefix. One is repeated to fill the last four. They come from the four
// quarters in turn, as the processor fetches four streams faster than one.
static void list_keys(const Call& call, Task& task, uint8_t* offsets) {
  static constexpr bool NONE_HIDDEN[SPLIT] = {};
  const bool* mask = task.is_prefix ? NONE_HIDDEN : mask_of(call, task, task.owner);
  int count = 0, size = task.end_key - task.first_key, quarter = count_of(size, 4);
  for (int i = 0; i < quarter; i++)
#pragma GCC unroll 4
    for (int part = 0; part < 4; part++)
      if (int offset = i + part * quarter; offset < size && !mask[offset]) offsets[count++] = offset;
  for (int i = count; i % 4; i++) offsets[i] = offsets[count - 1];
  task.count = count, task.offsets = offsets;
}

// Of the keys that are read, a query does not see later tokens, nor what its row's mask hides of a prefix.
INLINE void hide(const Call& call, const Task& task, int64_t query, float* scores) {
  const int64_t row = query / queries_per_row(call), token = query / call.heads_per_key % call.tokens, size = task.end_key - task.first_key;
  const int64_t seen = task.is_prefix ? size : position_of(call, row) + token + 1 - task.first_key;
  const bool* mask = mask_of(call, task, row);
  if (task.is_prefix ? memchr(mask, true, size) != nullptr : seen < size)
    for (int i = 0; i < task.count; i++)
      if (task.offsets[i] >= seen || mask[task.offsets[i]]) scores[i] = LOWEST;
}

// The scores of some of a task's queries, and the highest of each. `q` has room for the queries.
static void score_tile(const Call& call, const Task& task, int64_t first, int64_t queries, const Results& results, float* q) {
  const int64_t head_dim = call.head_dim, count = task.count, room = results.room, index = results.index(task.kv_head, task.slot, first);
  const uint8_t* places = task.offsets;
  const float scale = call.scale;
  float* scores = results.numbers + index * room;
  for (int64_t query = 0; query < queries; query++) {
    const Q* stored = call.q + offset_of_query(call, task.kv_head, first + query, call.q_stride);
    for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE { store(q + query * head_dim + i, load(stored + i, n), n); });
  }

  const KEY* keys = (task.is_prefix ? call.prefix_keys : call.key_cache) + offset_of_keys(call, task);
  for (int i = 0; i < count; i += 4) {
    const KEY* four[] = {keys + places[i] * head_dim, keys + places[i + 1] * head_dim, keys + places[i + 2] * head_dim, keys + places[i + 3] * head_dim};
    int64_t query = 0;
    for (; query + 2 <= queries; query += 2) score<2>(q + query * head_dim, four, head_dim, scale, scores + query * room + i, room);
    if (query < queries) score<1>(q + query * head_dim, four, head_dim, scale, scores + query * room + i, room);
  }
  for (int64_t query = 0; query < queries; query++) {
    if (task.is_prefix || call.tokens > 1) hide(call, task, first + query, scores + query * room);
    results.highest[index + query] = highest_of(scores + query * room, count);
  }
}

// Replaces the scores of those queries with the weighted sums of the values. `weights` has room for the queries'.
static void gather_tile(const Call& call, const Task& task, int64_t first, int64_t queries, const Results& results, float* weights) {
  const int64_t head_dim = call.head_dim, count = task.count, room = results.room, index = results.index(task.kv_head, task.slot, first);
  const uint8_t* places = task.offsets;
  const float* peaks = results.highest + results.index(task.kv_head, least(task.last_slot_of_block, results.slots - 1), first);
  float* sums = results.numbers + index * room;
  for (int64_t query = 0; query < queries; query++) {
    float peak = peaks[query];  // the lowest, if the query has seen no key yet
    results.softmax[index + query] = {peak, exponentiate(sums + query * room, count, peak == LOWEST ? 0 : peak, weights + query * SPLIT)};
    memset(sums + query * room, 0, head_dim * sizeof(float));
  }

  const VALUE* values = (task.is_prefix ? call.prefix_values : call.value_cache) + offset_of_keys(call, task);
  for (int i = 0; i < count; i += 4) {
    const VALUE* four[] = {values + places[i] * head_dim, values + places[i + 1] * head_dim, values + places[i + 2] * head_dim, values + places[i + 3] * head_dim};
    int64_t query = 0;
    for (; query + 2 <= queries; query += 2) gather<2>(weights + query * SPLIT + i, four, head_dim, sums + query * room, room);
    if (query < queries) gather<1>(weights + query * SPLIT + i, four, head_dim, sums + query * room, room);
  }
}

// The result for one query, from that of each split. As in SDPA, it is zero if no key is visible.
static void merge(const Call& call, const Results& results, int64_t kv_head, int64_t query, float* sums) {
  const int64_t head_dim = call.head_dim;
  const float peak = results.highest[results.index(kv_head, results.slots - 1, query)];
  float total = 0;
  bool is_blank = true;
  auto so_far = [&](int64_t i, int n) ALWAYS_INLINE { return is_blank ? Vec{} : load(sums + i, n); };
  for (int64_t slot = 0; slot < results.slots; slot++) {
    const int64_t index = results.index(kv_head, slot, query);
    const Softmax part = results.softmax[index];
    if (part.total == 0) continue;  // no task has the slot, or its keys weigh nothing
    const float* part_sums = results.numbers + index * results.room;
    Vec weight = weight_of(splat(part.peak), peak);
    total += weight[0] * part.total;
    for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE { store(sums + i, multiply_add(weight, load(part_sums + i, n), so_far(i, n)), n); });
    is_blank = false;
  }
  Q* out = call.out + offset_of_query(call, kv_head, query, call.kv_heads * call.heads_per_key * head_dim);
  for_vectors(head_dim, [&](int64_t i, int n) ALWAYS_INLINE { store(out + i, so_far(i, n) / (total == 0 ? 1 : total), n); });
}

// Returns 0, or 1 for lack of memory, or 2 if a position, a length or a group's bound is outside its tensor.
extern "C" int forward(const Call& call) {
  if (!lengths_are_sound(call)) return 2;
  int64_t task_count = 0, slots = 0, products = 0;
  list_tasks(call, [&](const Task& task) ALWAYS_INLINE {
    task_count++, slots = larger(task.slot + 1, slots);
    products += task.rows * queries_per_row(call) * (task.end_key - task.first_key) * call.head_dim;
  });
  const int threads = useful_threads(products, call.threads);

  // Room for a query, or its scores, weights or sums. It is in whole cache lines, which threads then do not share.
  const int64_t room = count_of(larger<int64_t>(SPLIT, call.head_dim), 16) * 16;
  const int64_t per_slot = call.rows * queries_per_row(call), entries = call.kv_heads * slots * per_slot;
  const int64_t floats = (threads * TILE + entries) * room + count_of(3 * entries, 16) * 16;
  float* scratch = (float*)aligned_alloc(64, floats * sizeof(float) + task_count * SPLIT + count_of(task_count * sizeof(Task), 64) * 64);
  if (!scratch) return 1;
  float *numbers = scratch + threads * TILE * room, *highest = numbers + entries * room;
  const Results results = {slots, per_slot, room, numbers, highest, (Softmax*)(highest + entries)};
  for (int64_t i = 0; i < entries; i++) highest[i] = LOWEST, results.softmax[i] = {};
  uint8_t* offsets = (uint8_t*)(scratch + floats);
  Task *tasks = (Task*)(offsets + task_count * SPLIT), *end = tasks;
  list_tasks(call, [&](const Task& task) ALWAYS_INLINE { *end++ = task; });

  auto for_each_task = [&](auto prepare, auto on_tile) {
    int64_t next = 0;
    in_parallel(threads, threads, [&](int64_t, int64_t, int thread) {
      for (int64_t i; (i = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < task_count;) {
        prepare(tasks[i]);
        const int64_t first = tasks[i].first_row * queries_per_row(call), count = tasks[i].rows * queries_per_row(call);
        for (int64_t done = 0; done < count; done += TILE) on_tile(call, tasks[i], first + done, least(TILE, count - done), results, scratch + thread * TILE * room);
      }
    });
  };
  for_each_task([&](Task& task) {
    if (!task.is_prefix) append(call, task);
    list_keys(call, task, offsets + (&task - tasks) * SPLIT);
  }, score_tile);
  for (int64_t kv_head = 0; kv_head < call.kv_heads; kv_head++)  // each becomes the highest so far
    for (int64_t i = results.index(kv_head, 1, 0); i < results.index(kv_head + 1, 0, 0); i++) highest[i] = larger(highest[i], highest[i - per_slot]);
  for_each_task([](Task&) {}, gather_tile);
  in_parallel(call.kv_heads * per_slot, useful_threads(entries * call.head_dim, threads), [&](int64_t first, int64_t last, int thread) {
    for (int64_t i = first; i < last; i++) merge(call, results, i / per_slot, i % per_slot, scratch + thread * TILE * room);
  });
  free(scratch);
  return 0;
}
