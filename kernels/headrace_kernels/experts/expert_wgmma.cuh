// What the grouped gemms by wgmma share: the ring of x that TMA fills, and the writing of results.
//
// The grid is (runs of outputs, tiles of up to ROWS pairs). A warp owns one m-tile, whose weights
// go straight to registers as wgmma's A operand. A stage of the ring holds 128 bytes of each row.
#pragma once
#include "expert_gemm.cuh"
#include "hopper.cuh"

constexpr int WARPS = 4 * WARPGROUPS, THREADS = 32 * WARPS, RESULTS = WARPS * TILE_RESULTS;
using Sums = float[ROWS / 8][4];

struct Shared {
  union {
    u8 ring[STAGES][ROWS][128];
    u16 results[ROWS][RESULTS + 8];  // padded against bank conflicts
  };
  Barrier full[STAGES], empty[STAGES];
  int pairs[ROWS];
  float weights[ROWS];

  __device__ void init() {
    if (threadIdx.x) return;
    for (int i = 0; i < STAGES; ++i) {
      full[i].init(1);
      empty[i].init(WARPS);
    }
    fence_async_proxy();
  }

  __device__ void fetch_x(const TensorMap& x, const ExpertTile& tile, int step) {
    full[step % STAGES].arrive_expecting(sizeof(ring[0]));
    tma_load_3d(ring[step % STAGES], x, full[step % STAGES], 0, tile.first, step);
  }

  __device__ void start(const TensorMap& x, const ExpertTile& tile, int steps, const int* all_pairs,
                        const float* all_weights) {
    if (threadIdx.x == 0)
      for (int step = 0; step < min(STAGES, steps); ++step) fetch_x(x, tile, step);
    for (int row = threadIdx.x; !GATED && row < ROWS; row += THREADS) {
      const int pair = all_pairs[tile.first + min(row, tile.rows - 1)];
      pairs[row] = pair, weights[row] = all_weights[pair];
    }
  }

  // For a warp that is done with the step before this one. The warps take turns to refill the stage
  // before that, since the others are likely to have left it.
  __device__ void move_on(const TensorMap& x, const ExpertTile& tile, int step, int steps) {
    if (step > 0 && threadIdx.x % 32 == 0) empty[(step - 1) % STAGES].arrive();
    const int spent = step - 2;
    if (spent >= 0 && spent + STAGES < steps && threadIdx.x == step % WARPS * 32) {
      empty[spent % STAGES].wait(spent / STAGES);
      fetch_x(x, tile, spent + STAGES);
    }
    __syncwarp();
  }
};

// A warp past the expert's last output repeats another's work, and stores nothing.
__device__ inline int own_m_tile(const ExpertTile& tile) {
  const int wanted = blockIdx.x * WARPS + threadIdx.x / 32;
  return tile.expert * EXPERT_M_TILES + min(wanted, EXPERT_M_TILES - 1);
}

// A transpose gives each lane two neighbouring columns of row g.
template <bool WGMMA_ORDER>
__device__ inline void stage_results(Shared& shared, const Sums& sums, const Epilogue& finish,
                                     float limit) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  UNROLL for (int n = 0; n < ROWS / 8; ++n) {
    const float(&s)[4] = sums[n];
    auto write = [&](int column, float first, float second) {
      u16* target = &shared.results[8 * n + g][column];
      *reinterpret_cast<u32*>(target) = transpose(to_pair(first, second));
    };
    if (GATED) {
      const int column = WGMMA_ORDER ? warp / 4 * 32 + 8 * t + warp % 4 * 2 : 8 * warp + 2 * t;
      write(column, finish.gated(s[0], s[2], limit), finish.gated(s[1], s[3], limit));
    } else {
      const auto weight = load<2>(shared.weights + 8 * n + 2 * t);
      UNROLL for (int lower = 0; lower < 2; ++lower)
        write(16 * warp + 8 * lower + 2 * t, finish.linear(s[2 * lower], lower) * weight[0],
              finish.linear(s[2 * lower + 1], lower) * weight[1]);
    }
  }
}

template <bool WGMMA_ORDER>
__device__ inline void write_results(u16* out, int out_width, Shared& shared, const Sums& sums,
                                     const ExpertTile& tile, const Epilogue& finish, float limit) {
  __syncthreads();
  stage_results<WGMMA_ORDER>(shared, sums, finish, limit);
  __syncthreads();

  constexpr int PIECES = RESULTS / 8, AT_ONCE = THREADS / PIECES;
  const int own_column = threadIdx.x % PIECES * 8, column = blockIdx.x * RESULTS + own_column;
  if (column >= out_width) return;
  _Pragma("unroll 4") for (int row = threadIdx.x / PIECES; row < tile.rows; row += AT_ONCE) {
    const int target = GATED ? tile.first + row : shared.pairs[row];
    store(out + i64(target) * out_width + column, load<8>(&shared.results[row][own_column]));
  }
}
