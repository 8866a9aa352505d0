// The running softmax of a warp's 16 rows of queries, in the layout of mma's sums.
#pragma once
#include "paged.cuh"

#ifndef LOOKS_AHEAD
#define LOOKS_AHEAD 0
#endif

// Two warps, 128 threads apart, each take half the dimensions of a wide head.
constexpr int HALVES = WIDE ? 2 : 1;
constexpr int OWN_DIM = DIM / HALVES, OWN_VALUE_DIM = VALUE_DIM / HALVES;

__device__ inline int own_half() { return WIDE ? threadIdx.x / 128 : 0; }

// Loops here count, rather than range over arrays, which NVRTC may then put in local memory.
struct PrefillSoftmax {
  float sums[OWN_VALUE_DIM / 8][4] = {};
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};  // of rows g and g + 8; totals are per lane
  float shrink[2];  // what the sums must be multiplied by, to suit the latest peak

  // Turns query-key scores into weights, in place. Unless `all_visible`, `hidden(r, key)` says
  // which keys row g + 8r must not see. The sums are not touched, so they may be in use.
  template <int N_TILES, class Hidden>
  __device__ void weigh(float (&scores)[N_TILES][4], float scale, float cap, bool all_visible,
                        Hidden hidden) {
    if (CAPPED)
      UNROLL for (int j = 0; j < N_TILES; ++j)
        UNROLL for (int i = 0; i < 4; ++i) scores[j][i] = exponent(scores[j][i], scale, cap);
    const float gain = CAPPED ? 1.0f : scale * LOG2_E;
    if (!all_visible)
      UNROLL for (int j = 0; j < N_TILES; ++j)
        UNROLL for (int i = 0; i < 4; ++i)
          scores[j][i] =
              hidden(i / 2, 8 * j + threadIdx.x % 4 * 2 + i % 2) ? -INF : scores[j][i];

    UNROLL for (int r = 0; r < 2; ++r) {
      float top = -INF;
      UNROLL for (int j = 0; j < N_TILES; ++j)
        top = fmaxf(top, fmaxf(scores[j][2 * r], scores[j][2 * r + 1]));
      top = fmaxf(peak[r], gain * warp_reduce<1, 2>(top, Max()));
      shrink[r] = fast_exp2(peak[r] - top);
      peak[r] = top;
      total[r] *= shrink[r];
      UNROLL for (int j = 0; j < N_TILES; ++j) {
        float &left = scores[j][2 * r], &right = scores[j][2 * r + 1];
        left = fast_exp2(left * gain - top), right = fast_exp2(right * gain - top);
        total[r] += left + right;
      }
    }
  }

  // After `weigh`: makes the sums ready for more values, and the weights into A fragments.
  template <int N_TILES>
  __device__ void prepare(u32 (&a)[N_TILES / 2][4], const float (&weights)[N_TILES][4]) {
    UNROLL for (int j = 0; j < OWN_VALUE_DIM / 8; ++j)
      UNROLL for (int i = 0; i < 4; ++i) sums[j][i] *= shrink[i / 2];
    UNROLL for (int j = 0; j < N_TILES; ++j)
      UNROLL for (int r = 0; r < 2; ++r)
        a[j / 2][j % 2 * 2 + r] = to_pair(weights[j][2 * r], weights[j][2 * r + 1]);
  }

  __device__ static int dimension(int j) {
    return own_half() * OWN_VALUE_DIM + 8 * j + threadIdx.x % 4 * 2;
  }

  // Every lane must call these two; `target` is null for a row that does not exist.
  __device__ void write_result(int r, u16* target, float sink) const {
    const float share = 1.0f / (warp_reduce<1, 2>(total[r], Sum()) + sink);
    UNROLL for (int j = 0; j < OWN_VALUE_DIM / 8; ++j)
      if (target && dimension(j) < HEAD_VALUE_DIM)
        *reinterpret_cast<u32*>(target + dimension(j)) =
            to_pair(sums[j][2 * r] * share, sums[j][2 * r + 1] * share);
  }

  __device__ void write_partial(int r, float* target) const {
    const float sum = warp_reduce<1, 2>(total[r], Sum());
    if (!target) return;
    UNROLL for (int j = 0; j < OWN_VALUE_DIM / 8; ++j)
      store<2>(target + dimension(j), {{sums[j][2 * r], sums[j][2 * r + 1]}});
    if (dimension(0) == 0) store<2>(target + VALUE_DIM, {{peak[r], sum}});
  }
};

// Up to 64 consecutive rows of one sequence, 16 to each of four warps.
//
// With LOOKS_AHEAD, each row also sees as many later keys as `lookahead` says. No row sees further
// than the one after it does.
struct QueryTile {
  const int* lookahead;
  int first_row, rows, first, last, window;  // `last` is the last key that any row sees
  int own[2];                                // this lane's two rows; past the end, the last again

  __device__ QueryTile(RowTile listed, const int* positions, const int* lookahead, int window)
      : lookahead(lookahead), first_row(listed.first_row), rows(listed.rows),
        first(positions[first_row]), last(first + rows - 1 + ahead(rows - 1)), window(window),
        own{min(place(0), rows - 1), min(place(1), rows - 1)} {}

  __device__ static int place(int r) {
    return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
  }
  __device__ int ahead(int row) const { return LOOKS_AHEAD ? lookahead[first_row + row] : 0; }
  // The start of the first block that any row sees. Those before it may have been freed.
  __device__ int earliest_key() const { return max(0, first - window + 1) / BLOCK * BLOCK; }
  __device__ bool sees_all(int start, int keys) const {
    return start + keys - 1 <= first && start > last - window;
  }
  __device__ bool hides(int r, int key) const {
    return u32(first + own[r] + ahead(own[r]) - key) >= u32(window + ahead(own[r]));
  }
  __device__ i64 index(int r, int head) const { return i64(first_row + own[r]) * HEADS + head; }

  __device__ void write(const PrefillSoftmax& softmax, u16* out, const float* sinks,
                        int head) const {
    if (head >= HEADS) return;
    UNROLL for (int r = 0; r < 2; ++r)
      softmax.write_result(r, place(r) < rows ? out + index(r, head) * HEAD_VALUE_DIM : nullptr,
                           sink_weight(sinks, head, softmax.peak[r]));
  }
};
