// out = x * weights^T + bias, for packed or DENSE weights and few rows of x. Oldest GPU: sm_75.
//
// The weights are mma's A operand, so an m-tile is 16 outputs and an n-tile is 8 rows of x. A block
// owns M_TILES x N_TILES of them over all inputs, so blocks never talk. Its WARPS divide the inputs
// and add up in shared memory. Weights go from memory straight to registers, DEPTH tiles ahead of
// their use; the first are fetched while the previous kernel still runs. Memory would idle as the
// last blocks add up, so each block ends by having L2 fetch some of the next gemm's weights.
//
// If STAGED, x has one row, which is first copied to shared memory. Read from global memory, each
// piece of it would queue behind the weights that were fetched ahead.
#include "out.cuh"
#include "tile_mma.cuh"

constexpr int ROUNDS = (TILES + WARPS - 1) / WARPS;

// Registers are capped so that RESIDENT blocks fit on a multiprocessor together.
KERNEL(32 * WARPS, RESIDENT)
gemm(Out* out, const u16* x, const uint4* codes, const u32* scales, const u16* bias, int rows,
     int outputs, int out_stride, const u8* next_weights, int next_bytes) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * N_TILES * 8, first_m = blockIdx.y * M_TILES;

  auto tile_of = [&](int round) { return round * WARPS + warp; };
  auto exists = [&](int round) { return TILES % WARPS ? tile_of(round) < TILES : round < ROUNDS; };
  auto fetch = [&](Tile (&tiles)[M_TILES], int round) {
    if (!exists(round)) return;
    UNROLL for (int m = 0; m < M_TILES; ++m)
      tiles[m].fetch(codes, scales, first_m + m, tile_of(round));
  };

  Tile ring[DEPTH][M_TILES];
  UNROLL for (int i = 0; i < DEPTH; ++i) fetch(ring[i], i);
  await_previous_kernel();

#if STAGED
  __shared__ __align__(16) u16 staged[INPUTS];
  for (int i = 8 * threadIdx.x; i < INPUTS; i += 8 * 32 * WARPS) cp_async(staged + i, x + i);
  cp_async_wait();
  __syncthreads();
  x = staged;
#endif
  int starts[N_TILES];  // columns past the last row repeat it, and are not stored
  UNROLL for (int n = 0; n < N_TILES; ++n)
    starts[n] = min(first_row + 8 * n + g, rows - 1) * INPUTS + LANE_STRIDE * t;

  float sums[M_TILES][N_TILES][4] = {};
  _Pragma("unroll 1") for (int round = 0; round < ROUNDS; round += DEPTH)
    UNROLL for (int i = 0; i < DEPTH; ++i) {
      if (exists(round + i)) accumulate(sums, ring[i], x, starts, tile_of(round + i));
      if (ROUNDS > DEPTH) fetch(ring[i], round + i + DEPTH);
    }

  const int share = next_bytes / int(gridDim.y) / 128 * 128;
  if (share && threadIdx.x == 0 && blockIdx.x == 0)
    prefetch(next_weights + blockIdx.y * share, share);

  __shared__ float partial[WARPS][N_TILES * 8][16 + 4];  // padded against bank conflicts
  UNROLL for (int m = 0; m < M_TILES; ++m) {
    if (m) __syncthreads();
    UNROLL for (int n = 0; n < N_TILES; ++n)
      UNROLL for (int i = 0; i < 4; ++i)
        partial[warp][8 * n + 2 * t + i % 2][g + i / 2 * 8] =
            sums[m][n][i] * Tile::output_scale(scales, first_m + m, i / 2);
    __syncthreads();

    for (int i = threadIdx.x; i < N_TILES * 8 * 16; i += 32 * WARPS) {
      const int row = first_row + i / 16, output = (first_m + m) * 16 + i % 16;
      if (row >= rows || output >= outputs) continue;
      float sum = bias ? to_float(bias[output]) : 0.0f;
      UNROLL for (int w = 0; w < WARPS; ++w) sum += partial[w][i / 16][i % 16];
      out[i64(row) * out_stride + output] = to_out(sum);
    }
  }
}
