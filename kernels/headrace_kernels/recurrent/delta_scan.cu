// The last part of a gated delta net's prefill: the recurrence of chunk.cuh. Oldest GPU: sm_75.
//
// The grid is (heads, sequences). A warp owns 16 columns of the state, which do not interact with
// the others. Every gemm is transposed, so those columns are mma's rows: the state stays in
// registers as float32 sums, and each result is already laid out as the next gemm's A operand.
// The B operands, which all warps share, come through shared memory one chunk ahead.
#include "chunk.cuh"

constexpr int THREADS = DIM / 16 * 32;
constexpr int PITCH = DIM + 8;  // padded against bank conflicts
constexpr int N_TILES = CHUNK / 8;

struct Stage {
  u16 queries[CHUNK][PITCH], keys[CHUNK][PITCH];
  Factors factors[CHUNK];
};

union Shared {
  Stage stages[2];
  struct {  // the ring is needed only while the first chunk is being fetched
    Stage first;
    Ring ring;
  } at_start;
};

using Matrix = float[DIM / 8][4];   // [16 columns][key dimension]
using ByToken = float[N_TILES][4];  // [16 columns][token]
using Values = u32[N_TILES][2];     // [token][16 columns]

// Rows past the end repeat the last, so that they are finite.
__device__ inline void start_copying(Stage& stage, const u16* queries, const Factors* factors,
                                     int rows) {
  constexpr int PIECES = DIM / 8, FACTOR_PIECES = sizeof(Factors) / 16;
  UNROLL for (int done = 0; done < CHUNK * PIECES; done += THREADS) {
    const int row = (done + threadIdx.x) / PIECES, column = threadIdx.x % PIECES * 8;
    const u16* source = queries + i64(min(row, rows - 1)) * CHANNELS + column;
    cp_async(&stage.queries[row][column], source);
    cp_async(&stage.keys[row][column], source + KEYS_START);
  }
  for (int i = threadIdx.x; i < CHUNK * FACTOR_PIECES; i += THREADS) {
    const Factors* source = factors + i64(min(i / FACTOR_PIECES, rows - 1)) * HEADS;
    cp_async(reinterpret_cast<uint4*>(stage.factors) + i,
             reinterpret_cast<const uint4*>(source) + i % FACTOR_PIECES);
  }
}

// Two neighbouring tiles of sums, as the A operand of one mma.
__device__ inline void to_fragment(u32 (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = to_pair(left[0], left[1]);
  a[1] = to_pair(left[2], left[3]);
  a[2] = to_pair(right[0], right[1]);
  a[3] = to_pair(right[2], right[3]);
}

// sums += a * b^T for tokens from 8 * FIRST on, where `b(token)` points to that token's 16 halves.
template <int FIRST = 0, class Rows>
__device__ inline void multiply(ByToken& sums, const u32 (&a)[4], Rows b) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int n = FIRST; n < N_TILES; n += 2) {
    u32 fragments[4];
    ldmatrix(fragments, b(8 * n + lane % 8 + lane / 16 * 8) + lane / 8 % 2 * 8);
    mma(sums[n], a, fragments[0], fragments[1]);
    mma(sums[n + 1], a, fragments[2], fragments[3]);
  }
}

// sums += x * lower^T, for a lower triangular matrix whose rows are `lower(token)`.
template <class Rows>
__device__ inline void multiply_lower(ByToken& sums, const ByToken& x, Rows lower) {
  u32 a[4];
  to_fragment(a, x[0], x[1]);
  multiply(sums, a, lower);
  to_fragment(a, x[2], x[3]);
  multiply<2>(sums, a, [&](int token) { return lower(token) + 16; });
}

// Takes the state over one chunk, and gives the chunk's outputs.
__device__ inline void advance(Matrix& matrix, ByToken& outputs, const Stage& stage,
                               const Values& values, int rows) {
  const int lane = threadIdx.x % 32, t = lane % 4;
  ByToken errors = {};
  UNROLL for (int step = 0; step < DIM / 16; ++step) {
    u32 a[4];
    to_fragment(a, matrix[2 * step], matrix[2 * step + 1]);
    multiply(errors, a, [&](int token) { return &stage.keys[token][16 * step]; });
    multiply(outputs, a, [&](int token) { return &stage.queries[token][16 * step]; });
  }
  UNROLL for (int n = 0; n < N_TILES; ++n) {
    const u32 pairs[2] = {transpose(values[n][0]), transpose(values[n][1])};
    UNROLL for (int c = 0; c < 2; ++c) {
      const float kept = fast_exp2(stage.factors[8 * n + 2 * t + c].decay);
      UNROLL for (int r = 0; r < 2; ++r) {
        errors[n][2 * r + c] = to_float(pairs[r] >> 16 * c) - kept * errors[n][2 * r + c];
        outputs[n][2 * r + c] *= kept;
      }
    }
  }

  ByToken updates = {};
  multiply_lower(updates, errors, [&](int token) { return stage.factors[token].solve; });
  multiply_lower(outputs, updates, [&](int token) { return stage.factors[token].scores; });

  const float total_decay = stage.factors[CHUNK - 1].decay, kept = fast_exp2(total_decay);
  UNROLL for (int n = 0; n < N_TILES; ++n)
    UNROLL for (int i = 0; i < 4; ++i) {
      const int token = 8 * n + 2 * t + i % 2;
      const float weight = fast_exp2(total_decay - stage.factors[token].decay);
      updates[n][i] = token < rows ? weight * updates[n][i] : 0.0f;
    }
  UNROLL for (int n = 0; n < DIM / 8; ++n)
    UNROLL for (int i = 0; i < 4; ++i) matrix[n][i] *= kept;
  UNROLL for (int step = 0; step < CHUNK / 16; ++step) {
    u32 a[4];
    to_fragment(a, updates[2 * step], updates[2 * step + 1]);
    UNROLL for (int n = 0; n < DIM / 8; n += 2) {
      u32 b[4];
      ldmatrix_transposed(b, &stage.keys[16 * step + lane % 16][8 * n + lane / 16 * 8]);
      mma(matrix[n], a, b[0], b[1]);
      mma(matrix[n + 1], a, b[2], b[3]);
    }
  }
}

// Calls visit(sum, key dimension, value dimension) for each part of the state that this lane holds.
template <class Visit>
__device__ inline void each_element(Matrix& matrix, Visit visit) {
  const int column = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  UNROLL for (int n = 0; n < DIM / 8; ++n)
    UNROLL for (int i = 0; i < 4; ++i)
      visit(matrix[n][i], 8 * n + 2 * t + i % 2, column + i / 2 * 8);
}

// Reads the state, with whatever decode steps have left in the ring folded in.
__device__ inline void restore(Matrix& matrix, Ring& ring, const State& state, int head,
                               int position) {
  const int pending = state.pending(head, position);
  ring.fetch<THREADS>(state, head, pending);
  __syncthreads();
  const float total_decay = ring.total_decay(pending), kept = fast_exp2(total_decay);
  each_element(matrix, [&](float& sum, int k, int v) { sum = kept * *state.matrix(head, k, v); });
  _Pragma("unroll 1") for (int i = 0; i < pending; ++i) {
    const RingEntry& entry = ring.entries[i];
    const float weight = fast_exp2(total_decay - entry.decay);
    each_element(matrix, [&](float& sum, int k, int v) {
      sum += entry.key[k] * (weight * entry.update[v]);
    });
  }
}

__device__ inline void save(Matrix& matrix, const State& state, int head, int position) {
  each_element(matrix, [&](float& sum, int k, int v) { *state.matrix(head, k, v) = sum; });
  if (threadIdx.x == 0) state.folded(head) = position;
}

KERNEL(THREADS, 1)
delta_scan(u16* out, const u16* mixed, const Factors* factors, float* pool, int pool_blocks,
           int first_word, const Counts* counts, const int* positions, const int* tables,
           const int* blocks, const Span* prefills) {
  __shared__ Shared shared;
  const int head = blockIdx.x, g = threadIdx.x % 32 / 4;
  const int column = head * DIM + threadIdx.x / 32 * 16 + threadIdx.x % 4 * 2;
  await_previous_kernel();

  for (int number = blockIdx.y; number < counts->prefills; number += gridDim.y) {
    const int first = prefills[number].first_row, end = first + prefills[number].rows;
    auto state = [&] {
      return State{pool, blocks + tables[first], pool_blocks, opaque(first_word)};
    };

    Values next_values;
    auto fetch = [&](Stage& stage, int row) {
      start_copying(stage, mixed + i64(row) * CHANNELS + head / GROUP_HEADS * DIM,
                    factors + i64(row) * HEADS + head, end - row);
      UNROLL for (int n = 0; n < N_TILES; ++n) {
        const u16* value = mixed + i64(min(row + 8 * n + g, end - 1)) * CHANNELS + VALUES_START;
        UNROLL for (int r = 0; r < 2; ++r)
          next_values[n][r] = *reinterpret_cast<const u32*>(value + column + 8 * r);
      }
    };

    __syncthreads();  // the last sequence is done with the shared memory
    fetch(shared.stages[0], first);
    Matrix matrix = {};
    if (positions[first]) restore(matrix, shared.at_start.ring, state(), head, positions[first]);

    for (int row = first, stage = 0; row < end; row += CHUNK, stage ^= 1) {
      Values values;
      UNROLL for (int i = 0; i < 2 * N_TILES; ++i) values[i / 2][i % 2] = next_values[i / 2][i % 2];
      cp_async_wait();
      __syncthreads();
      if (row + CHUNK < end) fetch(shared.stages[stage ^ 1], row + CHUNK);

      ByToken outputs = {};
      advance(matrix, outputs, shared.stages[stage], values, end - row);
      UNROLL for (int n = 0; n < N_TILES; ++n)
        UNROLL for (int r = 0; r < 2; ++r) {
          const u32 pair = transpose(to_pair(outputs[n][2 * r], outputs[n][2 * r + 1]));
          const int own_row = row + 8 * n + g;
          if (own_row < end)
            *reinterpret_cast<u32*>(out + i64(own_row) * HEADS * DIM + column + 8 * r) = pair;
        }
    }
    save(matrix, state(), head, positions[end - 1] + 1);
  }
}
