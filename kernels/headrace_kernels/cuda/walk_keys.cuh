// Four warps' attention to a stretch of one KV head's context, by mma. Oldest GPU: sm_75.
//
// It takes KEYS at a time. Values are copied to shared memory while the keys are multiplied, and
// the next keys while the values are, so one buffer of each is enough.
#pragma once
#include "row_softmax.cuh"

constexpr int KEYS = DIM > 128 ? 32 : 64;
constexpr int PITCH = DIM + 8;  // padded against bank conflicts

// The A fragments of two rows of queries, for each 16 dimensions.
__device__ inline void load_queries(u32 (&q)[DIM / 16][4], const u16* upper, const u16* lower) {
  UNROLL for (int step = 0; step < DIM / 16; ++step)
    UNROLL for (int i = 0; i < 4; ++i) {
      const u16* pair = (i % 2 ? lower : upper) + 16 * step + i / 2 * 8 + threadIdx.x % 4 * 2;
      q[step][i] = *reinterpret_cast<const u32*>(pair);
    }
}

// Past `last` lies another sequence's data, perhaps NaN, so the last position is copied again.
__device__ inline void start_copying(u16 (&tile)[KEYS][PITCH], const u16* cache, const int* table,
                                     int kv_head, int start, int last) {
  constexpr int PIECES = DIM / 8;
  UNROLL for (int turn = 0; turn < KEYS * PIECES / 128; ++turn) {
    const int i = turn * 128 + threadIdx.x, position = min(start + i / PIECES, last);
    const u16* source = cache + key_offset(table[position / BLOCK], kv_head, position);
    start_copy(&tile[i / PIECES][i % PIECES * 8], source + i % PIECES * 8);
  }
}

// `weigh(products, start)` applies the caller's mask through `softmax.weigh`.
template <class Weigh>
__device__ inline void walk_keys(RowSoftmax& softmax, const u32 (&q)[DIM / 16][4], const u16* cache,
                                 const int* table, int kv_head, int begin, int last, Weigh weigh) {
  __shared__ __align__(16) u16 keys[KEYS][PITCH];
  __shared__ __align__(16) u16 values[KEYS][PITCH];
  const int lane = threadIdx.x % 32;
  if (begin <= last) start_copying(keys, cache, table, kv_head, begin, last);

  for (int start = begin; start <= last; start += KEYS) {
    finish_copies();
    __syncthreads();
    start_copying(values, cache + TO_VALUE, table, kv_head, start, last);

    float products[KEYS / 8][4] = {};
    UNROLL for (int step = 0; step < DIM / 16; ++step)
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        u32 b[4];
        load_matrices(b, &keys[8 * j + lane % 8 + lane / 16 * 8][16 * step + lane / 8 % 2 * 8]);
        mma(products[j], q[step], b[0], b[1]);
        mma(products[j + 1], q[step], b[2], b[3]);
      }
    u32 weights[KEYS / 16][4];
    weigh(products, start);
    softmax.prepare(weights, products);

    finish_copies();
    __syncthreads();
    if (start + KEYS <= last) start_copying(keys, cache, table, kv_head, start + KEYS, last);

    UNROLL for (int step = 0; step < KEYS / 16; ++step)
      UNROLL for (int j = 0; j < DIM / 8; j += 2) {
        u32 b[4];
        load_matrices_transposed(b, &values[16 * step + lane % 16][8 * j + lane / 16 * 8]);
        mma(softmax.sums[j], weights[step], b[0], b[1]);
        mma(softmax.sums[j + 1], weights[step], b[2], b[3]);
      }
  }
}
