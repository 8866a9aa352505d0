// The softmax of up to 8 heads over part of a context, and the merging of such parts.
#pragma once
#include "paged.cuh"

constexpr int CHUNKS = DIM / 32;

// A warp's running softmax. Lane (g, t) holds heads 2t and 2t + 1.
struct DecodeSoftmax {
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
  float values[CHUNKS][2][4] = {};

  __device__ void add(float (&scores)[4], const Vector<u32, 4> (&v)[2][CHUNKS]) {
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
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      UNROLL for (int j = 0; j < 2; ++j) {
        UNROLL for (int i = 0; i < 4; ++i) values[c][j][i] *= shrink[i % 2];
        const u32 a[4] = {transpose(v[0][c][2 * j]), transpose(v[0][c][2 * j + 1]),
                          transpose(v[1][c][2 * j]), transpose(v[1][c][2 * j + 1])};
        mma(values[c][j], a, b0, b1);
      }
  }

  __device__ void save(float (&heads)[8][PARTIAL]) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int h = 0; h < 2; ++h) {
      float* head = heads[2 * t + h];
      const float sum = warp_reduce<4>(total[h], Sum());
      if (g == 0) head[DIM] = peak[h], head[DIM + 1] = sum;
      UNROLL for (int c = 0; c < CHUNKS; ++c)
        UNROLL for (int i = 0; i < 4; ++i)  // undoes the order that the transposes left
          head[32 * c + g / 2 * 8 + 2 * i + g % 2] = values[c][i / 2][i % 2 * 2 + h];
    }
  }
};

// One dimension of one head, merged from several partial softmaxes.
struct Merged {
  float value = 0, peak = NO_SCORE, total = 0;

  __device__ void add(float other_value, float other_peak, float other_total) {
    const float top = fmaxf(peak, other_peak);
    const float mine = fast_exp2(peak - top), theirs = fast_exp2(other_peak - top);
    value = value * mine + other_value * theirs;
    total = total * mine + other_total * theirs;
    peak = top;
  }

  // Dimension `d` of partials that other blocks wrote. Eight are loaded before any is used.
  __device__ void add_all(const float* first, int count, int stride, int d) {
    for (int base = 0; base < count; base += 8) {
      float found[8][3];
      UNROLL for (int s = 0; s < 8; ++s) {
        const float* theirs = first + min(base + s, count - 1) * stride;
        UNROLL for (int i = 0; i < 3; ++i) found[s][i] = load_fresh(theirs + (i ? DIM + i - 1 : d));
      }
      UNROLL for (int s = 0; s < 8; ++s)
        if (base + s < count) add(found[s][0], found[s][1], found[s][2]);
    }
  }
};
