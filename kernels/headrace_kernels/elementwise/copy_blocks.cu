// Copies blocks within a pool of [planes][pool_blocks][slice_vectors] vectors. Oldest GPU: sm_75.
//
// The grid is (pairs of blocks, planes, parts of a slice). A thread moves four vectors.
#include "common.cuh"

KERNEL(256)
copy_blocks(uint4* pool, const int* sources, const int* targets, int pool_blocks,
            int slice_vectors) {
  await_previous_kernel();
  const i64 plane = i64(blockIdx.y) * pool_blocks;
  const uint4* source = pool + (plane + sources[blockIdx.x]) * slice_vectors;
  uint4* target = pool + (plane + targets[blockIdx.x]) * slice_vectors;

  auto place = [&](int i) { return int((blockIdx.z * 4 + i) * 256 + threadIdx.x); };
  uint4 vectors[4];
  UNROLL for (int i = 0; i < 4; ++i) vectors[i] = source[min(place(i), slice_vectors - 1)];
  UNROLL for (int i = 0; i < 4; ++i)
    if (place(i) < slice_vectors) target[place(i)] = vectors[i];
}
