// Attention to the prefixes that decodes have in common, by wgmma. Needs sm_90a.
//
// A block is one warpgroup, whose first warp has TMA fill a ring of STAGES. Its few steps would not
// repay a producer warp. Instead two blocks share a multiprocessor, and overlap each other.
#include "prefill_wgmma.cuh"
#include "shared_prefix.cuh"

static_assert(KEYS == TILE_ROWS);

struct Shared {
  Stage ring[STAGES];
  Queries queries;
  Barrier full[STAGES];
};

// The set's queries lie apart, so they are swizzled here as TMA would have done it.
__device__ inline void gather_queries(Queries& target, const u16* queries, const QuerySet& set) {
  const int place = threadIdx.x / 2;
  const u16* source = queries + set.index(place) * DIM;
  await_previous_kernel();
  UNROLL for (int done = 0; done < DIM / 8; done += 2) {
    const int piece = done + threadIdx.x % 2;
    cp_async(&target[piece / 8][place][(piece ^ place) % 8 * 8], source + 8 * piece);
  }
}

KERNEL(128)
attend_shared_prefix_hopper(float* partials, const u16* queries, TENSOR_MAP cache,
                            const Counts* counts, const Prefixes* prefixes, const int* tables,
                            const int* blocks, int rows, float scale, float cap) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) shared.full[i].init(1);
    fence_async_proxy();
  }
  __syncthreads();

  // `turn` counts the steps of this block's earlier sets.
  for (int number = blockIdx.z, turn = 0;; number += gridDim.z) {
    const QuerySet set = QuerySet::numbered(number, prefixes, counts->prefixes, rows);
    const int splits = used_splits(gridDim.x, counts);
    if (set.count == 0 || blockIdx.x >= splits) return await_previous_kernel();
    const int begin = set.boundary(prefixes, blockIdx.x, splits);
    const int steps = (set.boundary(prefixes, blockIdx.x + 1, splits) - begin) / KEYS;
    const int* table = blocks + tables[set.members[0]] + begin / BLOCK;

    auto block_of = [&](int step) {
      return step < steps ? table[step * (KEYS / BLOCK) + threadIdx.x % (KEYS / BLOCK)] : 0;
    };
    auto fetch = [&](int step, int block) {
      if (step >= steps || threadIdx.x >= 32) return;
      const int stage = (turn + step) % STAGES;
      if (threadIdx.x == 0) shared.full[stage].arrive_expecting(sizeof(Stage));
      __syncwarp();
      if (threadIdx.x < KEYS / BLOCK)
        fetch_block(shared.ring[stage], threadIdx.x, cache, shared.full[stage], block, blockIdx.y);
      __syncwarp();
    };
    int first_blocks[STAGES];
    UNROLL for (int step = 0; step < STAGES; ++step) first_blocks[step] = block_of(step);
    gather_queries(shared.queries, queries, set);
    UNROLL for (int step = 0; step < STAGES; ++step) fetch(step, first_blocks[step]);
    cp_async_wait();
    fence_async_proxy();
    __syncthreads();

    PrefillSoftmax softmax;
    for (int step = 0; step < steps; ++step) {
      const int stage = (turn + step) % STAGES, later_block = block_of(step + STAGES);
      Scores scores;
      Weights weights;
      shared.full[stage].wait((turn + step) / STAGES);
      wgmma_fence();
      start_keys(scores, shared.queries, shared.ring[stage]);
      wgmma_wait();
      fence_registers(scores);
      softmax.weigh(scores, scale, cap, true, [](int, int) { return false; });
      prepare(softmax, weights, scores);
      wgmma_fence();
      start_values(softmax, weights, shared.ring[stage]);
      wgmma_wait();
      fence_registers(softmax.sums);
      __syncthreads();
      fetch(step + STAGES, later_block);
    }
    turn += steps;
    set.write(softmax, partials);
  }
}
