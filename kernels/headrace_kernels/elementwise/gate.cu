// out = x * f(gates), where f is the sigmoid or, with SILU, SiLU. Oldest GPU: sm_75.
//
// If NORM_DIM is not 0, each run of that many values of x is first RMS-normalized and multiplied by
// `weight`. A thread makes eight values, so a run belongs to neighbouring lanes of one warp.
#include "common.cuh"

KERNEL(256)
gate(u16* out, const u16* x, const u16* gates, const float* weight, int width, int gate_stride,
     float epsilon) {
  const int row = blockIdx.x, wanted = (blockIdx.y * 256 + threadIdx.x) * 8;
  const int column = min(wanted, width - 8);  // spare lanes still take part in the shuffles
  float scales[8];
  UNROLL for (int i = 0; i < 8; ++i) scales[i] = 1.0f;
#if NORM_DIM
  UNROLL for (int i = 0; i < 8; ++i) scales[i] = weight[column % NORM_DIM + i];
#endif
  await_previous_kernel();

  const auto values = load<8>(x + i64(row) * width + column);
  const auto logits = load<8>(gates + i64(row) * gate_stride + column);
#if NORM_DIM
  float squares = 0;
  UNROLL for (int i = 0; i < 8; ++i) squares += to_float(values[i]) * to_float(values[i]);
  const float shrink = rsqrtf(warp_reduce<1, NORM_DIM / 16>(squares, Sum()) / NORM_DIM + epsilon);
  UNROLL for (int i = 0; i < 8; ++i) scales[i] *= shrink;
#endif

  Vector<u16, 8> result;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float logit = to_float(logits[i]);
    result[i] = to_half(to_float(values[i]) * scales[i] * times_sigmoid(SILU ? logit : 1, logit));
  }
  if (wanted < width) store(out + i64(row) * width + column, result);
}
