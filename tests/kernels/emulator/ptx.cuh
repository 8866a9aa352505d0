// Stands in for the kernels' ptx.cuh: the same functions, in plain C++.
#pragma once
#include "threads.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

static float to_float(u16 half) {
  return BF16 ? __uint_as_float(u32(half) << 16) : float(__builtin_bit_cast(_Float16, half));
}

static u16 to_half(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  if (!BF16) return __builtin_bit_cast(u16, _Float16(value));
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static u32 to_pair(float first, float second) { return to_half(first) | to_half(second) << 16; }
static float half_of(u32 pair, int which) { return to_float(pair >> 16 * which); }

static u8 to_fp8(float value) {
  const float size = min(std::fabs(value), 448.0f);
  const int exponent = max(std::ilogb(size), -6);
  const int eighths = std::nearbyint(std::ldexp(size, 3 - exponent));
  return std::signbit(value) << 7 | 8 * (exponent + 6) + eighths;
}

static u16 to_fp8_pair(float first, float second) { return to_fp8(first) | to_fp8(second) << 8; }

static u32 fma_pair(u32 a, u32 b, u32 c) {
  auto one = [&](int i) { return double(half_of(a, i)) * half_of(b, i) + half_of(c, i); };
  return to_pair(one(0), one(1));
}

static void prefetch(const void* source, int bytes) {
  assert(reinterpret_cast<size_t>(source) % 16 == 0 && bytes % 16 == 0);
}

static u32 and_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

static u32 pick_bytes(u32 low, u32 high, u32 selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u8 byte = bytes >> 8 * (selector >> 4 * i & 7);
    result |= u32(selector >> 4 * i & 8 ? u8(-(byte >> 7)) : byte) << 8 * i;
  }
  return result;
}

static float fast_exp2(float x) { return std::exp2(x); }

static __attribute__((noinline)) void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Operands { float a[4][2], b[2][2]; } mine;
  for (int h = 0; h < 2; ++h) {
    for (int i = 0; i < 4; ++i) mine.a[i][h] = half_of(a[i], h);
    mine.b[0][h] = half_of(b0, h), mine.b[1][h] = half_of(b1, h);
  }
  const Operands* lanes = from_lanes(mine);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k)
      sum[i] += lanes[4 * g + k % 8 / 2].a[i / 2 + k / 8 * 2][k % 2] *
                lanes[4 * (2 * t + i % 2) + k % 8 / 2].b[k / 8][k % 2];
}

static u32 transpose(u32 pair) {
  const u32* lanes = from_lanes(pair);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto at = [&](int row) { return lanes[4 * row + g / 2] >> g % 2 * 16 & 0xffff; };
  return at(2 * t) | at(2 * t + 1) << 16;
}

static void ldmatrix(u32 (&m)[4], const u16* row) {
  const u16* const* rows = from_lanes(row);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) m[i] = rows[8 * i + g][2 * t] | rows[8 * i + g][2 * t + 1] << 16;
}

static void ldmatrix_transposed(u32 (&m)[4], const u16* row) {
  const u16* const* rows = from_lanes(row);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) m[i] = rows[8 * i + 2 * t][g] | rows[8 * i + 2 * t + 1][g] << 16;
}

static uint4 load_once(const uint4* source) { return *source; }
template <int N>
static void load_once(u32 (&words)[N], const u32* source) { std::copy_n(source, N, words); }
static uint4 load_from_run(const uint4* source) { return *source; }
static uint4 load_streaming(const uint4* source) { return *source; }
static void load_fresh(float (&pair)[2], const float* source) { std::memcpy(pair, source, 8); }
static int load_fresh(const int* source) { return *source; }

static u32 warp_max(u32 value) {
  const u32* lanes = from_lanes(value);
  return *std::max_element(lanes, lanes + 32);
}

static void cp_async(void* shared, const void* global) { std::memcpy(shared, global, 16); }
static void cp_async_wait() {}
static void await_previous_kernel() {}
static void await_previous_kernel_alone() {}
