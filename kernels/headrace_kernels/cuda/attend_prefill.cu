// Causal attention for sequences with several rows in the step. Oldest GPU: sm_75.
//
// A span is up to 64 consecutive rows of one sequence, listed as (first row, count). A block takes
// one head of one span at a time, 16 rows to a warp, and walks the context KEYS at a time with a
// running softmax. Values are copied to shared memory while the keys are multiplied, and the next
// keys while the values are, so one buffer of each is enough.
#include "paged.cuh"

constexpr int KEYS = DIM > 128 ? 32 : 64;
constexpr int PITCH = DIM + 8;  // padded against bank conflicts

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

// Turns scores into weights, and shrinks what has been summed to suit the new peak.
__device__ inline void update_softmax(float (&scores)[KEYS / 8][4], float (&sums)[DIM / 8][4],
                                      float (&peak)[2], float (&total)[2]) {
  UNROLL for (int r = 0; r < 2; ++r) {
    float top = peak[r];
    UNROLL for (auto& four : scores) top = fmaxf(top, fmaxf(four[2 * r], four[2 * r + 1]));
    top = across_lanes<1, 2>(top, Max());
    const float shrink = fast_exp2(peak[r] - top);
    peak[r] = top;
    total[r] *= shrink;
    UNROLL for (int i = 2 * r; i < 2 * r + 2; ++i) {
      UNROLL for (auto& four : scores) total[r] += four[i] = fast_exp2(four[i] - top);
      UNROLL for (auto& four : sums) four[i] *= shrink;
    }
  }
}

KERNEL(128)
attend_prefill(u16* out, const u16* queries, const u16* cache, const int* counts,
               const int* positions, const int* tables, const int* blocks, const int* spans,
               float scale, float cap, int window) {
  __shared__ __align__(16) u16 keys[KEYS][PITCH];
  __shared__ __align__(16) u16 values[KEYS][PITCH];
  const int head = blockIdx.x, kv_head = head / SHARING;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  await_previous_kernel();

  // Later spans have longer contexts, so they start first.
  for (int span = counts[1] - 1 - int(blockIdx.y); span >= 0; span -= gridDim.y) {
    const int first_row = spans[2 * span], rows = spans[2 * span + 1];
    const int first = positions[first_row], last = first + rows - 1;
    const int* table = blocks + tables[first_row];
    const int begin = max(0, first - window + 1) / KEYS * KEYS;
    start_copying(keys, cache, table, kv_head, begin, last);

    const int own[2] = {min(16 * warp + g, rows - 1), min(16 * warp + g + 8, rows - 1)};
    u32 q[DIM / 16][4];
    UNROLL for (int step = 0; step < DIM / 16; ++step)
      UNROLL for (int i = 0; i < 4; ++i) {
        const u16* query = queries + (i64(first_row + own[i % 2]) * HEADS + head) * DIM;
        q[step][i] = *reinterpret_cast<const u32*>(query + 16 * step + i / 2 * 8 + 2 * t);
      }

    float sums[DIM / 8][4] = {}, peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    for (int start = begin; start <= last; start += KEYS) {
      finish_copies();
      __syncthreads();
      start_copying(values, cache + TO_VALUE, table, kv_head, start, last);

      float scores[KEYS / 8][4] = {};
      UNROLL for (int step = 0; step < DIM / 16; ++step)
        UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
          u32 b[4];
          load_matrices(b, &keys[8 * j + lane % 8 + lane / 16 * 8][16 * step + lane / 8 % 2 * 8]);
          mma(scores[j], q[step], b[0], b[1]);
          mma(scores[j + 1], q[step], b[2], b[3]);
        }

      UNROLL for (auto& four : scores)
        UNROLL for (float& score : four) score = exponent(score, scale, cap);
      if (start + KEYS - 1 > first || start <= last - window)
        UNROLL for (int j = 0; j < KEYS / 8; ++j)
          UNROLL for (int i = 0; i < 4; ++i) {
            const int distance = first + own[i / 2] - (start + 8 * j + 2 * t + i % 2);
            if (distance < 0 || distance >= window) scores[j][i] = -INF;
          }
      update_softmax(scores, sums, peak, total);

      finish_copies();
      __syncthreads();
      if (start + KEYS <= last) start_copying(keys, cache, table, kv_head, start + KEYS, last);

      UNROLL for (int step = 0; step < KEYS / 16; ++step) {
        const float(&left)[4] = scores[2 * step], (&right)[4] = scores[2 * step + 1];
        const u32 weights[4] = {to_pair(left[0], left[1]), to_pair(left[2], left[3]),
                                to_pair(right[0], right[1]), to_pair(right[2], right[3])};
        UNROLL for (int j = 0; j < DIM / 8; j += 2) {
          u32 b[4];
          load_matrices_transposed(b, &values[16 * step + lane % 16][8 * j + lane / 16 * 8]);
          mma(sums[j], weights, b[0], b[1]);
          mma(sums[j + 1], weights, b[2], b[3]);
        }
      }
    }

    UNROLL for (int r = 0; r < 2; ++r) {
      const float share = 1.0f / across_lanes<1, 2>(total[r], Sum());
      if (16 * warp + g + 8 * r >= rows) continue;
      u16* target = out + (i64(first_row + own[r]) * HEADS + head) * HEAD_DIM;
      UNROLL for (int j = 0; j < DIM / 8; ++j)
        if (8 * j + 2 * t < HEAD_DIM)
          *reinterpret_cast<u32*>(target + 8 * j + 2 * t) =
              to_pair(sums[j][2 * r] * share, sums[j][2 * r + 1] * share);
    }
  }
}
