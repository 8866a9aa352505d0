// Causal attention for sequences with several rows in the step. Oldest GPU: sm_75.
//
// A block takes one head of one tile of rows at a time.
#include "prefill_mma.cuh"

KERNEL(THREADS)
attend_prefill(u16* out, const u16* queries, const Cached* cache, const Counts* counts,
               const int* positions, const int* tables, const int* blocks, const RowTile* tiles,
               const int* lookahead, const float* sinks, float scale, float cap, int window) {
  const int head = blockIdx.x;
  await_previous_kernel();

  // Later tiles have longer contexts, so they start first.
  for (int number = counts->tiles - 1 - int(blockIdx.y); number >= 0; number -= gridDim.y) {
    const QueryTile tile(tiles[number], positions, lookahead, window);
    const QueryFragments q(queries + tile.index(0, head) * DIM,
                           queries + tile.index(1, head) * DIM);

    PrefillSoftmax softmax;
    auto weigh = [&](auto& scores, int start) {
      softmax.weigh(scores, scale, cap, tile.sees_all(start, KEYS),
                    [&](int r, int key) { return tile.hides(r, start + key); });
    };
    attend_by_mma(softmax, q, cache, blocks + tables[tile.first_row], head / GROUP_HEADS,
                  tile.earliest_key(), tile.last, weigh);
    tile.write(softmax, out, sinks, head);
  }
}
