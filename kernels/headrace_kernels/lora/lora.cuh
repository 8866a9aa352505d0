// What lora_shrink and lora_expand share. lora.py gives the layout of the weights.
#pragma once
#include "common.cuh"

constexpr int TILE_ROWS = 8 * N_TILES, THREADS = 32 * WARPS;
constexpr int CHUNKS = RANK / 16;             // a chunk is the 16 ranks that one mma takes
constexpr int CHUNK_VALUES = TILE_ROWS * 16;  // of a tile's x * A^T, as [row][rank]

// Rows that have the same adapter, from anywhere in the step. What is unused is -1.
struct AdapterTile {
  int slot, rows[TILE_ROWS];
};

// Where a chunk starts in `partials`, which is [tile][part][split][chunk][CHUNK_VALUES].
__device__ inline i64 partials_offset(int part, int parts, int split, int splits, int chunk) {
  return (((i64(blockIdx.z) * parts + part) * splits + split) * CHUNKS + chunk) * CHUNK_VALUES;
}

// Eight halves. Only the first `count` exist, and the others are read as zeros. If ALIGNED, every
// width is a multiple of eight, so an octet exists whole or not at all.
using Octet = Vector<u32, 4>;

__device__ inline Octet load_octet(const u16* source, int count) {
  if (ALIGNED) return count > 0 ? load_pairs(source) : Octet{};
  Octet octet = {};
  UNROLL for (int i = 0; i < 8; ++i)
    if (i < count) octet[i / 2] |= u32(source[i]) << i % 2 * 16;
  return octet;
}

__device__ inline void store_octet(u16* target, const Octet& octet, int count) {
  if (ALIGNED) {
    if (count > 0) store(reinterpret_cast<u32*>(target), octet);
    return;
  }
  UNROLL for (int i = 0; i < 8; ++i)
    if (i < count) target[i] = octet[i / 2] >> i % 2 * 16;
}
