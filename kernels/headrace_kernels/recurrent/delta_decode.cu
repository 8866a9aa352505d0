// A gated delta net's step for sequences with one row, convolution included. Oldest GPU: sm_75.
//
// The grid is (heads, rows). Memory sets the pace, so the matrix is only read: a token goes into
// the ring, and a full ring is folded into the matrix as that streams past. The true state is
//
//   S = decay * matrix + the sum over the ring of (decay since entry i) * key_i * update_i^T
//
// and the step needs only S^T k and S^T q, which take one pass over the matrix and the ring.
//
// A thread owns four columns of an eighth of the matrix's rows, and holds DEPTH of those at a time.
// The first are fetched while the previous kernel still runs.
#include "state.cuh"

constexpr int PARTS = 8, PART_ROWS = DIM / PARTS, THREADS = PARTS * DIM / 4;
enum Role { QUERY, KEY, VALUE };
using MatrixRows = Vector<float, 4>[DEPTH];

// The convolution of one head's query, key and value. A thread takes every THREADS-th channel.
struct Convolution {
  static constexpr int ROUNDS = (3 * DIM + THREADS - 1) / THREADS;
  float earlier[ROUNDS], last_tap[ROUNDS];

  __device__ static int channel(int head, int index) {
    const int role = index / DIM;
    return role * KEYS_START + (role == VALUE ? head : head / GROUP_HEADS) * DIM + index % DIM;
  }

  // Sums the taps of the earlier positions, which need nothing from this step.
  __device__ Convolution(const State& state, const float* weights, int head, int position) {
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int c = channel(head, min(int(i * THREADS + threadIdx.x), 3 * DIM - 1));
      last_tap[i] = weights[(CONV_WIDTH - 1) * CHANNELS + c];
      earlier[i] = 0;
      UNROLL for (int back = 1; back < CONV_WIDTH; ++back) {
        const float input = *state.history(max(position - back, 0), c);
        const float tap = weights[(CONV_WIDTH - 1 - back) * CHANNELS + c];
        earlier[i] += back <= position ? input * tap : 0.0f;
      }
    }
  }

  // Other heads' blocks read the same history, but not the slot that this position overwrites.
  __device__ void finish(float (&mixed)[3][DIM], const State& state, const u16* qkv, int head,
                         int position) const {
    float inputs[ROUNDS];
    UNROLL for (int i = 0; i < ROUNDS; ++i)
      inputs[i] = to_float(qkv[channel(head, min(int(i * THREADS + threadIdx.x), 3 * DIM - 1))]);
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int index = i * THREADS + threadIdx.x;
      if (index >= 3 * DIM) break;
      const float sum = earlier[i] + inputs[i] * last_tap[i];
      mixed[index / DIM][index % DIM] = times_sigmoid(sum, sum);
      if (index / DIM == VALUE || head % GROUP_HEADS == 0)
        *state.history(position, channel(head, index)) = inputs[i];
    }
  }
};

// Adds the whole ring to some rows of the matrix.
__device__ inline void fold(MatrixRows& rows, const Ring& ring, float total_decay, int first_row,
                            int column) {
  const float kept = fast_exp2(total_decay);
  UNROLL for (int r = 0; r < DEPTH; ++r)
    UNROLL for (int c = 0; c < 4; ++c) rows[r][c] *= kept;
  _Pragma("unroll 1") for (int i = 0; i < RING; ++i) {
    const RingEntry& entry = ring.entries[i];
    const float weight = fast_exp2(total_decay - entry.decay);
    const auto update = load<4>(entry.update + column);
    UNROLL for (int r = 0; r < DEPTH; ++r) {
      const float key = weight * entry.key[first_row + r];
      UNROLL for (int c = 0; c < 4; ++c) rows[r][c] += key * update[c];
    }
  }
}

// Every lane of a warp gets a . b.
__device__ inline float dot(const float* a, const float* b) {
  float sum = 0;
  UNROLL for (int d = 0; d < DIM; d += 32) sum += a[d + threadIdx.x % 32] * b[d + threadIdx.x % 32];
  return warp_reduce(sum, Sum());
}

KERNEL(THREADS, RESIDENT)
delta_decode(u16* out, const u16* qkv, int qkv_stride, const u16* gates, const float* conv_weights,
             const float* decay_rates, const float* decay_biases, float* pool, int pool_blocks,
             int first_word, const Counts* counts, const int* positions, const int* tables,
             const int* blocks) {
  __shared__ Ring ring;
  __shared__ __align__(16) float mixed[3][DIM], from_matrix[2][PARTS][DIM];
  // The ring's keys, then q, then k, each times q and times k.
  __shared__ __align__(8) float dots[RING + 2][2];

  const int head = blockIdx.x, row = blockIdx.y, position = positions[row];
  const State state{pool, blocks + tables[row], pool_blocks, first_word};
  if (row >= counts->decodes) return await_previous_kernel();
  const int part = threadIdx.x / (DIM / 4), column = threadIdx.x % (DIM / 4) * 4;
  const bool folds = position % RING == 0;

  MatrixRows rows = {};
  auto fetch_rows = [&](int first_row) {
    UNROLL for (int r = 0; r < DEPTH; ++r)  // at position 0, the blocks hold another's data
      rows[r] = position ? stream_floats(state.matrix(head, first_row + r, column))
                         : Vector<float, 4>{};
  };
  fetch_rows(part * PART_ROWS);
  ring.fetch<THREADS>(state, head, pending_at(position));
  const Convolution convolution(state, conv_weights, head, position);
  const float rate = decay_rates[head], bias = decay_biases[head];
  await_previous_kernel();

  const u16* own_gates = gates + i64(row) * 2 * HEADS + head;
  const u16 decay_logit = own_gates[0], beta_logit = own_gates[HEADS];
  convolution.finish(mixed, state, qkv + i64(row) * qkv_stride, head, position);
  __syncthreads();

  // Queries and keys are not normalized yet. That only scales the results, so it comes last.
  const float ring_decay = ring.total_decay(pending_at(position));
  Vector<float, 4> sums[2] = {};
  _Pragma("unroll 1") for (int done = 0; done < PART_ROWS; done += DEPTH) {
    const int first_row = part * PART_ROWS + done;
    if (folds) {
      fold(rows, ring, ring_decay, first_row, column);
      UNROLL for (int r = 0; r < DEPTH; ++r)
        store(state.matrix(head, first_row + r, column), rows[r]);
    }
    UNROLL for (int r = 0; r < DEPTH; ++r)
      UNROLL for (int role = QUERY; role <= KEY; ++role)
        UNROLL for (int c = 0; c < 4; ++c) sums[role][c] += mixed[role][first_row + r] * rows[r][c];
    if (done + DEPTH < PART_ROWS) fetch_rows(first_row + DEPTH);
  }
  UNROLL for (int role = QUERY; role <= KEY; ++role)
    store(&from_matrix[role][part][column], sums[role]);

  for (int i = threadIdx.x / 32; i < RING + 2; i += THREADS / 32) {
    const float* vector = i < RING ? ring.entries[i].key : mixed[i - RING];
    const float with_query = dot(vector, mixed[QUERY]), with_key = dot(vector, mixed[KEY]);
    if (threadIdx.x % 32 == 0) store<2>(dots[i], {{with_query, with_key}});
  }
  __syncthreads();
  if (threadIdx.x >= DIM) return;

  // S^T q and S^T k in column d, after this token's decay.
  const int d = threadIdx.x, pending = position % RING;
  const float decay = (folds ? 0 : ring_decay) + log2_decay(to_float(decay_logit), rate, bias);
  float recalled[2] = {};
  UNROLL for (int role = QUERY; role <= KEY; ++role) {
    UNROLL for (int p = 0; p < PARTS; ++p) recalled[role] += from_matrix[role][p][d];
    recalled[role] *= fast_exp2(decay);
  }
  for (int i = 0; i < pending; ++i) {
    const float update = fast_exp2(decay - ring.entries[i].decay) * ring.entries[i].update[d];
    UNROLL for (int role = QUERY; role <= KEY; ++role) recalled[role] += dots[i][role] * update;
  }

  const float query_scale = rsqrtf((dots[RING + QUERY][QUERY] + NORM_EPSILON) * DIM);
  const float key_scale = rsqrtf(dots[RING + KEY][KEY] + NORM_EPSILON);
  const float error = mixed[VALUE][d] - key_scale * recalled[KEY];
  const float update = times_sigmoid(error, to_float(beta_logit));
  const float result = recalled[QUERY] + key_scale * dots[RING + KEY][QUERY] * update;
  out[(i64(row) * HEADS + head) * DIM + d] = to_half(query_scale * result);

  const int entry = pending * ENTRY_WORDS;
  *state.ring(head, entry + d) = key_scale * mixed[KEY][d];
  *state.ring(head, entry + DIM + d) = update;
  if (d == 0) *state.ring(head, entry + 2 * DIM) = decay;
}
