// The paged cache of one layer: [block][KV_HEADS][key, value][BLOCK][DIM] halves, or if
// FP8_CACHE is defined, e4m3s without a scale.
//
// Blocks are BLOCK_STRIDE of those apart. DIM is HEAD_DIM rounded up to 32; the padding is zero, in
// queries too. If LATENT is not 0, only keys are kept, and a value is the last LATENT of its key.
#pragma once
#include "batch.cuh"
#include "common.cuh"

constexpr int BLOCK = 16;
constexpr int DIM = (HEAD_DIM + 31) / 32 * 32;
constexpr int HEAD_VALUE_DIM = LATENT ? LATENT : HEAD_DIM, VALUE_DIM = LATENT ? LATENT : DIM;
constexpr int TO_VALUE = LATENT ? HEAD_DIM - LATENT : BLOCK * DIM;  // from a key to its value
constexpr bool WIDE = DIM > 256;  // too wide for one warp's registers, so several divide a head
constexpr int GROUP_HEADS = HEADS / KV_HEADS;  // query heads that share a KV head
constexpr int PARTIAL = VALUE_DIM + 2;  // a partial softmax: weighted values, peak, total weight

// Lower than any score, yet finite, so that a wholly masked tile gives zeros and not NaN.
constexpr float NO_SCORE = -1e30f;

#ifdef FP8_CACHE
using Cached = u8;
using CachedOctet = Vector<u32, 2>;

// Rounds to the nearest, and clamps. Cards before sm_89 have no instruction for it.
__device__ inline Cached to_cached(float value) {
  const float size = fminf(fabsf(value), 448.0f);
  const u32 bits = __float_as_uint(size), sign = __float_as_uint(value) >> 31 << 7;
  if (size < 0x1p-6f) return sign | u32(rintf(size * 0x1p9f));
  return sign | ((bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3));
}

__device__ inline CachedOctet load_octet(const Cached* source) {
  return load<2>(reinterpret_cast<const u32*>(source));
}

__device__ inline Vector<u32, 4> to_pairs(const CachedOctet& octet) {
  Vector<u32, 4> pairs;
  UNROLL for (int i = 0; i < 4; ++i)
    pairs[i] = from_fp8(pick_bytes(octet[i / 2], 0, i % 2 ? 0x3424 : 0x1404));
  return pairs;
}

__device__ inline void start_copying_octet(u16* shared, const Cached* source) {
  store(reinterpret_cast<u32*>(shared), to_pairs(load_octet(source)));
}
#else
using Cached = u16;
using CachedOctet = Vector<u32, 4>;

__device__ inline Cached to_cached(float value) { return to_half(value); }
__device__ inline Vector<u32, 4> to_pairs(const CachedOctet& octet) { return octet; }
__device__ inline void start_copying_octet(u16* shared, const Cached* source) {
  cp_async(shared, source);
}

// Streaming loads are as quick in a kernel timed alone, but 8% slower between a step's gemms.
__device__ inline CachedOctet load_octet(const Cached* source) {
  const uint4 v = load_from_run(reinterpret_cast<const uint4*>(source));
  return {v.x, v.y, v.z, v.w};
}
#endif

__device__ inline i64 key_offset(int block, int kv_head, int position) {
  return i64(block) * BLOCK_STRIDE + (kv_head * 2 * BLOCK + position % BLOCK) * DIM;
}

// Has L2 fetch one KV head's keys and values in a block.
__device__ inline void prefetch_block(const Cached* cache, int block, int kv_head) {
  prefetch(cache + key_offset(block, kv_head, 0), (LATENT ? 1 : 2) * BLOCK * DIM * sizeof(Cached));
}

// How many blocks divide a shared prefix. Several prefixes fill the GPU with fewer each.
__device__ inline int used_splits(int most, const Counts* counts) {
  return counts->prefixes > 2 ? min(most, 8) : most;
}

// Scales a query-key score for exp2, and soft-caps it when CAPPED.
__device__ inline float exponent(float score, float scale, float cap) {
#if CAPPED
  return tanhf(score * (scale / cap)) * (cap * LOG2_E);
#else
  return score * (scale * LOG2_E);
#endif
}

// A head's sink is one more score in its softmax, with no value.
__device__ inline float sink_weight(const float* sinks, int head, float peak) {
#if SINKS
  return fast_exp2(sinks[head] * LOG2_E - peak);
#else
  return 0;
#endif
}
