// out = x * weights^T + bias, for 8-bit rows of both, with a scale for each row. Needs sm_90a.
//
// The codes are e4m3, or if INT8_CODES int8.
//
// It is mainly for steps whose pace memory sets, where it gains on cuBLAS by fetching weights while
// the previous kernel still runs. A block owns ROWS rows of x, and 64 outputs for each of its
// WARPGROUPS. TMA fills a ring of STAGES, each with SLICE slabs of 128 inputs, and wgmma reads both
// operands there. A cluster of SPLITS blocks divides the inputs.
#include "split_k.cuh"

constexpr int WARPS = 4 * WARPGROUPS, STEPS = (INPUTS / 128 + SLICE - 1) / SLICE;

struct alignas(1024) Stage {
  u8 weights[SLICE][OUTPUTS][128], x[SLICE][ROWS][128];
};

struct Shared {
  union {
    Stage ring[STAGES];
    BlockSums sums;
  };
  Barrier full[STAGES], empty[STAGES];
  float x_scales[ROWS];
};

KERNEL(THREADS, RESIDENT) __cluster_dims__(SPLITS, 1, 1)
gemm_w8a8_hopper(TENSOR_MAP x, TENSOR_MAP weights, const float* x_scales,
                 const float* weight_scales, u16* out, const u16* bias, int rows, int outputs) {
  Shared& shared = dynamic_shared<Shared>();
  const int first_row = blockIdx.y * ROWS, first_output = blockIdx.z * OUTPUTS;
  const int first_step = blockIdx.x * STEPS / SPLITS;
  const int steps = (blockIdx.x + 1) * STEPS / SPLITS - first_step;

  auto fetch_weights = [&](int i) {
    Barrier& full = shared.full[i % STAGES];
    full.arrive_expecting(sizeof(Stage));
    tma_load_3d(shared.ring[i % STAGES].weights, weights, full, 0, first_output,
                (first_step + i) * SLICE);
  };
  auto fetch_x = [&](int i) {
    tma_load_3d(shared.ring[i % STAGES].x, x, shared.full[i % STAGES], 0, first_row,
                (first_step + i) * SLICE);
  };

  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) {
      shared.full[i].init(1);
      shared.empty[i].init(WARPS);
    }
    fence_async_proxy();
    for (int i = 0; i < min(STAGES, steps); ++i) fetch_weights(i);
  }
  float scales[2];
  UNROLL for (int lower = 0; lower < 2; ++lower)
    scales[lower] = weight_scales[min(first_output + own_output(lower), outputs - 1)];
  __syncthreads();
  await_previous_kernel();
  if (threadIdx.x == 0)
    for (int i = 0; i < min(STAGES, steps); ++i) fetch_x(i);
  if (threadIdx.x < ROWS)
    shared.x_scales[threadIdx.x] = x_scales[min(first_row + int(threadIdx.x), rows - 1)];

  ByteSum sums[ROWS / 8][4] = {};
  fence_registers(sums);
  for (int i = 0; i < steps; ++i) {
    const Stage& stage = shared.ring[i % STAGES];
    shared.full[i % STAGES].wait(i / STAGES);
    wgmma_fence();
    UNROLL for (int slab = 0; slab < SLICE; ++slab)
      UNROLL for (int k = 0; k < 128; k += 32)
        wgmma_bytes(sums, wgmma_descriptor(&stage.weights[slab][threadIdx.x / 128 * 64][k], 1024),
                    wgmma_descriptor(&stage.x[slab][0][k], 1024));
    wgmma_commit();
    wgmma_wait();
    if (threadIdx.x % 32 == 0) shared.empty[i % STAGES].arrive();
    if (i + STAGES < steps && threadIdx.x == i % WARPS * 32) {
      shared.empty[i % STAGES].wait(i / STAGES);
      fetch_weights(i + STAGES);
      fetch_x(i + STAGES);
    }
    __syncwarp();
  }
  fence_registers(sums);

  __syncthreads();
  float scaled[ROWS / 8][4];
  UNROLL for (int j = 0; j < ROWS / 8; ++j)
    UNROLL for (int i = 0; i < 4; ++i)
      scaled[j][i] = sums[j][i] * (scales[i / 2] * shared.x_scales[own_row(j, i % 2)]);
  add_up_and_write(out, shared.sums, scaled, bias, first_row, rows, first_output, outputs, outputs);
}
