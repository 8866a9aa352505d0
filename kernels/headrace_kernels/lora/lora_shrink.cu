// x * A^T, with each row's own A. Oldest GPU: sm_75.
//
// The grid is (parts x chunks, splits of the inputs, tiles). A is mma's A operand, and a tile's
// rows are its columns. A warp takes DEPTH x 32 inputs at a time, and fetches its first piece of A
// while the previous kernel still runs. The WARPS add up in shared memory. The splits do not:
// lora_expand adds them as it reads them, which saves a trip through memory.
#include "lora.cuh"

constexpr int WARP_INPUTS = 32 * DEPTH;

KERNEL(THREADS)
lora_shrink(float* partials, const u16* x, const u16* a, const int* ranks, const AdapterTile* tiles,
            int inputs) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int part = blockIdx.x / CHUNKS, parts = gridDim.x / CHUNKS, chunk = blockIdx.x % CHUNKS;
  const AdapterTile& tile = tiles[blockIdx.z];
  const int slot = tile.slot;
  int rows[N_TILES];
  UNROLL for (int n = 0; n < N_TILES; ++n) rows[n] = tile.rows[8 * n + g];
  if (slot < 0 || 16 * chunk >= ranks[slot * parts + part]) return await_previous_kernel();

  // A lane takes eight neighbouring inputs of both operands. Their order within a sum is free.
  const u16* own_rank = a + (i64(slot * parts + part) * RANK + 16 * chunk + g) * inputs;
  Octet weights[DEPTH][2];
  auto fetch = [&](int first) {
    UNROLL for (int i = 0; i < DEPTH; ++i)
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int input = first + 32 * i + 8 * t;
        weights[i][lower] = load_octet(own_rank + 8 * lower * inputs + input, inputs - input);
      }
  };
  int first = (blockIdx.y * WARPS + warp) * WARP_INPUTS;
  fetch(first);
  await_previous_kernel();

  float sums[N_TILES][4] = {};
  _Pragma("unroll 1") while (first < inputs) {
    Octet values[N_TILES][DEPTH];
    UNROLL for (int n = 0; n < N_TILES; ++n)
      UNROLL for (int i = 0; i < DEPTH; ++i) {
        const int input = first + 32 * i + 8 * t, count = rows[n] < 0 ? 0 : inputs - input;
        values[n][i] = load_octet(x + i64(rows[n]) * inputs + input, count);
      }
    UNROLL for (int i = 0; i < DEPTH; ++i)
      UNROLL for (int j = 0; j < 4; j += 2) {
        const Octet &upper = weights[i][0], &lower = weights[i][1];
        const u32 operand[4] = {upper[j], lower[j], upper[j + 1], lower[j + 1]};
        UNROLL for (int n = 0; n < N_TILES; ++n)
          mma(sums[n], operand, values[n][i][j], values[n][i][j + 1]);
      }
    first += gridDim.y * WARPS * WARP_INPUTS;
    fetch(first);
  }

  __shared__ float by_warp[WARPS][TILE_ROWS][16 + 4];  // padded against bank conflicts
  UNROLL for (int n = 0; n < N_TILES; ++n)
    UNROLL for (int i = 0; i < 4; ++i)
      by_warp[warp][8 * n + 2 * t + i % 2][g + i / 2 * 8] = sums[n][i];
  __syncthreads();

  float* target = partials + partials_offset(part, parts, blockIdx.y, gridDim.y, chunk);
  for (int i = threadIdx.x; i < CHUNK_VALUES; i += THREADS) {
    float sum = 0;
    UNROLL for (int w = 0; w < WARPS; ++w) sum += by_warp[w][i / 16][i % 16];
    target[i] = sum;
  }
}
