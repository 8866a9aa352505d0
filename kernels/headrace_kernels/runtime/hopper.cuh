// The PTX that only sm_90a has: TMA, its barriers, clusters and wgmma.
#pragma once
#include "common.cuh"

using u64 = unsigned long long;

struct alignas(64) TensorMap {  // as tensor_map.py encodes it
  u64 opaque[16];
};
#define TENSOR_MAP const __grid_constant__ TensorMap

// Swizzled tiles must start at a multiple of 1024, so SHARED_BYTES includes that much to spare.
template <class T>
__device__ inline T& dynamic_shared() {
  static_assert(sizeof(T) + 1024 <= SHARED_BYTES, "the wrapper asks for too little");
  extern __shared__ u8 memory[];
  return *reinterpret_cast<T*>(memory + -shared_address(memory) % 1024);
}

struct Barrier {
  u64 state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Returns once the barrier has completed for the `round`-th time, counting from 0.
  __device__ void wait(int round) {
    u32 done;
    do {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;"
                   " selp.u32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(round & 1)
                   : "memory");
    } while (!done);
  }
};

// Lets TMA and wgmma see this thread's ordinary writes to shared memory.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#define TENSOR_COPY(rank) \
  "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes "

// Starts a copy of the map's box, at coordinates that are given innermost first.
__device__ inline void tma_load_3d(void* to, const TensorMap& map, Barrier& done, int x, int y,
                                   int z) {
  asm volatile(TENSOR_COPY(3) "[%0], [%1, {%3, %4, %5}], [%2];"
               :
               : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)),
                 "r"(x), "r"(y), "r"(z)
               : "memory");
}

// The same for a map of five dimensions, whose box spans all but the outermost.
__device__ inline void tma_load_5d(void* to, const TensorMap& map, Barrier& done, int outermost) {
  asm volatile(TENSOR_COPY(5) "[%0], [%1, {0, 0, 0, 0, %3}], [%2];"
               :
               : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(outermost)
               : "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Loads from the same place in the shared memory of another block of the cluster.
__device__ inline Vector<float, 4> load_from_block(const float* own, int rank) {
  Vector<float, 4> v;
  asm volatile("{.reg .u32 a; mapa.shared::cluster.u32 a, %4, %5;"
               " ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a];}"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
               : "r"(shared_address(own)), "r"(rank)
               : "memory");
  return v;
}

// Describes an operand made of atoms of 8 rows by 128 swizzled bytes. `down` is the distance in
// bytes to the next 8 rows, and `across` to the next 128 bytes of the same rows.
__device__ inline u64 wgmma_descriptor(const void* start, int down, int across = 16) {
  const u32 low = shared_address(start) % (1 << 18) / 16 | across / 16 << 16;
  return low | u64(down / 16 | 1 << 30) << 32;
}

// `c` is the constraint: "+f", or for integer sums "+r".
#define SUMS_8(c, s, j) \
  c(s[j][0]), c(s[j][1]), c(s[j][2]), c(s[j][3]), \
  c(s[j + 1][0]), c(s[j + 1][1]), c(s[j + 1][2]), c(s[j + 1][3])
#define SUMS_16(c, s, j) SUMS_8(c, s, j), SUMS_8(c, s, j + 2)
#define SUMS_32(c, s, j) SUMS_16(c, s, j), SUMS_16(c, s, j + 4)
#define SUMS_64(c, s, j) SUMS_32(c, s, j), SUMS_32(c, s, j + 8)
#define SUMS_24(c, s, j) SUMS_16(c, s, j), SUMS_8(c, s, j + 4)
#define SUMS_128(c, s, j) SUMS_64(c, s, j), SUMS_64(c, s, j + 16)
#define TEN_NAMES(n) \
  ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4," \
  " %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_10 NAMES_8 ", %8, %9"
#define NAMES_30 NAMES_10 TEN_NAMES(1) TEN_NAMES(2)
#define NAMES_60 NAMES_30 TEN_NAMES(3) TEN_NAMES(4) TEN_NAMES(5)
#define NAMES_90 NAMES_60 TEN_NAMES(6) TEN_NAMES(7) TEN_NAMES(8)
#define NAMES_16 NAMES_10 ", %10, %11, %12, %13, %14, %15"
#define NAMES_24 NAMES_10 TEN_NAMES(1) ", %20, %21, %22, %23"
#define NAMES_32 NAMES_30 ", %30, %31"
#define NAMES_64 NAMES_60 ", %60, %61, %62, %63"
#define NAMES_128 \
  NAMES_90 TEN_NAMES(9) TEN_NAMES(10) TEN_NAMES(11) \
  ", %120, %121, %122, %123, %124, %125, %126, %127"

// sums[64 x n] (+)= a[64 x 16] * b[16 x n], by a warpgroup, each warp laid out as for `mma`. The
// rows of b's atoms are its columns, or with TRANSPOSED its rows. It runs on until `wgmma_wait`.
#define WGMMA(n, count, inputs, adds) \
  template <int TRANSPOSED = 0> \
  __device__ inline void wgmma(float (&sums)[n / 8][4], const u32 (&a)[4], u64 b, int add = 1) { \
    asm volatile("{.reg .pred p; setp.ne.u32 p, " adds ", 0;" \
                 " wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." HALF "." HALF \
                 " {" NAMES_##count "}, " inputs ";}" \
                 : SUMS_##count("+f", sums, 0) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED), "r"(add)); \
  }
WGMMA(16, 8, "{%8, %9, %10, %11}, %12, p, 1, 1, %13", "%14")
WGMMA(32, 16, "{%16, %17, %18, %19}, %20, p, 1, 1, %21", "%22")
WGMMA(64, 32, "{%32, %33, %34, %35}, %36, p, 1, 1, %37", "%38")
WGMMA(128, 64, "{%64, %65, %66, %67}, %68, p, 1, 1, %69", "%70")
WGMMA(256, 128, "{%128, %129, %130, %131}, %132, p, 1, 1, %133", "%134")

// The same with `a` in shared memory. An `a` that a loop uses again must take this form: ptxas 13.0
// gives its registers to another wgmma's operand.
#define SHARED_WGMMA(n, count, inputs, adds) \
  __device__ inline void wgmma(float (&sums)[n / 8][4], u64 a, u64 b, int add) { \
    asm volatile("{.reg .pred p; setp.ne.u32 p, " adds ", 0;" \
                 " wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." HALF "." HALF \
                 " {" NAMES_##count "}, " inputs ", p, 1, 1, 0, 0;}" \
                 : SUMS_##count("+f", sums, 0) \
                 : "l"(a), "l"(b), "r"(add)); \
  }
SHARED_WGMMA(48, 24, "%24, %25", "%26")
SHARED_WGMMA(64, 32, "%32, %33", "%34")
SHARED_WGMMA(128, 64, "%64, %65", "%66")

// sums[64 x n] += a[64 x 32] * b[32 x n] in 8 bits: e4m3 for float sums, and int8 for integer ones.
// `a` is in shared memory, or in registers as (g, 4t), (g + 8, 4t), (g, 4t + 16), (g + 8, 4t + 16).
#define BYTE_WGMMA(Sum, c, types, ending, n, count, shared_inputs, register_inputs) \
  __device__ inline void wgmma_bytes(Sum (&sums)[n / 8][4], u64 a, u64 b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32." types \
                 " {" NAMES_##count "}, " shared_inputs ending \
                 : SUMS_##count(c, sums, 0) \
                 : "l"(a), "l"(b)); \
  } \
  __device__ inline void wgmma_bytes(Sum (&sums)[n / 8][4], const u32 (&a)[4], u64 b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32." types \
                 " {" NAMES_##count "}, " register_inputs ending \
                 : SUMS_##count(c, sums, 0) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
  }
#define BYTE_WGMMAS(n, count, shared_inputs, register_inputs) \
  BYTE_WGMMA(float, "+f", "f32.e4m3.e4m3", ", 1, 1, 1;", n, count, shared_inputs, register_inputs) \
  BYTE_WGMMA(int, "+r", "s32.s8.s8", ", 1;", n, count, shared_inputs, register_inputs)
BYTE_WGMMAS(16, 8, "%8, %9", "{%8, %9, %10, %11}, %12")
BYTE_WGMMAS(32, 16, "%16, %17", "{%16, %17, %18, %19}, %20")
BYTE_WGMMAS(64, 32, "%32, %33", "{%32, %33, %34, %35}, %36")
BYTE_WGMMAS(128, 64, "%64, %65", "{%64, %65, %66, %67}, %68")

#if INT8_CODES
using ByteSum = int;
#else
using ByteSum = float;
#endif

// Moves registers between warpgroups, each of which is left with COUNT a thread.
template <int COUNT>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Named barriers, which only `threads` of the block take part in. One side signals, and goes on.
__device__ inline void signal(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
__device__ inline void await_signal(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Keeps the compiler from moving any use of these registers across this point.
template <int N>
__device__ inline void fence_registers(float (&values)[N][4]) {
  UNROLL for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(values[i / 4][i % 4])::"memory");
}

template <class Word, int N>
__device__ inline void fence_registers(Word (&values)[N][4]) {
  UNROLL for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(values[i / 4][i % 4])::"memory");
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until no more than PENDING committed groups of wgmmas still run.
template <int PENDING = 0>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
