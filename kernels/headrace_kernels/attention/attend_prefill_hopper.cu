// Causal attention for sequences with several rows in the step, by wgmma. Needs sm_90a.
//
// A work item is one tile of rows, for WARPGROUPS heads that share a KV head. There is a block for
// each multiprocessor, which takes item after item. A producer warp keeps ahead of the consumer
// warpgroups, and has TMA bring queries, and KEYS keys and values a step into a ring of STAGES.
//
// A warpgroup starts a step's query-key gemm together with the last step's value gemm. Two
// warpgroups take turns at that, so that one's softmax overlaps the other's gemms.
#include "prefill_wgmma.cuh"

constexpr int STAGES = 3, CONSUMERS = 128 * WARPGROUPS;
constexpr int ITEMS_PER_KV = (GROUP_HEADS + WARPGROUPS - 1) / WARPGROUPS;
constexpr int ITEMS_PER_TILE = ITEMS_PER_KV * KV_HEADS;
enum NamedBarrier { FIRST_TURN = 1, SECOND_TURN, CLEARED };

struct Shared {
  Stage ring[STAGES];
  Queries queries[WARPGROUPS];
  Barrier full[STAGES], empty[STAGES], queries_full, queries_empty;
};

struct Item {
  QueryTile tile;
  int kv_head, first_member, begin, steps;

  __device__ Item(int number, const RowTile* tiles, const int* positions, const int* lookahead,
                  int window)
      : tile(tiles[number / ITEMS_PER_TILE], positions, lookahead, window),
        kv_head(number % ITEMS_PER_TILE / ITEMS_PER_KV),
        first_member(number % ITEMS_PER_KV * WARPGROUPS),
        begin(tile.earliest_key()), steps((tile.last - begin) / KEYS + 1) {}

  // Later tiles have longer contexts. They are dealt first, back and forth, to even out the work.
  __device__ static int dealt(int round, int tiles) {
    const int seat = round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    return tiles * ITEMS_PER_TILE - 1 - round * int(gridDim.x) - seat;
  }
};

// `turn` counts the steps of all this block's items.
__device__ inline void fetch(Shared& shared, const Item& item, const TensorMap& queries,
                             const TensorMap& cache, const int* table, int round, int turn) {
  const int lane = threadIdx.x % 32;
  for (int step = 0; step < item.steps; ++step, ++turn) {
    const int stage = turn % STAGES;
    const int block = table[min((item.begin + step * KEYS) / BLOCK + lane, item.tile.last / BLOCK)];
    if (turn >= STAGES) shared.empty[stage].wait(turn / STAGES - 1);
    if (lane == 0) shared.full[stage].arrive_expecting(sizeof(Stage));
    __syncwarp();
    if (lane < KEYS / BLOCK)
      fetch_block(shared.ring[stage], lane, cache, shared.full[stage], block, item.kv_head);
    if (step == 0 && lane == 0) {
      if (round) shared.queries_empty.wait(round - 1);
      shared.queries_full.arrive_expecting(sizeof(shared.queries));
      tma_load_3d(shared.queries, queries, shared.queries_full, 0, item.tile.first_row,
               (item.kv_head * GROUP_HEADS + item.first_member) * (DIM / 64));
    }
    __syncwarp();
  }
}

// Past the last position lies another sequence's data, perhaps NaN, which no weight would hide.
__device__ inline void clear_values(Stage& stage, int first_key) {
  if (first_key >= KEYS) return;
  for (int i = first_key * (DIM / 8) + threadIdx.x; i < KEYS * (DIM / 8); i += CONSUMERS) {
    const int key = i / (DIM / 8), piece = i % (DIM / 8);
    store(&stage[key / 8].values[piece / 8][key % 8][piece % 8 * 8], Vector<u16, 8>{});
  }
  fence_async_proxy();
  await_signal(CLEARED, CONSUMERS);
}

__device__ inline void weigh(PrefillSoftmax& softmax, Scores& scores, const QueryTile& tile,
                             int start, float scale, float cap) {
  fence_registers(scores);
  softmax.weigh(scores, scale, cap, tile.sees_all(start, KEYS),
                [&](int r, int key) { return tile.hides(r, start + key); });
  fence_registers(scores);
}

__device__ inline void leave(Barrier& barrier) {
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

__device__ inline void attend(u16* out, Shared& shared, const Item& item, int round, int turn,
                              const float* sinks, float scale, float cap) {
  const int warpgroup = threadIdx.x / 128, steps = item.steps;
  PrefillSoftmax softmax;
  Scores scores;
  Weights weights;

  shared.queries_full.wait(round);
  shared.full[turn % STAGES].wait(turn / STAGES);
  wgmma_fence();
  start_keys(scores, shared.queries[warpgroup], shared.ring[turn % STAGES]);
  wgmma_wait();
  weigh(softmax, scores, item.tile, item.begin, scale, cap);
  prepare(softmax, weights, scores);
  if (warpgroup == 1 && steps > 1) signal(FIRST_TURN, CONSUMERS);

  for (int step = 1; step < steps; ++step, ++turn) {
    shared.full[(turn + 1) % STAGES].wait((turn + 1) / STAGES);
    if (WARPGROUPS == 2) await_signal(FIRST_TURN + warpgroup, CONSUMERS);
    wgmma_fence();
    start_keys(scores, shared.queries[warpgroup], shared.ring[(turn + 1) % STAGES]);
    start_values(softmax, weights, shared.ring[turn % STAGES]);
    if (WARPGROUPS == 2 && (warpgroup == 0 || step + 1 < steps))
      signal(SECOND_TURN - warpgroup, CONSUMERS);
    wgmma_wait<1>();
    weigh(softmax, scores, item.tile, item.begin + step * KEYS, scale, cap);
    // This has happened already, but as a loop it keeps ptxas from moving the next wait earlier.
    shared.queries_full.wait(round);
    wgmma_wait();
    fence_registers(softmax.sums);
    fence_registers(weights);
    leave(shared.empty[turn % STAGES]);
    prepare(softmax, weights, scores);
  }
  leave(shared.queries_empty);

  clear_values(shared.ring[turn % STAGES], item.tile.last + 1 - item.begin - (steps - 1) * KEYS);
  wgmma_fence();
  start_values(softmax, weights, shared.ring[turn % STAGES]);
  wgmma_wait();
  fence_registers(softmax.sums);
  leave(shared.empty[turn % STAGES]);
  const int member = item.first_member + warpgroup;
  const int head = member < GROUP_HEADS ? item.kv_head * GROUP_HEADS + member : HEADS;
  item.tile.write(softmax, out, sinks, head);
}

KERNEL(CONSUMERS + 128, 1)
attend_prefill_hopper(u16* out, TENSOR_MAP queries, TENSOR_MAP cache, const Counts* counts,
                      const int* positions, const int* tables, const int* blocks,
                      const RowTile* tiles, const int* lookahead, const float* sinks, float scale,
                      float cap, int window) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) {
      shared.full[i].init(1);
      shared.empty[i].init(CONSUMERS / 32);
    }
    shared.queries_full.init(1);
    shared.queries_empty.init(CONSUMERS / 32);
    fence_async_proxy();
  }
  const int count = counts->tiles;
  __syncthreads();
  await_previous_kernel();

  if (threadIdx.x >= CONSUMERS) {
    if (WARPGROUPS == 2) give_up_registers<40>();
    if (threadIdx.x >= CONSUMERS + 32) return;
    for (int round = 0, turn = 0; Item::dealt(round, count) >= 0; ++round) {
      const Item item(Item::dealt(round, count), tiles, positions, lookahead, window);
      fetch(shared, item, queries, cache, blocks + tables[item.tile.first_row], round, turn);
      turn += item.steps;
    }
  } else {
    if (WARPGROUPS == 2) take_registers<232>();
    for (int round = 0, turn = 0; Item::dealt(round, count) >= 0; ++round) {
      const Item item(Item::dealt(round, count), tiles, positions, lookahead, window);
      attend(out, shared, item, round, turn, sinks, scale, cap);
      turn += item.steps;
    }
  }
}
