// out = x * weights^T + bias, for packed or DENSE weights and few rows of x. Oldest GPU: sm_75.
//
// The weights are mma's A operand, and eight rows of x (an "octave") are its columns. A block owns
// BANDS x 16 outputs and OCTAVES x 8 rows over all inputs, so blocks never talk. Its WARPS take
// the tiles in turn and add up in shared memory. Weights go from memory straight to registers,
// DEPTH tiles ahead of their use; the first are fetched while the previous kernel still runs.
// Scales multiply the float32 sums.
#ifdef DENSE
#include "dense.cuh"
#else
#include "packed.cuh"
#endif

constexpr int TURNS = (TILES + WARPS - 1) / WARPS;

__device__ inline void accumulate(float (&sums)[BANDS][OCTAVES][4], const Tile (&tiles)[BANDS],
                                  const u16* const (&x)[OCTAVES], int tile) {
  Vector<u32, 4> b[OCTAVES][2];
  UNROLL for (int octave = 0; octave < OCTAVES; ++octave)
    UNROLL for (int chunk = 0; chunk < 2; ++chunk)
      b[octave][chunk] = load_pairs(x[octave] + 64 * tile + 32 * chunk);

  UNROLL for (int band = 0; band < BANDS; ++band) {
    u32 upper[2][4], lower[2][4];
    UNROLL for (int chunk = 0; chunk < 2; ++chunk) {
      tiles[band].decode(chunk, 0, upper[chunk]);
      tiles[band].decode(chunk, 1, lower[chunk]);
    }
    UNROLL for (int octave = 0; octave < OCTAVES; ++octave)
      UNROLL for (int span = 0; span < SPANS; ++span) {
        float unscaled[4] = {};
        UNROLL for (int step = 4 / SPANS * span; step < 4 / SPANS * (span + 1); ++step) {
          const int c = step / 2, i = step % 2 * 2;
          const u32 a[4] = {upper[c][i], lower[c][i], upper[c][i + 1], lower[c][i + 1]};
          mma(unscaled, a, b[octave][c][i], b[octave][c][i + 1]);
        }
        UNROLL for (int i = 0; i < 4; ++i)
          sums[band][octave][i] += unscaled[i] * tiles[band].scale(span, i / 2);
      }
  }
}

// With few rows, warps in flight count most, so registers are capped to let 32 run together.
KERNEL(32 * WARPS, OCTAVES == 1 ? 32 / WARPS : 1)
product(u16* out, const u16* x, const uint4* codes, const u32* scales, const u16* bias, int rows,
        int outputs, int out_stride) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * OCTAVES * 8, first_band = blockIdx.y * BANDS;

  auto tile_of = [&](int turn) { return turn * WARPS + warp; };
  auto exists = [&](int turn) { return TILES % WARPS ? tile_of(turn) < TILES : turn < TURNS; };
  auto fetch = [&](Tile (&tiles)[BANDS], int turn) {
    if (!exists(turn)) return;
    UNROLL for (int band = 0; band < BANDS; ++band)
      tiles[band].fetch(codes, scales, first_band + band, tile_of(turn));
  };

  Tile ring[DEPTH][BANDS];
  UNROLL for (int i = 0; i < DEPTH; ++i) fetch(ring[i], i);
  await_previous_kernel();

  const u16* lane_x[OCTAVES];  // columns past the last row repeat it, and are not stored
  UNROLL for (int octave = 0; octave < OCTAVES; ++octave)
    lane_x[octave] = x + i64(min(first_row + 8 * octave + g, rows - 1)) * INPUTS + 8 * t;

  float sums[BANDS][OCTAVES][4] = {};
  _Pragma("unroll 1") for (int turn = 0; turn < TURNS; turn += DEPTH)
    UNROLL for (int i = 0; i < DEPTH; ++i) {
      if (exists(turn + i)) accumulate(sums, ring[i], lane_x, tile_of(turn + i));
      if (TURNS > DEPTH) fetch(ring[i], turn + i + DEPTH);
    }

  __shared__ float partial[WARPS][OCTAVES * 8][16 + 4];  // padded against bank conflicts
  UNROLL for (int band = 0; band < BANDS; ++band) {
    if (band) __syncthreads();
    UNROLL for (int octave = 0; octave < OCTAVES; ++octave)
      UNROLL for (int i = 0; i < 4; ++i)
        partial[warp][8 * octave + 2 * t + i % 2][g + i / 2 * 8] = sums[band][octave][i];
    __syncthreads();

    for (int i = threadIdx.x; i < OCTAVES * 8 * 16; i += 32 * WARPS) {
      const int row = first_row + i / 16, output = (first_band + band) * 16 + i % 16;
      if (row >= rows || output >= outputs) continue;
      float sum = bias ? to_float(bias[output]) : 0.0f;
      UNROLL for (int w = 0; w < WARPS; ++w) sum += partial[w][i / 16][i % 16];
      out[i64(row) * out_stride + output] = to_half(sum);
    }
  }
}
