// residual += update; out = norm(residual) * (weight + offset) + bias. Oldest GPU: sm_75.
//
// The residual is float32. CENTRED chooses LayerNorm over RMSNorm. A block holds one row of WIDTH
// values in registers, as vectors of LANE. `update` and `bias` may be null.
#include "common.cuh"

constexpr int TURNS = (WIDTH + THREADS * LANE - 1) / (THREADS * LANE);

KERNEL(THREADS)
add_norm(u16* out, float* residual, const u16* update, const u16* weight, const u16* bias,
         float offset, float epsilon) {
  const i64 row = i64(blockIdx.x) * WIDTH;
  auto each_vector = [](auto visit) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const int column = (turn * THREADS + threadIdx.x) * LANE;
      if (column < WIDTH) visit(turn, column);
    }
  };

  Vector<u16, LANE> weights[TURNS], biases[TURNS] = {};
  each_vector([&](int turn, int column) {
    weights[turn] = load<LANE>(weight + column);
    if (bias) biases[turn] = load<LANE>(bias + column);
  });
  await_previous_kernel();

  Vector<float, LANE> values[TURNS];
  float sum = 0;
  each_vector([&](int turn, int column) {
    values[turn] = load<LANE>(residual + row + column);
    if (update) {
      const auto added = load<LANE>(update + row + column);
      UNROLL for (int i = 0; i < LANE; ++i) values[turn][i] += to_float(added[i]);
      store(residual + row + column, values[turn]);
    }
    UNROLL for (int i = 0; i < LANE; ++i) sum += values[turn][i];
  });
  const float mean = CENTRED ? block_reduce<THREADS>(sum, Sum()) / WIDTH : 0.0f;

  float squares = 0;
  each_vector([&](int turn, int) {
    UNROLL for (int i = 0; i < LANE; ++i) {
      values[turn][i] -= mean;
      squares += values[turn][i] * values[turn][i];
    }
  });
  const float scale = rsqrtf(block_reduce<THREADS>(squares, Sum()) / WIDTH + epsilon);

  each_vector([&](int turn, int column) {
    Vector<u16, LANE> result;
    UNROLL for (int i = 0; i < LANE; ++i)
      result[i] = to_half(values[turn][i] * scale * (to_float(weights[turn][i]) + offset) +
                          to_float(biases[turn][i]));
    store(out + row + column, result);
  });
}
