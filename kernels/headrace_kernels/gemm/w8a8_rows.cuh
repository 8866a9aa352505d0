// Weights as [outputs][INPUTS] of e4m3, or if INT8_CODES of int8, seen as the tiles of packed.cuh.
//
// They stay in rows, so that cuBLAS can use the same copy with 8-bit activations. A lane takes 16
// consecutive inputs as its two octets. Scales are float32: one for each output, or if SCALE_BLOCK
// is not 0, [outputs / SCALE_BLOCK][INPUTS / SCALE_BLOCK].
#pragma once
#include "int8.cuh"

constexpr int TILES = INPUTS / 64;
constexpr int TILE_GROUPS = 1;

struct Tile {
  Vector<u32, 4> rows[2];  // [lower]
  float block_scale = 1;

  __device__ void fetch(const uint4* weights, const u32* scales, int m_tile, int tile) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const uint4* first = weights + i64(16 * m_tile + g) * (INPUTS / 16) + 4 * tile + t;
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const uint4 v = load_streaming(first + 8 * lower * (INPUTS / 16));
      rows[lower] = {v.x, v.y, v.z, v.w};
    }
#if SCALE_BLOCK
    const int block =
        16 * m_tile / SCALE_BLOCK * (INPUTS / SCALE_BLOCK) + 64 * tile / SCALE_BLOCK;
    block_scale = __uint_as_float(scales[block]);
#endif
  }

  __device__ float scale(int, int) const { return SCALE_BLOCK ? block_scale : 1.0f; }

  __device__ static float output_scale(const u32* scales, int m_tile, int lower) {
    const int output = 16 * m_tile + 8 * lower + threadIdx.x % 32 / 4;
    return SCALE_BLOCK ? 1.0f : __uint_as_float(scales[output]);
  }

  __device__ void decode(int chunk, int lower, u32 (&pairs)[4]) const {
    if (INT8_CODES) {
      u32 octet[2];
      UNROLL for (int i = 0; i < 2; ++i)
        octet[i] = pick_bytes(rows[lower][2 * chunk + i], 0, 0x3120) ^ 0x80808080;
      return decode_int8(octet, 128, pairs);
    }
    UNROLL for (int i = 0; i < 4; ++i)
      pairs[i] = from_fp8(pick_bytes(rows[lower][2 * chunk + i / 2], 0, i % 2 ? 0x3424 : 0x1404));
  }
};
