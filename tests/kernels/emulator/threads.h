// Enough of CUDA's execution model to run our kernels on a CPU.
//
// Blocks run one after another. A block's threads are fibers that take turns: each runs until it
// must wait for its warp or its block. Each warp gets as far ahead of the others as it can, and the
// leader changes from block to block, so that a missing __syncthreads gives wrong numbers. Memory
// ordering is not modelled.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::max, std::min;

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

namespace fibers {

constexpr int MOST = 1024, STACK_BYTES = 1 << 16;
static jmp_buf scheduler, paused[MOST];
static ucontext_t fresh;
static char stacks[MOST][STACK_BYTES];
static bool done[MOST], progressed;
static int threads;
static std::function<void()> body;

static __attribute__((noinline)) void yield() {
  if (!_setjmp(paused[threadIdx.x])) _longjmp(scheduler, 1);
}

struct Barrier {
  int waiting = 0, round = 0;

  void wait(int party) {
    progressed = true;
    const int mine = round;
    if (++waiting == party) waiting = 0, ++round;
    while (round == mine) yield();
  }
};
static Barrier block_barrier, warp_barriers[MOST / 32];

static void serve() {
  for (;;) {
    yield();
    body();
    done[threadIdx.x] = progressed = true;
  }
}

static __attribute__((noinline)) void start(int thread) {
  getcontext(&fresh);
  fresh.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&fresh, serve, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&fresh);
}

static __attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(paused[thread], 1);
}

// Until it ends or must wait for other warps. False if it could not move at all.
static bool run_warp(int warp) {
  for (bool moved = false;; moved = true) {
    progressed = false;
    for (int thread = 32 * warp; thread < min(32 * warp + 32, threads); ++thread)
      if (!done[thread]) resume(thread);
    if (!progressed) return moved;
  }
}

// False if some threads wait for others that will never come.
static bool run_block() {
  static bool backwards;
  backwards = !backwards;
  const int warps = (threads + 31) / 32;
  std::fill_n(done, threads, false);
  for (bool moved = true; std::exchange(moved, false);)
    for (int i = 0; i < warps; ++i) moved |= run_warp(backwards ? warps - 1 - i : i);
  return std::count(done, done + threads, true) == threads;
}

template <class... Parameters, size_t... I>
static void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Parameters*>(arguments[I])...);
}

template <class... Parameters>
static bool run(void (*kernel)(Parameters...), const unsigned* grid, int size, void** arguments) {
  body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
  gridDim = {grid[0], grid[1], grid[2]};
  threads = size;
  for (int thread = 0; thread < threads; ++thread) start(thread);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        if (!run_block()) return false;
  return true;
}

}  // namespace fibers

// Every lane's `value`. Two buffers alternate, as no lane gets more than one exchange ahead.
template <class T>
static const T* from_lanes(const T& value) {
  static T buffers[fibers::MOST / 32][2][32];
  auto& barrier = fibers::warp_barriers[threadIdx.x / 32];
  T* lanes = buffers[threadIdx.x / 32][barrier.round % 2];
  lanes[threadIdx.x % 32] = value;
  barrier.wait(32);
  return lanes;
}

static void __syncthreads() { fibers::block_barrier.wait(fibers::threads); }
static void __syncwarp() { fibers::warp_barriers[threadIdx.x / 32].wait(32); }
static void __threadfence() {}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int bits) {
  return from_lanes(value)[threadIdx.x % 32 ^ bits];
}

template <class T>
static T __shfl_up_sync(unsigned, T value, unsigned by) {
  const unsigned lane = threadIdx.x % 32;
  return from_lanes(value)[lane < by ? lane : lane - by];
}

template <class T>
static T __shfl_sync(unsigned, T value, unsigned from, unsigned width) {
  return from_lanes(value)[threadIdx.x % 32 / width * width + from % width];
}

template <class T>
static T atomicAdd(T* target, T value) { return std::exchange(*target, *target + value); }

static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float x) { return 1 / std::sqrt(x); }
