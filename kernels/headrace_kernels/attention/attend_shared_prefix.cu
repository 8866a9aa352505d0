// Attention to the prefixes that decodes have in common. Oldest GPU: sm_75.
//
// A prefix is read once for a set of 64 queries, which are the heads that share a KV head, of
// member after member. The grid is (splits of a prefix, KV heads, sets), and blocks loop over any
// more sets. The results are [row][head][split] partial softmaxes, which attend_decode merges with
// the rest of each context.
#include "prefill_mma.cuh"

struct QuerySet {
  const int* members;
  int first, count;  // among all its prefix's queries; none if there is no such set

  __device__ static QuerySet numbered(int set, const Prefixes* prefixes, int listed, int rows) {
    for (int i = 0; i < listed; ++i) {
      const int count = prefixes->each[i].members * GROUP_HEADS, sets = (count + 63) / 64;
      if (set < sets) return {prefixes->members(rows) + prefixes->each[i].first, 64 * set, count};
      set -= sets;
    }
    return {nullptr, 0, 0};
  }

  __device__ bool has(int r) const { return first + QueryTile::place(r) < count; }

  __device__ i64 index(int r) const {
    const int query = min(first + QueryTile::place(r), count - 1);
    return i64(members[query / GROUP_HEADS]) * HEADS + blockIdx.y * GROUP_HEADS +
           query % GROUP_HEADS;
  }
};

KERNEL(THREADS)
attend_shared_prefix(float* partials, const u16* queries, const Cached* cache, const Counts* counts,
                     const Prefixes* prefixes, const int* tables, const int* blocks, int rows,
                     float scale, float cap) {
  await_previous_kernel();
  for (int number = blockIdx.z;; number += gridDim.z) {
    const QuerySet set = QuerySet::numbered(number, prefixes, counts->prefixes, rows);
    if (set.count == 0) return;
    const QueryFragments q(queries + set.index(0) * DIM, queries + set.index(1) * DIM);
    const int row = set.members[0], tiles = prefixes->tokens()[row] / KEYS;
    const int begin = blockIdx.x * tiles / gridDim.x * KEYS;
    const int end = (blockIdx.x + 1) * tiles / gridDim.x * KEYS;

    PrefillSoftmax softmax;
    auto weigh = [&](auto& scores, int) {
      softmax.weigh(scores, scale, cap, true, [](int, int) { return false; });
    };
    attend_by_mma(softmax, q, cache, blocks + tables[row], blockIdx.y, begin, end - 1, weigh);

    // Finding the set again leaves the loop above more registers.
    const QuerySet same = QuerySet::numbered(opaque(number), prefixes, counts->prefixes, rows);
    UNROLL for (int r = 0; r < 2; ++r) {
      float* target = partials + (same.index(r) * gridDim.x + blockIdx.x) * PARTIAL;
      softmax.write_partial(r, same.has(r) ? target : nullptr);
    }
  }
}
