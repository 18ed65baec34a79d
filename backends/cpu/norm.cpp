// X, RESIDUAL and WEIGHT are the inputs' storage types. SUM is the wider of the first two, and OUT is the result's.
// ADD says that there is a residual, ROUND_SUM that the sum is normalised as stored, and CENTRED means LayerNorm.
// ZERO_CENTRED scales by 1 + weight, and GATED by the SiLU of a gate as well.
#include "exponential.h"
#include "sums.h"

INLINE Vec scale_of(const WEIGHT* weight, int n) { return ZERO_CENTRED ? 1 + load(weight, n) : load(weight, n); }

INLINE Vec silu(Vec gate) { return gate / inverse_sigmoid(gate); }

// Zero in the lanes past `n`, as in a load.
INLINE Vec less(Vec v, float mean, int n) {
  if (!CENTRED) return v;
  v -= mean;
  for (int lane = n; lane < LANES; lane++) v[lane] = 0;
  return v;
}

struct Moments {
  float mean, scale;
};

// `first` and `again` both give the row's values. The first is called once for each.
template <class First, class Again> INLINE Moments moments(int64_t width, float eps, First first, Again again) {
  float mean = CENTRED ? sum_row(width, first) / width : 0;
  float squares = sum_row(width, [&](int64_t i, int n) ALWAYS_INLINE {
    Vec v = CENTRED ? less(again(i, n), mean, n) : first(i, n);
    return v * v;
  });
  return {mean, 1 / __builtin_sqrtf(squares / width + eps)};
}

struct Forward {
  const X* x;
  const RESIDUAL* residual;
  const WEIGHT *weight, *bias;
  const X* gate;
  OUT* out;
  SUM* total;
  double eps;
  int64_t rows, width, x_stride, residual_stride, gate_stride, threads;
};

struct Row {
  const X* x;
  const RESIDUAL* residual;
  SUM* total;

  ALWAYS_INLINE Vec first(int64_t i, int n) const {
    if (!ADD) return load(x + i, n);
    Vec sum = load(x + i, n) + load(residual + i, n);
    store(total + i, sum, n);
    return ROUND_SUM ? round_to<SUM>(sum) : sum;
  }
  ALWAYS_INLINE Vec again(int64_t i, int n) const {
    return !ADD ? load(x + i, n) : ROUND_SUM ? load(total + i, n) : load(x + i, n) + load(residual + i, n);
  }
};

extern "C" void forward(const Forward& shared) {
  prefer_huge_pages(shared.out, shared.rows * shared.width);
  if (ADD) prefer_huge_pages(shared.total, shared.rows * shared.width);
  int threads = useful_threads(shared.rows * shared.width, shared.threads);
  in_parallel(shared.rows, threads, [&](int64_t first, int64_t last, int) {
    const Forward call = shared;  // which no store can alias, so that it stays in registers
    int64_t width = call.width;
    auto row_at = [&](int64_t i) { return Row{call.x + i * call.x_stride, call.residual + i * call.residual_stride, call.total + i * width}; };
    // Summing only reads and scaling only writes. Fetching ahead while scaling keeps memory busy both ways.
    int64_t rows_ahead = 2 + 2048 / (width * sizeof(X));
    // Each scale is started a row early, so that narrow rows do not wait for its square root.
    Moments next = {};
    for (int64_t index = first - 1; index < last; index++) {
      Moments m = next;
      if (Row row = row_at(index + 1); index + 1 < last)
        next = moments(
            width, call.eps, [=](int64_t i, int n) ALWAYS_INLINE { return row.first(i, n); },
            [=](int64_t i, int n) ALWAYS_INLINE { return row.again(i, n); });
      if (index < first) continue;
      Row row = row_at(index), later = row_at(index + rows_ahead);
      OUT* out = call.out + index * width;
      for_vectors(width, [&](int64_t i, int n) ALWAYS_INLINE {
        __builtin_prefetch(later.x + i, 0, 2);
        if (ADD) __builtin_prefetch(later.residual + i, 0, 2);
        Vec unit = less(row.again(i, n), m.mean, LANES) * m.scale, weight = scale_of(call.weight + i, n);
        Vec normed = CENTRED ? unit * weight + load(call.bias + i, n) : (ZERO_CENTRED ? unit : round_to<SUM>(unit)) * weight;
        store(out + i, GATED ? normed * silu(load(call.gate + index * call.gate_stride + i, n)) : normed, n);
      });
    }
  });
}

struct Backward {
  const OUT* grad_out;
  const SUM *grad_total, *x, *gate;
  const WEIGHT* weight;
  SUM *grad_x, *grad_gate;
  WEIGHT* grad_parameters;  // the weight's gradient and then the bias's, or null
  double eps;
  int64_t rows, width, grad_out_stride, grad_total_stride, x_stride, gate_stride, threads;
};

// Returns 0, or 1 for lack of memory.
extern "C" int backward(const Backward& call) {
  const WEIGHT* weight = call.weight;
  int64_t width = call.width;
  prefer_huge_pages(call.grad_x, call.rows * width);
  int threads = useful_threads(call.rows * width, call.threads);
  ColumnSums sums(call.grad_parameters ? (1 + CENTRED) * width : 0, threads);
  if (!sums.has_memory()) return 1;
  in_parallel(call.rows, threads, [&](int64_t first, int64_t last, int part) {
    float* recent = call.grad_parameters ? sums.recent(part) : nullptr;
    for (int64_t row = first; row < last; row++) {
      const SUM *x = call.x + row * call.x_stride, *grad_total = call.grad_total + row * call.grad_total_stride;
      const OUT* grad_out = call.grad_out + row * call.grad_out_stride;
      const SUM* gate = call.gate + row * call.gate_stride;
      SUM *grad_x = call.grad_x + row * width, *grad_gate = call.grad_gate + row * width;
      auto value = [=](int64_t i, int n) ALWAYS_INLINE { return load(x + i, n); };
      auto grad_normed = [=](int64_t i, int n) ALWAYS_INLINE {
        return GATED ? load(grad_out + i, n) * silu(load(gate + i, n)) : load(grad_out + i, n);
      };
      auto scaled = [=](int64_t i, int n) ALWAYS_INLINE { return grad_normed(i, n) * scale_of(weight + i, n); };
      Moments m = moments(width, call.eps, value, value);
      auto unit_at = [=](int64_t i, int n) ALWAYS_INLINE { return less(value(i, n), m.mean, LANES) * m.scale; };
      float along_x = sum_row(width, [=](int64_t i, int n) ALWAYS_INLINE { return scaled(i, n) * unit_at(i, n); }) / width;
      float along_ones = CENTRED ? sum_row(width, scaled) / width : 0;
      for_vectors(width, [=](int64_t i, int n) ALWAYS_INLINE {
        Vec unit = unit_at(i, n), grad = grad_normed(i, n);
        if (GATED) {
          Vec g = load(gate + i, n), sigmoid = 1 / inverse_sigmoid(g);
          store(grad_gate + i, load(grad_out + i, n) * unit * load(weight + i, n) * (sigmoid * (1 + g * (1 - sigmoid))), n);
        }
        Vec gradient = (less(grad * scale_of(weight + i, n), along_ones, LANES) - unit * along_x) * m.scale;
        store(grad_x + i, ADD ? gradient + load(grad_total + i, n) : gradient, n);
        if (recent) store(recent + i, load(recent + i, n) + grad * unit, n);
        if (recent && CENTRED) store(recent + width + i, load(recent + width + i, n) + grad, n);
      });
      if (row % 32 == 31) sums.carry(part);
    }
  });
  sums.store_to(call.grad_parameters);
  return 0;
}
