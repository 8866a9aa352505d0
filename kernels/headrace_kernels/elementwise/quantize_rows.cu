// Quantizes rows of halves to 8 bits. Oldest GPU: sm_75 for int8, and sm_89 for FP8.
//
// If ACTIVATES, it first applies an MLP's activation, as activate.cu does. A block takes one row.
#include "activation.cuh"
#include "quantize_rows.cuh"

constexpr int TURNS = (WIDTH + THREADS * LANE - 1) / (THREADS * LANE);

KERNEL(THREADS) quantize_rows(u8* out, float* scales, const u16* x, int scale_stride) {
  await_previous_kernel();
  const u16* source = x + i64(blockIdx.x) * WIDTH * (GATED ? 2 : 1);
  Vector<float, LANE> values[TURNS] = {};
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    const int wanted = (turn * THREADS + threadIdx.x) * LANE, column = min(wanted, WIDTH - LANE);
    const auto gate = load<LANE>(source + column);
    const auto up = GATED ? load<LANE>(source + WIDTH + column) : gate;
    UNROLL for (int i = 0; i < LANE; ++i) {
      const float value = ACTIVATES ? apply(to_float(gate[i])) : to_float(gate[i]);
      values[turn][i] = wanted < WIDTH ? value * (GATED ? to_float(up[i]) : 1.0f) : 0.0f;
    }
  }
  store_quantized(out, scales, scale_stride, values);
}
