// A sequence's state in one gated delta net layer, as state.py describes it.
//
// A row of `qkv` is [KEY_HEADS queries | KEY_HEADS keys | HEADS values], each head of size DIM, and
// a row of `gates` is [HEADS decay logits | HEADS beta logits]. Decays are kept as logarithms to
// base 2.
#pragma once
#include "batch.cuh"
#include "common.cuh"

constexpr int GROUP_HEADS = HEADS / KEY_HEADS;  // value heads that share a key head
constexpr int KEYS_START = KEY_HEADS * DIM, VALUES_START = 2 * KEYS_START;
constexpr int CHANNELS = VALUES_START + HEADS * DIM;
constexpr float NORM_EPSILON = 1e-6f;

// A token that has not been folded into the matrix yet. It adds key * update^T.
struct alignas(16) RingEntry {
  float key[DIM], update[DIM];
  float decay, unused[3];  // from the last fold, up to and including this token
};
constexpr int ENTRY_WORDS = sizeof(RingEntry) / 4;
constexpr int HEAD_WORDS = DIM * DIM + RING * ENTRY_WORDS + 4;
constexpr int HISTORY = CONV_WIDTH - 1 + RING;

// The state is a run of words that is cut into slices, which lie in the blocks of its table. A
// slice is a multiple of 16 bytes, so an aligned vector never straddles two.
struct State {
  float* pool;
  const int* table;
  int pool_blocks, first_word;

  __device__ float* at(u32 word) const {
    word += first_word;
    const u32 slice = word / SLICE_WORDS;
    const u32 place = slice % PLANES * pool_blocks + table[slice / PLANES];
    return pool + i64(place) * SLICE_WORDS + word % SLICE_WORDS;
  }
  __device__ float* matrix(int head, int key_dim, int value_dim) const {
    return at(head * HEAD_WORDS + key_dim * DIM + value_dim);
  }
  __device__ float* ring(int head, int word) const {
    return at(head * HEAD_WORDS + DIM * DIM + word);
  }
  // How many tokens the matrix holds.
  __device__ int& folded(int head) const {
    return *reinterpret_cast<int*>(ring(head, RING * ENTRY_WORDS));
  }
  // How many entries of the ring are in use, when `position` is the next token.
  __device__ int pending(int head, int position) const {
    return position ? position - folded(head) : 0;
  }
  // The convolution's input at one of the last HISTORY positions.
  __device__ float* history(int position, int channel) const {
    return at(HEADS * HEAD_WORDS + position % HISTORY * CHANNELS + channel);
  }
};

// One head's ring, in shared memory. Entries that are not in use are zero, and so add nothing.
struct Ring {
  RingEntry entries[RING];

  template <int THREADS>
  __device__ void fetch(const State& state, int head, int pending) {
    float* words = reinterpret_cast<float*>(entries);
    constexpr int WORDS = RING * ENTRY_WORDS, ROUNDS = (WORDS + 4 * THREADS - 1) / (4 * THREADS);
    Vector<float, 4> found[ROUNDS] = {};
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int word = 4 * (i * THREADS + threadIdx.x);
      if (word < pending * ENTRY_WORDS) found[i] = load<4>(state.ring(head, word));
    }
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int word = 4 * (i * THREADS + threadIdx.x);
      if (word < WORDS) store(words + word, found[i]);
    }
  }

  __device__ float total_decay(int pending) const { return entries[max(pending - 1, 0)].decay; }
};

// `rate` is exp(A_log).
__device__ inline float log2_decay(float logit, float rate, float bias) {
  const float x = logit + bias;
  const float softplus = x > 20 ? x : log1pf(expf(x));
  return -LOG2_E * rate * softplus;
}
