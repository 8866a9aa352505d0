// Attention to the prefix that all sequences with one row have in common. Oldest GPU: sm_75.
//
// The prefix is read once for 64 queries, which are the heads that share a KV head, of sequence
// after sequence. The grid is (splits of the prefix, KV heads, sets of 64 queries). The results
// are [row][head][split] partial softmaxes, which attend_decode merges with the rest.
#include "walk_keys.cuh"

KERNEL(128)
attend_common(float* partials, const u16* queries, const u16* cache, const int* counts,
              const int* blocks, float scale, float cap) {
  const int kv_head = blockIdx.y, all = counts[0] * SHARING, tiles = counts[2] / KEYS;
  await_previous_kernel();
  if (64 * blockIdx.z >= all) return;

  auto place = [&](int r) { return int(64 * blockIdx.z + Span::place(r)); };
  auto index = [&](int r) {
    const int query = min(place(r), all - 1);
    return i64(query / SHARING) * HEADS + kv_head * SHARING + query % SHARING;
  };
  u32 q[DIM / 16][4];
  load_queries(q, queries + index(0) * DIM, queries + index(1) * DIM);

  RowSoftmax softmax;
  const int begin = blockIdx.x * tiles / gridDim.x * KEYS;
  const int end = (blockIdx.x + 1) * tiles / gridDim.x * KEYS;
  walk_keys(softmax, q, cache, blocks, kv_head, begin, end - 1, [&](auto& products, int) {
    softmax.weigh(products, scale, cap, true, [](int, int) { return false; });
  });
  UNROLL for (int r = 0; r < 2; ++r) {
    float* target = partials + (index(r) * gridDim.x + blockIdx.x) * PARTIAL;
    softmax.write_partial(r, place(r) < all ? target : nullptr);
  }
}
