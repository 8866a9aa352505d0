// Attention for sequences with one row in the step. Oldest GPU: sm_75.
//
// The grid is (splits of the context, teams, rows); a team is up to 8 query heads that share a KV
// head, which is read once for all of them. The products are transposed, so that a cache block's
// 16 keys are mma's rows and the team its columns, and the cache goes straight to registers. The
// WARPS take cache blocks in turn and merge in shared memory. Splits merge through `partials`,
// and the last to arrive, by the count in `arrivals`, writes the result and clears the count.
// If `common` is given, it holds attend_common's partials, and the context starts after those.
#include "paged.cuh"

constexpr int CHUNKS = DIM / 32;
constexpr int TEAMS_PER_KV = (SHARING + 7) / 8;

// A warp's running softmax. Lane (g, t) holds heads 2t and 2t + 1.
struct Softmax {
  float peak[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
  float values[CHUNKS][2][4] = {};

  __device__ void add(float (&scores)[4], const Vector<u32, 4> (&v)[2][CHUNKS]) {
    float shrink[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      const float top = fmaxf(peak[h], across_lanes<4>(fmaxf(scores[h], scores[h + 2]), Max()));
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
      const float sum = across_lanes<4>(total[h], Sum());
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

KERNEL(32 * WARPS)
attend_decode(u16* out, const u16* queries, const u16* cache, const int* counts,
              const int* positions, const int* tables, const int* blocks, float* partials,
              int* arrivals, const float* common, int common_splits, float scale, float cap,
              int window) {
  const int split = blockIdx.x, row = blockIdx.z;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int kv_head = blockIdx.y / TEAMS_PER_KV, skipped = blockIdx.y % TEAMS_PER_KV * 8;
  const int first_head = kv_head * SHARING + skipped, heads = min(8, SHARING - skipped);

  const int last = positions[row], first = common ? counts[2] : max(0, last - window + 1);
  const int* table = blocks + tables[row];
  const int splits = min(int(gridDim.x), (last / BLOCK - first / BLOCK) / WARPS + 1);
  if (row >= counts[0] || split >= splits) return await_previous_kernel();

  int index = first / BLOCK + split * WARPS + warp;
  int block = table[min(index, last / BLOCK)];
  await_previous_kernel();

  Vector<u32, 4> q[CHUNKS];
  const u16* query = queries + (i64(row) * HEADS + first_head + min(g, heads - 1)) * DIM;
  UNROLL for (int c = 0; c < CHUNKS; ++c) q[c] = load_pairs(query + 32 * c + 8 * t);

  Softmax softmax;
  while (index <= last / BLOCK) {
    const int position = index * BLOCK + g;
    Vector<u32, 4> k[2][CHUNKS], v[2][CHUNKS];
    UNROLL for (int i = 0; i < 2; ++i) {
      // Past the end lies another sequence's data, perhaps NaN: read the last key again.
      const u16* key = cache + key_offset(block, kv_head, min(position + 8 * i, last)) + 8 * t;
      UNROLL for (int c = 0; c < CHUNKS; ++c) {
        k[i][c] = load_pairs(key + 32 * c);
        v[i][c] = load_pairs(key + 32 * c + TO_VALUE);
      }
    }
    index += splits * WARPS;
    block = table[min(index, last / BLOCK)];

    float scores[4] = {};
    UNROLL for (int c = 0; c < CHUNKS; ++c)
      UNROLL for (int i = 0; i < 4; i += 2) {
        const u32 a[4] = {k[0][c][i], k[1][c][i], k[0][c][i + 1], k[1][c][i + 1]};
        mma(scores, a, q[c][i], q[c][i + 1]);
      }
    UNROLL for (int i = 0; i < 4; ++i) {
      const int at = position + i / 2 * 8;
      scores[i] = first <= at && at <= last ? exponent(scores[i], scale, cap) : -INF;
    }
    softmax.add(scores, v);
  }

  __shared__ float from_warps[WARPS][8][PARTIAL];
  softmax.save(from_warps[warp]);
  __syncthreads();

  const int team = row * gridDim.y + blockIdx.y;
  auto partial = [&](int of_split, int head) {
    return partials + ((i64(team) * gridDim.x + of_split) * 8 + head) * PARTIAL;
  };
  u16* team_out = out + (i64(row) * HEADS + first_head) * HEAD_DIM;

  for (int i = threadIdx.x; i < heads * HEAD_DIM; i += 32 * WARPS) {
    const int head = i / HEAD_DIM, d = i % HEAD_DIM;
    Merged merged;
    UNROLL for (int w = 0; w < WARPS; ++w)
      merged.add(from_warps[w][head][d], from_warps[w][head][DIM], from_warps[w][head][DIM + 1]);
    if (common && split == 0)
      merged.add_all(common + (i64(row) * HEADS + first_head + head) * common_splits * PARTIAL,
                     common_splits, PARTIAL, d);
    if (splits == 1) {
      team_out[i] = to_half(merged.value / merged.total);
    } else {
      float* mine = partial(split, head);
      mine[d] = merged.value;
      if (d == 0) mine[DIM] = merged.peak, mine[DIM + 1] = merged.total;
    }
  }
  if (splits == 1) return;

  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomicAdd(arrivals + team, 1) == splits - 1;
    if (is_last) arrivals[team] = 0;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  for (int i = threadIdx.x; i < heads * HEAD_DIM; i += 32 * WARPS) {
    Merged merged;
    merged.add_all(partial(0, i / HEAD_DIM), splits, 8 * PARTIAL, i % HEAD_DIM);
    team_out[i] = to_half(merged.value / merged.total);
  }
}
