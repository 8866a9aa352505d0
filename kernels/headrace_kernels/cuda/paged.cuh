// The paged cache of one layer: [block][KV_HEADS][key, value][BLOCK][DIM] halves.
//
// DIM is HEAD_DIM rounded up to 32; the padding is zero, in queries too. A row of the step has a
// position in its sequence (negative for padding) and an offset into `blocks`, where that
// sequence's block numbers are listed in order.
#pragma once
#include "common.cuh"

constexpr int BLOCK = 16;
constexpr int DIM = (HEAD_DIM + 31) / 32 * 32;
constexpr int TO_VALUE = BLOCK * DIM;  // from a key to its value
constexpr int SHARING = HEADS / KV_HEADS;
constexpr int PARTIAL = DIM + 2;  // a partial softmax: weighted values, then peak and total weight

// Lower than any score, yet finite, so that a wholly masked tile gives zeros and not NaN.
constexpr float NO_SCORE = -1e30f;

__device__ inline i64 key_offset(int block, int kv_head, int position) {
  return ((i64(block) * KV_HEADS + kv_head) * 2 * BLOCK + position % BLOCK) * DIM;
}

// A query-key product as a power of two's exponent, squeezed under `cap` when CAPPED.
__device__ inline float exponent(float product, float scale, float cap) {
#if CAPPED
  return tanhf(product * (scale / cap)) * (cap * LOG2_E);
#else
  return product * (scale * LOG2_E);
#endif
}
