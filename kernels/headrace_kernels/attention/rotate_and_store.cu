// Normalizes and rotates queries and keys, and stores keys and values. Oldest GPU: sm_75.
//
// A row of qkv is HEADS queries and then KV_PARTS runs of KV_HEADS, as rotate.py describes. A warp
// takes WARP_HEADS heads of one row, and a lane pairs of their values. The first ROTARY_PAIRS pairs
// turn by `rotations`, which is [position][ROTARY_PAIRS][cos, sin]. The norms' weights may be null.
// `rotary_positions` is [axis][row], with one axis unless some pairs follow axes 1 and 2.
#include "paged.cuh"

#ifndef AXIS_1_PAIRS
#define AXIS_1_PAIRS 0
#define AXIS_2_PAIRS 0
#endif

constexpr int PAIRS = HEAD_DIM / 2;
constexpr int ROUNDS = (PAIRS + 31) / 32;
constexpr int ALL_HEADS = HEADS + (KV_PARTS == 0 ? 0 : LATENT ? 1 : 2) * KV_HEADS;

// Where a pair's two values lie. The first 2 * SPAN of a head and the rest are each split in half.
__device__ inline int first_of(int pair) { return pair < SPAN ? pair : pair + SPAN; }
__device__ inline int second_of(int pair) { return pair < SPAN ? pair + SPAN : pair + PAIRS; }

__device__ inline int axis_of(int pair) {
  const int axis = pair % 3, pairs = axis == 1 ? AXIS_1_PAIRS : AXIS_2_PAIRS;
  return AXIS_1_PAIRS + AXIS_2_PAIRS > 0 && pair / 3 < pairs ? axis : 0;
}

KERNEL(256)
rotate_and_store(u16* queries, Cached* cache, const u16* qkv, int qkv_stride, const int* positions,
                 const int* tables, const int* blocks, const int* rotary_positions,
                 const float* rotations, const float* query_scales, const u16* query_norm,
                 const u16* key_norm, float norm_offset, float epsilon) {
  const int row = blockIdx.x, lane = threadIdx.x % 32;
  const int first_head = (blockIdx.y * 8 + threadIdx.x / 32) * WARP_HEADS;
  const int position = positions[row], rotary_position = rotary_positions[row];
  if (position < 0 || first_head >= ALL_HEADS) return await_previous_kernel();

  const int block = KV_PARTS ? blocks[tables[row] + position / BLOCK] : 0;
  Vector<float, 2> turns[ROUNDS];
  UNROLL for (int i = 0; i < ROUNDS; ++i) {
    const int pair = 32 * i + lane;
    turns[i] = {{1.0f, 0.0f}};
    if (pair >= ROTARY_PAIRS) continue;
    const int axis = axis_of(pair);
    const int place = axis ? rotary_positions[axis * gridDim.x + row] : rotary_position;
    turns[i] = load<2>(rotations + (i64(place) * ROTARY_PAIRS + pair) * 2);
  }
  const float query_scale = query_scales ? query_scales[position] : 1.0f;
  await_previous_kernel();

  float first[WARP_HEADS][ROUNDS], second[WARP_HEADS][ROUNDS];
  UNROLL for (int h = 0; h < WARP_HEADS; ++h) {
    const int head = min(first_head + h, ALL_HEADS - 1);
    const int source_head = head >= HEADS + KV_HEADS && KV_PARTS == 1 ? head - KV_HEADS : head;
    const u16* source = qkv + i64(row) * qkv_stride + source_head * HEAD_DIM;
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int pair = 32 * i + lane;
      first[h][i] = pair < PAIRS ? to_float(source[first_of(pair)]) : 0.0f;
      second[h][i] = pair < PAIRS ? to_float(source[second_of(pair)]) : 0.0f;
    }
  }

  UNROLL for (int h = 0; h < WARP_HEADS; ++h) {
    const int head = first_head + h;
    if (head >= ALL_HEADS) break;
    const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const u16* norm = is_query ? query_norm : is_value ? nullptr : key_norm;
    float scale = is_query ? query_scale : 1.0f, squares = 0;
    if (norm || (NORMS_VALUES && is_value)) {
      UNROLL for (int i = 0; i < ROUNDS; ++i)
        squares += first[h][i] * first[h][i] + second[h][i] * second[h][i];
      scale *= rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + epsilon);
    }
    auto factor = [&](int d) { return norm ? scale * (to_float(norm[d]) + norm_offset) : scale; };
    u16* query = queries + (i64(row) * HEADS + head) * DIM;
    Cached* kept = cache + key_offset(block, (head - HEADS) % KV_HEADS, position);
    auto write = [&](int d, float value) {
      if (is_query) query[d] = to_half(value);
      else kept[is_value * TO_VALUE + d] = to_cached(value);
    };

    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int pair = 32 * i + lane;
      if (pair >= PAIRS) break;
      const float a = first[h][i] * factor(first_of(pair));
      const float b = second[h][i] * factor(second_of(pair));
      write(first_of(pair), is_value ? a : a * turns[i][0] - b * turns[i][1]);
      write(second_of(pair), is_value ? b : b * turns[i][0] + a * turns[i][1]);
    }
    if (HEAD_DIM + lane < DIM) write(HEAD_DIM + lane, 0);
  }
}
