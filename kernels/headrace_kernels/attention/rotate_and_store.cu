// Normalizes and rotates queries and keys, and stores keys and values. Oldest GPU: sm_75.
//
// A row of qkv is HEADS queries and then KV_PARTS runs of KV_HEADS, as rotate.py describes. A warp
// takes one head of one row, and a lane takes pairs of its values. The first ROTARY_PAIRS pairs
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
  const int row = blockIdx.x, head = blockIdx.y * 8 + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int position = positions[row], rotary_position = rotary_positions[row];
  if (position < 0 || head >= ALL_HEADS) return await_previous_kernel();

  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  const u16* norm = is_query ? query_norm : is_value ? nullptr : key_norm;
  i64 target = (i64(row) * HEADS + head) * DIM;
  if (!is_query) {
    const int block = blocks[tables[row] + position / BLOCK];
    target = key_offset(block, (head - HEADS) % KV_HEADS, position) + is_value * TO_VALUE;
  }
  auto write = [&](int d, float value) {
    if (is_query) queries[target + d] = to_half(value);
    else cache[target + d] = to_cached(value);
  };

  Vector<float, 2> turns[ROUNDS];
  UNROLL for (int i = 0; i < ROUNDS; ++i) {
    const int pair = 32 * i + lane;
    turns[i] = {{1.0f, 0.0f}};
    if (pair >= ROTARY_PAIRS || is_value) continue;
    const int axis = axis_of(pair);
    const int place = axis ? rotary_positions[axis * gridDim.x + row] : rotary_position;
    turns[i] = load<2>(rotations + (i64(place) * ROTARY_PAIRS + pair) * 2);
  }
  float scale = is_query && query_scales ? query_scales[position] : 1.0f;
  await_previous_kernel();

  const int source_head = is_value && KV_PARTS == 1 ? head - KV_HEADS : head;
  const u16* source = qkv + i64(row) * qkv_stride + source_head * HEAD_DIM;
  float first[ROUNDS], second[ROUNDS], squares = 0;
  UNROLL for (int i = 0; i < ROUNDS; ++i) {
    const int pair = 32 * i + lane;
    first[i] = pair < PAIRS ? to_float(source[first_of(pair)]) : 0.0f;
    second[i] = pair < PAIRS ? to_float(source[second_of(pair)]) : 0.0f;
    squares += first[i] * first[i] + second[i] * second[i];
  }
  if (norm || (NORMS_VALUES && is_value))
    scale *= rsqrtf(warp_reduce(squares, Sum()) / HEAD_DIM + epsilon);
  auto factor = [&](int d) { return norm ? scale * (to_float(norm[d]) + norm_offset) : scale; };

  UNROLL for (int i = 0; i < ROUNDS; ++i) {
    const int pair = 32 * i + lane;
    if (pair >= PAIRS) break;
    const float a = first[i] * factor(first_of(pair)), b = second[i] * factor(second_of(pair));
    write(first_of(pair), a * turns[i][0] - b * turns[i][1]);
    write(second_of(pair), b * turns[i][0] + a * turns[i][1]);
  }
  if (HEAD_DIM + lane < DIM) write(HEAD_DIM + lane, 0);
}
