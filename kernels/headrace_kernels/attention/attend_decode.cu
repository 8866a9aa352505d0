// Attention for sequences with one row in the step. Oldest GPU: sm_75.
//
// The grid is (splits of the context, head tiles, rows). A head tile is up to 8 query heads that
// share a KV head, which is read once for all of them. The gemms are transposed, so that a cache
// block's 16 keys are mma's rows and the heads its columns, and the cache goes straight to
// registers. The WARPS take cache blocks in turn, or share each if heads are WIDE, and merge in
// shared memory. Splits merge through `partials`: the last to arrive writes the result.
//
// The first `long_decodes` rows are far longer than the rest. Each is split further, among the
// blocks of the other rows, which turn to their own afterwards. So one grid suits any lengths.
//
// If `prefix_partials` is given, attend_shared_prefix has covered each row's shared tokens.
// If it `prefetches`, each team has L2 fetch its first cache block while the previous kernel runs.
#include "decode_softmax.cuh"

constexpr int HEAD_TILES_PER_KV = (GROUP_HEADS + 7) / 8;
constexpr int HEAD_TILES = KV_HEADS * HEAD_TILES_PER_KV;
constexpr int HEAD_LANES = 32 * WARPS / 8;  // the threads that merge one head
constexpr int MERGED_AT_ONCE = WIDE ? 2 : 8;

// A block's part of one row's context.
struct Share {
  int row, split, max_splits;
  int first_slot;  // of the head tile's splits, in `partials`

  __device__ static Share of_own_row() {
    const int row = blockIdx.z, splits = gridDim.x;
    return {row, int(blockIdx.x), splits, (row * HEAD_TILES + int(blockIdx.y)) * splits};
  }

  __device__ static Share of_long_row(int long_rows, int rows) {
    const int row = blockIdx.z % long_rows, split = blockIdx.z / long_rows * gridDim.x + blockIdx.x;
    const int splits = min(rows / long_rows * int(gridDim.x), MAX_SPLITS);
    const int own_slots = gridDim.z * HEAD_TILES * gridDim.x;
    return {row, split, splits, own_slots + (row * HEAD_TILES + int(blockIdx.y)) * splits};
  }
};

// Sixteen warps run together, or eight for heads over 128. With more, too few registers are left to
// load a cache block at once.
KERNEL(32 * WARPS, DIM > 128 ? 1 : 16 / WARPS)
attend_decode(u16* out, const u16* queries, const Cached* cache, const Counts* counts,
              const int* positions, const int* tables, const int* blocks, float* partials,
              int* arrivals, const Prefixes* prefixes, const float* prefix_partials,
              int prefix_splits, const float* sinks, float scale, float cap, int window,
              int earliest, int prefetches) {
  auto attend = [&](const Share share) {
    const int thread = opaque(threadIdx.x), team = thread / (32 * TEAM);
    const int g = thread % 32 / 4, t = thread % 4;
    const int kv_head = blockIdx.y / HEAD_TILES_PER_KV;
    const int skipped = blockIdx.y % HEAD_TILES_PER_KV * 8;
    const int first_head = kv_head * GROUP_HEADS + skipped, heads = min(8, GROUP_HEADS - skipped);
    const int row = share.row, split = share.split;
    const int last = positions[row];
    const int first = prefix_partials ? prefixes->tokens()[row] : max(earliest, last - window + 1);
    const int* table = blocks + tables[row];
    // After a shared prefix there is a merge to make anyway, and few keys seldom repay another.
    const int least_turns = prefix_partials && first > 0 ? 4 : 1;
    const int useful_splits = (last / BLOCK - first / BLOCK) / TEAMS / least_turns + 1;
    const int splits = min(share.max_splits, useful_splits);
    if (row >= counts->decodes || split >= splits) return await_previous_kernel();

    int index = first / BLOCK + split * TEAMS + team;
    int block = table[min(index, last / BLOCK)];
    if (prefetches && index <= last / BLOCK && thread % (32 * TEAM) == 0)
      prefetch_block(cache, block, kv_head);
    await_previous_kernel();

    // A chunk past the head's end reads the last one again, and meets a query of zeros.
    auto within = [](int c, int dim) { return min(start_of_chunk(c), dim - 32); };
    Vector<u32, 4> q[KEY_CHUNKS] = {};
    const u16* query = queries + (i64(row) * HEADS + first_head + min(g, heads - 1)) * DIM;
    UNROLL for (int c = 0; c < KEY_CHUNKS; ++c)
      if (start_of_chunk(c) < DIM) q[c] = load_pairs(query + start_of_chunk(c) + 8 * t);

    DecodeSoftmax softmax;
    for (int turn = 0; index <= last / BLOCK; ++turn) {
      const int position = index * BLOCK + g;
      CachedOctet k[2][KEY_CHUNKS], v[2][CHUNKS];
      UNROLL for (int i = 0; i < 2; ++i) {
        // Past the end lies another sequence's data, perhaps NaN: read the last key again.
        const auto* key = cache + key_offset(block, kv_head, min(position + 8 * i, last)) + 8 * t;
        UNROLL for (int c = 0; c < KEY_CHUNKS; ++c) {
          k[i][c] = load_octet(key + within(c, DIM));
          if (c < CHUNKS) v[i][c] = load_octet(key + within(c, VALUE_DIM) + TO_VALUE);
        }
      }
      index += splits * TEAMS;
      block = table[min(index, last / BLOCK)];

      float scores[4] = {};
      UNROLL for (int c = 0; c < KEY_CHUNKS; ++c) {
        const auto upper = to_pairs(k[0][c]), lower = to_pairs(k[1][c]);
        UNROLL for (int i = 0; i < 4; i += 2) {
          const u32 a[4] = {upper[i], lower[i], upper[i + 1], lower[i + 1]};
          mma(scores, a, q[c][i], q[c][i + 1]);
        }
      }
      if (WIDE) add_up_team(scores, turn);
      UNROLL for (int i = 0; i < 4; ++i) {
        const int at = position + i / 2 * 8;
        scores[i] = first <= at && at <= last ? exponent(scores[i], scale, cap) : -INF;
      }
      softmax.add(scores, v);
    }

    __shared__ __align__(8) float from_teams[TEAMS][8][PARTIAL];
    softmax.save(from_teams[team]);
    __syncthreads();

    const int head = opaque(threadIdx.x) / HEAD_LANES;
    const bool has_head = head < heads;
    const i64 index_of_head = i64(row) * HEADS + first_head + head;
    u16* result = out + index_of_head * HEAD_VALUE_DIM;
    float* first_split = partials + (i64(share.first_slot) * 8 + head) * PARTIAL;
    auto from_shared = [](const float* pair) { return load<2>(pair); };
    auto from_global = [](const float* pair) {
      Vector<float, 2> found;
      load_fresh(found.at, pair);
      return found;
    };

    if (has_head) {
      Merged<HEAD_LANES> merged;
      merged.add_all<TEAMS>(from_teams[0][head], TEAMS, 8 * PARTIAL, from_shared);
      if (prefix_partials && first > 0 && split == 0)
        merged.add_all<MERGED_AT_ONCE>(prefix_partials + index_of_head * prefix_splits * PARTIAL,
                                       used_splits(prefix_splits, counts), PARTIAL, from_global);
      if (splits == 1) merged.write_result(result, sinks, first_head + head);
      else merged.write_partial(first_split + split * 8 * PARTIAL);
    }
    if (splits > 1 && arrives_last(arrivals + row * HEAD_TILES + blockIdx.y, splits) && has_head) {
      Merged<HEAD_LANES> merged;
      merged.add_all<MERGED_AT_ONCE>(first_split, splits, 8 * PARTIAL, from_global);
      merged.write_result(result, sinks, first_head + head);
    }
  };

  // A loop, so that the code above is compiled once.
  _Pragma("unroll 1") for (bool helping = counts->long_decodes > 0;; helping = false) {
    attend(helping ? Share::of_long_row(counts->long_decodes, counts->decodes)
                   : Share::of_own_row());
    if (!helping || blockIdx.z < counts->long_decodes) break;
    __syncthreads();  // the shared memory is free again
  }
}
