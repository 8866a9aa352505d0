// Decoding an octet of 8-bit integers. A pair comes from bytes 0 and 2 of a word, or 1 and 3.
#pragma once
#include "common.cuh"

__device__ inline void decode_int8(const u32* octet, u32 zero, u32 (&pairs)[4]) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 word = octet[i / 2], byte = i % 2;
    if (BF16) {  // eight bits do not fit its mantissa, so go through 2^23 in float32
      const u32 base = 0x4b000000;
      const float offset = __uint_as_float(base | zero);
      pairs[i] = to_pair(__uint_as_float(pick_bytes(word, base, 0x7440 + byte)) - offset,
                         __uint_as_float(pick_bytes(word, base, 0x7442 + byte)) - offset);
    } else {
      const u32 biased = pick_bytes(word, BASE, 0x5250 + byte * 0x0101);
      pairs[i] = fma_pair(biased, ONES, zero * BOTH + (BASE | SIGNS));
    }
  }
}
