// GATE and UP are the inputs' storage types, and OUT is the wider of the two.
#include "exponential.h"

// Threads share out pieces of rows, so that one long row is split too.
constexpr int64_t PIECE = 256;

// Calls body(call, row, offset, lanes, 1 + e^-gate).
template <class Call, class Body> INLINE void for_elements(const Call& shared, Body body) {
  int64_t pieces = (shared.width + PIECE - 1) / PIECE;
  int threads = useful_threads(shared.rows * shared.width, shared.threads);
  in_parallel(shared.rows * pieces, threads, [&](int64_t first, int64_t last, int) {
    const Call call = shared;  // which no store can alias, so that it stays in registers
    int64_t row = first / pieces, start = first % pieces * PIECE;
    for (int64_t piece = first; piece < last; piece++) {
      int64_t length = call.width - start < PIECE ? call.width - start : PIECE;
      const GATE* gate = call.gate + row * call.gate_stride + start;
      // Two loops, since one would be a chain of dependent steps too long for the processor to overlap.
      Vec inverse[PIECE / LANES];
      for_vectors(length, [&](int64_t i, int n) ALWAYS_INLINE { inverse[uint64_t(i) / LANES] = inverse_sigmoid(load(gate + i, n)); });
      for_vectors(length, [&](int64_t i, int n) ALWAYS_INLINE { body(call, row, start + i, n, inverse[uint64_t(i) / LANES]); });
      if ((start += PIECE) >= call.width) start = 0, row++;
    }
  });
}

struct Forward {
  const GATE* gate;
  const UP* up;
  OUT* out;
  int64_t rows, width, gate_stride, up_stride, threads;
};

extern "C" void forward(const Forward& call) {
  prefer_huge_pages(call.out, call.rows * call.width);
  for_elements(call, [](auto& call, int64_t row, int64_t i, int n, Vec inverse) ALWAYS_INLINE {
    Vec gate = load(call.gate + row * call.gate_stride + i, n);
    Vec silu = round_to<GATE>(gate / inverse);
    store(call.out + row * call.width + i, silu * load(call.up + row * call.up_stride + i, n), n);
  });
}

struct Backward {
  const OUT* grad_out;
  const GATE* gate;
  const UP* up;
  GATE* grad_gate;
  UP* grad_up;
  int64_t rows, width, grad_out_stride, gate_stride, up_stride, threads;
};

extern "C" void backward(const Backward& call) {
  prefer_huge_pages(call.grad_gate, call.rows * call.width);
  prefer_huge_pages(call.grad_up, call.rows * call.width);
  for_elements(call, [](auto& call, int64_t row, int64_t i, int n, Vec inverse) ALWAYS_INLINE {
    Vec gate = load(call.gate + row * call.gate_stride + i, n), up = load(call.up + row * call.up_stride + i, n);
    Vec grad = load(call.grad_out + row * call.grad_out_stride + i, n);
    Vec sigmoid = 1 / inverse;
    store(call.grad_gate + row * call.width + i, grad * up * (sigmoid * (1 + gate * (1 - sigmoid))), n);
    store(call.grad_up + row * call.width + i, grad * (gate * sigmoid), n);
  });
}
