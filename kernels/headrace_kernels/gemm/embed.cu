// out[row] = weights[ids[row]], in float32, for a packed table of embeddings. Oldest GPU: sm_75.
//
// A warp decodes the tile that has 64 of the row's values, and four of its lanes write them. If
// there is an `order`, it gives the place of each packed column, or -1 for padding.
#include "tile.cuh"

KERNEL(256)
embed(float* out, const int* ids, const uint4* codes, const u32* scales, const int* order,
      int width) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int row = blockIdx.x, index = blockIdx.y * 8 + threadIdx.x / 32;
  await_previous_kernel();
  if (index >= TILES) return;

  const int id = ids[row];
  Tile tile;
  tile.fetch(codes, scales, id / 16, index);
  UNROLL for (int lower = 0; lower < 2; ++lower)
    UNROLL for (int chunk = 0; chunk < 2; ++chunk) {
      u32 pairs[4];
      tile.decode(chunk, lower, pairs);  // by every lane, since a codebook is read by shuffles
      if (8 * lower + g != id % 16) continue;
      const float scale = tile.scale(chunk, lower) * Tile::output_scale(scales, id / 16, lower);
      UNROLL for (int i = 0; i < 8; ++i) {
        const int column = 64 * index + 32 * chunk + 8 * t + i;
        const int place = order ? order[column] : column;
        const float value = to_float(pairs[i / 2] >> i % 2 * 16) * scale;
        if (place >= 0) out[i64(row) * width + place] = value;
      }
    }
}
