// X, TABLE and OUT are storage types. Products are rounded to PRODUCT, as stock's are.
#include "rotation.h"

struct Strides {
  int64_t batch, token;
};

struct Operand {
  int64_t heads;
  Strides in;
  int64_t in_head;
  Strides out;
  int64_t out_head;
};

struct Geometry {
  int64_t batches, tokens, half;
  Strides cos, sin;
  Operand operands[2];
};

// Of each pair, the first is q's and the second k's. An absent k has no heads.
struct Call {
  const X* x[2];
  const TABLE *cos, *sin;
  OUT* y[2];
  const Geometry* geometry;
  int64_t threads;
};

template <bool BACKWARD> INLINE void rotate_all(const Call& call) {
  const Geometry& g = *call.geometry;
  int64_t positions = g.batches * g.tokens, heads = g.operands[0].heads + g.operands[1].heads;
  for (int which = 0; which < 2; which++) prefer_huge_pages(call.y[which], positions * g.operands[which].heads * g.half * 2);
  in_parallel(positions, useful_threads(positions * heads * g.half * 2, call.threads), [&](int64_t first, int64_t last, int) {
    for (int64_t position = first, half = g.half; position < last; position++) {
      int64_t batch = position / g.tokens, token = position % g.tokens;
      auto start = [=](Strides s) { return batch * s.batch + token * s.token; };
      const TABLE *cos = call.cos + start(g.cos), *sin = call.sin + start(g.sin);
      for (int which = 0; which < 2; which++) {
        Operand operand = g.operands[which];
        const X* x = call.x[which] + start(operand.in);
        OUT* y = call.y[which] + start(operand.out);
        for (int64_t head = 0; head < operand.heads; head++)
          rotate_head<BACKWARD, PRODUCT>(x + head * operand.in_head, cos, sin, y + head * operand.out_head, half);
      }
    }
  });
}

extern "C" void forward(const Call& call) { rotate_all<false>(call); }
extern "C" void backward(const Call& call) { rotate_all<true>(call); }
