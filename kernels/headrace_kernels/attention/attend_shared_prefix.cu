// Attention to the prefixes that decodes have in common, by mma. Oldest GPU: sm_75.
#include "prefill_mma.cuh"
#include "shared_prefix.cuh"

KERNEL(THREADS)
attend_shared_prefix(float* partials, const u16* queries, const Cached* cache, const Counts* counts,
                     const Prefixes* prefixes, const int* tables, const int* blocks, int rows,
                     float scale, float cap) {
  for (int number = blockIdx.z;; number += gridDim.z) {
    const QuerySet set = QuerySet::numbered(number, prefixes, counts->prefixes, rows);
    const int splits = used_splits(gridDim.x, counts);
    if (set.count == 0 || blockIdx.x >= splits) return await_previous_kernel();
    const int begin = set.boundary(prefixes, blockIdx.x, splits);
    const int end = set.boundary(prefixes, blockIdx.x + 1, splits);
    const int* table = blocks + tables[set.members[0]];
    await_previous_kernel();

    const QueryFragments q(queries + set.index(QueryTile::place(0)) * DIM,
                           queries + set.index(QueryTile::place(1)) * DIM);
    PrefillSoftmax softmax;
    auto weigh = [&](auto& scores, int) {
      softmax.weigh(scores, scale, cap, true, [](int, int) { return false; });
    };
    attend_by_mma(softmax, q, cache, table, blockIdx.y, begin, end - 1, weigh);

    // Finding the set again leaves the loop above more registers.
    QuerySet::numbered(opaque(number), prefixes, counts->prefixes, rows).write(softmax, partials);
  }
}
