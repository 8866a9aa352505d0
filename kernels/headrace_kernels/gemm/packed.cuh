// Packed weights, as packing.py writes them, and their decoding to halves.
//
// A tile is 16 outputs by 64 inputs, in two chunks of 32 inputs. In each chunk lane (g, t) owns
// inputs 8t to 8t + 7 of outputs g and g + 8: an "octet" of each. A gemm may visit inputs in
// any order, so an octet's four pairs serve as the A fragments of two mma steps, and the B
// fragments that match them are 16 consecutive bytes of activations.
//
//   codes   [outputs / 16][INPUTS / 64][BITS / 4][lane] of 16 bytes
//   scales  [outputs / 16][GROUPS][g][2] words: a float32 whose low byte is the zero point
//
// Constants: KIND, INPUTS, GROUP (a multiple of 32), for a codebook its halves as TABLE, and
// HALF_SCALES if every scale is exact as a half.
#pragma once
#include "int8.cuh"

enum Kind { INT4, INT8, CODEBOOK, FP8 };

constexpr int WORDS = KIND == INT8 || KIND == FP8 ? 2 : 1;  // in an octet
constexpr int TILES = INPUTS / 64;
constexpr int GROUPS = (INPUTS + GROUP - 1) / GROUP;
constexpr int TILE_GROUPS = GROUP % 64 ? 2 : 1;  // groups in a tile, each with its scale
constexpr bool HAS_GROUP_SCALES = true;

__device__ inline void decode_int4(const u32* octet, u32 zero, u32 (&pairs)[4]) {
  const u32 offset = zero * BOTH + (BASE | SIGNS);
  UNROLL for (int i = 0; i < 4; ++i) {
    if (BF16 || i % 2 == 0) {
      pairs[i] = fma_pair(and_or(octet[0] >> 4 * i, BOTH * 0xf, BASE), ONES, offset);
    } else {  // float16 has room to spare a shift: (1024 + 16 code) / 16 - (64 + zero)
      const u32 sixteenfold = and_or(octet[0] >> 4 * (i - 1), BOTH * 0xf0, BASE);
      pairs[i] = fma_pair(sixteenfold, BOTH * 0x2c00, zero * (BOTH * 16) + BOTH * 0xd400);
    }
  }
}

__device__ inline void decode_fp8(const u32* octet, u32 (&pairs)[4]) {
  UNROLL for (int i = 0; i < 4; ++i) pairs[i] = from_fp8(i % 2 ? octet[i / 2] : octet[i / 2] << 8);
}

// The low (SHIFT 0) or high (8) bytes of four consecutive codebook entries.
template <int SHIFT>
__device__ inline u32 table_bytes(int first) {
  constexpr u32 table[16] = {TABLE};
  u32 bytes = 0;
  UNROLL for (int i = 0; i < 4; ++i) bytes |= (table[first + i] >> SHIFT & 0xff) << 8 * i;
  return bytes;
}

// Indexing the table would put it in local memory, so its bytes are picked from constants.
template <int SHIFT>
__device__ inline u32 look_up(u32 low_bits, u32 choice) {
  return pick_bytes(pick_bytes(table_bytes<SHIFT>(0), table_bytes<SHIFT>(4), low_bits),
                    pick_bytes(table_bytes<SHIFT>(8), table_bytes<SHIFT>(12), low_bits), choice);
}

// Lane i holds entry i % 16, so a shuffle looks a code up, and leaves the integer units free.
__device__ inline void decode_codebook(const u32* octet, u32 (&pairs)[4]) {
  const u32 lane = threadIdx.x % 16, choice = 0x3210 | lane >> 3 << 2;
  const u32 entry =
      (look_up<0>(lane & 7, choice) & 0xff) | (look_up<8>(lane & 7, choice) & 0xff) << 8;
  UNROLL for (int i = 0; i < 4; ++i)
    pairs[i] = __shfl_sync(~0u, entry, octet[0] >> 8 * i, 16) +
               __shfl_sync(~0u, entry << 16, octet[0] >> (8 * i + 4), 16);
}

// One lane's share of a tile. `lower` is 0 for output g and 1 for output g + 8.
struct Tile {
  u32 words[4 * WORDS];  // [chunk][lower][WORDS]
  Vector<u32, 2> scales[TILE_GROUPS];

  __device__ void fetch(const uint4* codes, const u32* all_scales, int m_tile, int tile) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < WORDS; ++i) {
      const uint4 v = load_once(codes + ((i64(m_tile) * TILES + tile) * WORDS + i) * 32 + lane);
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
    UNROLL for (int part = 0; part < TILE_GROUPS; ++part) {
      const int group = u32(64 * tile + 32 * part) / GROUP;
      scales[part] = load<2>(all_scales + (i64(m_tile) * GROUPS + group) * 16 + lane / 4 * 2);
    }
  }

  __device__ float scale(int chunk, int lower) const {
    return __uint_as_float(scales[chunk % TILE_GROUPS][lower] & ~0xffu);
  }

  __device__ static float output_scale(const u32*, int, int) { return 1; }

  // An octet's values before scaling.
  __device__ void decode(int chunk, int lower, u32 (&pairs)[4]) const {
    const u32* octet = words + (2 * chunk + lower) * WORDS;
    const u32 zero = scales[chunk % TILE_GROUPS][lower] & 0xff;
    if (KIND == INT4) decode_int4(octet, zero, pairs);
    if (KIND == INT8) decode_int8(octet, zero, pairs);
    if (KIND == CODEBOOK) decode_codebook(octet, pairs);
    if (KIND == FP8) decode_fp8(octet, pairs);
  }
};
