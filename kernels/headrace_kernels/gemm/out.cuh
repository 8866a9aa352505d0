// What a gemm writes: halves, or if FLOAT_OUT is defined, float32.
#pragma once
#include "common.cuh"

#ifdef FLOAT_OUT
using Out = float;
__device__ inline Out to_out(float sum) { return sum; }
#else
using Out = u16;
__device__ inline Out to_out(float sum) { return to_half(sum); }
#endif
