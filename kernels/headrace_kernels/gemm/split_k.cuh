// The end of a Hopper gemm whose blocks own ROWS rows, and 64 outputs for each of their WARPGROUPS.
//
// The SPLITS blocks of a cluster have each summed some of the inputs. They add up through their
// shared memory, and each writes every SPLITS-th row.
#pragma once
#include "hopper.cuh"
#include "out.cuh"

constexpr int OUTPUTS = 64 * WARPGROUPS, THREADS = 128 * WARPGROUPS;
using BlockSums = float[ROWS][OUTPUTS + 4];  // padded against bank conflicts

// Where a thread's sums[j][2 * lower + odd] lies in its block.
__device__ inline int own_output(int lower) {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * lower;
}
__device__ inline int own_row(int j, int odd) { return 8 * j + threadIdx.x % 4 * 2 + odd; }

__device__ inline void write_out(Out* out, const BlockSums& sums, const u16* bias, int first_row,
                                 int rows, int first_output, int outputs, int out_stride) {
  const int column = threadIdx.x % (OUTPUTS / 4) * 4, output = first_output + column;
  if (output >= outputs) return;
  const auto biases = bias ? load<4>(bias + output) : Vector<u16, 4>{};
  constexpr int AT_ONCE = THREADS / (OUTPUTS / 4);
  _Pragma("unroll 4") for (int row = threadIdx.x / (OUTPUTS / 4) * SPLITS + blockIdx.x;
                           row < min(ROWS, rows - first_row); row += AT_ONCE * SPLITS) {
    Vector<float, 4> parts[SPLITS];
    const float* own = &sums[row][column];
    UNROLL for (int s = 0; s < SPLITS; ++s)
      parts[s] = SPLITS > 1 ? load_from_block(own, s) : load<4>(own);
    Vector<Out, 4> result;
    UNROLL for (int i = 0; i < 4; ++i) {
      float sum = to_float(biases[i]);
      UNROLL for (int s = 0; s < SPLITS; ++s) sum += parts[s][i];
      result[i] = to_out(sum);
    }
    store(out + i64(first_row + row) * out_stride + output, result);
  }
}

// No thread may still be using the memory of `shared`.
__device__ inline void add_up_and_write(Out* out, BlockSums& shared,
                                        const float (&sums)[ROWS / 8][4], const u16* bias,
                                        int first_row, int rows, int first_output, int outputs,
                                        int out_stride) {
  UNROLL for (int j = 0; j < ROWS / 8; ++j)
    UNROLL for (int i = 0; i < 4; ++i) shared[own_row(j, i % 2)][own_output(i / 2)] = sums[j][i];
  SPLITS > 1 ? sync_cluster() : __syncthreads();
  write_out(out, shared, bias, first_row, rows, first_output, outputs, out_stride);
  if (SPLITS > 1) sync_cluster();  // the others may still be reading this block's memory
}
