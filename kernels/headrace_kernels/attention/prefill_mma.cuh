// The attention of 64 queries to a stretch of one KV head's context, by mma. Oldest GPU: sm_75.
//
// It takes KEYS at a time. Values are copied to shared memory while the keys are multiplied, and
// the next keys while the values are, so one buffer of each is enough.
#pragma once
#include "prefill_softmax.cuh"

constexpr int THREADS = 128 * HALVES;
constexpr int KEYS = WIDE ? 16 : DIM > 128 ? 32 : 64;
constexpr int SKEW = 8;  // pads rows against bank conflicts

// How much of a query stays in registers. Before sm_80, copies pass through registers too.
#if __CUDA_ARCH__ < 800
constexpr int HELD_STEPS = DIM > 128 ? 2 : OWN_DIM / 16;
#else
constexpr int HELD_STEPS = OWN_DIM > 256 ? 14 : OWN_DIM / 16;
#endif

// The A fragments of a lane's two rows of queries, for each 16 dimensions.
struct QueryFragments {
  const u16 *upper, *lower;
  u32 held[HELD_STEPS][4];

  __device__ QueryFragments(const u16* upper, const u16* lower)
      : upper(upper + own_half() * OWN_DIM), lower(lower + own_half() * OWN_DIM) {
    UNROLL for (int step = 0; step < HELD_STEPS; ++step)
      UNROLL for (int i = 0; i < 4; ++i) held[step][i] = read(step, i);
  }

  __device__ u32 read(int step, int i) const {
    const u16* pair = (i % 2 ? lower : upper) + 16 * step + i / 2 * 8 + threadIdx.x % 4 * 2;
    return *reinterpret_cast<const u32*>(pair);
  }

  __device__ u32 at(int step, int i) const {
    return step < HELD_STEPS ? held[step % HELD_STEPS][i] : read(step, i);
  }
};

// Past `last` lies another sequence's data, perhaps NaN, so the last position is copied again.
template <int PITCH>
__device__ inline void start_copying(u16 (&tile)[KEYS][PITCH], const Cached* cache,
                                     const int* table, int kv_head, int start, int last) {
  constexpr int PIECES = (PITCH - SKEW) / 8;
  constexpr int AT_ONCE = DIM > 128 ? 2 : 8;  // wide heads leave few registers for addresses
  _Pragma("unroll AT_ONCE") for (int done = 0; done < KEYS * PIECES; done += THREADS) {
    const int i = done + threadIdx.x, position = min(start + i / PIECES, last);
    if (KEYS * PIECES % THREADS && i >= KEYS * PIECES) break;
    const Cached* source = cache + key_offset(table[position / BLOCK], kv_head, position);
    start_copying_octet(&tile[i / PIECES][i % PIECES * 8], source + i % PIECES * 8);
  }
}

// Each warp has the scores over half the dimensions, and adds its partner's.
__device__ inline void add_up_halves(float (&scores)[KEYS / 8][4]) {
  __shared__ Vector<float, 4> parts[KEYS / 8][THREADS];
  UNROLL for (int j = 0; j < KEYS / 8; ++j)
    parts[j][threadIdx.x] = {{scores[j][0], scores[j][1], scores[j][2], scores[j][3]}};
  __syncthreads();
  UNROLL for (int j = 0; j < KEYS / 8; ++j) {
    const Vector<float, 4> part = parts[j][threadIdx.x ^ 128];
    UNROLL for (int i = 0; i < 4; ++i) scores[j][i] += part[i];
  }
}

// `weigh(scores, start)` applies the caller's mask through `softmax.weigh`.
template <class Weigh>
__device__ inline void attend_by_mma(PrefillSoftmax& softmax, const QueryFragments& q,
                                     const Cached* cache, const int* table, int kv_head, int begin,
                                     int last, Weigh weigh) {
  __shared__ __align__(16) u16 keys[KEYS][DIM + SKEW];
  __shared__ __align__(16) u16 values[KEYS][VALUE_DIM + SKEW];
  const int lane = threadIdx.x % 32;
  const int key_column = own_half() * OWN_DIM + lane / 8 % 2 * 8;
  const int value_column = own_half() * OWN_VALUE_DIM + lane / 16 * 8;
  if (begin <= last) start_copying(keys, cache, table, kv_head, begin, last);

  for (int start = begin; start <= last; start += KEYS) {
    cp_async_wait();
    __syncthreads();
    start_copying(values, cache + TO_VALUE, table, kv_head, start, last);

    float scores[KEYS / 8][4] = {};
    UNROLL for (int step = 0; step < OWN_DIM / 16; ++step) {
      const u32 a[4] = {q.at(step, 0), q.at(step, 1), q.at(step, 2), q.at(step, 3)};
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        u32 b[4];
        ldmatrix(b, &keys[8 * j + lane % 8 + lane / 16 * 8][16 * step + key_column]);
        mma(scores[j], a, b[0], b[1]);
        mma(scores[j + 1], a, b[2], b[3]);
      }
    }
    if constexpr (WIDE) add_up_halves(scores);
    u32 weights[KEYS / 16][4];
    weigh(scores, start);
    softmax.prepare(weights, scores);

    cp_async_wait();
    __syncthreads();
    if (start + KEYS <= last) start_copying(keys, cache, table, kv_head, start + KEYS, last);

    UNROLL for (int step = 0; step < KEYS / 16; ++step)
      UNROLL for (int j = 0; j < OWN_VALUE_DIM / 8; j += 2) {
        u32 b[4];
        ldmatrix_transposed(b, &values[16 * step + lane % 16][8 * j + value_column]);
        mma(softmax.sums[j], weights[step], b[0], b[1]);
        mma(softmax.sums[j + 1], weights[step], b[2], b[3]);
      }
  }
}
