// A stage of gemm_hopper.cu's weights, for the layout of bit_planes.cuh.
#pragma once
#include "bit_planes.cuh"
#include "hopper.cuh"

struct StagedWeights {
  alignas(16) u32 lines[M_TILES * SLICE * TILE_LINES * 32];  // swizzled, as x is

  __device__ void fetch(const TensorMap& codes, const TensorMap& /* scales */, Barrier& full,
                        int m_tile, int tile) {
    tma_load_3d(lines, codes, full, 0, TILE_LINES * tile, m_tile);
  }

  __device__ void dequantize(u32 (&a)[4][4], int /* step */, int tile) const {
    constexpr int SCALE_WORDS = OFFSETS ? 4 : 2;  // for four octets
    // Four warpgroups have no registers in which to keep every tile's addresses.
    const u32 thread = WARPGROUPS == 4 ? opaque(threadIdx.x) : threadIdx.x;
    const u32 first_line = (thread / 32 * SLICE + tile) * TILE_LINES, g = thread % 32 / 4;
    auto source = [&](auto& into, u32 at) {
      constexpr int WORDS = sizeof(into) / 4;
      const u32 line = first_line + at / 32;
      const auto words = load<WORDS>(lines + 32 * line + (at % 32 ^ line % 8 * 4));
      UNROLL for (int i = 0; i < WORDS; ++i) into[i] = words[i];
    };
    u32 scales[SCALE_WORDS];
    UNROLL for (int octet = 0; octet < 4; ++octet) {
      Codes codes;
      codes.read(4 * g + octet, source);
      codes.skip_pairs(thread % 4);
      if (8 * octet % GROUP == 0)
        source(scales, 32 * CODE_BITS + (g * (32 / GROUP) + 8 * octet / GROUP) * SCALE_WORDS);
      UNROLL for (int chunk = 0; chunk < 2; ++chunk)
        UNROLL for (int lower = 0; lower < 2; ++lower)
          a[2 * chunk + octet / 2][octet % 2 * 2 + lower] =
              codes.pair(chunk, lower, 0, scales[scale_word(chunk, lower)]);
    }
  }
};
