// out[row, i] = x[row, order[i]], or 0 where order[i] is negative. Oldest GPU: sm_75.
//
// Puts activations in the order of packed weights that were sorted or padded. A thread moves four.
#include "common.cuh"

KERNEL(256) gather(u16* out, const u16* x, const int* order, int width, int out_width) {
  const int row = blockIdx.x, first = 4 * (blockIdx.y * 256 + threadIdx.x);
  const auto sources = load<4>(order + min(first, out_width - 4));
  await_previous_kernel();
  if (first >= out_width) return;

  Vector<u16, 4> values;
  UNROLL for (int i = 0; i < 4; ++i)
    values[i] = sources[i] < 0 ? 0 : x[i64(row) * width + sources[i]];
  store(out + i64(row) * out_width + first, values);
}
