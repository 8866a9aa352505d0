// Normalizes and rotates queries and keys, and stores keys and values. Oldest GPU: sm_75.
//
// A row of qkv is [HEADS queries | KV_HEADS keys | KV_HEADS values]. A warp takes one head of one
// row. `rotations` is [position][HEAD_DIM / 2][cos, sin]; it and the norms' weights may be null.
#include "paged.cuh"

constexpr int HALF_DIM = HEAD_DIM / 2;
constexpr int TURNS = (HALF_DIM + 31) / 32;
constexpr int ALL_HEADS = HEADS + 2 * KV_HEADS;

KERNEL(256)
rotate_and_store(u16* queries, u16* cache, const u16* qkv, const int* positions, const int* tables,
                 const int* blocks, const float* rotations, const u16* query_norm,
                 const u16* key_norm, float epsilon) {
  const int row = blockIdx.x, head = blockIdx.y * 8 + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int position = positions[row];
  if (position < 0 || head >= ALL_HEADS) return await_previous_kernel();

  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  const u16* norm = is_query ? query_norm : is_value ? nullptr : key_norm;
  u16* target = queries + (i64(row) * HEADS + head) * DIM;
  if (!is_query) {
    const int block = blocks[tables[row] + position / BLOCK];
    target = cache + key_offset(block, (head - HEADS) % KV_HEADS, position) + is_value * TO_VALUE;
  }

  Vector<float, 2> turns[TURNS];
  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int d = min(32 * i + lane, HALF_DIM - 1);
    turns[i] = {{1.0f, 0.0f}};
    if (rotations && !is_value) turns[i] = load<2>(rotations + (i64(position) * HALF_DIM + d) * 2);
  }
  await_previous_kernel();

  const u16* source = qkv + (i64(row) * ALL_HEADS + head) * HEAD_DIM;
  float first[TURNS], second[TURNS], squares = 0;
  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int d = 32 * i + lane;
    first[i] = d < HALF_DIM ? to_float(source[d]) : 0.0f;
    second[i] = d < HALF_DIM ? to_float(source[d + HALF_DIM]) : 0.0f;
    squares += first[i] * first[i] + second[i] * second[i];
  }
  const float scale = norm ? rsqrtf(across_lanes(squares, Sum()) / HEAD_DIM + epsilon) : 1.0f;

  UNROLL for (int i = 0; i < TURNS; ++i) {
    const int d = 32 * i + lane;
    if (d >= HALF_DIM) break;
    const float a = first[i] * (norm ? scale * to_float(norm[d]) : 1.0f);
    const float b = second[i] * (norm ? scale * to_float(norm[d + HALF_DIM]) : 1.0f);
    target[d] = to_half(a * turns[i][0] - b * turns[i][1]);
    target[d + HALF_DIM] = to_half(b * turns[i][0] + a * turns[i][1]);
  }
  if (HEAD_DIM + lane < DIM) target[HEAD_DIM + lane] = 0;
}
