// Codes of 2 to 6 bits in small groups, as packing.py writes them, seen as the tiles of packed.cuh.
//
// A weight is (code - 2^(CODE_BITS - 1)) * scale + offset, which decoding works out in halves. A
// code is cut into planes of 4, 2 and 1 bits, the widest holding its lowest bits, so that no field
// straddles a word. A tile is one run of TILE_LINES lines of 128 bytes, with its scales last:
//
//   a plane of W bits  [lane][W] words, whose halves each hold one side of 16 / W pairs
//   scales             [g][32 / GROUP][chunk][lower] of a half, or if OFFSETS of (scale, offset)
//
// Constants: INPUTS, CODE_BITS, GROUP (16 or 32), OFFSETS and TILE_LINES.
#pragma once
#include "common.cuh"

constexpr int TILES = INPUTS / 64;
constexpr int TILE_GROUPS = 1;
constexpr bool HAS_GROUP_SCALES = false;
constexpr int SCALE_LINES = TILE_LINES - CODE_BITS;

// A plane's first bit in a code, its first word in a lane and its first line in a tile.
template <int WIDTH>
constexpr int PLANE_START = CODE_BITS & -(2 * WIDTH);

// Of the words that scale a lane's four octets, the one for this octet.
__device__ constexpr int scale_word(int chunk, int lower) {
  return OFFSETS ? 2 * chunk + lower : chunk;
}

// One lane's four octets.
struct Codes {
  u32 words[CODE_BITS];

  // `source(into, at)` fills an array from word `at` of the tile.
  template <class Source>
  __device__ void read(u32 lane, Source source) {
    read_plane<4>(lane, source);
    read_plane<2>(lane, source);
    read_plane<1>(lane, source);
  }

  // Moves pair `count` of each octet into the place of pair 0.
  __device__ void skip_pairs(u32 count) {
    UNROLL for (int i = 0; i < CODE_BITS; ++i)
      words[i] >>= count * (i < PLANE_START<2> ? 4 : i < PLANE_START<1> ? 2 : 1);
  }

  // The weights of an octet's pair `i`, given the octet's `scale_word`.
  __device__ u32 pair(int chunk, int lower, int i, u32 scales) const {
    constexpr u32 CENTRE = (BASE | SIGNS) + (BOTH << (CODE_BITS - 1));
    const int index = 8 * chunk + 4 * lower + i;
    const u32 biased = with_plane<1>(index, with_plane<2>(index, with_plane<4>(index, BASE)));
    const u32 centred = fma_pair(biased, ONES, CENTRE);
    const u32 first = pick_bytes(scales, 0, 0x1010), second = pick_bytes(scales, 0, 0x3232);
    return OFFSETS ? fma_pair(centred, first, second)
                   : fma_pair(centred, lower ? second : first, SIGNS);
  }

 private:
  template <int WIDTH, class Source>
  __device__ void read_plane(u32 lane, Source source) {
    if constexpr (CODE_BITS & WIDTH) {
      u32 plane[WIDTH];
      source(plane, 32 * PLANE_START<WIDTH> + WIDTH * lane);
      UNROLL for (int i = 0; i < WIDTH; ++i) words[PLANE_START<WIDTH> + i] = plane[i];
    }
  }

  // `bits`, and this plane's bits of the lane's pair `index`.
  template <int WIDTH>
  __device__ u32 with_plane(int index, u32 bits) const {
    if constexpr (CODE_BITS & WIDTH) {
      constexpr int TO = PLANE_START<WIDTH>;
      const int from = WIDTH * index % 16;
      const u32 moved = words[TO + WIDTH * index / 16] << max(TO - from, 0) >> max(from - TO, 0);
      bits = and_or(moved, BOTH * ((1 << WIDTH) - 1) << TO, bits);
    }
    return bits;
  }
};

// The lanes of one group each hold a part of its scales, and pass them round by shuffles. With a
// copy in each lane, tiles that are fetched ahead would spill registers.
struct Tile {
  Codes codes;
  u32 scale_share[SCALE_LINES];

  __device__ void fetch(const uint4* lines, const u32* /* scales */, int m_tile, int tile) {
    const u32 lane = threadIdx.x % 32;
    const u32* first =
        reinterpret_cast<const u32*>(lines) + (i64(m_tile) * TILES + tile) * (32 * TILE_LINES);
    codes.read(lane, [&](auto& into, u32 at) { load_once(into, first + at); });
    load_once(scale_share, first + 32 * CODE_BITS + SCALE_LINES * lane);
  }

  __device__ float scale(int, int) const { return 1; }
  __device__ static float output_scale(const u32*, int, int) { return 1; }

  __device__ void decode(int chunk, int lower, u32 (&pairs)[4]) const {
    const int word = scale_word(chunk, lower);
    const u32 scales =
        __shfl_sync(~0u, scale_share[word % SCALE_LINES], word / SCALE_LINES, GROUP / 8);
    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = codes.pair(chunk, lower, i, scales);
  }
};
