// Makes halves of cuBLAS's int32 sums, by a scale for each row and output. Oldest GPU: sm_75.
//
// A thread makes four values of one row.
#include "common.cuh"

KERNEL(256)
scale_sums(u16* out, const int* sums, const float* x_scales, const float* weight_scales,
           const u16* bias, int outputs) {
  await_previous_kernel();
  const int column = (blockIdx.y * 256 + threadIdx.x) * 4;
  if (column >= outputs) return;

  const i64 place = i64(blockIdx.x) * outputs + column;
  const auto found = load<4>(sums + place);
  const auto scales = load<4>(weight_scales + column);
  const auto biases = bias ? load<4>(bias + column) : Vector<u16, 4>{};
  Vector<u16, 4> result;
  UNROLL for (int i = 0; i < 4; ++i)
    result[i] = to_half(found[i] * (x_scales[blockIdx.x] * scales[i]) + to_float(biases[i]));
  store(out + place, result);
}
