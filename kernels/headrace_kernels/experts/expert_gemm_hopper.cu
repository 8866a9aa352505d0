// A grouped gemm by wgmma, for many pairs to an expert. Needs sm_90a.
//
// A warp fetches its weights DEPTH tiles ahead, and dequantizes them in registers.
//
// wgmma reads x in memory's order, but a lane decodes whole octets. So x is kept in "wgmma order":
// in each 32 inputs, the 4 x 4 pairs are transposed. The first gemm writes its results that way.
#include "expert_wgmma.cuh"

static_assert(DEPTH % 2 == 0, "two sets of A fragments alternate");

__device__ inline void dequantize_tile(u32 (&a)[4][4], const Tile& tile) {
  UNROLL for (int chunk = 0; chunk < 2; ++chunk)
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      u32 pairs[4];
      tile.decode(chunk, lower, pairs);
      const float scale = tile.scale(chunk, lower);
      UNROLL for (int i = 0; i < 4; ++i) {
        u32 pair = pairs[i];
#if HALF_SCALES
        pair = fma_pair(pair, to_pair(scale, scale), SIGNS);
#else
        if (HAS_GROUP_SCALES) pair = to_pair(to_float(pair) * scale, to_float(pair >> 16) * scale);
#endif
        a[2 * chunk + i / 2][i % 2 * 2 + lower] = pair;
      }
    }
}

KERNEL(THREADS, RESIDENT)
expert_gemm_hopper(u16* out, TENSOR_MAP x, const uint4* codes, const u32* scales, const u16* bias,
                   const ExpertTile* tiles, const int* pairs, const float* weights, int out_width,
                   float limit) {
  Shared& shared = dynamic_shared<Shared>();
  shared.init();
  const ExpertTile tile = await_routing(tiles + blockIdx.y);
  if (tile.rows == 0) return await_activations();

  const int m_tile = own_m_tile(tile);
  Tile ring[DEPTH];
  UNROLL for (int i = 0; i < min(DEPTH, TILES); ++i) ring[i].fetch(codes, scales, m_tile, i);
  __syncthreads();
  await_activations();
  shared.start(x, tile, TILES, pairs, weights);

  Sums sums = {};
  u32 a[2][4][4];
  fence_registers(sums);
  auto step = [&](int index, int i) {
    dequantize_tile(a[i % 2], ring[i]);
    if (index + DEPTH < TILES) ring[i].fetch(codes, scales, m_tile, index + DEPTH);
    shared.full[index % STAGES].wait(index / STAGES);
    fence_registers(a[i % 2]);
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; ++k)
      wgmma(sums, a[i % 2][k], wgmma_descriptor(&shared.ring[index % STAGES][0][32 * k], 1024));
    wgmma_commit();
    wgmma_wait<1>();
    shared.move_on(x, tile, index, TILES);
  };
  constexpr int LOOPED = TILES / DEPTH * DEPTH;
  _Pragma("unroll 1") for (int index = 0; index < LOOPED; index += DEPTH)
    UNROLL for (int i = 0; i < DEPTH; ++i) step(index + i, i);
  UNROLL for (int i = 0; i < TILES % DEPTH; ++i) step(LOOPED + i, i);

  Epilogue finish;
  finish.fetch(scales, bias, m_tile);
  wgmma_wait();
  fence_registers(sums);
  write_results<true>(out, out_width, shared, sums, tile, finish, limit);
}
