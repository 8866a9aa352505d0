// out += (x * A^T) * B^T, with each row's own B, from lora_shrink's partials. Oldest GPU: sm_75.
//
// The grid is (runs of outputs, parts, tiles). A block adds up its tile's partials in shared
// memory, and each of its WARPS then takes 64 outputs. B is mma's A operand, and its first chunk is
// fetched while the base's gemm still runs. Lane (g, t) holds outputs 8g to 8g + 7, two from each
// of four m-tiles, so it reads and writes `out` in whole vectors.
#include "lora.cuh"

KERNEL(THREADS)
lora_expand(u16* out, const float* partials, const u16* b, const int* ranks, const int* starts,
            const AdapterTile* tiles, int outputs, int splits) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int part = blockIdx.y, parts = gridDim.y;
  const AdapterTile& tile = tiles[blockIdx.z];
  const int slot = tile.slot;
  const int first = starts[part] + blockIdx.x * WARPS * 64, end = starts[part + 1];
  int rows[N_TILES][2];
  UNROLL for (int n = 0; n < N_TILES; ++n)
    UNROLL for (int odd = 0; odd < 2; ++odd) rows[n][odd] = tile.rows[8 * n + 2 * t + odd];
  const int chunks = slot < 0 ? 0 : (ranks[slot * parts + part] + 15) / 16;
  if (chunks == 0 || first >= end) return await_previous_kernel();

  const int output = first + 64 * warp + 8 * g;
  Octet weights[4];  // for ranks 4t to 4t + 3 of a chunk
  auto fetch = [&](int chunk) {
    const u16* source = b + (i64(slot) * RANK + 16 * chunk + 4 * t) * outputs + output;
    UNROLL for (int i = 0; i < 4; ++i) weights[i] = load_octet(source + i * outputs, end - output);
  };
  fetch(0);
  await_previous_kernel();

  auto own_octet = [&](int row) { return out + i64(row) * outputs + output; };
  auto count_in = [&](int row) { return row < 0 ? 0 : end - output; };
  Octet base[N_TILES][2];
  UNROLL for (int n = 0; n < N_TILES; ++n)
    UNROLL for (int odd = 0; odd < 2; ++odd)
      base[n][odd] = load_octet(own_octet(rows[n][odd]), count_in(rows[n][odd]));

  __shared__ __align__(8) u16 shrunk[CHUNKS * CHUNK_VALUES];
  const float* own_partials = partials + partials_offset(part, parts, 0, splits, 0);
  for (int i = N_TILES * threadIdx.x; i < chunks * CHUNK_VALUES; i += N_TILES * THREADS) {
    Vector<float, N_TILES> found[MAX_SPLITS] = {};
    UNROLL for (int split = 0; split < MAX_SPLITS; ++split)
      if (split < splits)
        found[split] = load<N_TILES>(own_partials + split * CHUNKS * CHUNK_VALUES + i);
    UNROLL for (int j = 0; j < N_TILES; ++j) {
      float sum = 0;
      UNROLL for (int split = 0; split < MAX_SPLITS; ++split) sum += found[split][j];
      shrunk[i + j] = to_half(sum);
    }
  }
  __syncthreads();

  // sums[n][m][2 * second + odd] is output 8g + 2m + second of the row in rows[n][odd].
  float sums[N_TILES][4][4];
  UNROLL for (int n = 0; n < N_TILES; ++n)
    UNROLL for (int m = 0; m < 4; ++m)
      UNROLL for (int i = 0; i < 4; ++i) sums[n][m][i] = to_float(base[n][i % 2][m] >> i / 2 * 16);

  _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk) {
    if (chunk > 0) fetch(chunk);
    Vector<u32, 2> values[N_TILES];
    UNROLL for (int n = 0; n < N_TILES; ++n) {
      const u16* source = shrunk + chunk * CHUNK_VALUES + (8 * n + g) * 16 + 4 * t;
      values[n] = load<2>(reinterpret_cast<const u32*>(source));
    }
    UNROLL for (int m = 0; m < 4; ++m) {
      // Memory pairs neighbouring outputs, but mma wants pairs of neighbouring ranks.
      u32 operand[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 firsts = 0x5410, seconds = 0x7632, rank = i / 2 * 2;
        operand[i] = pick_bytes(weights[rank][m], weights[rank + 1][m], i % 2 ? seconds : firsts);
      }
      UNROLL for (int n = 0; n < N_TILES; ++n) mma(sums[n][m], operand, values[n][0], values[n][1]);
    }
  }

  UNROLL for (int n = 0; n < N_TILES; ++n)
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      Octet result;
      UNROLL for (int m = 0; m < 4; ++m) result[m] = to_pair(sums[n][m][odd], sums[n][m][2 + odd]);
      store_octet(own_octet(rows[n][odd]), result, count_in(rows[n][odd]));
    }
}
