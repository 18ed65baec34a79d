// The experts of a few tokens. A row is one token at one of its top-k experts.
// It rounds where `grouped_experts` rounds, so that a rollout's log-probs stay close to the trainer's.
// X is the storage type of the tokens, the experts and the result, and ROUTING that of the top-k weights.
#include <stdlib.h>

#include "exponential.h"

struct Call {
  const X *x, *gate_up, *down;
  const ROUTING* topk_weights;
  const int64_t* ids;
  X* out;
  int64_t tokens, k, experts, hidden, width, threads;
};

// The rows of one expert, which are at `first` in the list of all rows.
struct Group {
  int64_t expert, first, count;
};

// For each row, out[row] = weights[its expert] @ inputs[row / rows_per_input].
struct Projection {
  const float* inputs;
  const X* weights;
  float* out;
  int64_t rows_per_input, outputs, depth;
};

// Outputs that lie far apart are computed together, since the CPU fetches ahead in each of them. The sums are taken in
// stretches, which keeps them accurate.
constexpr int STREAMS = 6, STRETCH = 512;

template <int ROWS> INLINE void dot(const Projection& p, const X* weight, const int64_t* rows, int64_t j, int64_t apart) {
  const float* input[ROWS];
  const X* stream[STREAMS];
  for (int r = 0; r < ROWS; r++) input[r] = p.inputs + rows[r] / p.rows_per_input * p.depth;
  for (int s = 0; s < STREAMS; s++) stream[s] = weight + least(j + s * apart, p.outputs - 1) * p.depth;
  Vec totals[ROWS * STREAMS] = {};
  for (int64_t first = 0; first < p.depth; first += STRETCH) {
    Vec sums[ROWS * STREAMS] = {};
    for_vectors(least(STRETCH, p.depth - first), [&](int64_t i, int n) ALWAYS_INLINE {
#pragma GCC unroll 16
      for (int q = 0; q < ROWS * STREAMS; q++)
        sums[q] = add_product(sums[q], load(stream[q / ROWS] + first + i, n), load(input[q % ROWS] + first + i, n));
    });
#pragma GCC unroll 16
    for (int q = 0; q < ROWS * STREAMS; q++) totals[q] += sums[q];
  }
  for (int q = 0; q < ROWS * STREAMS; q++)
    if (int64_t output = j + q / ROWS * apart; output < p.outputs) p.out[rows[q % ROWS] * p.outputs + output] = sum_lanes(totals[q]);
}

static void project(const Projection& p, const Group* groups, int64_t busy, const int64_t* rows, int threads) {
  int64_t apart = count_of(p.outputs, STREAMS);
  int parts = useful_threads(busy * p.outputs * p.depth, threads);
  // Each thread takes a share of each expert, so that it does not matter which have the most rows.
  in_parallel(apart, parts, [&](int64_t first, int64_t last, int) {
    for (const Group* group = groups; group < groups + busy; group++) {
      const X* weight = p.weights + group->expert * p.outputs * p.depth;
      for (int64_t j = first; j < last; j++) {
        const int64_t *row = rows + group->first, *end = row + group->count;
        for (; end - row >= 2; row += 2) dot<2>(p, weight, row, j, apart);
        if (row < end) dot<1>(p, weight, row, j, apart);
      }
    }
  });
}

// Lists the rows expert by expert, and returns the number of experts that have any.
static int64_t group_rows(const Call& c, Group* groups, int64_t* rows) {
  int64_t busy = 0, listed = 0;
  for (int64_t expert = 0; expert < c.experts; expert++) {
    int64_t first = listed;
    for (int64_t row = 0; row < c.tokens * c.k; row++)
      if (c.ids[row] == expert) rows[listed++] = row;
    if (listed > first) groups[busy++] = {expert, first, listed - first};
  }
  return busy;
}

static void activate(const float* gate, const float* up, float topk_weight, float* out, int64_t width) {
  for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec rounded = round_to<X>(load(gate + i, n)), silu = rounded / inverse_sigmoid(rounded);
    store(out + i, round_to<X>(silu * (round_to<X>(load(up + i, n)) * topk_weight)), n);
  });
}

static void sum_by_token(const Call& c, const float* results, int64_t token) {
  for_vectors(c.hidden, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec sum = {};
    for (int64_t row = token * c.k; row < (token + 1) * c.k; row++)
      sum += round_to<X>(load(results + row * c.hidden + i, n));
    store(c.out + token * c.hidden + i, sum, n);
  });
}

// Returns 0, or 1 for lack of memory, or 2 for an id that is no expert's.
extern "C" int decode(const Call& c) {
  const int64_t count = c.tokens * c.k;
  for (int64_t row = 0; row < count; row++)
    if (c.ids[row] < 0 || c.ids[row] >= c.experts) return 2;
  const int64_t floats = c.tokens * c.hidden + count * (3 * c.width + c.hidden);
  const int64_t list_bytes = count_of(count * (sizeof(Group) + sizeof(int64_t)), 64) * 64;
  char* memory = (char*)aligned_alloc(64, list_bytes + count_of(floats, 16) * 64);
  if (!memory) return 1;
  Group* groups = (Group*)memory;
  int64_t* rows = (int64_t*)(groups + count);
  float *x = (float*)(memory + list_bytes), *projected = x + c.tokens * c.hidden;
  float *activated = projected + count * 2 * c.width, *results = activated + count * c.width;

  const int64_t busy = group_rows(c, groups, rows);
  for_vectors(c.tokens * c.hidden, [&](int64_t i, int n) ALWAYS_INLINE { store(x + i, load(c.x + i, n), n); });
  project({x, c.gate_up, projected, c.k, 2 * c.width, c.hidden}, groups, busy, rows, c.threads);
  for (int64_t row = 0; row < count; row++) {
    const float* gate = projected + 2 * row * c.width;
    activate(gate, gate + c.width, load(c.topk_weights + row, 1)[0], activated + row * c.width, c.width);
  }
  project({activated, c.down, results, 1, c.hidden, c.width}, groups, busy, rows, c.threads);
  for (int64_t token = 0; token < c.tokens; token++) sum_by_token(c, results, token);
  free(memory);
  return 0;
}
