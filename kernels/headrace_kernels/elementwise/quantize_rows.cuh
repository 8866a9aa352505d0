// Quantizing a row that a block of THREADS holds in registers, as vectors of LANE, to 8 bits.
//
// A row has one scale, or if SCALE_BLOCK is not 0, one for each run of that many values. Scales are
// [run][scale_stride rows], as cuBLAS wants them.
#pragma once
#include "eight_bit.cuh"

// Values past WIDTH must be zero.
template <int TURNS>
__device__ inline void store_quantized(u8* out, float* scales, int scale_stride,
                                       const Vector<float, LANE> (&values)[TURNS]) {
  static_assert(LANE % 4 == 0);
  float largest[TURNS], of_all = 0;
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    largest[turn] = 0;
    UNROLL for (int i = 0; i < LANE; ++i)
      largest[turn] = fmaxf(largest[turn], fabsf(values[turn][i]));
    of_all = fmaxf(of_all, largest[turn]);
  }
  if (!SCALE_BLOCK) of_all = block_reduce<THREADS>(of_all, Max());

  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    constexpr int RUN = SCALE_BLOCK ? SCALE_BLOCK : WIDTH;
    const float top =
        SCALE_BLOCK ? warp_reduce<1, SCALE_BLOCK / LANE / 2>(largest[turn], Max()) : of_all;
    const float scale = scale_for(top), inverse = 1 / scale;
    const int column = (turn * THREADS + threadIdx.x) * LANE;
    if (column >= WIDTH) continue;
    if (column % RUN == 0) scales[i64(column / RUN) * scale_stride + blockIdx.x] = scale;
    Vector<u16, LANE / 2> codes;
    UNROLL for (int i = 0; i < LANE / 2; ++i)
      codes[i] = to_codes(values[turn][2 * i] * inverse, values[turn][2 * i + 1] * inverse);
    store(reinterpret_cast<u16*>(out + i64(blockIdx.x) * WIDTH + column), codes);
  }
}
