// A grouped gemm of 8-bit weights by the 8-bit rows of quantize_pairs.cu. Needs sm_90a.
//
// The packed words are wgmma's A operand as they lie. A step is 128 inputs, and GROUP is a multiple
// of that. The sums are kept in units of the current group's scale, which spares a second set of
// them. Integers cannot be rescaled so, and have one group.
#include "expert_wgmma.cuh"

constexpr int STEPS = INPUTS / 128;
static_assert(INPUTS % 128 == 0 && GROUP % 128 == 0 && !(INT8_CODES && GROUPS > 1));

KERNEL(THREADS, RESIDENT)
expert_gemm_w8a8_hopper(u16* out, TENSOR_MAP x, const float* x_scales, const uint4* codes,
                        const u32* scales, const u16* bias, const ExpertTile* tiles,
                        const int* pairs, const float* weights, int out_width, float limit) {
  Shared& shared = dynamic_shared<Shared>();
  shared.init();
  await_previous_kernel();
  const ExpertTile tile = tiles[blockIdx.y];
  if (tile.rows == 0) return;

  const int m_tile = own_m_tile(tile);
  Tile both[2];
  auto fetch = [&](int step) {
    UNROLL for (int i = 0; i < 2; ++i) both[i].fetch(codes, scales, m_tile, 2 * step + i);
  };
  fetch(0);
  __syncthreads();
  shared.start(x, tile, STEPS, pairs, weights);

  ByteSum sums[ROWS / 8][4] = {};
  float units[2] = {1, 1};
  _Pragma("unroll 1") for (int index = 0; index < STEPS; ++index) {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const float scale = both[0].scale(0, lower), unit = fabsf(scale) < 1e-30f ? 1e-30f : scale;
      const float change = __fdividef(units[lower], unit);
      units[lower] = unit;
      if (GROUPS > 1)
        UNROLL for (int j = 0; j < ROWS / 8; ++j)
          sums[j][2 * lower] *= change, sums[j][2 * lower + 1] *= change;
    }
    u32 a[4][4];
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (int i = 0; i < 4; ++i)
        a[k][i] = both[k / 2].words[k % 2 * 4 + i % 2 * 2 + i / 2] ^ (INT8_CODES ? 0x80808080 : 0);
    fence_registers(a);
    if (index + 1 < STEPS) fetch(index + 1);
    shared.full[index % STAGES].wait(index / STAGES);
    fence_registers(sums);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; ++k)
      wgmma_bytes(sums, a[k], wgmma_descriptor(&shared.ring[index % STAGES][0][32 * k], 1024));
    wgmma_commit();
    wgmma_wait();
    fence_registers(sums);
    shared.move_on(x, tile, index, STEPS);
  }

  Sums scaled;
  UNROLL for (int j = 0; j < ROWS / 8; ++j)
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      const int row = min(8 * j + int(threadIdx.x) % 4 * 2 + odd, tile.rows - 1);
      UNROLL for (int lower = 0; lower < 2; ++lower)
        scaled[j][2 * lower + odd] =
            sums[j][2 * lower + odd] * units[lower] * x_scales[tile.first + row];
    }
  Epilogue finish;
  finish.fetch(scales, bias, m_tile);
  write_results<false>(out, out_width, shared, scaled, tile, finish, limit);
}
