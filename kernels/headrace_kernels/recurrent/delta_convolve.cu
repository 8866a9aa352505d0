// The first part of a gated delta net's prefill: the causal convolution, SiLU, and the norms of
// queries and keys. Oldest GPU: sm_75.
//
// The grid is (heads of all three roles, tiles of rows). A warp takes RUN rows of one head, and a
// lane LANE of its channels. Inputs from before this step are in the state's history. Only the warp
// with a sequence's first rows reads that, so the same warp writes the new history.
#include "state.cuh"

constexpr int WARPS = 4, RUN = TILE_ROWS / WARPS, LANE = DIM / 32, BACK = CONV_WIDTH - 1;
static_assert(BACK <= RUN);

KERNEL(32 * WARPS)
delta_convolve(u16* mixed, const u16* qkv, int qkv_stride, const float* conv_weights, float* pool,
               int pool_blocks, int first_word, const Counts* counts, const int* positions,
               const int* tables, const int* blocks, const Span* prefills,
               const RowTile* tiles) {
  const int channel = blockIdx.x * DIM + threadIdx.x % 32 * LANE;
  Vector<float, LANE> taps[CONV_WIDTH];
  UNROLL for (int i = 0; i < CONV_WIDTH; ++i)
    taps[i] = load<LANE>(conv_weights + i * CHANNELS + channel);
  await_previous_kernel();

  auto input = [&](int row) { return load<LANE>(qkv + i64(row) * qkv_stride + channel); };
  auto widen = [](Vector<u16, LANE> halves) {
    Vector<float, LANE> values;
    UNROLL for (int c = 0; c < LANE; ++c) values[c] = to_float(halves[c]);
    return values;
  };

  for (int number = blockIdx.y; number < counts->tiles; number += gridDim.y) {
    const Span prefill = prefills[tiles[number].prefill];
    const int first = tiles[number].first_row + threadIdx.x / 32 * RUN;
    const int end = prefill.first_row + prefill.rows;
    if (first >= end) continue;

    Vector<u16, LANE> inputs[RUN];
    UNROLL for (int r = 0; r < RUN; ++r) inputs[r] = input(min(first + r, end - 1));

    Vector<float, LANE> window[CONV_WIDTH] = {};  // oldest first
    if (first > prefill.first_row) {
      UNROLL for (int i = 0; i < BACK; ++i) window[i] = widen(input(first - BACK + i));
    } else {
      const State state{pool, blocks + tables[first], pool_blocks, first_word};
      const int start = positions[first];
      UNROLL for (int i = 0; i < BACK; ++i)
        if (start - BACK + i >= 0) window[i] = load<LANE>(state.history(start - BACK + i, channel));
      for (int row = max(first, end - BACK); row < end; ++row)
        store(state.history(start + row - first, channel), widen(input(row)));
    }

    UNROLL for (int r = 0; r < RUN; ++r) {
      window[BACK] = widen(inputs[r]);
      float values[LANE], squares = 0;
      UNROLL for (int c = 0; c < LANE; ++c) {
        float sum = 0;
        UNROLL for (int i = 0; i < CONV_WIDTH; ++i) sum += window[i][c] * taps[i][c];
        values[c] = times_sigmoid(sum, sum);
        squares += values[c] * values[c];
      }
      UNROLL for (int i = 0; i < BACK; ++i) window[i] = window[i + 1];

      float scale = 1;
      if (blockIdx.x < 2 * KEY_HEADS) {
        const float length = warp_reduce(squares, Sum()) + NORM_EPSILON;
        scale = rsqrtf(blockIdx.x < KEY_HEADS ? length * DIM : length);
      }
      Vector<u16, LANE> result;
      UNROLL for (int c = 0; c < LANE; ++c) result[c] = to_half(values[c] * scale);
      if (first + r < end) store(mixed + i64(first + r) * CHANNELS + channel, result);
    }
  }
}
