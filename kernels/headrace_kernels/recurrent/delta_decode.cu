// A gated delta net's step for sequences that decode, convolution included. Oldest GPU: sm_75.
//
// The grid is (heads, runs). Memory sets the pace, so the matrix is only read: a token goes into
// the ring, and a full ring is folded into the matrix as that streams past. The true state is
//
//   S = decay * matrix + the sum over the ring of (decay since entry i) * key_i * update_i^T
//
// and the step needs only S^T k and S^T q, which take one pass over the matrix and the ring.
//
// A thread owns four columns of an eighth of the matrix's rows, and holds DEPTH of those at a time.
// The first are fetched while the previous kernel still runs. With DRAFTS a run has up to RING
// rows, which take their turns on a matrix that is held whole, and blocks loop over any more runs.
#include "state.cuh"

constexpr int PARTS = 8, PART_ROWS = DIM / PARTS, THREADS = PARTS * DIM / 4;
constexpr int MAX_ROWS = DRAFTS ? RING : 1;
static_assert(!DRAFTS || DEPTH == PART_ROWS);
enum Role { QUERY, KEY, VALUE };
using MatrixRows = Vector<float, 4>[DEPTH];

// The convolution of one head's query, key and value. A thread takes every THREADS-th channel.
struct Convolution {
  static constexpr int ROUNDS = (3 * DIM + THREADS - 1) / THREADS;
  float taps[ROUNDS][CONV_WIDTH];     // by how many positions back they reach
  float earlier[ROUNDS][CONV_WIDTH];  // what the inputs so far add to this position and the next

  __device__ static int channel(int head, int index) {
    const int role = index / DIM;
    return role * KEYS_START + (role == VALUE ? head : head / GROUP_HEADS) * DIM + index % DIM;
  }

  // Sums the taps of the earlier positions, which need nothing from this step.
  __device__ Convolution(const State& state, const float* weights, int head, int position) {
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int c = channel(head, min(int(i * THREADS + threadIdx.x), 3 * DIM - 1));
      UNROLL for (int back = 0; back < CONV_WIDTH; ++back)
        taps[i][back] = weights[(CONV_WIDTH - 1 - back) * CHANNELS + c], earlier[i][back] = 0;
      UNROLL for (int back = CONV_WIDTH - 1; back > 0; --back) {
        const float input = *state.history(max(position - back, 0), c);
        feed(i, back <= position ? input : 0.0f);
      }
    }
  }

  // Takes a position's input, and gives its sum.
  __device__ float feed(int i, float input) {
    const float sum = earlier[i][0] + input * taps[i][0];
    UNROLL for (int ahead = 1; ahead < CONV_WIDTH; ++ahead)
      earlier[i][ahead - 1] = earlier[i][ahead] + input * taps[i][ahead];
    return sum;
  }

  // Other heads' blocks read the same history, but not the slots that these positions overwrite.
  __device__ void finish(float (&mixed)[MAX_ROWS][3][DIM], const State& state, const u16* qkv,
                         int qkv_stride, int head, int position, int rows) {
    u16 inputs[MAX_ROWS][ROUNDS];
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const u16* source = qkv + channel(head, min(int(i * THREADS + threadIdx.x), 3 * DIM - 1));
      UNROLL for (int r = 0; r < MAX_ROWS; ++r)
        if (r < rows) inputs[r][i] = source[r * qkv_stride];
    }
    UNROLL for (int r = 0; r < MAX_ROWS; ++r)
      UNROLL for (int i = 0; i < ROUNDS; ++i) {
        const int index = i * THREADS + threadIdx.x;
        if (r >= rows || index >= 3 * DIM) break;
        const float input = to_float(inputs[r][i]), sum = feed(i, input);
        mixed[r][index / DIM][index % DIM] = times_sigmoid(sum, sum);
        if (index / DIM == VALUE || head % GROUP_HEADS == 0)
          *state.history(position + r, channel(head, index)) = input;
      }
  }
};

// Adds the ring's first `pending` entries to some rows of the matrix.
__device__ inline void fold(MatrixRows& rows, const Ring& ring, int pending, int first_row,
                            int column) {
  const float total_decay = ring.total_decay(pending);
  const float kept = fast_exp2(total_decay);
  UNROLL for (int r = 0; r < DEPTH; ++r)
    UNROLL for (int c = 0; c < 4; ++c) rows[r][c] *= kept;
  _Pragma("unroll 1") for (int i = 0; i < pending; ++i) {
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

// What a block gathers for one token. Its query and key are not normalized yet. That only scales
// the results, so it comes last.
struct alignas(16) Products {
  float from_matrix[2][PARTS][DIM];  // each part's share of matrix^T q and matrix^T k
  float dots[RING + 2][2];           // the ring's keys, then q, then k, each times q and times k

  __device__ void take_dots(const Ring& ring, const float (&token)[3][DIM]) {
    for (int i = threadIdx.x / 32; i < RING + 2; i += THREADS / 32) {
      const float* vector = i < RING ? ring.entries[i].key : token[i - RING];
      const float with_query = dot(vector, token[QUERY]), with_key = dot(vector, token[KEY]);
      if (threadIdx.x % 32 == 0) store<2>(dots[i], {{with_query, with_key}});
    }
  }

  // Column d of S^T q and S^T k. `decay` runs from the last fold through this token.
  __device__ Vector<float, 2> recall(const Ring& ring, int pending, float decay, int d) const {
    Vector<float, 2> recalled = {};
    UNROLL for (int role = QUERY; role <= KEY; ++role) {
      UNROLL for (int p = 0; p < PARTS; ++p) recalled[role] += from_matrix[role][p][d];
      recalled[role] *= fast_exp2(decay);
    }
    for (int i = 0; i < pending; ++i) {
      const float update = fast_exp2(decay - ring.entries[i].decay) * ring.entries[i].update[d];
      UNROLL for (int role = QUERY; role <= KEY; ++role) recalled[role] += dots[i][role] * update;
    }
    return recalled;
  }
};

KERNEL(THREADS, RESIDENT)
delta_decode(u16* out, const u16* qkv, int qkv_stride, const u16* gates, const float* conv_weights,
             const float* decay_rates, const float* decay_biases, float* pool, int pool_blocks,
             int first_word, const Counts* counts, const int* positions, const int* tables,
             const int* blocks, const Span* runs) {
  __shared__ Ring ring;
  __shared__ Products products;
  __shared__ __align__(16) float mixed[MAX_ROWS][3][DIM];
  __shared__ float own_decays[MAX_ROWS], beta_logits[MAX_ROWS];

  auto advance = [&](const Span run, const int position, const State state) {
    const int head = opaque(blockIdx.x), thread = opaque(threadIdx.x);
    const int part = thread / (DIM / 4), column = thread % (DIM / 4) * 4;
    const int unfolded = state.pending(head, position);
    const bool folds = position == 0 || unfolded + run.rows > RING;

    MatrixRows rows = {};
    auto fetch_rows = [&](int first_row) {
      UNROLL for (int r = 0; r < DEPTH; ++r)  // at position 0, the blocks hold another's data
        rows[r] = position ? stream_floats(state.matrix(head, first_row + r, column))
                           : Vector<float, 4>{};
    };
    fetch_rows(part * PART_ROWS);
    ring.fetch<THREADS>(state, head, unfolded);
    Convolution convolution(state, conv_weights, head, position);
    const float rate = decay_rates[head], bias = decay_biases[head];
    await_previous_kernel();

    const int gated_row = run.first_row + min(thread, run.rows - 1);
    const u16* own_gates = gates + i64(gated_row) * 2 * HEADS + head;
    const u16 decay_logit = own_gates[0], beta_logit = own_gates[HEADS];
    convolution.finish(mixed, state, qkv + i64(run.first_row) * qkv_stride, qkv_stride, head,
                       position, run.rows);
    if (thread < run.rows) {
      own_decays[thread] = log2_decay(to_float(decay_logit), rate, bias);
      beta_logits[thread] = to_float(beta_logit);
    }
    __syncthreads();
    if (folds && thread == 0) state.folded(head) = position;

    float decay = folds ? 0 : ring.total_decay(unfolded);
    _Pragma("unroll 1") for (int turn = 0; turn < run.rows; ++turn) {
      const auto& token = mixed[turn];
      Vector<float, 4> sums[2] = {};
      _Pragma("unroll 1") for (int done = 0; done < PART_ROWS; done += DEPTH) {
        const int first_row = opaque(part * PART_ROWS + done);
        if (folds && turn == 0) {
          fold(rows, ring, unfolded, first_row, column);
          UNROLL for (int r = 0; r < DEPTH; ++r)
            store(state.matrix(head, first_row + r, column), rows[r]);
        }
        UNROLL for (int r = 0; r < DEPTH; ++r)
          UNROLL for (int role = QUERY; role <= KEY; ++role)
            UNROLL for (int c = 0; c < 4; ++c)
              sums[role][c] += token[role][part * PART_ROWS + done + r] * rows[r][c];
        if (done + DEPTH < PART_ROWS) fetch_rows(first_row + DEPTH);
      }
      UNROLL for (int role = QUERY; role <= KEY; ++role)
        store(&products.from_matrix[role][part][column], sums[role]);
      products.take_dots(ring, token);
      __syncthreads();

      if (const int d = thread; d < DIM) {
        const int pending = (folds ? 0 : unfolded) + turn;
        decay += own_decays[turn];
        const auto recalled = products.recall(ring, pending, decay, d);
        const auto& dots = products.dots;
        const float query_scale = rsqrtf((dots[RING + QUERY][QUERY] + NORM_EPSILON) * DIM);
        const float key_scale = rsqrtf(dots[RING + KEY][KEY] + NORM_EPSILON);
        const float error = token[VALUE][d] - key_scale * recalled[KEY];
        const float key = key_scale * token[KEY][d];
        const float update = times_sigmoid(error, beta_logits[turn]);
        const float result = recalled[QUERY] + key_scale * dots[RING + KEY][QUERY] * update;
        out[(i64(run.first_row + turn) * HEADS + head) * DIM + d] = to_half(query_scale * result);

        *state.ring(head, pending * ENTRY_WORDS + d) = key;
        *state.ring(head, pending * ENTRY_WORDS + DIM + d) = update;
        if (d == 0) *state.ring(head, pending * ENTRY_WORDS + 2 * DIM) = decay;
        if (DRAFTS) {
          ring.entries[pending].key[d] = key, ring.entries[pending].update[d] = update;
          if (d == 0) ring.entries[pending].decay = decay;
        }
      }
      if (DRAFTS) __syncthreads();
    }
  };

  _Pragma("unroll 1") for (int number = blockIdx.y;; number += gridDim.y) {
    if (DRAFTS && number >= counts->runs) return await_previous_kernel();
    const Span run = DRAFTS ? runs[number] : Span{number, 1};  // which may be padding
    const int position = positions[run.first_row];
    const State state{pool, blocks + tables[run.first_row], pool_blocks, first_word};
    if (run.first_row >= counts->decodes) return await_previous_kernel();
    advance(run, position, state);
    if (!DRAFTS) return;
  }
}
