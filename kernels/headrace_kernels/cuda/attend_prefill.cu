// Causal attention for sequences with several rows in the step. Oldest GPU: sm_75.
//
// Spans are listed as (first row, count). A block takes one head of one span at a time.
#include "walk_keys.cuh"

KERNEL(128)
attend_prefill(u16* out, const u16* queries, const u16* cache, const int* counts,
               const int* positions, const int* tables, const int* blocks, const int* spans,
               float scale, float cap, int window) {
  const int head = blockIdx.x;
  await_previous_kernel();

  // Later spans have longer contexts, so they start first.
  for (int number = counts[1] - 1 - int(blockIdx.y); number >= 0; number -= gridDim.y) {
    const Span span(spans + 2 * number, positions, window);
    u32 q[DIM / 16][4];
    load_queries(q, queries + span.index(0, head) * DIM, queries + span.index(1, head) * DIM);

    RowSoftmax softmax;
    walk_keys(softmax, q, cache, blocks + tables[span.first_row], head / SHARING,
              span.earliest_key() / KEYS * KEYS, span.last,
              [&](auto& products, int start) {
                softmax.weigh(products, scale, cap, span.sees_all(start, KEYS),
                              [&](int r, int key) { return span.hides(r, start + key); });
              });
    span.write(softmax, out, head);
  }
}
