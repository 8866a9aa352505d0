// Causal attention for sequences with several rows in the step, by wgmma. Needs sm_90a.
//
// A block takes one span at a time, for TEAMS heads that share a KV head; a team is four warps.
// A team starts this tile's query-key product together with the last tile's value product, and two
// teams take turns at that, so that one's softmax overlaps the other's products. The tensor copy
// engine brings each cache block into a ring of STAGES, each of KEYS, with one copy.
#include "hopper.cuh"
#include "row_softmax.cuh"

constexpr int WARPS = 4 * TEAMS, BLOCKS_PER_KV = (SHARING + TEAMS - 1) / TEAMS;

struct Octave {  // 8 positions, in swizzled atoms of 64 dimensions
  u16 keys[DIM / 64][8][64], values[DIM / 64][8][64];
};

struct Shared {
  Octave ring[STAGES][KEYS / 8];
  u16 queries[TEAMS][DIM / 64][64][64];  // swizzled too
  Barrier full[STAGES], empty[STAGES];
};

// Past the last position lies another sequence's data, perhaps NaN, which no weight would hide.
__device__ inline void clear_values(Octave (&stage)[KEYS / 8], int first_key) {
  for (int i = first_key * (DIM / 8) + threadIdx.x; i < KEYS * (DIM / 8); i += 32 * WARPS) {
    const int key = i / (DIM / 8), piece = i % (DIM / 8);
    store(&stage[key / 8].values[piece / 8][key % 8][piece % 8 * 8], Vector<u16, 8>{});
  }
  publish_shared();
  __syncthreads();
}

__device__ inline void stage_queries(u16 (&atoms)[DIM / 64][64][64], const u16* first, int rows) {
  UNROLL for (int turn = 0; turn < DIM / 16; ++turn) {
    const int i = 128 * turn + threadIdx.x % 128, row = i / (DIM / 8), piece = i % (DIM / 8);
    start_copy(&atoms[piece / 8][row][(piece ^ row) % 8 * 8],
               first + i64(min(row, rows - 1)) * HEADS * DIM + 8 * piece);
  }
  finish_copies();
  publish_shared();
  __syncthreads();
}

using Products = float[KEYS / 8][4];
using Weights = u32[KEYS / 16][4];

__device__ inline void start_keys(Products& products, const u16 (&q)[DIM / 64][64][64],
                                  const Octave* stage) {
  UNROLL for (int k = 0; k < DIM / 16; ++k)
    wide_mma(products, describe(&q[k / 4][0][k % 4 * 16], 1024),
             describe(&stage->keys[k / 4][0][k % 4 * 16], sizeof(Octave)), k);
  commit_products();
}

__device__ inline void start_values(RowSoftmax& softmax, const Weights& weights,
                                    const Octave* stage) {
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

KERNEL(32 * WARPS, RESIDENT)
attend_prefill_hopper(u16* out, const u16* queries, MAP cache, const int* counts,
                      const int* positions, const int* tables, const int* blocks, const int* spans,
                      float scale, float cap, int window) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, kv_head = blockIdx.x / BLOCKS_PER_KV;
  const int team = warp / 4, member = blockIdx.x % BLOCKS_PER_KV * TEAMS + team;
  const int head = kv_head * SHARING + min(member, SHARING - 1);
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) shared.full[i].start(1), shared.empty[i].start(WARPS);
    publish_shared();
  }
  __syncthreads();
  await_previous_kernel();

  int done = 0;  // tiles of earlier spans, as the ring goes on turning
  // Later spans have longer contexts, so they start first.
  for (int number = counts[1] - 1 - int(blockIdx.y); number >= 0; number -= gridDim.y) {
    const Span span(spans + 2 * number, positions, window);
    const int* table = blocks + tables[span.first_row];
    const int begin = span.earliest_key() / BLOCK * BLOCK, tiles = (span.last - begin) / KEYS + 1;

    auto block_of = [&](int tile) { return table[min((begin + tile * KEYS) / BLOCK + lane, span.last / BLOCK)]; };
    auto fetch = [&](int tile, int block) {  // by a whole warp
      const int turn = done + tile, stage = turn % STAGES;
      if (turn >= STAGES) shared.empty[stage].wait(turn / STAGES - 1);
      if (lane == 0) shared.full[stage].arrive_expecting(sizeof(shared.ring[0]));
      __syncwarp();
      if (lane < KEYS / BLOCK)
        copy_slab(&shared.ring[stage][2 * lane], cache, shared.full[stage], (block * KV_HEADS + kv_head) * 4);
      __syncwarp();
    };
    if (warp < min(STAGES, tiles)) fetch(warp, block_of(warp));
    auto& q = shared.queries[team];
    stage_queries(q, queries + (i64(span.first_row) * HEADS + head) * DIM, span.rows);

    RowSoftmax softmax;
    Products products;
    Weights weights;
    auto await_tile = [&](int tile) {
      const int turn = done + tile, keys = span.last + 1 - (begin + tile * KEYS);
      shared.full[turn % STAGES].wait(turn / STAGES);
      if (keys < KEYS) clear_values(shared.ring[turn % STAGES], keys);
    };
    auto stage = [&](int tile) -> const Octave* { return shared.ring[(done + tile) % STAGES]; };
    auto release = [&](int tile) {
      if (lane == 0) shared.empty[(done + tile) % STAGES].arrive();
    };

    await_tile(0);
    begin_products();
    start_keys(products, q, stage(0));
    finish_products();
    weigh(softmax, products, span, begin, scale, cap);
    prepare(softmax, weights, products);
    if (TAKE_TURNS && team == 1 && tiles > 1) signal(1, 256);

    for (int tile = 1; tile < tiles; ++tile) {
      // The last team is the last to leave a stage, so it can ask for the refill without waiting.
      const int ahead = tile - 1 + STAGES;
      const bool fetches = ahead < tiles && warp == WARPS - 1 - tile % 4;
      const int block = fetches ? block_of(ahead) : 0;
      await_tile(tile);
      if (TAKE_TURNS) await_signal(1 + team, 256);
      begin_products();
      start_keys(products, q, stage(tile));
      start_values(softmax, weights, stage(tile - 1));
      if (TAKE_TURNS && (team == 0 || tile + 1 < tiles)) signal(2 - team, 256);
      finish_products<1>();
      weigh(softmax, products, span, begin + tile * KEYS, scale, cap);
      // This wait is a loop, which keeps ptxas from moving the next one above the softmax.
      const int next = done + min(tile + 1, tiles - 1);
      shared.full[next % STAGES].wait(next / STAGES);
      finish_products();
      pin(softmax.sums), pin(weights);
      release(tile - 1);
      if (fetches) fetch(ahead, block);
      prepare(softmax, weights, products);
    }
    begin_products();
    start_values(softmax, weights, stage(tiles - 1));
    finish_products();
    pin(softmax.sums);
    release(tiles - 1);
    done += tiles;
    span.write(softmax, out, member < SHARING ? head : HEADS);
    __syncthreads();  // a barrier's round is known by one bit, so no warp may run far ahead
  }
}
