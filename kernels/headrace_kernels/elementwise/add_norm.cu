// Adds an update to the float32 residual, and writes its norm as halves. Oldest GPU: sm_75.
//
//   residual = (residual + update_scale * update) * residual_scale
//   out = norm(residual) * (weight + offset) + bias
//
// A row of `update` is the sum of PARTS rows. If NORMS_UPDATE, it is then RMS-normalized and
// multiplied by update_weight + offset, in float32, where float16 would overflow for Gemma. CENTRED
// chooses LayerNorm over RMSNorm, and unless NORMS, `out` is the residual itself. A block holds one
// row of WIDTH values in registers, as vectors of LANE. `update` and `bias` may be null.
//
// If SCALE_BLOCK is defined, the result goes to `codes` and `scales` instead, as
// quantize_rows.cuh describes.
#include "common.cuh"
#ifdef SCALE_BLOCK
#include "quantize_rows.cuh"
#endif

constexpr int TURNS = (WIDTH + THREADS * LANE - 1) / (THREADS * LANE);
using Row = Vector<float, LANE>[TURNS];

template <class Visit>
__device__ inline void each_vector(Visit visit) {
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const int column = (turn * THREADS + threadIdx.x) * LANE;
    if (column < WIDTH) visit(turn, column);
  }
}

__device__ inline float inverse_rms(const Row& values, float epsilon) {
  float squares = 0;
  each_vector([&](int turn, int) {
    UNROLL for (int i = 0; i < LANE; ++i) squares += values[turn][i] * values[turn][i];
  });
  return rsqrtf(block_reduce<THREADS>(squares, Sum()) / WIDTH + epsilon);
}

__device__ inline void centre(Row& values) {
  float sum = 0;
  each_vector([&](int turn, int) { UNROLL for (int i = 0; i < LANE; ++i) sum += values[turn][i]; });
  const float mean = block_reduce<THREADS>(sum, Sum()) / WIDTH;
  each_vector([&](int turn, int) {
    UNROLL for (int i = 0; i < LANE; ++i) values[turn][i] -= mean;
  });
}

KERNEL(THREADS)
add_norm(u16* out, u8* codes, float* scales, float* residual, const u16* update,
         const u16* update_weight, const u16* weight, const u16* bias, int scale_stride,
         float update_scale, float residual_scale, float offset, float epsilon) {
  const i64 row = i64(blockIdx.x) * WIDTH;
  Vector<u16, LANE> update_weights[TURNS], weights[TURNS], biases[TURNS] = {};
  each_vector([&](int turn, int column) {
    if (NORMS_UPDATE) update_weights[turn] = load<LANE>(update_weight + column);
    if (NORMS) weights[turn] = load<LANE>(weight + column);
    if (bias) biases[turn] = load<LANE>(bias + column);
  });
  await_previous_kernel();

  Row values = {}, added = {};
  each_vector([&](int turn, int column) {
    values[turn] = load<LANE>(residual + row + column);
    if (!update) return;
    UNROLL for (int part = 0; part < PARTS; ++part) {
      const auto found = load<LANE>(update + row * PARTS + part * WIDTH + column);
      UNROLL for (int i = 0; i < LANE; ++i) added[turn][i] += to_float(found[i]);
    }
  });
  if (NORMS_UPDATE) update_scale *= inverse_rms(added, epsilon);
  if (update)
    each_vector([&](int turn, int column) {
      UNROLL for (int i = 0; i < LANE; ++i) {
        if (NORMS_UPDATE) added[turn][i] *= to_float(update_weights[turn][i]) + offset;
        values[turn][i] = (values[turn][i] + update_scale * added[turn][i]) * residual_scale;
      }
      store(residual + row + column, values[turn]);
    });

  if (CENTRED) centre(values);
  const float scale = NORMS ? inverse_rms(values, epsilon) : 1.0f;
  each_vector([&](int turn, int) {
    UNROLL for (int i = 0; i < LANE; ++i) {
      const float factor = NORMS ? scale * (to_float(weights[turn][i]) + offset) : 1.0f;
      values[turn][i] = values[turn][i] * factor + to_float(biases[turn][i]);
    }
  });
#ifdef SCALE_BLOCK
  store_quantized(codes, scales, scale_stride, values);
#else
  each_vector([&](int turn, int column) {
    Vector<u16, LANE> result;
    UNROLL for (int i = 0; i < LANE; ++i) result[i] = to_half(values[turn][i]);
    store(out + row + column, result);
  });
#endif
}
