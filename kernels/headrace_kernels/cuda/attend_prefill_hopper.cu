// Causal attention for sequences with several rows in the step, by wgmma. Needs sm_90a.
//
// An item is one span, for TEAMS heads that share a KV head; a team is four warps. There is a block
// for each multiprocessor, which takes item after item. One more warp keeps ahead of the teams, and
// has the tensor copy engine bring queries, and cache blocks into a ring of STAGES.
//
// A team starts a tile's query-key product together with the last tile's value product. Two teams
// take turns at that, so that one's softmax overlaps the other's products.
#include "hopper.cuh"
#include "row_softmax.cuh"

constexpr int KEYS = 128, STAGES = 3, WORKERS = 128 * TEAMS;
constexpr int ITEMS_PER_KV = (SHARING + TEAMS - 1) / TEAMS;
constexpr int ITEMS_PER_SPAN = ITEMS_PER_KV * KV_HEADS;
enum NamedBarrier { FIRST_TURN = 1, SECOND_TURN, CLEARED };

struct Octave {  // 8 positions, in swizzled atoms of 64 dimensions
  u16 keys[DIM / 64][8][64], values[DIM / 64][8][64];
};
using Stage = Octave[KEYS / 8];
using Queries = u16[DIM / 64][64][64];
using Products = float[KEYS / 8][4];
using Weights = u32[KEYS / 16][4];

struct Shared {
  Stage ring[STAGES];
  Queries queries[TEAMS];
  Barrier full[STAGES], empty[STAGES], queries_full, queries_empty;
};

struct Item {
  Span span;
  int kv_head, first_member, begin, tiles;

  __device__ Item(int number, const int* spans, const int* positions, int window)
      : span(spans + number / ITEMS_PER_SPAN * 2, positions, window),
        kv_head(number % ITEMS_PER_SPAN / ITEMS_PER_KV),
        first_member(number % ITEMS_PER_KV * TEAMS),
        begin(span.earliest_key() / BLOCK * BLOCK), tiles((span.last - begin) / KEYS + 1) {}

  // Later spans have longer contexts. They are dealt first, back and forth, to even out the work.
  __device__ static int dealt(int round, int spans) {
    const int seat = round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    return spans * ITEMS_PER_SPAN - 1 - round * int(gridDim.x) - seat;
  }
};

// `turn` counts the tiles of all this block's items.
__device__ inline void fetch(Shared& shared, const Item& item, const TensorMap& queries,
                             const TensorMap& cache, const int* table, int round, int turn) {
  const int lane = threadIdx.x % 32;
  for (int tile = 0; tile < item.tiles; ++tile, ++turn) {
    const int stage = turn % STAGES;
    const int block = table[min((item.begin + tile * KEYS) / BLOCK + lane, item.span.last / BLOCK)];
    if (turn >= STAGES) shared.empty[stage].wait(turn / STAGES - 1);
    if (lane == 0) shared.full[stage].arrive_expecting(sizeof(Stage));
    __syncwarp();
    if (lane < KEYS / BLOCK)
      copy_slab(&shared.ring[stage][2 * lane], cache, shared.full[stage],
                (block * KV_HEADS + item.kv_head) * 4);
    if (tile == 0 && lane == 0) {
      if (round) shared.queries_empty.wait(round - 1);
      shared.queries_full.arrive_expecting(sizeof(shared.queries));
      copy_box(shared.queries, queries, shared.queries_full, 0, item.span.first_row,
               (item.kv_head * SHARING + item.first_member) * (DIM / 64));
    }
    __syncwarp();
  }
}

// Past the last position lies another sequence's data, perhaps NaN, which no weight would hide.
__device__ inline void clear_values(Stage& stage, int first_key) {
  if (first_key >= KEYS) return;
  for (int i = first_key * (DIM / 8) + threadIdx.x; i < KEYS * (DIM / 8); i += WORKERS) {
    const int key = i / (DIM / 8), piece = i % (DIM / 8);
    store(&stage[key / 8].values[piece / 8][key % 8][piece % 8 * 8], Vector<u16, 8>{});
  }
  publish_shared();
  await_signal(CLEARED, WORKERS);
}

__device__ inline void start_keys(Products& products, const Queries& q, const Stage& stage) {
  UNROLL for (int k = 0; k < DIM / 16; ++k)
    wide_mma(products, describe(&q[k / 4][0][k % 4 * 16], 1024),
             describe(&stage[0].keys[k / 4][0][k % 4 * 16], sizeof(Octave)), k);
  commit_products();
}

__device__ inline void start_values(RowSoftmax& softmax, const Weights& weights,
                                    const Stage& stage) {
  UNROLL for (int k = 0; k < KEYS / 16; ++k)
    wide_mma<1>(softmax.sums, weights[k], describe(stage[2 * k].values, sizeof(Octave), 1024));
  commit_products();
}

__device__ inline void weigh(RowSoftmax& softmax, Products& products, const Span& span, int start,
                             float scale, float cap) {
  pin(products);
  softmax.weigh(products, scale, cap, span.sees_all(start, KEYS),
                [&](int r, int key) { return span.hides(r, start + key); });
  pin(products);
}

__device__ inline void prepare(RowSoftmax& softmax, Weights& weights, const Products& products) {
  softmax.prepare(weights, products);
  pin(weights), pin(softmax.sums);
}

__device__ inline void leave(Barrier& barrier) {
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

__device__ inline void attend(u16* out, Shared& shared, const Item& item, int round, int turn,
                              float scale, float cap) {
  const int team = threadIdx.x / 128, tiles = item.tiles;
  RowSoftmax softmax;
  Products products;
  Weights weights;

  shared.queries_full.wait(round);
  shared.full[turn % STAGES].wait(turn / STAGES);
  begin_products();
  start_keys(products, shared.queries[team], shared.ring[turn % STAGES]);
  finish_products();
  weigh(softmax, products, item.span, item.begin, scale, cap);
  prepare(softmax, weights, products);
  if (team == 1 && tiles > 1) signal(FIRST_TURN, WORKERS);

  for (int tile = 1; tile < tiles; ++tile, ++turn) {
    shared.full[(turn + 1) % STAGES].wait((turn + 1) / STAGES);
    if (TEAMS == 2) await_signal(FIRST_TURN + team, WORKERS);
    begin_products();
    start_keys(products, shared.queries[team], shared.ring[(turn + 1) % STAGES]);
    start_values(softmax, weights, shared.ring[turn % STAGES]);
    if (TEAMS == 2 && (team == 0 || tile + 1 < tiles)) signal(SECOND_TURN - team, WORKERS);
    finish_products<1>();
    weigh(softmax, products, item.span, item.begin + tile * KEYS, scale, cap);
    // This has happened already, but as a loop it keeps ptxas from moving the next wait earlier.
    shared.queries_full.wait(round);
    finish_products();
    pin(softmax.sums), pin(weights);
    leave(shared.empty[turn % STAGES]);
    prepare(softmax, weights, products);
  }
  leave(shared.queries_empty);

  clear_values(shared.ring[turn % STAGES], item.span.last + 1 - item.begin - (tiles - 1) * KEYS);
  begin_products();
  start_values(softmax, weights, shared.ring[turn % STAGES]);
  finish_products();
  pin(softmax.sums);
  leave(shared.empty[turn % STAGES]);
  const int member = item.first_member + team;
  item.span.write(softmax, out, member < SHARING ? item.kv_head * SHARING + member : HEADS);
}

KERNEL(WORKERS + 128, 1)
attend_prefill_hopper(u16* out, MAP queries, MAP cache, const int* counts, const int* positions,
                      const int* tables, const int* blocks, const int* spans, float scale,
                      float cap, int window) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) shared.full[i].start(1), shared.empty[i].start(WORKERS / 32);
    shared.queries_full.start(1), shared.queries_empty.start(WORKERS / 32);
    publish_shared();
  }
  const int count = counts[1];
  __syncthreads();
  await_previous_kernel();

  if (threadIdx.x >= WORKERS) {
    if (TEAMS == 2) give_up_registers<40>();
    if (threadIdx.x >= WORKERS + 32) return;
    for (int round = 0, turn = 0; Item::dealt(round, count) >= 0; ++round) {
      const Item item(Item::dealt(round, count), spans, positions, window);
      fetch(shared, item, queries, cache, blocks + tables[item.span.first_row], round, turn);
      turn += item.tiles;
    }
  } else {
    if (TEAMS == 2) take_registers<232>();
    for (int round = 0, turn = 0; Item::dealt(round, count) >= 0; ++round) {
      const Item item(Item::dealt(round, count), spans, positions, window);
      attend(out, shared, item, round, turn, scale, cap);
      turn += item.tiles;
    }
  }
}
