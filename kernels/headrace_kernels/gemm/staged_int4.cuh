// A stage of gemm_hopper.cu's weights, for the 4-bit integers of packed.cuh.
#pragma once
#include "hopper.cuh"
#include "packed.cuh"

static_assert(KIND == INT4);

struct StagedWeights {
  Vector<u32, 4> codes[M_TILES][SLICE * 4][8];  // swizzled, as x is
  Vector<u32, 2> group_scales[M_TILES][SLICE_GROUPS][8];

  __device__ void fetch(const TensorMap& all_codes, const TensorMap& all_scales, Barrier& full,
                        int m_tile, int tile) {
    tma_load_3d(codes, all_codes, full, 0, 4 * tile, m_tile);
    tma_load_3d(group_scales, all_scales, full, 0, 64 * tile / GROUP, m_tile);
  }

  __device__ void dequantize(u32 (&a)[4][4], int step, int tile) const {
    const int m_tile = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    u32 offsets[TILE_GROUPS][2], scales[TILE_GROUPS][2], remainders[TILE_GROUPS][2];
    UNROLL for (int part = 0; part < TILE_GROUPS; ++part) {
      constexpr bool ALIGNED = 64 * SLICE % GROUP == 0 || GROUP % (64 * SLICE) == 0;
      const u32 first = ALIGNED ? 0 : 64 * SLICE * step;
      const int group = (first + 64 * tile + 32 * part) / GROUP - first / GROUP;
      const auto words = group_scales[m_tile][group][g];
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const float scale = __uint_as_float(words[lower] & ~0xffu);
        offsets[part][lower] = (words[lower] & 0xff) * BOTH + (BASE | SIGNS);
        scales[part][lower] = to_pair(scale, scale);
        remainders[part][lower] = BOTH * to_half(scale - to_float(scales[part][lower]));
      }
    }
    const int line = 4 * tile + g / 2;
    UNROLL for (int octet = 0; octet < 4; ++octet) {
      const auto words = codes[m_tile][line][(g % 2 * 4 + octet) ^ line % 8];
      UNROLL for (int i = 0; i < 4; ++i) {
        const int chunk = i / 2, lower = i % 2;
        const u32 biased = and_or(words[i] >> 4 * t, BOTH * 0xf, BASE);
        const u32 centred = fma_pair(biased, ONES, offsets[chunk % TILE_GROUPS][lower]);
        const u32 rest =
            HALF_SCALES ? SIGNS : fma_pair(centred, remainders[chunk % TILE_GROUPS][lower], SIGNS);
        a[2 * chunk + octet / 2][octet % 2 * 2 + lower] =
            fma_pair(centred, scales[chunk % TILE_GROUPS][lower], rest);
      }
    }
  }
};
