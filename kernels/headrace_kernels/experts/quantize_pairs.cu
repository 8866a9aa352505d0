// Gives each place in `pairs` its row of x in 8 bits, with one scale. Oldest GPU: as eight_bit.cuh.
//
// The row is its token's if BY_TOKEN, and else the place's own. A warp takes one. Each 32 inputs
// are put in the order in which a packed tile's words hold them, taken as wgmma's A fragments.
#include "eight_bit.cuh"

constexpr int WARPS = 4;

KERNEL(32 * WARPS)
quantize_pairs(u8* out, float* scales, const u16* x, const int* pairs, int places) {
  await_previous_kernel();
  const int place = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int pair = place < places ? pairs[place] : -1;
  if (pair < 0) return;
  const u16* source = x + i64(BY_TOKEN ? pair / PARTS : place) * WIDTH;

  float largest = 0;
  _Pragma("unroll 4") for (int first = 8 * lane; first < WIDTH; first += 256) {
    const auto octet = load<8>(source + first);
    UNROLL for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(to_float(octet[i])));
  }
  const float scale = scale_for(warp_reduce(largest, Max())), inverse = 1 / scale;
  if (lane == 0) scales[place] = scale;

  _Pragma("unroll 4") for (int first = 8 * lane; first < WIDTH; first += 256) {
    const auto octet = load<8>(source + first);
    auto codes = [&](int i) {
      return u32(to_codes(to_float(octet[i]) * inverse, to_float(octet[i + 2]) * inverse));
    };
    u32* chunk = reinterpret_cast<u32*>(out + i64(place) * WIDTH + first / 32 * 32);
    UNROLL for (int word = 0; word < 2; ++word)
      chunk[4 * word + lane % 4] = codes(4 * word) | codes(4 * word + 1) << 16;
  }
}
