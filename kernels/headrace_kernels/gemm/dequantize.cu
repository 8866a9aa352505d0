// Writes packed weights out as a dense [outputs, INPUTS] matrix of halves. Oldest GPU: sm_75.
//
// A warp dequantizes one tile. If FP8_OUT is defined, which needs sm_89, the result is e4m3 in
// `units`, of which there is one for each output.
#include "tile.cuh"

KERNEL(256) dequantize(void* dense, const uint4* codes, const u32* scales, const float* units) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int m_tile = blockIdx.y, index = blockIdx.x * 8 + threadIdx.x / 32;

  Tile tile;
  tile.fetch(codes, scales, m_tile, min(index, TILES - 1));
  await_previous_kernel();
  if (index >= TILES) return;

  UNROLL for (int lower = 0; lower < 2; ++lower)
    UNROLL for (int chunk = 0; chunk < 2; ++chunk) {
      Vector<u32, 4> pairs;
      tile.decode(chunk, lower, pairs.at);
      const float scale = tile.scale(chunk, lower) * Tile::output_scale(scales, m_tile, lower);
      const int output = 16 * m_tile + 8 * lower + g;
      const i64 octet = i64(output) * (INPUTS / 8) + 8 * index + 4 * chunk + t;
#ifdef FP8_OUT
      const float factor = scale / units[output];
      Vector<u16, 4> rounded;
      UNROLL for (int i = 0; i < 4; ++i)
        rounded[i] = to_fp8_pair(to_float(pairs[i]) * factor, to_float(pairs[i] >> 16) * factor);
      store(static_cast<u16*>(dense) + 4 * octet, rounded);
#else
      UNROLL for (int i = 0; i < 4; ++i)
        pairs[i] = to_pair(to_float(pairs[i]) * scale, to_float(pairs[i] >> 16) * scale);
      store(static_cast<u32*>(dense) + 4 * octet, pairs);
#endif
    }
}
