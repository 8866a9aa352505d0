// Rounding to e4m3, which needs sm_89, or if INT8_CODES to int8.
#pragma once
#include "common.cuh"

constexpr float LARGEST_CODE = INT8_CODES ? 127 : 448;

// The scale that gives the largest code to a value of this size.
__device__ inline float scale_for(float largest) { return fmaxf(largest / LARGEST_CODE, 1e-30f); }

// The first goes in the low byte.
__device__ inline u16 to_codes(float first, float second) {
#if INT8_CODES
  return u8(int(rintf(first))) | u8(int(rintf(second))) << 8;
#else
  return to_fp8_pair(first, second);
#endif
}
