// The attention of 64 queries to KEYS keys and values that TMA has brought, by wgmma. Needs sm_90a.
#pragma once
#include "hopper.cuh"
#include "prefill_softmax.cuh"

struct KeyGroup {  // 8 positions, in swizzled atoms of 64 dimensions
  u16 keys[DIM / 64][8][64], values[DIM / 64][8][64];
};
using Stage = KeyGroup[KEYS / 8];
using Queries = u16[DIM / 64][64][64];
using Scores = float[KEYS / 8][4];
using Weights = u32[KEYS / 16][4];

// Starts the copy of one KV head of a cache block, to be the stage's `index`-th.
__device__ inline void fetch_block(Stage& stage, int index, const TensorMap& cache, Barrier& full,
                                   int block, int kv_head) {
  tma_load_5d(&stage[2 * index], cache, full, block * (BLOCK_STRIDE / (8 * DIM)) + kv_head * 4);
}

__device__ inline void start_keys(Scores& scores, const Queries& q, const Stage& stage) {
  UNROLL for (int k = 0; k < DIM / 16; ++k)
    wgmma(scores, wgmma_descriptor(&q[k / 4][0][k % 4 * 16], 1024),
          wgmma_descriptor(&stage[0].keys[k / 4][0][k % 4 * 16], sizeof(KeyGroup)), k);
  wgmma_commit();
}

__device__ inline void start_values(PrefillSoftmax& softmax, const Weights& weights,
                                    const Stage& stage) {
  UNROLL for (int k = 0; k < KEYS / 16; ++k)
    wgmma<1>(softmax.sums, weights[k],
             wgmma_descriptor(stage[2 * k].values, sizeof(KeyGroup), 1024));
  wgmma_commit();
}

__device__ inline void prepare(PrefillSoftmax& softmax, Weights& weights, const Scores& scores) {
  softmax.prepare(weights, scores);
  fence_registers(weights);
  fence_registers(softmax.sums);
}
