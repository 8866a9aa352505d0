// Every line of inline PTX, one small function an instruction. Oldest GPU: sm_75.
//
// A "half" is a float16, or a bfloat16 when BF16 is 1. A "pair" is two halves in one register,
// the first in the low bits. In fragment layouts a lane is (g, t) = (lane / 4, lane % 4).
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

__device__ inline float to_float(u16 half) {
#if BF16
  return __uint_as_float(u32(half) << 16);
#else
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#endif
}

__device__ inline u16 to_half(float value) {
  u16 half;
  asm("cvt.rn." HALF ".f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

__device__ inline u32 to_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return to_half(first) | u32(to_half(second)) << 16;
#endif
}

// Two e4m3s, the first in the low byte. Needs sm_89.
__device__ inline u16 to_fp8_pair(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn." HALF "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (value & mask) | bits. The compiler spends two instructions on this when both are constants.
__device__ inline u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// Byte i of the result is byte (selector >> 4i) & 7 of high:low. Bit 3 of each nibble must be 0.
__device__ inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// sum[16x8] += a[16x16] * b[16x8].
//   a:   (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), each a pair along the row
//   b:   (2t, g), (2t + 8, g), each a pair down the column
//   sum: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ inline void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

// Transposes the 8x8 matrix of which lane (g, t) holds the pair at (g, 2t).
__device__ inline u32 transpose(u32 pair) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Loads four 8x8 matrices from shared memory. Lane 8i + r names row r of matrix i.
__device__ inline void ldmatrix(u32 (&m)[4], const u16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ inline void ldmatrix_transposed(u32 (&m)[4], const u16* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// Loads constant data that is read once, leaving the L1 cache to data that is not.
__device__ inline uint4 load_once(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

__device__ inline void load_once(u32 (&words)[4], const u32* source) {
  const uint4 v = load_once(reinterpret_cast<const uint4*>(source));
  words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}

__device__ inline void load_once(u32 (&words)[2], const u32* source) {
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "l"(source));
}

__device__ inline void load_once(u32 (&words)[1], const u32* source) {
  asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(words[0]) : "l"(source));
}

#if __CUDA_ARCH__ >= 800
#define AROUND "L2::256B"
#else
#define AROUND "L2::128B"
#endif

// Loads a piece of a long run, and has L2 fetch the bytes around it as well.
__device__ inline uint4 load_from_run(const uint4* source) {
  uint4 v;
  asm volatile("ld.global." AROUND ".v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// The same, for data that the caches should give up first.
__device__ inline uint4 load_streaming(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.cs." AROUND ".v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// Has L2 fetch a multiple of 16 bytes, from sm_90. That is harmless while they are being written.
__device__ inline void prefetch(const void* source, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

// Loads what another block of this launch wrote, past the L1 cache.
__device__ inline void load_fresh(float (&pair)[2], const float* source) {
  asm volatile("ld.global.cg.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair[0]), "=f"(pair[1])
               : "l"(source)
               : "memory");
}

__device__ inline int load_fresh(const int* source) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

__device__ inline u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value = max(value, __shfl_xor_sync(~0u, value, bit));
  return value;
#endif
}

// Starts a copy of 16 bytes to shared memory. Before sm_80 it is an ordinary copy.
__device__ inline void cp_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(shared)), "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

__device__ inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Programmatic dependent launch, from sm_90: a kernel starts while the one before it still runs.
// Every kernel calls this, even in a block with nothing to do, so that the order is transitive.
// Before the call it may write nothing, and read only what no kernel of this forward pass has
// written: weights, the step's layout, and the recurrent state that an earlier step left.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, but the next kernel starts only once the previous one has ended. Before its own call,
// the next kernel may therefore `load_fresh` whatever was written before this one.
__device__ inline void await_previous_kernel_alone() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
