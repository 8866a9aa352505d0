// Reductions, vector loads and arithmetic that several kernels share.
#pragma once
#include "ptx.cuh"

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define INF __uint_as_float(0x7f800000u)

constexpr float LOG2_E = 1.4426950408889634f;

constexpr u32 BOTH = 0x00010001;  // multiplies a half into a pair
constexpr u32 SIGNS = BOTH * 0x8000;
constexpr u32 ONES = BOTH * (BF16 ? 0x3f80 : 0x3c00);

// A small integer written into the mantissa of 1024 (in bfloat16, 128) adds itself to it.
constexpr u32 BASE = BOTH * (BF16 ? 0x4300 : 0x6400);

// x * sigmoid(argument)
__device__ inline float times_sigmoid(float x, float argument) {
  return __fdividef(x, 1.0f + fast_exp2(-LOG2_E * argument));
}

// A pair from the e4m3s in bytes 1 and 3. Their exponents and mantissas move into a half's, and a
// product then makes up the difference in bias.
__device__ inline u32 from_fp8(u32 bytes) {
  const u32 small = and_or(bytes, SIGNS, (bytes & BOTH * 0x7f00) >> (BF16 ? 4 : 1));
  return fma_pair(small, BOTH * (BF16 ? 0x7b80 : 0x5c00), SIGNS);  // 2^120 or 2^8
}

// Hides a value from the optimizer. Whatever depends on it is then computed where it is used, and
// does not wait in registers from before a long loop.
__device__ inline int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const { return a + b; }
};
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
  __device__ int operator()(int a, int b) const { return min(a, b); }
};

// Combines the lanes whose numbers differ in the bits from FIRST to LAST. Each gets the result.
template <int FIRST = 1, int LAST = 16, class T, class Op>
__device__ inline T warp_reduce(T value, Op op) {
  UNROLL for (int bit = FIRST; bit <= LAST; bit *= 2)
    value = op(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

template <int SIZE, class T, class Op>
__device__ inline T block_reduce(T value, Op op) {
  constexpr int SHARES = SIZE / 32;
  static_assert((SHARES & (SHARES - 1)) == 0, "the warps must be a power of two");
  __shared__ T partial[SHARES];
  value = warp_reduce(value, op);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<1, SHARES / 2>(partial[threadIdx.x % SHARES], op);
}

// Whether this block is the last of `expected` to get here, and so may read what they all wrote.
__device__ inline bool arrives_last(int* arrivals, int expected) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomicAdd(arrivals, 1) == expected - 1;
    if (is_last) *arrivals = 0;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// N values that move as one aligned vector.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
  __device__ T& operator[](int i) { return at[i]; }
  __device__ const T& operator[](int i) const { return at[i]; }
};

template <int N, class T>
__device__ inline Vector<T, N> load(const T* source) {
  return *reinterpret_cast<const Vector<T, N>*>(source);
}

template <int N, class T>
__device__ inline void store(T* target, const Vector<T, N>& values) {
  *reinterpret_cast<Vector<T, N>*>(target) = values;
}

// Eight halves, as four pairs.
__device__ inline Vector<u32, 4> load_pairs(const u16* source) {
  return load<4>(reinterpret_cast<const u32*>(source));
}

// The same, as part of a long run that is read once.
__device__ inline Vector<u32, 4> stream_pairs(const u16* source) {
  const uint4 v = load_streaming(reinterpret_cast<const uint4*>(source));
  return {v.x, v.y, v.z, v.w};
}

__device__ inline Vector<float, 4> stream_floats(const float* source) {
  const uint4 v = load_streaming(reinterpret_cast<const uint4*>(source));
  return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}
