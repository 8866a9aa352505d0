// Attention to the prefixes that decodes have in common. Oldest GPU: sm_75.
//
// A prefix is read once for a set of 64 queries, which are the heads that share a KV head, of
// member after member. The grid is (splits of a prefix, KV heads, sets), and blocks loop over any
// more sets. The results are [row][head][split] partial softmaxes, which attend_decode merges with
// the rest of each context.
//
// Latency would set the pace, so L2 fetches ahead: the prefix, and the start of that rest.
#include "prefill_mma.cuh"

constexpr int KEYS_AHEAD = 256, OWN_BLOCKS_AHEAD = 16, MOST_OWN = 16;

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
                     const Prefixes* prefixes, const int* positions, const int* tables,
                     const int* blocks, int rows, float scale, float cap) {
  for (int number = blockIdx.z;; number += gridDim.z) {
    const QuerySet set = QuerySet::numbered(number, prefixes, counts->prefixes, rows);
    const int splits = used_splits(gridDim.x, counts);
    if (set.count == 0 || blockIdx.x >= splits) return await_previous_kernel();
    const int row = set.members[0], tiles = prefixes->tokens()[row] / KEYS;
    const int begin = blockIdx.x * tiles / splits * KEYS;
    const int end = (blockIdx.x + 1) * tiles / splits * KEYS;
    const int* table = blocks + tables[row];
    auto prefetch_keys = [&](int start, int count) {
      const int position = start + BLOCK * threadIdx.x;
      if (position < min(start + count, end))
        prefetch_block(cache, table[position / BLOCK], blockIdx.y);
    };
    prefetch_keys(begin, KEYS_AHEAD);
    await_previous_kernel();

    const int member = set.first / GROUP_HEADS + blockIdx.x + threadIdx.x / 32 * splits;
    if (member * GROUP_HEADS < min(set.first + 64, set.count) && counts->prefixes <= MOST_OWN) {
      const int own = set.members[member], index = tiles * KEYS / BLOCK + threadIdx.x % 32;
      if (threadIdx.x % 32 < OWN_BLOCKS_AHEAD && index <= positions[own] / BLOCK)
        prefetch_block(cache, blocks[tables[own] + index], blockIdx.y);
    }
    const QueryFragments q(queries + set.index(0) * DIM, queries + set.index(1) * DIM);

    PrefillSoftmax softmax;
    auto weigh = [&](auto& scores, int start) {
      if (KEYS_AHEAD) prefetch_keys(start + KEYS_AHEAD, KEYS);
      softmax.weigh(scores, scale, cap, true, [](int, int) { return false; });
    };
    attend_by_mma(softmax, q, cache, table, blockIdx.y, begin, end - 1, weigh);

    // Finding the set again leaves the loop above more registers.
    const QuerySet same = QuerySet::numbered(opaque(number), prefixes, counts->prefixes, rows);
    UNROLL for (int r = 0; r < 2; ++r) {
      float* target = partials + (same.index(r) * gridDim.x + blockIdx.x) * PARTIAL;
      softmax.write_partial(r, same.has(r) ? target : nullptr);
    }
  }
}
