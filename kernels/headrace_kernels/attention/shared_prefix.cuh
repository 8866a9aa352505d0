// The division of work on the prefixes that decodes have in common.
//
// A prefix is read once for a set of 64 queries, which are the heads that share a KV head, of
// member after member. The grid is (splits of a prefix, KV heads, sets), and blocks loop over any
// more sets. The results are [row][head][split] partial softmaxes, which attend_decode merges with
// the rest of each context.
#pragma once
#include "prefill_softmax.cuh"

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

  __device__ i64 index(int place) const {
    const int query = min(first + place, count - 1);
    return i64(members[query / GROUP_HEADS]) * HEADS + blockIdx.y * GROUP_HEADS +
           query % GROUP_HEADS;
  }

  // Where a split of the prefix starts.
  __device__ int boundary(const Prefixes* prefixes, int split, int splits) const {
    return split * (prefixes->tokens()[members[0]] / TILE_ROWS) / splits * TILE_ROWS;
  }

  __device__ void write(const PrefillSoftmax& softmax, float* partials) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int place = QueryTile::place(r);
      float* target = partials + (index(place) * gridDim.x + blockIdx.x) * PARTIAL;
      softmax.write_partial(r, first + place < count ? target : nullptr);
    }
  }
};
