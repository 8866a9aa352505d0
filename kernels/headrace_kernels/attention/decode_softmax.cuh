// The softmax of up to 8 heads over part of a context, and the merging of such parts.
#pragma once
#include "paged.cuh"

// A team of warps shares a cache block. Its members take the chunks of 32 dimensions in turn.
constexpr int TEAM = WIDE ? WARPS : 1, TEAMS = WARPS / TEAM;
constexpr int KEY_CHUNKS = (DIM / 32 + TEAM - 1) / TEAM;
constexpr int CHUNKS = (VALUE_DIM / 32 + TEAM - 1) / TEAM;

__device__ inline int start_of_chunk(int c) { return 32 * (c * TEAM + threadIdx.x / 32 % TEAM); }

// Every member gets the same sums. Two buffers take turns, so one barrier a turn is enough.
__device__ inline void add_up_team(float (&scores)[4], int turn) {
  __shared__ Vector<float, 4> parts[2][TEAM][32];
  const int lane = threadIdx.x % 32;
  parts[turn % 2][threadIdx.x / 32][lane] = {{scores[0], scores[1], scores[2], scores[3]}};
  __syncthreads();
  UNROLL for (int i = 0; i < 4; ++i) scores[i] = 0;
  UNROLL for (int member = 0; member < TEAM; ++member) {
    const Vector<float, 4> part = parts[turn % 2][member][lane];
    UNROLL for (int i = 0; i < 4; ++i) scores[i] += part[i];
  }
}

// A warp's running softmax. Lane (g, t) holds heads 2t and 2t + 1.
struct DecodeSoftmax {
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
  float values[CHUNKS][2][4] = {};

  __device__ void add(float (&scores)[4], const CachedOctet (&v)[2][CHUNKS]) {
    float shrink[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      const float top = fmaxf(peak[h], warp_reduce<4>(fmaxf(scores[h], scores[h + 2]), Max()));
      shrink[h] = fast_exp2(peak[h] - top);
      peak[h] = top;
      scores[h] = fast_exp2(scores[h] - top);
      scores[h + 2] = fast_exp2(scores[h + 2] - top);
      total[h] = total[h] * shrink[h] + scores[h] + scores[h + 2];
    }
    const u32 b0 = transpose(to_pair(scores[0], scores[1]));
    const u32 b1 = transpose(to_pair(scores[2], scores[3]));
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const auto upper = to_pairs(v[0][c]), lower = to_pairs(v[1][c]);
      UNROLL for (int j = 0; j < 2; ++j) {
        UNROLL for (int i = 0; i < 4; ++i) values[c][j][i] *= shrink[i % 2];
        const u32 a[4] = {transpose(upper[2 * j]), transpose(upper[2 * j + 1]),
                          transpose(lower[2 * j]), transpose(lower[2 * j + 1])};
        mma(values[c][j], a, b0, b1);
      }
    }
  }

  __device__ void save(float (&heads)[8][PARTIAL]) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int h = 0; h < 2; ++h) {
      float* head = heads[2 * t + h];
      const float sum = warp_reduce<4>(total[h], Sum());
      if (g == 0 && start_of_chunk(0) == 0) head[VALUE_DIM] = peak[h], head[VALUE_DIM + 1] = sum;
      UNROLL for (int c = 0; c < CHUNKS; ++c)
        UNROLL for (int i = 0; i < 4; ++i)  // undoes the order that the transposes left
          if (start_of_chunk(c) < VALUE_DIM)
            head[start_of_chunk(c) + g / 2 * 8 + 2 * i + g % 2] = values[c][i / 2][i % 2 * 2 + h];
    }
  }
};

// A thread's share of one head, merged from several partial softmaxes. LANES threads share a head,
// and each takes every LANES-th pair of its dimensions.
template <int LANES>
struct Merged {
  static constexpr int PAIRS = (VALUE_DIM / 2 + LANES - 1) / LANES;
  using Pair = Vector<float, 2>;
  Pair values[PAIRS] = {};
  float peak = NO_SCORE, total = 0;

  __device__ static int dimension(int pair) { return 2 * (pair * LANES + threadIdx.x % LANES); }

  // Up to BATCH partials are loaded before any is used, so that their latencies overlap.
  template <int BATCH, class Load>
  __device__ void add_all(const float* first, int count, int stride, Load load_pair) {
    for (int done = 0; done < count; done += BATCH) {
      Pair found[BATCH][PAIRS], peaks_and_totals[BATCH];
      UNROLL for (int s = 0; s < BATCH; ++s) {
        const float* partial = first + min(done + s, count - 1) * stride;
        peaks_and_totals[s] = load_pair(partial + VALUE_DIM);
        UNROLL for (int i = 0; i < PAIRS; ++i)
          found[s][i] = load_pair(partial + min(dimension(i), VALUE_DIM - 2));
      }
      UNROLL for (int s = 0; s < BATCH; ++s)
        if (done + s < count) add(found[s], peaks_and_totals[s][0], peaks_and_totals[s][1]);
    }
  }

  __device__ void add(const Pair (&others)[PAIRS], float other_peak, float other_total) {
    const float top = fmaxf(peak, other_peak);
    const float mine = fast_exp2(peak - top), theirs = fast_exp2(other_peak - top);
    UNROLL for (int i = 0; i < PAIRS; ++i)
      UNROLL for (int c = 0; c < 2; ++c) values[i][c] = values[i][c] * mine + others[i][c] * theirs;
    total = total * mine + other_total * theirs;
    peak = top;
  }

  __device__ void write_partial(float* target) const {
    UNROLL for (int i = 0; i < PAIRS; ++i)
      if (dimension(i) < VALUE_DIM) store(target + dimension(i), values[i]);
    if (threadIdx.x % LANES == 0) store<2>(target + VALUE_DIM, {{peak, total}});
  }

  __device__ void write_result(u16* target, const float* sinks, int head) const {
    const float share = 1.0f / (total + sink_weight(sinks, head, peak));
    UNROLL for (int i = 0; i < PAIRS; ++i)
      if (dimension(i) < HEAD_VALUE_DIM)
        *reinterpret_cast<u32*>(target + dimension(i)) =
            to_pair(values[i][0] * share, values[i][1] * share);
  }
};
