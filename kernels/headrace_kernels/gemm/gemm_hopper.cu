// out = x * weights^T + bias, for integers of up to 6 bits and many rows of x. Needs sm_90a.
//
// A block owns ROWS rows of x, and 64 outputs for each of its WARPGROUPS. TMA fills a ring of
// STAGES, each with SLICE tiles of weights and the matching activations. A warpgroup dequantizes a
// tile into registers, as wgmma's A operand, while its last tile is multiplied. The warps take
// turns to refill the ring, so none is spent as a producer. A cluster of SPLITS blocks divides the
// inputs (split-K), and adds up through its shared memory.
//
// wgmma reads x in its true order, so a lane cannot use its own octets as `mma` does. It takes
// pair t of each of the four octets in a chunk instead.
constexpr int M_TILES = 4 * WARPGROUPS;

#include "split_k.cuh"
#ifdef CODE_BITS
#include "staged_bit_planes.cuh"
#else
#include "staged_int4.cuh"
#endif

constexpr int STEPS = (TILES + SLICE - 1) / SLICE;

struct alignas(1024) Stage {
  u16 x[SLICE][ROWS][64];
  StagedWeights weights;
};
constexpr int STAGE_BYTES = sizeof(Stage::x) + sizeof(StagedWeights);

struct Shared {
  union {
    Stage ring[STAGES];
    BlockSums sums;
  };
  Barrier full[STAGES], empty[STAGES];
};

KERNEL(THREADS, RESIDENT) __cluster_dims__(SPLITS, 1, 1)
gemm_hopper(TENSOR_MAP x, TENSOR_MAP codes, TENSOR_MAP scales, Out* out, const u16* bias,
            int rows, int outputs, int out_stride) {
  Shared& shared = dynamic_shared<Shared>();
  // Many rows are taken in sweeps across the outputs, so that a sweep's part of x stays in cache.
  const int across = (outputs + OUTPUTS - 1) / OUTPUTS;
  const int first_m_tile = blockIdx.z % across * M_TILES;
  const int first_row = (blockIdx.z / across * gridDim.y + blockIdx.y) * ROWS;
  if (first_row >= rows) return await_previous_kernel();
  const int first_step = blockIdx.x * STEPS / SPLITS;
  const int steps = (blockIdx.x + 1) * STEPS / SPLITS - first_step;

  auto fetch_weights = [&](int i) {
    Stage& stage = shared.ring[i % STAGES];
    Barrier& full = shared.full[i % STAGES];
    const int tile = (first_step + i) * SLICE;
    full.arrive_expecting(STAGE_BYTES);
    stage.weights.fetch(codes, scales, full, first_m_tile, tile);
  };
  auto fetch_x = [&](int i) {
    tma_load_3d(shared.ring[i % STAGES].x, x, shared.full[i % STAGES], 0, first_row,
             (first_step + i) * SLICE);
  };

  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) {
      shared.full[i].init(1);
      shared.empty[i].init(M_TILES);
    }
    fence_async_proxy();
    for (int i = 0; i < min(STAGES, steps); ++i) fetch_weights(i);
  }
  __syncthreads();
  await_previous_kernel();
  if (threadIdx.x == 0)
    for (int i = 0; i < min(STAGES, steps); ++i) fetch_x(i);

  float sums[ROWS / 8][4] = {};
  u32 a[2][4][4];
  fence_registers(sums);
  for (int i = 0; i < steps; ++i) {
    const Stage& stage = shared.ring[i % STAGES];
    shared.full[i % STAGES].wait(i / STAGES);
    UNROLL for (int tile = 0; tile < SLICE; ++tile) {
      stage.weights.dequantize(a[tile % 2], first_step + i, tile);
      fence_registers(a[tile % 2]);
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; ++k)
        wgmma(sums, a[tile % 2][k], wgmma_descriptor(&stage.x[tile][0][16 * k], 1024));
      wgmma_commit();
      wgmma_wait<1>();
      if (tile == 0 && i > 0 && threadIdx.x % 32 == 0) shared.empty[(i - 1) % STAGES].arrive();
    }
    const int next = i - 1 + STAGES;
    if (i > 0 && next < steps && threadIdx.x == i % M_TILES * 32) {
      shared.empty[next % STAGES].wait((i - 1) / STAGES);
      fetch_weights(next);
      fetch_x(next);
    }
    __syncwarp();
  }
  wgmma_wait();
  fence_registers(sums);

  __syncthreads();
  add_up_and_write(out, shared.sums, sums, bias, first_row, rows, 16 * first_m_tile, outputs,
                   out_stride);
}
