// `Tile`: a lane's share of 16 outputs by 64 inputs, in whichever layout the constants name.
//
// A weight is the product of three things: what `decode` gives, the `scale` of its group, and its
// `output_scale`. In each layout one or both of the scales are a constant 1.
#pragma once
#if defined(DENSE)
#include "dense.cuh"
#elif defined(SCALE_BLOCK)
#include "w8a8_rows.cuh"
#elif defined(FP4_GROUP)
#include "fp4.cuh"
#elif defined(CODE_BITS)
#include "bit_planes.cuh"
#else
#include "packed.cuh"
#endif

// Lane (g, t) has the octets that start at input LANE_STRIDE * t + CHUNK_STRIDE * chunk of a tile.
#ifdef SCALE_BLOCK
constexpr int LANE_STRIDE = 16, CHUNK_STRIDE = 8;
#else
constexpr int LANE_STRIDE = 8, CHUNK_STRIDE = 32;
#endif
