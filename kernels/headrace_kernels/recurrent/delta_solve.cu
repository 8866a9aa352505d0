// The second part of a gated delta net's prefill: T and P of chunk.cuh. Oldest GPU: sm_75.
//
// The grid is (key heads, tiles of rows), and a warp takes one chunk. It makes K K^T and Q K^T
// once, and then serves each value head that shares them. The inverse is found in float32 by
// forward substitution, with a column to each lane.
#include "chunk.cuh"

constexpr int WARPS = TILE_ROWS / CHUNK;
using Square = float[CHUNK / 16][CHUNK / 8][4];  // in the layout of mma's sums

// A dot product may take its terms in any order, so each lane loads 16 bytes of a row straight from
// memory, and uses them as both A and B fragments. Tiles above the diagonal stay zero.
__device__ inline void multiply(Square& key_key, Square& query_key, const u16* queries, int rows) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  _Pragma("unroll 2") for (int start = 0; start < DIM; start += 32) {
    Vector<u32, 4> q[CHUNK / 8], k[CHUNK / 8];
    UNROLL for (int n = 0; n < CHUNK / 8; ++n) {
      const u16* source = queries + i64(min(8 * n + g, rows - 1)) * CHANNELS + start + 8 * t;
      q[n] = load_pairs(source);
      k[n] = load_pairs(source + KEYS_START);
    }
    UNROLL for (int i = 0; i < 4; i += 2)
      UNROLL for (int m = 0; m < CHUNK / 16; ++m) {
        const u32 keys[4] = {k[2 * m][i], k[2 * m + 1][i], k[2 * m][i + 1], k[2 * m + 1][i + 1]};
        const u32 query[4] = {q[2 * m][i], q[2 * m + 1][i], q[2 * m][i + 1], q[2 * m + 1][i + 1]};
        UNROLL for (int n = 0; n < 2 * m + 2; ++n) {
          mma(key_key[m][n], keys, k[n][i], k[n][i + 1]);
          mma(query_key[m][n], query, k[n][i], k[n][i + 1]);
        }
      }
  }
}

__device__ inline float running_sum(float value) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const float earlier = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += earlier;
  }
  return value;
}

KERNEL(32 * WARPS)
delta_solve(Factors* factors, const u16* mixed, const u16* gates, const float* decay_rates,
            const float* decay_biases, const Counts* counts, const RowTile* tiles) {
  __shared__ __align__(16) float all_lower[WARPS][CHUNK][CHUNK + 4];
  __shared__ float all_decays[WARPS][CHUNK], all_betas[WARPS][CHUNK];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  auto &lower = all_lower[warp];
  float *decays = all_decays[warp], *betas = all_betas[warp];
  await_previous_kernel();

  for (int number = blockIdx.y; number < counts->tiles; number += gridDim.y) {
    const int first = tiles[number].first_row + warp * CHUNK;
    const int rows = min(CHUNK, tiles[number].rows - warp * CHUNK);
    if (rows <= 0) continue;

    Square key_key = {}, query_key = {};
    multiply(key_key, query_key, mixed + i64(first) * CHANNELS + blockIdx.x * DIM, rows);

    _Pragma("unroll 1") for (int member = 0; member < GROUP_HEADS; ++member) {
      const int head = blockIdx.x * GROUP_HEADS + member;
      auto factors_of = [&](int row) { return factors + i64(first + row) * HEADS + head; };
      const u16* own_gates = gates + i64(first + min(lane, rows - 1)) * 2 * HEADS + head;
      const float beta = times_sigmoid(1, to_float(own_gates[HEADS]));
      const float decay =
          running_sum(log2_decay(to_float(own_gates[0]), decay_rates[head], decay_biases[head]));
      if (lane < rows) factors_of(lane)->decay = decay;
      __syncwarp();  // the last head is done with the shared memory
      decays[lane] = decay;
      betas[lane] = beta;
      __syncwarp();

      UNROLL for (int m = 0; m < CHUNK / 16; ++m)
        UNROLL for (int n = 0; n < CHUNK / 8; ++n)
          UNROLL for (int r = 0; r < 2; ++r) {
            const int i = 16 * m + 8 * r + g, first_j = 8 * n + 2 * t;
            float scores[2];
            UNROLL for (int c = 0; c < 2; ++c) {
              const int j = first_j + c;
              const float ratio = j <= i ? fast_exp2(decays[i] - decays[j]) : 0.0f;
              scores[c] = ratio * query_key[m][n][2 * r + c];
              lower[i][j] = ratio * betas[i] * key_key[m][n][2 * r + c];
            }
            if (i < rows)
              *reinterpret_cast<u32*>(factors_of(i)->scores + first_j) =
                  to_pair(scores[0], scores[1]);
          }
      __syncwarp();

      float column[CHUNK];
      UNROLL for (int i = 0; i < CHUNK; ++i) {
        column[i] = i == lane ? beta : 0.0f;
        UNROLL for (int j = 0; j < i; ++j) column[i] -= lower[i][j] * column[j];
        if (i < rows) factors_of(i)->solve[lane] = to_half(column[i]);
      }
    }
  }
}
